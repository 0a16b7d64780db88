import pytest
from playwright.sync_api import expect

from tests.support.pages import PHONE, assert_accessible

PATHS = "/overview/ /models/ /models/add/ /jobs/ /people/ /people/log/ /status/ /account/ /sign-in/ /nothing/"
PATHS += " /deployments/ /deployments/new/ /usage/"
PATHS += " /datasets/completions/"
LONG = "a-very-long-name-without-any-space-" + "x" * 28


@pytest.mark.parametrize("look", [{}, {"color_scheme": "dark", **PHONE}], ids=["light", "dark phone"])
def test_the_pages_are_accessible(open_page, site_ngram, look):
    page = open_page("admin", "/models/", **look)
    page.get_by_role("link", name=site_ngram, exact=True).click()
    assert_accessible(page)
    for path in PATHS.split():
        page.goto(path)
        assert_accessible(page)


def test_an_invitation_is_copied_and_used(open_page):
    page = open_page("admin", "/people/", permissions=["clipboard-read", "clipboard-write"])
    page.get_by_label("Role", exact=True).select_option("annotator")
    page.get_by_role("button", name="Make an invitation link").click()
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_text("Copied")).to_be_visible()
    guest = open_page(None, page.evaluate("navigator.clipboard.readText()"), **PHONE)
    guest.get_by_label("Name").fill("invited")
    guest.get_by_label("Password").fill("a long enough phrase")
    guest.get_by_role("button", name="Create account").click()
    guest.get_by_role("button", name="Menu").click()
    expect(guest.locator("#sidebar a[href='/annotate/']")).to_be_visible()
    expect(guest.get_by_text("Manage")).to_have_count(0)


def test_a_double_click_or_a_reload_makes_one_key_and_going_back_makes_another(open_page):
    page = open_page("user-with-keys", "/account/")
    create, keys = page.get_by_role("button", name="Create a key"), page.get_by_role("button", name="Revoke")
    create.dblclick()
    expect(page.locator("#secret")).to_be_visible()
    page.reload()
    expect(keys).to_have_count(1)
    create.click()
    expect(keys).to_have_count(2)
    page.go_back()
    create.click()
    expect(keys).to_have_count(3)


def test_tables_fit_a_phone_whatever_the_names(open_page, site):
    site.sign_in(LONG)
    site.run_python(
        f"from webapp.jobs.models import Job; Job.objects.create(kind='x', title={LONG * 3!r}, status='done')"
    )
    page = open_page("admin", "/people/", **PHONE)
    for path in "/people/", "/jobs/":
        page.goto(path)
        expect(page.get_by_role("rowheader", name=LONG)).to_be_visible()
        assert page.locator(".table").evaluate("table => table.scrollWidth <= table.clientWidth"), path


def test_a_refresh_keeps_a_tables_scroll_position_and_focus(open_page, site):
    site.run_python("from webapp.jobs.models import Job; Job.objects.create(kind='x', title='Scrolled', status='done')")
    page = open_page("admin", "/jobs/", viewport={"width": 200, "height": 600})
    table = page.locator(".table")
    table.evaluate("table => { table.scrollLeft = 20; table.focus(); table.dataset.old = 'yes'; }")
    page.evaluate("htmx.ajax('get', '/jobs/', {target: '#jobs', select: '#jobs', swap: 'outerHTML'})")
    expect(table).not_to_have_attribute("data-old", "yes")
    expect(table).to_be_focused()
    assert table.evaluate("table => table.scrollLeft") == 20
