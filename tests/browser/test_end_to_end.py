"""From an empty home to a chat with a tuned model, in a browser, against the three real processes."""

import json
import math

from playwright.sync_api import expect

from tests.support.pages import assert_accessible
from tests.support.site import Site

SLOW = {"timeout": 400_000}


def send_chat(page, model, text):
    page.get_by_label("Model", exact=True).select_option(model)
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    reply = page.locator("article.assistant")
    expect(reply.get_by_title("Regenerate")).to_be_visible(**SLOW)
    expect(reply).to_contain_text(model)
    expect(reply.locator(".notice.error")).to_have_count(0)
    assert int(reply.locator("footer").get_attribute("data-tokens")) > 0


def test_chat_rank_tune_and_chat_with_the_result(open_page, tiny_model, tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    with Site(tmp_path / "home", **offline).serve(starter=True) as site:
        page = open_page(None, site.read_first_admin_link(), site=site)
        page.get_by_label("Name").fill("admin")
        page.get_by_label("Password").fill("a long enough phrase")
        page.get_by_role("button", name="Create account").click()
        expect(page.get_by_role("heading", name="The loop")).to_be_visible()
        assert_accessible(page)

        page.get_by_role("link", name="Models", exact=True).click()
        expect(page.get_by_role("row", name="smollm2-360m")).to_contain_text("cannot be reached")
        page.get_by_role("link", name="Add a model").click()
        page.get_by_label("Source").fill(str(tiny_model))
        page.get_by_label("Name", exact=True).fill("tiny")
        page.get_by_role("button", name="Add model").click()
        expect(page.locator("#models")).not_to_have_attribute("hx-get", "/models/", **SLOW)

        for model in "python-docs-3gram", "tiny":
            page.goto("/chat/")
            send_chat(page, model, "The value of")

        page.goto("/projects/new/")
        page.get_by_label("Name", exact=True).fill("first")
        page.get_by_label("Paste").check()
        page.get_by_label("Your prompts").fill("\n".join(f"Question {number}?" for number in range(5)))
        page.get_by_label("python-docs-3gram").uncheck()
        page.get_by_label("tiny").check()
        page.get_by_label("Responses per prompt").fill("3")
        page.get_by_label("Max new tokens").fill("12")
        page.get_by_role("button", name="Create project").click()
        project = page.url
        expect(page.locator("#dashboard .badge.good")).to_have_text("done", **SLOW)
        page.goto(project.replace("projects", "annotate"))
        expected = 0
        for number in range(5):
            expect(page.get_by_text(f"Question {number}?").first).to_be_visible()
            response_count = page.locator(
                ".response"
            ).count()  # A random model may write an empty response, which is dropped.
            expected += math.comb(response_count, 2)
            for key in *"23"[: response_count - 1], "Enter":
                page.keyboard.press(key)
        expect(page.get_by_role("heading", name="All done")).to_be_visible()

        page.goto(f"{project}freeze/")
        page.get_by_label("Dataset name").fill("ranked")
        page.get_by_role("button", name="Freeze").click()
        with page.expect_download(**SLOW) as download:
            page.get_by_role("button", name="Download").click(**SLOW)
        pairs = [json.loads(line) for line in download.value.path().read_bytes().splitlines()]
        assert len(pairs) == expected and {"prompt", "chosen", "rejected"} <= set(pairs[0])

        page.get_by_text("Other ways to train on it").click()
        page.get_by_role("link", name="DPO", exact=True).click()
        page.get_by_label("Start from").select_option("tiny")
        page.get_by_label("Name of the new model").fill("tuned")
        page.get_by_role("button", name="Start training").click()
        expect(page.locator("#job")).to_have_attribute("data-status", "done", **SLOW)
        expect(page.locator("#job figure svg").first).to_be_visible()
        page.get_by_role("link", name="Chat with it").click()
        expect(page.get_by_label("Model", exact=True)).to_have_value("tuned")
        send_chat(page, "tuned", "Hello")
        assert {"name": "tuned", "parent": "tiny"}.items() <= site.run_command("model", "list")[-1].items()
