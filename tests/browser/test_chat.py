import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.mock_endpoint import MockEndpoint
from tests.support.pages import PHONE, assert_accessible
from tests.support.servers import wait_until

MODELS = ("chat-echo", "chat-other")
RICH = r"""First **words** stay, with $x^2$ and <img src=x onerror=alert(1)>.

![pixel](https://example.invalid/pixel.png)

```python
def twice(x):  # a comment that is far too long to fit on the screen of a small telephone
    return "two", 2 * x
```

| a | b |
|---|--:|
| 1 | 2 |

1. one
2. two
   - inner
3. three

The end."""


@pytest.fixture(scope="module")
def server(site):
    with MockEndpoint() as mock:
        site.run_python(
            f"from webapp.catalog.actions import register\nfor name in {MODELS}:\n"
            f" register(name, 'endpoint', location={mock.url!r}, remote_name=name, published=True,"
            " info={'chat_template': True, 'context_length': 1000})"
        )
        yield mock
    site.run_python(
        f"from webapp.catalog.models import LanguageModel as M; M.objects.filter(name__in={MODELS}).delete()"
    )


@pytest.fixture
def mock(server):
    server.proceed.clear()
    server.cancelled = 0
    for name in MODELS:
        server.set_script(name, text=lambda body: f"{body['model']} heard {body['messages'][-1]['content']}")
    return server


@pytest.fixture
def page(open_page, mock):
    return open_page("user", "/chat/?model=chat-echo")


def locate_composer(page):
    return page.get_by_label("Message", exact=True)


def locate_reply(page):
    return page.locator("article.assistant").last


def wait_for_reply(page, text):
    expect(page.locator("article.assistant:not(.writing) .markdown").last).to_contain_text(text)
    expect(page.get_by_title("Send")).to_be_visible()


def send(page, text):
    locate_composer(page).fill(text)
    locate_composer(page).press("Enter")


def click_button(scope, name):
    scope.get_by_role("button", name=name, exact=True).last.click()


def test_streaming_keeps_the_selection_and_ends_as_a_fresh_page_would(page, mock, open_page):
    mock.set_script("chat-echo", text=re.findall(r"(?s).{1,5}", RICH), reasoning="Let me see.", rate=60, hold_after=26)
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    send(page, "Show me")
    expect(locate_reply(page).get_by_role("link", name="pixel")).to_be_visible()
    locate_reply(page).locator("strong").evaluate("words => getSelection().selectAllChildren(words)")
    mock.proceed.set()
    wait_for_reply(page, "The end.")
    assert page.evaluate("String(getSelection())") == "words"
    assert not [url for url in fetched if "example.invalid" in url]
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    expect(locate_reply(page).locator("math msup")).to_be_visible()
    expect(locate_reply(page)).to_contain_text(re.compile(r"chat-echo · \d+ tokens/s"))
    expect(page.locator("#context")).to_contain_text("/ 1,000 tokens")

    page.evaluate("Object.defineProperty(navigator, 'clipboard', {value: undefined})")  # as over plain HTTP
    click_button(locate_reply(page).locator(".code"), "Copy")
    locate_composer(page).press("Control+v")
    expect(locate_composer(page)).to_have_value(RICH.split("```python\n")[1].split("\n```")[0])
    assert_accessible(page)

    phone = open_page("user", page.url, color_scheme="dark", **PHONE)
    assert locate_reply(phone).locator(".markdown").inner_html() == locate_reply(page).locator(".markdown").inner_html()
    assert_accessible(phone)
    assert phone.locator("#scroller").evaluate("e => e.scrollWidth <= e.clientWidth")


def test_a_reply_survives_a_reload_a_second_tab_and_a_lost_connection(page, mock):
    mock.set_script("chat-echo", text="one two three four", hold_after=2)
    send(page, "Count")
    expect(locate_reply(page)).to_have_text("one two")
    locate_composer(page).fill("half a thought")
    page.reload()
    expect(locate_composer(page)).to_have_value("half a thought")
    second = page.context.new_page()
    second.goto(page.url)
    expect(locate_reply(second)).to_have_text("one two")
    click_button(second, "Stop")
    expect(locate_reply(page)).to_contain_text("Stopped.")
    wait_until(lambda: mock.cancelled == 1)

    mock.set_script("chat-echo", text=" three four", hold_after=1)
    click_button(page, "Continue")
    expect(locate_reply(page)).to_have_text("one two three")
    page.context.set_offline(True)
    expect(page.get_by_text("Reconnecting")).to_be_visible()
    mock.proceed.set()
    page.context.set_offline(False)
    for tab in page, second:
        wait_for_reply(tab, "one two three four")


