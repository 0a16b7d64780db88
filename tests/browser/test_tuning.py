"""A run through the real processes: from the form, past a SIGKILL, to its held-out scores."""

import json
import time

from playwright.sync_api import expect

from tests.support.pages import assert_accessible
from tests.support.servers import wait_until
from tests.support.tuning import make_sentences


def test_a_run_shows_its_curve_and_survives_a_kill(site, site_llm, open_page, tmp_path):
    rows = [
        {"prompt": prompt, "chosen": f"{answer}!", "rejected": f"{answer}."} for prompt, answer in make_sentences(24)
    ]
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    site.run_command("dataset", "import", "exclaiming", tmp_path / "pairs.json")

    page = open_page("admin", "/tuning/")
    page.get_by_role("link", name="DPO Move a model").click()
    page.get_by_label("Start from").select_option(site_llm)
    page.get_by_role("checkbox", name="exclaiming@1").check()
    page.get_by_label("Name of the new model").fill("exclaimer")
    page.locator("#train summary", has_text="Hyperparameters").click()
    page.get_by_label("Epochs").fill("40")
    page.get_by_label("Batch size").fill("8")
    expect(page.locator("#estimate")).to_contain_text("about 120")
    assert_accessible(page)
    with page.expect_navigation():
        page.get_by_role("button", name="Start training").click()
    number = page.url.split("/")[-2]

    # Its process runs in short spurts until it has reported a step, so that it cannot finish first.
    worker, line = site.find_process("worker"), f"webapp.jobs.process {number} "
    [process] = wait_until(lambda: [child for child in worker.children() if line in " ".join(child.cmdline())])
    with site.create_http_client("admin") as admin:
        while "Tokens a second" not in admin.get(page.url).text:
            process.resume()
            time.sleep(0.2)
            process.suspend()
    expect(page.locator("#job svg").first).to_be_visible()
    process.kill()

    expect(page.locator("#job")).to_have_attribute("data-status", "done", timeout=300_000)
    expect(page.locator("#job")).to_contain_text("attempt 2")
    expect(page.locator("#held-out")).to_contain_text("50.0% → 100.0%")
    assert_accessible(page)
    assert len(site.run_command("job", "show", number)["losses"]) == 120
