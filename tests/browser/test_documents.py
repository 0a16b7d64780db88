from playwright.sync_api import expect

from tests.support.documents import make_pdf, write_articles
from tests.support.mock_endpoint import MockEndpoint
from tests.support.pages import PHONE, assert_accessible

DEPLOY = """
from webapp.catalog import actions, models, revisions
from webapp.documents.actions import find_collection
model = actions.register("documents-mock", "endpoint", location={url!r}, remote_name="mock")
deployment = models.Deployment.objects.create(name="documents-support")
with revisions.lock_deployment(deployment):
    revision = revisions.add_revision(deployment, model=model, collection=find_collection("browser-help"))
    revisions.activate(deployment, revision)
"""
CLEAN_UP = """
from webapp.catalog import models
models.Deployment.objects.filter(name="documents-support").delete()
models.LanguageModel.objects.filter(name="documents-mock").delete()
"""


def test_from_uploaded_articles_to_a_reply_with_sources(site, open_page, tmp_path, request):
    articles = write_articles(tmp_path / "help")
    (articles / "scan.pdf").write_bytes(make_pdf(""))
    admin = open_page("admin", "/collections/import/")
    admin.get_by_label("Collection", exact=True).fill("browser-help")
    admin.get_by_label("Files", exact=True).set_input_files([path for path in articles.rglob("*") if path.is_file()])
    admin.get_by_role("button", name="Import").click()
    expect(admin.get_by_text("probably scanned")).to_be_visible()
    admin.get_by_role("link", name="Open the collection").click()
    assert_accessible(admin)

    with MockEndpoint() as mock:
        mock.set_script(text="You need a customs form.")
        site.run_python(DEPLOY.format(url=mock.url))
        request.addfinalizer(lambda: site.run_python(CLEAN_UP))
        page = open_page("user", "/chat/?model=documents-support", **PHONE)
        page.locator("#attachment-input").set_input_files(
            {"name": "order.txt", "mimeType": "text/plain", "buffer": b"Order 7"}
        )
        expect(page.locator("#attachments")).to_have_text("order.txt×")
        page.get_by_label("Message", exact=True).fill("How do I send a parcel from Norway?")
        page.get_by_title("Send", exact=True).click()
        sources = page.get_by_role("list", name="Sources")
        expect(sources).to_contain_text("order.txt")
        expect(page.locator("#attachments li")).to_have_count(0)
        assert_accessible(page)
    page.get_by_title("Good answer").click()
    expect(page.locator("#rate-dialog")).to_contain_text("your attachments: order.txt")
    page.get_by_role("button", name="Cancel").click()
    page.goto(sources.get_by_role("link", name="refunds.md > Refunds > Abroad").get_attribute("href"))
    expect(page.locator(".passage:target")).to_contain_text("Parcels from Norway")
    assert_accessible(page)