def test_a_message_whose_answer_was_lost_is_saved_once(open_page, mock):
    page, dropped = open_page("user", "/chat/transfer/"), []

    def relay(socket):
        server = socket.connect_to_server()
        server.on_message(lambda frame: socket.send(frame) if dropped else dropped.append(socket.close()))

    page.route_web_socket("**/chat/socket/", relay)
    page.goto("/chat/?model=chat-echo")
    request_count = len(mock.requests)
    send(page, "Only once")
    wait_for_reply(page, "heard Only once")
    assert dropped and len(mock.requests) == request_count + 1


def test_scrolling_follows_only_from_the_bottom_and_a_slow_model_is_not_a_lost_connection(open_page, mock):
    page, sockets = open_page("user", "/chat/transfer/"), []
    page.on("websocket", lambda socket: sockets.append(socket))
    page.clock.install()
    page.goto("/chat/?model=chat-echo")
    mock.set_script("chat-echo", text=[f"line{number}\n\n" for number in range(90)], hold_after=60)
    send(page, "Many lines")
    expect(page.locator("#thread").get_by_text("line59")).to_be_in_viewport()
    for _ in range(3):
        with sockets[0].expect_event("framereceived"):
            page.clock.fast_forward(10_000)
    page.locator("#scroller").evaluate("e => e.scrollTop = 0")
    mock.proceed.set()
    wait_for_reply(page, "line89")
    expect(page.locator("#thread").get_by_text("line0")).to_be_in_viewport()
    click_button(page, "Go to the newest message")
    expect(page.locator("#thread").get_by_text("line89")).to_be_in_viewport()
    assert len(sockets) == 1


def test_keys_branches_and_sharing(page, mock):
    locate_composer(page).fill("にほん")
    for composing in {"isComposing": True}, {"keyCode": 229}:
        locate_composer(page).dispatch_event("keydown", {"key": "Enter", **composing})
    locate_composer(page).press("Shift+Enter")
    expect(locate_composer(page)).to_have_value("にほん\n")
    send(page, "first")
    wait_for_reply(page, "heard first")

    locate_composer(page).press("ArrowUp")
    page.get_by_label("Edit the text").fill("second")
    page.keyboard.press("Enter")
    wait_for_reply(page, "heard second")
    click_button(page, "Previous branch")
    wait_for_reply(page, "heard first")
    click_button(page, "More")
    click_button(page, "chat-other")
    wait_for_reply(page, "chat-other heard first")

    click_button(page, "Good answer: share this exchange")
    expect(page.get_by_role("dialog")).to_contain_text("this chat and its system prompt will be shared")
    click_button(page, "Share")
    click_button(page, "Withdraw")
    expect(locate_reply(page)).not_to_contain_text("Shared")

    click_button(page, "More")
    click_button(page, "Write a better answer")
    page.get_by_label("Edit the text").fill("My own")
    click_button(page, "Save and share")
    expect(locate_reply(page)).to_contain_text("Written by you · Shared")

    mock.set_script("chat-other", text="one two", hold_after=1)
    click_button(page, "More")
    click_button(page, "Pick the best of three drafts")
    expect(page.locator(".drafts .markdown")).to_have_text(["one"] * 3)
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Keep and share")).to_have_count(3)
    assert_accessible(page)
    click_button(page, "Keep")
    expect(locate_reply(page)).to_contain_text("6 / 6")


def test_what_is_typed_offline_survives_a_reload(open_page, mock):
    page, online = open_page("user", "/chat/transfer/"), [True]
    # Chromium's offline mode lets new sockets through.
    page.route_web_socket("**/chat/socket/", lambda socket: socket.connect_to_server() if online else socket.close())
    page.goto("/chat/?model=chat-echo")
    send(page, "first")
    wait_for_reply(page, "heard first")
    click_button(page, "More")
    click_button(page, "Write a better answer")
    page.get_by_label("Edit the text").fill("Half of a better one")
    online.clear()
    page.context.set_offline(True)
    expect(page.get_by_text("Reconnecting")).to_be_visible()
    send(page, "unsent")
    locate_composer(page).fill("typed behind it")
    url = page.url
    page.goto("about:blank")
    online.append(True)
    page.context.set_offline(False)
    page.goto(url)
    expect(locate_composer(page)).to_have_value("unsent\ntyped behind it")
    expect(page.get_by_label("Edit the text")).to_have_value("Half of a better one")
    click_button(page.locator(".editor"), "Cancel")
    page.reload()
    wait_for_reply(page, "heard first")
    expect(page.get_by_label("Edit the text")).to_have_count(0)


