import json

from playwright.sync_api import expect

from tests.support.datasets import write
from tests.support.pages import PHONE, assert_accessible


def test_an_admin_maps_imports_searches_and_downloads_a_table(open_page, tmp_path):
    rows = "".join(f"Frage {number};Antwort {number}\n" for number in range(60))
    page = open_page("admin", "/datasets/import/")
    page.get_by_label("File").set_input_files(write(tmp_path / "browsed.csv", f"frage;antwort\n{rows}Leer;\n"))
    page.get_by_role("button", name="Preview").click()
    expect(page.get_by_role("button", name="Import")).to_be_disabled()
    page.get_by_label("Prompt", exact=True).select_option("frage")
    expect(page.get_by_text("The file gives 61 records")).to_be_visible()
    page.get_by_label("Response", exact=True).select_option("antwort")
    expect(page.get_by_text("60 records, and 1 row is skipped")).to_be_visible()
    assert_accessible(page)
    page.get_by_role("button", name="Import").click()
    page.get_by_role("link", name="Open the dataset").click()

    expect(page.get_by_role("img", name="Prompt lengths")).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    lines = download.value.path().read_text().splitlines()
    assert [json.loads(line)["messages"][1]["content"] for line in lines] == [f"Antwort {n}" for n in range(60)]

    page = open_page("admin", page.url + "records/", **PHONE)
    expect(page.get_by_role("article")).to_have_count(20)
    page.get_by_text("Looked at 20 of 60").evaluate("more => more.scrollIntoView()")
    expect(page.get_by_text("Antwort 39")).to_be_attached()
    page.get_by_role("searchbox").fill("antwort 57")
    page.keyboard.press("Enter")
    expect(page.get_by_role("article")).to_have_count(1)
    assert_accessible(page)


def test_an_admin_follows_a_versions_advice(site, open_page, tmp_path):
    rows = [("Mail?", "ann@example.org", "help"), ("2+2?", "4", "sums"), ("2+2?", "4", "sums"), ("3+3?", "6", "sums")]
    table = "\n".join(map(",".join, [("prompt", "response", "category"), *rows]))
    site.run_command("dataset", "import", "advised", write(tmp_path / "advised.csv", table))
    page = open_page("admin", "/datasets/", **PHONE)
    page.get_by_role("link", name="advised").click()
    page.get_by_role("link", name="Drop duplicates").click()
    expect(page.get_by_text("3 of 4 records stay")).to_be_visible()
    page.get_by_label("Keep only").fill("category == sums")
    expect(page.get_by_role("alert")).to_contain_text("Put a text between quotation marks")
    page.get_by_label("Keep only").fill('category == "sums"')
    expect(page.get_by_text("2 of 4 records stay")).to_be_visible()
    assert_accessible(page)
    page.get_by_role("button", name="Make a new version").click()
    expect(page.get_by_role("heading", name="advised@2")).to_be_visible()
    expect(page.get_by_text("Exact duplicates (1 dropped)")).to_be_visible()
