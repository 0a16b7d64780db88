"""Models that are trained on labels or on JSON answer in that form."""

import json
import math

import jsonschema
import openai
import pytest
from django.urls import reverse

from inference.protocol import Generate
from tests.support.servers import serve_app
from tests.support.tiny_encoder import save_tiny_encoder
from tests.support.tuning import make_classified_texts, make_prompt
from training.records import Record, Response
from webapp.accounts import keys
from webapp.asgi import application
from webapp.catalog import actions as catalog
from webapp.datasets import versions
from webapp.tuning import actions

LABELS = ["about_cats", "about_dogs", "about_rivers"]


@pytest.fixture
def intents(tuning_site):
    return versions.freeze("intents", make_classified_texts(90))


def generate(client, model, prompts, **fields):
    requests = (Generate(model=model.to_spec(), prompt=prompt, **fields) for prompt in prompts)
    return [completion.text for [completion] in client.complete_many(requests)]


def test_sft_on_labels_never_invents_one_and_scores_what_it_serves(intents, trained, real_engine):
    model = trained("sft", "intents", "router", "--epochs", 2)
    assert (model.answer_format, model.temperature) == ({"labels": LABELS}, 0)
    held_out = list(versions.read(intents, "held-out", 0.25))
    answers = generate(real_engine, model, [record.context for record in held_out])
    assert set(answers) <= set(LABELS)
    correct_count = sum(answer == record.responses[0].text for answer, record in zip(answers, held_out, strict=True))
    assert model.held_out["after"]["accuracy"] == pytest.approx(correct_count / len(held_out), abs=0.1)

    response_format = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 7}}}
    assert generate(real_engine, model, [make_prompt("cat")], response_format=response_format) == ["7"]
    versions.freeze("corrections", [r for r in make_classified_texts(12) if r.responses[0].text != LABELS[0]])
    assert trained("sft", "corrections", "corrected", model="router").answer_format == {"labels": LABELS}
    writer = trained("sft", "answers", "writer", model="router")
    assert (writer.answer_format, writer.temperature) == ({}, None)


def test_sft_on_json_keeps_its_schema(tuning_site, trained, real_engine):
    values = [{"urgent": index % 2 == 0, "team": ["cards", "loans"][index % 3 == 0]} for index in range(12)]
    records = [Record(make_prompt(f"Item {i}"), [Response(json.dumps(v, indent=2))]) for i, v in enumerate(values)]
    versions.freeze("tickets", records)
    model = trained("sft", "tickets", "triage")
    [answer] = generate(real_engine, model, [make_prompt("Anything")])
    jsonschema.validate(json.loads(answer), model.answer_format["schema"])
    assert json.loads(answer) in values
    assert trained("sft", "tickets", "free", "--free-text").answer_format == {}


def test_labels_change_the_defaults_and_the_form_suggests_a_classifier(intents, client, users):
    labelled, free = (actions.build_recipe("sft", "n", "tiny", [intents], free_text=value) for value in (False, True))
    assert (labelled.settings.epochs, labelled.settings.learning_rate, free.settings.epochs) == (6, 1e-3, 3)
    assert "classify" in actions.list_suitable_methods(intents)
    assert "classify" not in actions.list_suitable_methods(versions.find("answers"))
    client.force_login(users.admin)
    page = client.get(reverse("tuning:estimate", args=["sft"]), {"model": "tiny", "datasets": intents.pk}).text
    assert "The answers are 3 labels" in page and f"/tuning/new/classify/?dataset={intents.pk}" in page


@pytest.mark.django_db(transaction=True)
def test_a_classifier_answers_through_the_chat_api_also_after_an_export(
    intents, trained, command, run_jobs, real_engine, users, tmp_path
):
    catalog.register("encoder", "encoder", location=str(save_tiny_encoder(tmp_path / "encoder")))
    (tmp_path / "cases.csv").write_text("prompt,response\nyesterday a dog sat on the mat,about_dogs\n")
    command("dataset", "import", "cases", tmp_path / "cases.csv", "--test-set")
    options = "--epochs", 8, "--learning-rate", 0.003, "--test-set", "cases"
    model = trained("classify", "intents", "router", *options, model="encoder")
    assert model.job.result["test_summary"].startswith("Pass rate on cases@1: 100.0% (95% interval")
    assert (model.kind, model.answer_format) == ("classifier", {"labels": LABELS})
    command("model", "export", "router", tmp_path / "exported")
    catalog.add("copy", str(tmp_path / "exported"))
    assert [job.error for job in run_jobs()] == [""]

    key = keys.create(users.admin, "test")
    with serve_app(application) as url, openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0) as client:
        request = {"messages": make_prompt("a dog sat on the mat"), "logprobs": True, "top_logprobs": 2}
        choice, copy = (client.chat.completions.create(model=name, **request).choices[0] for name in ("router", "copy"))
    [entry] = choice.logprobs.content
    assert choice.message.content == entry.token == "about_dogs" and len(entry.top_logprobs) == 2
    assert 0.5 < math.exp(entry.logprob) < 1
    assert copy == choice
