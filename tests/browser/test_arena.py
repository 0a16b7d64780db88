import json
import re
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.support.mock_endpoint import MockEndpoint
from tests.support.pages import PHONE, assert_accessible
from tests.support.servers import wait_until

ELDER, YOUNGER = "arena-elder", "arena-younger"
ELDER_TEXT = "Hone the edge **gently** on a wet stone, " * 4 + "and then strop it."
YOUNGER_TEXT = "Use a coarse stone first.\n\n- <b>Count</b> your strokes\n- Turn the blade\n\nFinish on leather."


@pytest.fixture(scope="module")
def arena(site):
    """A match between two unpublished models, which are archived afterwards so that no other test meets them."""
    with MockEndpoint(key="arena-secret-key") as mock:
        model, match = site.run_python(f"""
from webapp.catalog.actions import register
from webapp.arena.actions import matches
fields = dict(location={mock.url!r}, api_key={mock.key!r})
elder = register({ELDER!r}, "endpoint", remote_name="one", **fields)
younger = register({YOUNGER!r}, "endpoint", parent=elder, remote_name="two", **fields)
print(younger.get_absolute_url(), matches.start_match(younger).get_absolute_url())
""").split()
        yield SimpleNamespace(mock=mock, model=model, match=match)
        site.run_python(f"""
from webapp.catalog.models import LanguageModel
LanguageModel.objects.filter(name__in={[ELDER, YOUNGER]}).update(archived=True)
""")


@pytest.fixture
def mock(arena):
    arena.mock.proceed.clear()
    arena.mock.set_script("one", text=list(ELDER_TEXT))
    arena.mock.set_script("two", text=YOUNGER_TEXT, reasoning="A telling thought.")
    return arena.mock


def send_prompt(page, text):
    page.get_by_label("Message to both models").fill(text)
    page.keyboard.press("Enter")


def capture_traffic(page):
    """Collects every frame on the sockets that the page opens from now on."""
    payloads = []
    page.on("websocket", lambda socket: socket.on("framereceived", lambda frame: payloads.append(frame)))
    return payloads


def test_a_blind_battle_from_the_first_message_to_the_leaderboard(open_page, arena, mock):
    mock.scripts["one"].hold_after = 40
    page = open_page("user", arena.match)
    payloads = capture_traffic(page)
    expect(page.get_by_text("Your vote shares this conversation, earlier turns included")).to_be_visible()
    send_prompt(page, "How do I sharpen a knife?")
    answers = page.locator(".answer .markdown")
    expect(answers.filter(has_text="Use a coarse")).to_be_visible()
    page.reload()
    expect(answers.filter(has_text="Use a coarse")).not_to_contain_text("leather")  # it waits for the slower model
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    mock.proceed.set()
    expect(page.get_by_role("button", name="Tie")).to_be_visible()
    expect(answers.get_by_role("listitem").first).to_have_text("<b>Count</b> your strokes")

    send_prompt(page, "And scissors?")
    expect(answers.nth(3)).to_contain_text(re.compile("strop it|leather"))
    expect(page.locator("[name=turns]")).to_have_value("2")
    assert_accessible(page)
    assert any('"patches"' in payload for payload in payloads)
    assert not re.search(f"{ELDER}|{YOUNGER}|{mock.key}|{mock.url}|_tokens|telling", "".join(payloads) + page.content())
    endings = [
        json.loads(payload)["ending"] for payload in payloads if payload.startswith("{") and '"ending"' in payload
    ]
    assert all(ending == {"status": "done", "error": ""} for ending in endings)

    side = "A" if "coarse" in answers.first.inner_text() else "B"
    page.get_by_role("button", name=f"{side} is better").click()
    expect(page.locator(".answer.won h2").first).to_contain_text(YOUNGER)
    page.get_by_text("Reasoning", exact=True).first.click()
    expect(page.get_by_text("A telling thought.").first).to_be_visible()

    admin = open_page("admin", arena.model, color_scheme="dark")
    expect(admin.get_by_text(f"Win rate against {ELDER}").locator("..")).to_contain_text("100% 2% to 100%")
    admin.get_by_role("button", name="End the match").click()
    admin.get_by_role("button", name="Start a blind match").click()
    expect(admin.get_by_text(f"meets {ELDER} on sides")).to_be_visible()
    arena.match = admin.url
    assert_accessible(admin)
    admin.goto("/leaderboard/")
    expect(admin.locator(".standings").get_by_role("row").filter(has_text=YOUNGER)).to_contain_text("1096")
    assert_accessible(admin)


def test_a_failure_names_no_model_until_the_battle_is_given_up(open_page, arena, mock):
    mock.set_script("two", status=429, message=f"Slow down, {mock.key}.")
    page = open_page("user", arena.match)
    payloads = capture_traffic(page)
    send_prompt(page, "Keep this prompt")
    expect(page.get_by_text("There is nothing to vote on, because an answer failed.")).to_be_visible()
    assert not re.search(f"{ELDER}|{YOUNGER}|Slow down", "".join(payloads) + page.content())
    page.get_by_role("button", name="Show the names").click()
    expect(page.get_by_text(f"The server of {YOUNGER} is busy")).to_contain_text("Slow down, [key].")
    page.get_by_role("link", name="Ask the same again").click()
    expect(page.get_by_label("Message to both models")).to_have_value("Keep this prompt")


def test_stop_ends_both_models_and_keeps_their_text(open_page, arena, mock):
    mock.scripts["one"].hold_after, mock.scripts["two"].hold_after = 40, 8
    cancelled = mock.cancelled
    page = open_page("user", arena.match)
    send_prompt(page, "Go on for ever")
    expect(page.get_by_text("Use a coarse")).to_be_visible()
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_text("the answers were stopped")).to_be_visible()
    wait_until(lambda: mock.cancelled == cancelled + 2)
    page.reload()
    expect(page.get_by_text("Use a coarse")).to_be_visible()


def test_a_named_battle_on_a_phone(open_page, mock):
    page = open_page("admin", f"/arena/?mode=named&a={ELDER}&b={ELDER}", **PHONE)
    page.get_by_label("Message to both models").fill("Which stone?")
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_text("Choose two different models")).to_be_visible()
    page.get_by_label("Model B").select_option(YOUNGER)
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".answer").filter(has_text=YOUNGER)).to_contain_text("Finish on leather.")
    page.get_by_role("button", name="Both are bad").click()
    expect(page.get_by_text("You voted: Both are bad.")).to_be_visible()
    assert_accessible(page)
    page.locator("#verdict").get_by_role("link", name="Leaderboard").click()
    expect(page.locator(".standings").get_by_role("row").filter(has_text=ELDER)).to_contain_text("1000")
    assert_accessible(page)
