import re
from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from tests.support.chat import create_chat
from webapp.catalog import actions as catalog
from webapp.catalog.models import LanguageModel
from webapp.chat import actions
from webapp.chat.models import Conversation, Message
from webapp.jobs.models import Job


@pytest.fixture
def browser(users, signed_in):
    return signed_in(users.user)


def get_selected_model(response):
    return re.search(r'<option value="([^"]*)"[^>]* selected', response.text)[1]


def test_the_picker(browser):
    assert "no model to chat with" in browser.get("/chat/").text
    catalog.register("words", "ngram", published=True)
    catalog.make_default(catalog.register("main", "causal", info={"chat_template": True}))
    catalog.register("unpublished", "causal")
    catalog.register("judge", "reward", published=True)
    job = Job.objects.create(status="failed", error="There is no network.")
    LanguageModel.objects.create(name="absent", kind="causal", published=True, job=job)

    page = browser.get("/chat/")
    assert re.findall(r'<option value="(\w+)"', page.text) == ["absent", "main", "words"]
    assert re.findall(r'value="(\w+)"[^>]*data-continues(?! disabled)', page.text) == ["words"]
    assert "disabled>absent: There is no network." in page.text
    assert (get_selected_model(page), get_selected_model(browser.get("/chat/?model=words"))) == ("main", "words")
    assert "unpublished is not available, so main will answer" in browser.get("/chat/?model=unpublished").text


def test_another_persons_chat_does_not_exist(users, signed_in):
    conversation, _ = create_chat(users.user, "secret", "reply", title="secret")
    base = conversation.get_absolute_url()
    for user in users.other, users.admin:
        browser = signed_in(user)
        for path in "", "settings/", "export.json", "export.md":
            assert browser.get(base + path).status_code == 404
        for path in "settings/", "rename/", "pin/", "delete/":
            assert browser.post(base + path, {"title": "x"}).status_code == 404
        assert "secret" not in browser.get("/chat/").text + browser.get("/chat/export.json").getvalue().decode()


def test_what_people_type_stays_text(browser, users):
    text = '"><img src=x hx-get="/">'
    conversation, _ = create_chat(users.user, text, text, title=text, system_prompt=text)
    Message.objects.update(error=text, model_name=text)
    for path in f"{conversation.pk}/", f"{conversation.pk}/settings/", "list/?q=img", f"?model={text}":
        assert "<img src=x" not in browser.get(f"/chat/{path}").text


def test_the_list_is_paged_under_headings(browser, users):
    for number in range(45):
        create_chat(users.user, title=f"t{number}", updated=timezone.now() - timedelta(days=number * 40))
    oldest = Conversation.objects.get(title="t44").get_absolute_url()
    browser.post(f"{oldest}pin/", {"pinned": "true"})
    assert browser.post(f"{oldest}rename/", {"title": " Kept\n\0near "}).json() == {"title": "Kept near"}
    assert browser.post(f"{oldest}rename/", {"title": " "}).status_code == 400
    pages = browser.get("/chat/list/").text + browser.get("/chat/list/?start=40").text
    page_text = re.findall(r'(?:<h2>|dir="auto">)([^<]+)', pages)
    assert page_text == ["Pinned", "Kept near", "Today", "t0", "Earlier", *(f"t{number}" for number in range(1, 44))]


def test_queries_do_not_grow_with_the_chats(browser, users):
    def count_queries(length):
        conversation, _ = create_chat(users.user, *["word"] * length, title="word")
        with CaptureQueriesContext(connection) as captured:
            page = browser.get(conversation.get_absolute_url())
            browser.get("/chat/list/?q=word")
        assert page.text.count("<article") == min(length, 30)
        return len(captured)

    assert count_queries(2) == count_queries(4) == count_queries(100)


def test_settings(browser):
    catalog.register("judge", "reward", published=True)
    fields = {"system_prompt": "a\r\nb", "temperature": "0", "seed": "0", "stop": "\\n\\n\r\n User:", "best_of": "4"}
    url = browser.post("/chat/settings/", fields | {"model": "main"})["HX-Redirect"] + "settings/"
    saved = Conversation.objects.get()
    assert (saved.system_prompt, saved.model_name) == ("a\nb", "main")
    assert saved.settings == {"temperature": 0, "seed": 0, "stop": ["\n\n", " User:"]}
    assert "\\n\\n\n User:</textarea>" in browser.get(url).text

    for wrong in {"temperature": "nan"}, {"top_p": "0"}, {"stop": "a\n" * 9}, {"reward_model": "other"}:
        assert "errorlist" in browser.post(url, wrong).text
    assert Conversation.objects.get().settings == saved.settings
    browser.post(url, {"reward_model": "judge", "best_of": "2"})
    assert Conversation.objects.get().settings == {"reward_model": "judge", "best_of": 2}


def test_a_deep_chat_is_deleted_whole(users):
    conversation, _ = create_chat(users.user, *["word"] * 1200)
    actions.delete(users.user, conversation.pk)
    connection.check_constraints()
    assert not Message.objects.exists()
