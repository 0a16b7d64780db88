import pytest
from playwright.sync_api import expect

from tests.support import benchmarks
from tests.support.mock_endpoint import get_last_text
from tests.support.pages import PHONE, assert_accessible


def test_an_admin_runs_a_benchmark_on_two_models_and_tests_the_difference(
    site, site_llm, site_ngram, open_page, tmp_path
):
    directory = benchmarks.write_mmlu(tmp_path)
    page = open_page("admin", "/benchmarks/new/")
    for name in site_llm, site_ngram:
        page.get_by_label(name, exact=True).check()
    page.get_by_label("Task", exact=True).select_option("mmlu")
    expect(page.locator("#id_judge")).to_be_hidden()
    page.get_by_label("Files").set_input_files(sorted(directory.glob("*/*.csv")))
    page.get_by_text("Advanced options").click()
    page.get_by_label("Few-shot examples").fill("1")
    assert_accessible(page)
    page.get_by_role("button", name="Start").click()
    expect(page.locator("#job")).to_have_attribute("data-status", "done", timeout=300_000)

    page.get_by_role("link", name="MMLU", exact=True).first.click()
    expect(page.get_by_text("4 files, 5 items, 1-shot").first).to_be_visible()
    expect(page.get_by_role("img", name="How often each choice was picked")).to_be_visible()
    assert_accessible(page)
    page.get_by_role("button", name="Run it with the question hidden").click()
    expect(page.locator("#job")).to_have_attribute("data-status", "done", timeout=300_000)
    page.get_by_role("link", name="MMLU", exact=True).click()
    page.get_by_role("link", name="with the question").click()
    expect(page.get_by_text("from the choices alone")).to_be_visible()

    page = open_page("admin", "/benchmarks/", color_scheme="dark", **PHONE)
    assert_accessible(page)
    page.get_by_role("row").filter(has_text="4 files").filter(has_not_text="choices only").get_by_text("MMLU").click()
    page.get_by_role("button", name="Test the difference").click()
    expect(page.get_by_text("Too few items to tell")).to_be_visible()
    assert_accessible(page)


def test_the_command_waits_for_a_worker_and_prints_likelihoods(site, site_llm, tmp_path):
    path = benchmarks.write_jsonl(tmp_path / "dev_rand_split.jsonl", [benchmarks.COMMONSENSE])
    result = site.run_command("eval", site_llm, "commonsense_qa", "--data", path, "--chat-template")
    (item,) = result["items"]
    assert (len(item["loglikelihoods"]), item["expected"], result["chance"]) == (5, "B", pytest.approx(0.2))
    assert result["interval"][0] <= result["score"] <= result["interval"][1]


def test_an_admin_scores_a_test_set_against_a_baseline_and_reads_the_failures(site, open_page, mock_endpoint, tmp_path):
    queues = ["billing", "shipping", "returns"]
    rows = [[f"Ticket {number}", queues[number % 3], ["free", "pro"][number % 2]] for number in range(30)]
    path = benchmarks.write_table(tmp_path / "tickets.csv", [["text", "label", "plan"], *rows])
    site.run_command("dataset", "import", "tickets", path, "--template", "classification", "--test-set")
    answers = {text: label for text, label, _ in rows}
    mock_endpoint.set_script("hosted-router", text=lambda body: answers.get(get_last_text(body), "Hello"))
    mock_endpoint.set_script("small-router", text="billing")
    for name in "hosted-router", "small-router":
        fields = f"location={mock_endpoint.url!r}, remote_name={name!r}"
        site.run_python(f"from webapp.catalog.actions import register; register({name!r}, 'endpoint', {fields})")

    page = open_page("admin", "/datasets/")
    page.get_by_role("link", name="tickets", exact=True).click()
    page.get_by_role("link", name="Score models on it").click()
    page.get_by_label("small-router", exact=True).check()
    page.get_by_label("Baseline").select_option("hosted-router")
    page.get_by_label("Non-inferiority margin").fill("0.02")
    page.get_by_role("button", name="Start").click()
    expect(page.locator("#job")).to_have_attribute("data-status", "done", timeout=300_000)
    page.get_by_role("link", name="Rubric pass rate", exact=True).last.click()
    expect(page.get_by_text("Worse: pass rate")).to_be_visible()
    expect(page.locator("#confusion td.incorrect")).to_have_text(["10", "10"])
    assert_accessible(page)
    dark = open_page("admin", page.url, color_scheme="dark", **PHONE)
    assert_accessible(dark)
