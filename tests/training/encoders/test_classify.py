import asyncio
import math
from dataclasses import replace

import pytest
import torch
import transformers

from inference.encoder import classifier
from inference.errors import Refused, Unsupported
from inference.protocol import Generate
from inference.streams import collect
from tests.support import tuning
from tests.support.tiny_encoder import save_tiny_encoder
from training.config.estimate import MemoryPlan
from training.config.task import Checkpoint
from training.methods.kernel_head import fit_scale
from training.records import Record, Response
from training.run import session

RECORDS = tuning.make_classified_texts(120)
OPTIONS = {"learning_rate": 3e-3, "epochs": 8, "batch_size": 16, "held_out": 0.25}


def save_encoder(directory, family="bert"):
    save_tiny_encoder(directory, "BertModel")
    if family != "bert":
        shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.3}
        config = transformers.AutoConfig.for_model(family, vocab_size=21, pad_token_id=0, **shape)
        transformers.AutoModel.from_config(config).save_pretrained(directory)
    return tuning.make_spec(directory, kind="encoder")


def classify(finished, prompts, **fields):
    """Send all requests at once, so that they share a batch."""
    spec = tuning.make_spec(finished.directory, kind="classifier")
    backend = classifier.load(spec)

    async def send_all():
        requests = [Generate(model=spec, prompt=prompt, **fields) for prompt in prompts]
        return await asyncio.gather(*(collect(backend.generate(request)) for request in requests))

    return [completions[0] for completions in asyncio.run(send_all())]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    directory = tmp_path_factory.mktemp("classify")
    return tuning.train("classify", save_encoder(directory / "base"), RECORDS, directory, **OPTIONS)


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
def test_serving_gives_the_held_out_accuracy_and_loss_that_training_reports(tmp_path, family):
    spec = save_encoder(tmp_path / "base", family)
    task = tuning.make_task("classify", spec, tmp_path, **OPTIONS | {"epochs": 1})
    trained = tuning.run_to_completion(session.train(task, RECORDS))
    held_out = list(filter(task.is_held_out, RECORDS))
    completions = classify(trained, [record.context for record in held_out], logprobs=20)
    pairs = [(record.responses[0].text, completion) for record, completion in zip(held_out, completions, strict=True)]
    accuracy = sum(label == completion.text for label, completion in pairs) / len(pairs)
    loss = -sum(dict(completion.tokens[0].top)[label] for label, completion in pairs) / len(pairs)
    assert trained.result["held_out"]["after"] == pytest.approx({"accuracy": accuracy, "loss": loss}, abs=1e-4)


def test_it_learns_and_answers_the_last_user_message_with_a_probability(finished):
    assert finished.result["held_out"]["after"]["accuracy"] > 0.9 and finished.result["verdict"] == "better"
    assert finished.answer_format == {"labels": ["about_cats", "about_dogs", "about_rivers"]}
    history = [*tuning.make_prompt("the cat sat"), {"role": "assistant", "content": "about_cats"}]
    long_prompt = tuning.make_prompt("the river " * 100_000)
    short, long = classify(finished, [history + tuning.make_prompt("a dog sat on the mat"), long_prompt], logprobs=3)
    [token] = short.tokens
    assert (short.text, token.top[0]) == ("about_dogs", ("about_dogs", token.logprob))
    assert sum(math.exp(logprob) for _, logprob in token.top) == pytest.approx(1)
    assert long.finish.prompt_tokens == 40


def test_requests_that_a_classifier_cannot_answer_are_refused(finished):
    with pytest.raises(Refused, match="last user message"):
        classify(finished, [[{"role": "system", "content": "cat"}]])
    with pytest.raises(Unsupported, match="one of its labels"):
        classify(finished, ["cat"], response_format={"type": "json_object"})


@pytest.mark.parametrize(
    "content", ["", "[]", '{"format": 1}', '{"format": 1, "labels": ["a"], "gamma": 2, "max_length": 9}']
)
def test_a_damaged_classifier_is_refused(finished, tmp_path, content):
    (tmp_path / classifier.HEAD_FILE).write_bytes((finished.directory / classifier.HEAD_FILE).read_bytes())
    (tmp_path / classifier.CONFIG_FILE).write_text(content)
    with pytest.raises(Refused, match="damaged"):
        classifier.ClassifierHead.load(tmp_path)


def test_micro_batches_and_resuming_do_not_change_the_result(finished, tmp_path):
    spec = save_encoder(tmp_path / "base")
    task = tuning.make_task("classify", spec, tmp_path, checkpoint_seconds=0, **OPTIONS)
    events = list(session.train(task, RECORDS))
    [checkpoint] = [event.path for event in events if isinstance(event, Checkpoint) and event.step == 8]
    task = replace(task, directory=tmp_path, resume=checkpoint, plan=MemoryPlan(micro_tokens=30))
    resumed = tuning.run_to_completion(session.train(task, RECORDS))
    assert resumed.result["losses"] == pytest.approx(finished.result["losses"], rel=1e-3)


def test_the_fitted_scale_recovers_the_true_one():
    torch.manual_seed(0)
    cosines = torch.rand(4000, 5)
    labels = torch.distributions.Categorical(logits=9 * cosines).sample()
    assert fit_scale(cosines, labels) == pytest.approx(9, rel=0.08)


def test_a_few_correct_examples_do_not_calibrate_to_certainty():
    scale = fit_scale(torch.eye(2).repeat(4, 1), torch.tensor([0, 1] * 4))
    assert 1 / (1 + math.exp(-scale)) == pytest.approx(0.95, abs=0.01)


@pytest.mark.parametrize(
    ("answers", "message"), [(["cat"] * 6, "at least 2 different labels"), (list("abcdef"), "6 of 6 occur only once")]
)
def test_answers_that_are_not_labels_are_refused(tmp_path, answers, message):
    records = [Record(tuning.make_prompt("the cat"), [Response(answer)]) for answer in answers]
    with pytest.raises(Refused, match=message):
        tuning.train("classify", tuning.make_spec(tmp_path, kind="encoder"), records, tmp_path, held_out=0)