def test_second_clicks_and_second_thoughts(page, mock):
    send(page, "first")
    wait_for_reply(page, "heard first")
    send(page, "second")
    wait_for_reply(page, "heard second")
    for thumb in page.get_by_title("Good answer").all():
        thumb.click()
        expect(page.get_by_label("Comment")).to_have_value("")
        page.get_by_label("Comment").fill("About this one")
        click_button(page.get_by_role("dialog"), "Cancel")

    mock.set_script("chat-echo", text="one two", hold_after=1)
    locate_reply(page).get_by_title("Regenerate").evaluate("button => { button.click(); button.click(); }")
    expect(locate_reply(page)).to_contain_text(re.compile(r"one\s*2 / 2"))
    mock.set_script("chat-echo", text="Another")
    page.get_by_title("Regenerate").first.click()
    wait_for_reply(page, "Another")
    click_button(page, "Stop")
    expect(page.get_by_title("Stop")).to_be_hidden()
    wait_until(lambda: mock.cancelled == 1)


def test_settings_and_the_list(page, mock):
    locate_composer(page).fill("Quokka facts")
    click_button(page, "Settings for this chat")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Length in tokens").fill("3")
    assert_accessible(page)
    click_button(page, "Save")
    page.wait_for_url(re.compile(r"/chat/\d+/"))
    locate_composer(page).press("Enter")
    expect(locate_reply(page)).to_contain_text("Truncated at the token limit.")
    assert mock.requests[-1]["messages"][0]["content"] == "Be brief."

    def choose(action):
        entry = page.locator("#chat-list .chat-entry", has_text="Quokka")
        entry.hover()
        click_button(entry, "Options for this chat")
        page.locator("#chat-menu").get_by_text(action, exact=True).click()

    choose("Rename")
    page.get_by_label("Title").fill("Quokka notes")
    page.keyboard.press("Enter")
    expect(page).to_have_title("Quokka notes · Whetstone")
    choose("Pin")
    expect(page.locator("#chat-list")).to_contain_text(re.compile(r"Pinned\s*Quokka notes"))
    with page.expect_download() as download:
        choose("Export as JSON")
    exported = download.value.path().read_bytes()
    assert json.loads(exported)[0]["title"] == "Quokka notes"
    choose("Delete")
    click_button(page.get_by_role("dialog"), "Delete")
    page.wait_for_url("**/chat/")
    expect(page.locator("#chat-list")).not_to_contain_text("Quokka")

    page.get_by_role("link", name="Import and export").click()
    page.locator("[type=file]").set_input_files({"name": "a.json", "mimeType": "application/json", "buffer": exported})
    click_button(page, "Import")
    expect(page.get_by_text("Imported 1 chat.")).to_be_visible()
    expect(page.locator("#chat-list")).to_contain_text("Quokka notes")
    page.keyboard.press("Control+k")
    page.keyboard.type("heard quok")
    expect(page.locator(".chat-found mark")).to_have_text("heard")
    assert_accessible(page)
    page.locator(".chat-found a").click()
    wait_for_reply(page, "heard Quokka")
    click_button(page.locator("#chat-title", has_text="Quokka notes"), "Options for this chat")
    expect(page.locator("#chat-menu").get_by_text("Unpin")).to_be_visible()


@pytest.mark.parametrize("kind", ["site_ngram", "site_llm"])
def test_the_engine_answers_and_a_token_starts_a_branch(open_page, site, request, kind):
    fields = {"model": request.getfixturevalue(kind), "greedy": "on", "max_tokens": 8}
    page = open_page(
        "user", site.create_http_client("user").post("/chat/settings/", data=fields).headers["HX-Redirect"]
    )
    expect(page.get_by_text("This model continues your text")).to_be_visible(visible=kind == "site_ngram")
    send(page, "The cat")
    click_button(page, "Token view")
    tokens = page.locator(".token-view [role=button]")
    expect(tokens.first).to_be_attached()
    assert "".join(tokens.all_text_contents()) == locate_reply(page).locator("footer").get_attribute("data-source")
    tokens.first.focus()
    page.keyboard.press("Enter")
    alternative = page.locator("#token-menu button:enabled").last
    start = alternative.locator("code").text_content().replace("·", " ").replace("↵", "\n").replace("⇥", "\t")
    assert_accessible(page)
    alternative.click()
    expect(locate_reply(page)).to_contain_text("2 / 2")
    expect(locate_reply(page).locator("footer")).to_have_attribute("data-source", re.compile("^" + re.escape(start)))


def test_send_waits_for_the_script_and_keeps_what_was_typed_before_it(page):
    pending_routes = []
    page.route("**/chat/chat*.js", lambda route: pending_routes.append(route))
    page.reload(wait_until="commit")
    locate_composer(page).fill("early")
    expect(page.get_by_title("Send")).to_be_disabled()
    while not pending_routes:
        page.wait_for_timeout(20)
    pending_routes[0].continue_()
    page.get_by_title("Send").click()
    wait_for_reply(page, "chat-echo heard early")
