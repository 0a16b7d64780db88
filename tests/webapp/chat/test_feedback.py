"""Nothing leaves a chat unless its owner shares it, and deleting the chat takes it back."""

import uuid

import pytest

from evaluation.rubrics.schema import parse_rubric
from inference.client import Client
from inference.protocol import Continuation, RewardRequest
from inference.server import create_app
from tests.support.chat import create_chat
from tests.support.servers import serve_app, wait_until
from training.records import Response
from webapp.catalog.actions import register
from webapp.chat import actions
from webapp.chat.models import Conversation, Message
from webapp.datasets.models import SharedExchange
from webapp.rubrics.actions import save_rubric


@pytest.fixture
def reply(tab, users):
    conversation, messages = create_chat(users.user, "a", "b", "c", "d", "later and private", "f")
    tab.conversation = conversation.pk
    return messages[3].pk


def test_thumbs(tab, reply, users):
    tab.request("rate", message=reply, liked=True, comment="Clear.")
    shared = SharedExchange.objects.get()
    assert (shared.kind, shared.comment, shared.record.responses) == ("liked", "Clear.", [Response("d", model="mock")])
    assert [turn["content"] for turn in shared.record.context] == ["a", "b", "c"]

    tab.request("rate", message=reply, liked=False)
    assert (SharedExchange.objects.get().kind, SharedExchange.objects.get().record.responses[0].bad) == (
        "disliked",
        True,
    )
    tab.request("withdraw", message=reply)
    assert not SharedExchange.objects.exists()

    tab.request("rate", message=reply, liked=True)
    actions.delete(users.user, tab.conversation)
    assert not SharedExchange.objects.exists() and not Message.objects.exists()


def test_a_shared_fragment_stays_as_shared_and_goes_on_as_a_branch(tab, reply, mock):
    Message.objects.filter(pk=reply).update(status="stopped", reasoning="Hm.")
    tab.request("rate", message=reply, liked=True)
    mock.set_script(text=" and more")
    longer = Message.objects.get(pk=tab.finish("continue", message=reply))
    assert (longer.text, longer.reasoning, longer.shared) == ("d and more", "Hm.", "")
    assert SharedExchange.objects.get().record.responses[0].message == Message.objects.get(shared="liked").message


def test_a_better_answer_is_a_branch_and_a_preference(tab, reply):
    Message.objects.filter(pk=reply).update(status="length")
    assert "same answer" in tab.try_request("rewrite", message=reply, text="d ")["error"]
    key = uuid.uuid4().hex
    better = tab.finish("rewrite", message=reply, text="Better.", key=key)
    assert tab.finish("rewrite", message=reply, text="Better.", key=key) == better
    shared = SharedExchange.objects.get(kind="rewritten")
    assert shared.record.responses == [Response("Better."), Response("d", 1, complete=False, model="mock")]


@pytest.mark.parametrize("share", [True, False])
def test_picking_a_draft(tab, reply, mock, share):
    Conversation.objects.update(settings={"seed": 10, "greedy": True})
    mock.set_script(text=lambda body: f"draft {body['seed']} at {body.get('temperature', 'its own')}")
    last = tab.finish("regenerate", message=reply, compare=True)
    assert "Keep one of the drafts" in tab.try_request("send", text="Go on.", after=last)["error"]
    assert tab.finish("pick", message=last - 1, share=share) == last - 1
    shared = [[(r.text, r.rank) for r in exchange.record.responses] for exchange in SharedExchange.objects.all()]
    assert shared == [[(f"draft {seed} at its own", rank) for seed, rank in ((11, 0), (10, 1), (12, 1))]] * share


def test_a_rubric_keeps_the_best_draft(tab, mock, users):
    save_rubric("polite", parse_rubric("criteria: [{name: thanks, contains: thank}]"))
    chat_settings = {"reward_model": "rubric polite", "best_of": 3, "seed": 0}
    tab.conversation = create_chat(users.user, settings=chat_settings)[0].pk
    mock.set_script(text=lambda body: ["No.", "Thank you.", "Fine."][body["seed"]])
    tab.request("send", text="Say it.")
    assert tab.receive() == {"changed": True}
    best = Message.objects.get(pk=Conversation.objects.get().leaf)
    assert (best.text, best.score) == ("Thank you.", 1)


def test_a_reward_model_keeps_the_best_draft(tab, mock, users, tiny_model, tmp_path, settings):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, set_seed

    set_seed(0)
    AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=1).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(tiny_model).save_pretrained(tmp_path)
    judge = register("judge", "reward", location=str(tmp_path), dtype="float32", published=True)
    tab.conversation = create_chat(users.user, settings={"reward_model": "judge", "best_of": 4, "seed": 0})[0].pk
    texts = ["The cat sat.", "A dog ran off", "Nothing at all here", "Yes"]
    mock.set_script(text=lambda body: texts[body["seed"]])

    with serve_app(create_app(settings.ENGINE_SECRET, 2**32)) as url:
        settings.ENGINE_URLS = [url]
        tab.request("send", text="Say it.")
        assert tab.receive() == {"changed": True}
        items = [Continuation(context=[{"role": "user", "content": "Say it."}], text=text) for text in texts]
        scores = Client([url], settings.ENGINE_SECRET).query(RewardRequest(model=judge.to_spec(), items=items))
    best = Message.objects.get(pk=Conversation.objects.get().leaf)
    assert (best.text, best.score, best.comparing) == (texts[scores.index(max(scores))], max(scores), False)
    assert not SharedExchange.objects.exists()

    tab.request("send", text="Again.", after=best.pk)  # with the engine gone, the person chooses
    wait_until(lambda: "judge could not score the drafts" in tab.request("view")["parts"][-1][1])
