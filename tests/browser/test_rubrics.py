import json

from playwright.sync_api import expect

from tests.support.pages import PHONE, assert_accessible
from tests.support.rubrics import make_question_script, make_rankings


def test_an_admin_writes_tries_measures_and_corrects_a_rubric(site, open_page, mock_endpoint, tmp_path):
    mock_endpoint.set_script(
        "rubric-judge", text=make_question_script(lambda _, case: "refund" in case.get("Reply", ""))
    )
    site.run_command("model", "add", "rubric-judge", mock_endpoint.url, "--remote-name", "rubric-judge")
    rankings = [*make_rankings(5, str, lambda text: f"{text} refund"), *make_rankings(1, lambda _: "No refund", seed=1)]
    rows = [{"prompt": r.prompt, "chosen": r.responses[0].text, "rejected": r.responses[1].text} for r in rankings]
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    site.run_command("dataset", "import", "refund-pairs", tmp_path / "pairs.json")

    page = open_page("admin", "/rubrics/new/")
    page.locator("#id_name").fill("house-rules")
    page.locator("#id_judge").select_option("rubric-judge")
    page.get_by_label("Passes when").select_option("question:no")
    page.get_by_label("Question or value").fill("Does the reply promise a refund?")
    for _ in range(2):
        page.get_by_role("button", name="Add a criterion").click()
    page.get_by_role("button", name="Remove").last.click()
    page.get_by_label("Passes when").last.select_option("max_words")
    page.get_by_label("Question or value").last.fill("40")
    for reply, result in ("A refund is coming.", "0 of 1"), ("Let me look.", "1 of 1"):
        page.get_by_label("And a reply").fill(reply)
        page.get_by_role("button", name="Score these replies").click()
        expect(page.get_by_text(result)).to_be_visible()
    assert_accessible(page)
    page.get_by_role("button", name="Save").click()

    page.get_by_role("link", name="Measure agreement").click()
    page.get_by_label("Rankings", exact=True).select_option("refund-pairs@1")
    page.get_by_role("button", name="Measure").click()
    page.get_by_role("link", name="Review disagreements").click(timeout=120_000)
    page = open_page("admin", page.url.removeprefix(site.url), color_scheme="dark", **PHONE)
    page.locator("#pair-0").get_by_role("button", name="No").first.click()
    expect(page.locator("#pair-0").get_by_text("Corrected")).to_be_visible()
    assert_accessible(page)
