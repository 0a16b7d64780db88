"""Chromium, driven by Playwright. Browser tests belong in tests/browser and reach the database only through a site."""

import pytest

from tests.support.requirements import require_program

PHONE = {"viewport": {"width": 375, "height": 740}, "has_touch": True, "is_mobile": True}
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    """Not for the whole run, since Playwright keeps an event loop running in the main thread."""
    from playwright.sync_api import Locator, expect, sync_playwright

    def click_and_load(locator, click=Locator.click, **options):
        """Playwright would go on as soon as the next page has its elements, before its scripts listen to keys."""
        click(locator, **options)
        locator.page.wait_for_load_state()

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright, pytest.MonkeyPatch.context() as patch:
        patch.setattr(Locator, "click", click_and_load)
        chromium = playwright.chromium.launch(executable_path=require_program("chromium"), args=QUIET)
        yield chromium
        chromium.close()


@pytest.fixture
def open_page(browser, request):
    """open_page("admin", "/models/") on the shared site, or `site=`. A script error or CSP violation fails the test.

    The name None is a stranger. Other options, such as **PHONE or color_scheme="dark", go to the browser's context.
    """
    contexts, faults = [], []

    def open_(name, path="/", site=None, **options):
        site = site or request.getfixturevalue("site")
        context = browser.new_context(base_url=site.url, **{"viewport": {"width": 1280, "height": 800}} | options)
        contexts.append(context)
        context.set_default_timeout(60_000)
        if name:
            context.add_cookies([{"name": k, "value": v, "url": site.url} for k, v in site.get_cookies(name).items()])
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.goto(path)
        return page

    yield open_
    for context in contexts:
        context.close()
    assert not faults


def assert_accessible(page):
    """Axe finds nothing serious, and the page does not scroll sideways."""
    from axe_playwright_python.sync_playwright import Axe

    violations = Axe().run(page, options={"resultTypes": ["violations"], "preload": False}).response["violations"]
    serious = [
        (rule["id"], [node["html"][:200] for node in rule["nodes"][:3]])
        for rule in violations
        if rule["impact"] in ("serious", "critical")
    ]
    assert not serious, page.url
    assert page.evaluate("[...document.querySelectorAll('html, main')].every(e => e.scrollWidth <= e.clientWidth)")
