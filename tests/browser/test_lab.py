from playwright.sync_api import expect

from tests.support.ngrams import PROSE
from tests.support.pages import PHONE, assert_accessible
from tests.support.tiny_encoder import save_tiny_encoder


def test_train_a_model_then_type_in_the_lab(open_page):
    page = open_page("admin", "/lab/")
    page.get_by_role("link", name="Train an n-gram model").click()
    page.get_by_label("Name").fill("lab prose")
    page.get_by_label("Text files").set_input_files(
        {"name": "p.txt", "mimeType": "text/plain", "buffer": PROSE.encode() * 8}
    )
    uploads = []
    page.on("request", lambda request: request.method == "POST" and uploads.append(request))
    page.get_by_role("button", name="Train").click()
    expect(page.locator("[name=name]:invalid")).to_be_visible()
    assert not uploads
    page.get_by_label("Name").fill("lab-prose")
    page.get_by_role("button", name="Train").click()
    page.get_by_role("link", name="lab-prose", exact=True).click()
    page.get_by_role("link", name="Open in the lab").click()

    text = page.get_by_label("Text", exact=True)
    text.fill("😀 She told her conf")
    page.get_by_role("button", name="confidant", exact=True).click()
    expect(text).to_have_value("😀 She told her confidant ")
    page.get_by_role("button", name="a", exact=True).click()
    expect(text).to_have_value("😀 She told her confidant a ")
    text.fill("They took their dog to the park,")
    page.get_by_role("button", name="and", exact=True).click()
    expect(text).to_have_value("They took their dog to the park, and ")

    page.get_by_role("link", name="Spelling").click()
    expect(page.get_by_label("Model", exact=True)).to_have_value("lab-prose")
    text.fill("😀 Why is he so confidant?")
    page.locator("[data-take=confident][data-at='15']").click()
    expect(text).to_have_value("😀 Why is he so confident?")
    expect(page.get_by_text("finds nothing to correct")).to_be_visible()


def test_the_lab_on_a_phone_in_the_dark(open_page, site_ngram):
    page = open_page("user", f"/lab/probability/?model={site_ngram}", color_scheme="dark", **PHONE)
    page.get_by_label("Text", exact=True).fill("The cat sat on the zebra.")
    expect(page.locator(".lab-tokens .unknown")).to_have_count(1)
    expect(page.locator(".lab-tokens .unknown")).to_contain_text("zebra")
    assert_accessible(page)


def test_after_back_the_figures_are_those_of_the_text_in_the_box(open_page, site_ngram):
    page = open_page("user", f"/lab/probability/?model={site_ngram}")
    page.get_by_label("Text", exact=True).fill("A zebra.")
    expect(page.locator("#answer")).to_contain_text("zebra")
    page.get_by_role("link", name="Ranking").click()
    expect(page.get_by_role("textbox", name="Candidates")).to_be_visible()
    page.go_back()
    expect(page.get_by_label("Text", exact=True)).to_have_value("A zebra.")
    expect(page.locator("#answer")).to_contain_text("zebra")


def test_word_senses_are_plotted_for_each_layer(open_page, site, tmp_path):
    site.run_command("model", "add", "lab-bert", save_tiny_encoder(tmp_path))
    page = open_page("admin", "/lab/senses/?model=lab-bert", **PHONE)
    expect(page.locator(".lab-layers figcaption")).to_have_text(["Input", "Layer 1", "Layer 2"])
    expect(page.locator(".lab-layers figure").first.locator("circle")).to_have_count(1)
    assert page.locator(".lab-layers figure").last.locator("circle").count() > 1
    assert_accessible(page)
