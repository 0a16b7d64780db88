"""Deployments through the API: resolution, fallback, rollouts, shadow requests, usage and limits."""

import json

import openai
import pytest
from django.db.backends.utils import CursorWrapper

from tests.support.deployments import send_chat
from tests.support.servers import wait_until
from webapp.api.models import StoredCompletion
from webapp.catalog import actions as catalog
from webapp.catalog import revisions
from webapp.catalog.models import Deployment
from webapp.serving import generation, routing, usage
from webapp.serving.models import KeyLimit, UsageCount

SCHEMA = {"type": "object", "properties": {"queue": {"enum": ["cards"]}}, "required": ["queue"]}
AS_JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "ticket", "schema": SCHEMA}}}


def deploy(model, traffic=None, shadow=False, **fields):
    deployment, _ = Deployment.objects.get_or_create(name="support")
    with revisions.lock_deployment(deployment):
        revision = revisions.add_revision(deployment, model=model, **fields)
        if traffic is None:
            revisions.activate(deployment, revision)
        else:
            revisions.set_candidate(deployment, revision, traffic=traffic, shadow=shadow)
    return deployment


def roll_back(deployment):
    with revisions.lock_deployment(deployment):
        revisions.roll_back(deployment)


def read_usage(*fields):
    usage.flush_counts()
    return list(UsageCount.objects.filter(period="month").order_by("model").values_list(*fields))


def test_a_caller_needs_the_deployment_and_not_its_model(caller, mock_models, mock_endpoint):
    deployment = deploy(mock_models.hosted, system_prompt="Be brief.", sampling={"temperature": 0.2, "max_tokens": 9})
    answer = send_chat(caller, store=True)
    assert (answer.model, answer.deployment, answer.revision) == ("hosted", "support", 1)
    sent = mock_endpoint.requests[-1]
    assert (sent["messages"][0]["content"], sent["temperature"], sent["max_tokens"]) == ("Be brief.", 0.2, 9)
    stored = StoredCompletion.objects.get()
    assert (stored.model, stored.revision, stored.request["messages"]) == ("hosted", deployment.live, sent["messages"])
    assert [item.id for item in caller.chat.completions.list(model="support")] == [answer.id]
    send_chat(caller, temperature=1)
    assert mock_endpoint.requests[-1]["temperature"] == 1
    assert [model.id for model in caller.models.list()] == [caller.models.retrieve("support").id]
    deployment.published = False
    deployment.save()
    for name in "hosted", "support@1", "support":
        with pytest.raises(openai.NotFoundError):
            send_chat(caller, model=name)


def test_a_rollback_takes_effect_at_once_and_ends_no_stream(caller, mock_models, mock_endpoint):
    deploy(mock_models.hosted)
    deployment = deploy(mock_models.small)
    mock_models.small.script.hold_after = 1
    stream = send_chat(caller, stream=True)
    chunks = [next(stream)]
    roll_back(deployment)
    catalog.delete(mock_models.small)
    assert send_chat(caller).model == "hosted"
    mock_endpoint.proceed.set()
    chunks += stream
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "I am small here."
    assert {(chunk.model, chunk.system_fingerprint) for chunk in chunks} == {("small", "support@2")}


def test_a_request_makes_one_query_which_is_for_its_key(caller, mock_models, monkeypatch):
    deploy(mock_models.hosted)
    send_chat(caller)
    statements, execute = [], CursorWrapper.execute
    monkeypatch.setattr(CursorWrapper, "execute", lambda *call: statements.append(call[1]) or execute(*call))
    send_chat(caller)
    assert len(statements) == 1 and "key_hash" in statements[0]


@pytest.mark.parametrize(
    ("script", "options"),
    [
        ({"status": 503}, {"stream": True}),
        ({"delay": 30}, {"stream": True}),
        ({"max_messages": 0}, {}),
        ({"fault": "drop"}, {}),
        ({"text": '{"queue": "other"}'}, AS_JSON | {"stream": True}),
        ({"text": "Sorry."}, AS_JSON),
    ],
)
def test_the_fallback_answers_before_anything_is_sent(caller, mock_models, mock_endpoint, script, options):
    deploy(mock_models.small, fallback=mock_models.hosted, timeout_seconds=0.3 if "delay" in script else 30)
    mock_endpoint.set_script("small", **script)
    answer = send_chat(caller, **options)
    if options.get("stream"):
        chunks = list(answer)
        model, text = chunks[0].model, "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    else:
        model, text = answer.model, answer.choices[0].message.content
    assert (model, text) == ("hosted", "I am hosted here.")
    expected = [("hosted", 1, 0, 0), ("small", 0, 0, 1)]
    assert read_usage("model", "requests", "errors", "covered_errors") == expected


def test_a_prompt_goes_to_no_server_that_was_not_named(caller, mock_models, mock_endpoint):
    deploy(mock_models.hosted)
    deploy(mock_models.small)
    mock_models.small.script.status = 503
    with pytest.raises(openai.InternalServerError):
        send_chat(caller)
    assert {body["model"] for body in mock_endpoint.requests} == {"small"}
    assert read_usage("requests", "errors") == [(1, 1)]


def test_a_valid_answer_stays_and_a_stream_that_has_begun_is_not_restarted(caller, mock_models):
    deploy(mock_models.small, fallback=mock_models.hosted)
    mock_models.small.script.text = '{"queue": "cards"}'
    assert send_chat(caller, **AS_JSON).model == "small"
    mock_models.small.script.text, mock_models.small.script.fault = "a b c d", "error"
    with pytest.raises(openai.APIError):
        list(send_chat(caller, stream=True))


def test_only_a_confident_answer_is_the_small_models(caller, mock_models, mock_endpoint):
    deploy(mock_models.small, fallback=mock_models.hosted, min_accuracy=0.9, min_confidence=0.5)
    mock_models.small.script.text = lambda body: body["messages"][-1]["content"]  # each word has a logprob of -0.5
    confident = send_chat(caller, "one", temperature=1)
    assert (confident.model, confident.choices[0].logprobs) == ("small", None)
    assert mock_endpoint.requests[-1]["temperature"] == 0
    assert send_chat(caller, "two words").model == "hosted"
    assert "logprobs" not in mock_endpoint.requests[-1]
    assert read_usage("model", "fallbacks", "covered_errors") == [("hosted", 0, 0), ("small", 1, 0)]


def test_a_share_is_stable_and_only_grows_with_the_traffic(db, mock_models):
    deploy(mock_models.hosted)
    deployment = deploy(mock_models.small, traffic=0.2)
    chosen = []
    for deployment.traffic in 0.2, 0.6:
        deployment.save()
        route = routing.load_route("support")
        chosen.append({key for key in map(str, range(20_000)) if route.choose_target(key).model == mock_models.small})
    assert chosen[0] < chosen[1]
    assert [len(keys) / 20_000 for keys in chosen] == pytest.approx([0.2, 0.6], abs=0.015)


def test_a_user_or_a_conversation_keeps_its_arm_and_a_broken_candidate_fails_nothing(caller, mock_models):
    deploy(mock_models.hosted)
    deploy(mock_models.small, traffic=0.5)
    arms = [{send_chat(caller, text, user=f"u{index}").model for text in "ab"} for index in range(8)]
    assert {len(arm) for arm in arms} == {1} and set.union(*arms) == {"hosted", "small"}
    for index in range(6):
        turns = [{"role": ("user", "assistant")[turn % 2], "content": f"{index} {turn}"} for turn in range(3)]
        assert len({caller.chat.completions.create(model="support", messages=turns[:end]).model for end in (1, 3)}) == 1
    mock_models.small.script.status = 500
    assert {send_chat(caller, user=f"u{index}").model for index in range(8)} == {"hosted"}


def test_shadow_requests_are_bounded_and_kept_only_with_store(caller, mock_models, mock_endpoint, monkeypatch):
    monkeypatch.setattr(generation, "MAX_QUEUED_SHADOWS", 2)
    deploy(mock_models.hosted)
    deployment = deploy(mock_models.small, traffic=0, shadow=True)
    mock_models.small.script.hold_after = 0
    answers = [send_chat(caller, text, store=text != "private") for text in ("stored", "private", "dropped")]
    assert {answer.model for answer in answers} == {"hosted"}
    mock_endpoint.proceed.set()
    stored = wait_until(StoredCompletion.objects.filter(shadow_revision=deployment.candidate).first)
    wait_until(lambda: not generation._shadow_tasks)
    assert (stored.prompt, json.loads(stored.shadow_json)["text"]) == ("stored", "I am small here.")
    assert (stored.shadow_agrees, StoredCompletion.objects.count()) == (False, 2)
    assert "small" not in caller.chat.completions.retrieve(stored.public_id).to_json()
    assert read_usage("model", "shadow", "requests") == [("hosted", False, 3), ("small", True, 2)]


def test_usage_has_costs_and_no_text_and_a_budget_ends_it(caller, mock_models, users):
    mock_models.hosted.input_price, mock_models.hosted.output_price = 100_000, 50_000
    mock_models.hosted.save()
    deploy(mock_models.hosted)
    KeyLimit.objects.create(key=users.user.api_keys.get(), monthly_budget=0.7)
    for _ in range(2):
        send_chat(caller, "confidential words")
    with pytest.raises(openai.RateLimitError) as caught:
        send_chat(caller)
    assert caught.value.code == "insufficient_quota"
    assert read_usage("prompt_tokens", "completion_tokens", "cost") == [(4, 8, pytest.approx(0.8))]
    assert "confidential" not in str(list(UsageCount.objects.values()))


def test_a_keys_own_rate_limit(caller, mock_models, users):
    deploy(mock_models.hosted)
    KeyLimit.objects.create(key=users.user.api_keys.get(), requests_per_minute=2)
    for _ in range(2):
        send_chat(caller)
    with pytest.raises(openai.RateLimitError, match="2 requests a minute with this key"):
        send_chat(caller)


def test_the_short_path_checks_the_host_and_sets_the_usual_headers(caller, mock_models):
    deploy(mock_models.hosted)
    headers = send_chat(caller.with_raw_response).headers
    assert {"content-security-policy", "x-content-type-options", "x-ratelimit-remaining-requests"} <= set(headers)
    with pytest.raises(openai.BadRequestError, match="PUBLIC_URL"):
        send_chat(caller, extra_headers={"Host": "other.invalid"})
