import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.annotation import evaluate_on_site
from tests.support.pages import PHONE, assert_accessible

PROJECTS = {
    "keys": {"tasks": 3, "guidelines": "Prefer **true** answers."},
    "fast": {"tasks": 6, "size": 3},
    "drag": {"tasks": 1},
    "phone": {"tasks": 1, "size": 9},
    "drafts": {"tasks": 2, "size": 2},
    "skip": {"tasks": 3, "size": 2},
    "lapsed": {"tasks": 1, "size": 2},
    "review": {"tasks": 1, "size": 2, "overlap": 2},
}


@pytest.fixture(scope="module")
def projects(site):
    return evaluate_on_site(
        site, f"{{key: make_project(name='Browser ' + key, **how).pk for key, how in {PROJECTS}.items()}}"
    )


def locate_response(page, word):
    return page.locator(".response", has_text=word)


def get_response_number(page, word):
    return locate_response(page, word).locator(".chip").inner_text()


def send_keys(page, *words, shift=False):
    for word in words:
        page.keyboard.press(f"{'Shift+' * shift}Digit{get_response_number(page, word)}")


def expect_task(page, count):
    expect(page.locator("#turns")).to_contain_text(f"Question {count}")


def read_saved_answer(page, site, project):
    expect(page.get_by_role("heading", name="All done")).to_be_visible()
    expect(page.locator("#saved")).to_have_text("Saved")
    rows = site.create_http_client("admin").get(f"/projects/{project}/answers/").text.splitlines()
    answers = []
    for row in map(json.loads, rows):
        texts, raw = [item["text"] for item in row["responses"]], row["meta"]["rankings"][-1]
        by_text = dict(zip(texts, raw["ranks"], strict=True))
        answers.append(raw | {"ranks": by_text, "flagged": [texts[index] for index in raw["flagged"]]})
    return answers


def test_ranking_by_keyboard_alone(site, projects, open_page):
    page = open_page("annotator", f"/annotate/{projects['keys']}/")
    expect_task(page, 1)
    expect(page.locator("#guidelines strong")).to_be_visible()
    page.keyboard.press("Enter")
    expect(page.locator("#notice")).to_contain_text("Give 1, 2, 3, and 4 a place")
    send_keys(page, "charlie", "alpha", "delta")
    assert_accessible(page)
    page.keyboard.press("Enter")

    expect_task(page, 2)
    send_keys(page, "alpha")
    page.keyboard.press("Backspace")
    send_keys(page, "delta")
    send_keys(page, "bravo", shift=True)
    page.keyboard.press("t")
    page.keyboard.press("f")
    send_keys(page, "alpha")
    page.keyboard.press("r")
    expect(page.get_by_label("Your answer")).to_have_value("delta")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#notice")).to_contain_text("still the same")
    page.keyboard.type(" 1 <b>")
    page.keyboard.press("Escape")
    page.keyboard.press("c")
    page.keyboard.type("so-so")
    page.keyboard.press("Control+Enter")

    expect_task(page, 3)
    page.keyboard.press("m")
    expect(locate_response(page, "alpha").locator(".raw")).to_be_visible()
    page.keyboard.press("p")
    expect_task(page, 2)
    page.keyboard.press("p")
    expect_task(page, 1)
    expect(locate_response(page, "charlie").locator(".place")).to_have_text("1st")
    send_keys(page, "alpha", shift=True)
    page.keyboard.press("Enter")
    expect_task(page, 3)
    page.keyboard.press("b")
    page.keyboard.press("Enter")

    first, second, third = read_saved_answer(page, site, projects["keys"])
    assert first["ranks"] == {"charlie": 0, "alpha": 0, "delta": 1, "bravo": 2}
    assert second["ranks"] == {"delta 1 <b>": 0, "delta": 1, "bravo": 1, "alpha": 2, "charlie": 2}
    assert (second["flagged"], second["comment"], third["all_bad"]) == (["alpha"], "so-so", True)


def test_key_presses_faster_than_the_server_are_all_taken(site, projects, open_page):
    page = open_page("annotator", f"/annotate/{projects['fast']}/")
    expect_task(page, 1)
    pending_routes = []
    page.route("**/answer/", lambda route: pending_routes.append(route) if not pending_routes else route.continue_())
    page.keyboard.type("31\n")
    expect_task(page, 2)  # though the server has not answered
    page.keyboard.type("31\n" * 5)
    pending_routes[0].continue_()
    for answer in (answers := read_saved_answer(page, site, projects["fast"])):
        assert [list(answer["ranks"].values())[index] for index in answer["shown"]] == [1, 2, 0]
    assert len(answers) == 6


def centre(locator):
    locator.scroll_into_view_if_needed()
    box = locator.bounding_box()
    return {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}


def test_ranking_by_click_and_drag(site, projects, open_page):
    page = open_page("annotator", f"/annotate/{projects['drag']}/", color_scheme="dark")

    def move_response(source, target):
        page.mouse.move(**centre(source))
        page.mouse.down()
        page.mouse.move(**centre(target), steps=3)
        page.mouse.up()

    locate_response(page, "alpha").locator(".rendered").click()
    move_response(locate_response(page, "bravo").locator(".grip"), page.locator(".gap").first)
    move_response(locate_response(page, "charlie").locator(".chip"), page.locator(".slot").nth(1))
    expect(locate_response(page, "charlie").locator(".place")).to_have_text("2nd, tied")
    move_response(
        page.locator("#ladder .chip", has_text=get_response_number(page, "delta")), page.locator(".gap").nth(1)
    )
    assert_accessible(page)
    page.get_by_role("button", name="Submit").click()
    assert read_saved_answer(page, site, projects["drag"])[0]["ranks"] == {
        "bravo": 0,
        "delta": 1,
        "alpha": 2,
        "charlie": 2,
    }


def test_nine_responses_by_touch_on_a_phone(site, projects, open_page):
    page = open_page("annotator", f"/annotate/{projects['phone']}/", **PHONE)
    locate_response(page, "india").locator(".rendered").tap()
    locate_response(page, "echo").get_by_role("button", name="Tie").tap()
    start, end = (
        centre(page.locator("#pool .chip", has_text=get_response_number(page, "golf"))),
        centre(page.locator(".gap").first),
    )
    finger = page.context.new_cdp_session(page)
    for kind, points in ("touchStart", [start]), ("touchMove", [end]), ("touchEnd", []):
        finger.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        page.wait_for_timeout(150)  # A finger that leaves at speed is a fling, which the next tap only stops.
    expect(locate_response(page, "golf").locator(".place")).to_have_text("1st")
    assert_accessible(page)
    page.get_by_role("button", name="Tie the rest").tap()
    expect(page.get_by_role("button", name="Submit")).to_be_in_viewport(ratio=1)
    page.get_by_role("button", name="Submit").tap()
    ranks = read_saved_answer(page, site, projects["phone"])[0]["ranks"]
    assert {word: rank for word, rank in ranks.items() if rank != 2} == {"golf": 0, "india": 1, "echo": 1}


def test_work_survives_a_reload_another_browser_and_an_expired_sign_in(site, projects, open_page):
    url = f"/annotate/{projects['drafts']}/"
    page = open_page("annotator", url)
    expect_task(page, 1)
    send_keys(page, "bravo")
    page.reload()
    expect(locate_response(page, "bravo").locator(".place")).to_have_text("1st")
    page.keyboard.press("w")
    page.keyboard.type("Half")
    expect(page.locator("#saved")).to_have_text("Saved")
    page = open_page("annotator", url)
    expect(page.get_by_label("Your answer")).to_have_value("Half")
    assert site.create_http_client("admin").get(f"/projects/{projects['drafts']}/answers/").text == ""

    cookies = page.context.cookies()
    page.context.clear_cookies(name="whetstone_session")
    page.keyboard.press("Enter")
    expect_task(page, 2)
    send_keys(page, "alpha")
    expect(page.locator("#trouble")).to_contain_text("You are signed out")
    page.on("dialog", lambda dialog: dialog.accept())
    page.reload()
    expect(page).to_have_url(re.compile("next="))
    page.context.add_cookies(cookies)
    page.goto(url)
    expect_task(page, 2)
    expect(locate_response(page, "alpha").locator(".place")).to_have_text("1st")

    page.keyboard.press("c")
    page.get_by_label("Comment, for").fill("x" * 2001)
    page.keyboard.press("Control+Enter")
    expect(page.locator("#notice")).to_contain_text("the limit is 2,000")
    page.get_by_label("Comment, for").fill("Shorter")
    page.keyboard.press("Control+Enter")
    first, second = read_saved_answer(page, site, projects["drafts"])
    assert (first["ranks"], second["comment"]) == ({"Half": 0, "bravo": 1, "alpha": 2}, "Shorter")


def test_tool_calls_are_ranked_rated_and_rewritten_by_keyboard(site, open_page):
    project = evaluate_on_site(site, "make_tool_project('Browser tools').pk")
    page = open_page("annotator", f"/annotate/{project}/")
    expect(locate_response(page, "Oslo").get_by_text("I should look it up.")).to_be_hidden()
    send_keys(page, "Oslo")
    page.keyboard.press("r")
    calls = page.get_by_label("Its tool calls")
    expect(calls).to_be_focused()
    calls.fill(calls.input_value().replace("Oslo", "Bergen"))
    page.get_by_role("button", name="Remove").click()
    page.get_by_role("button", name="Bring it back").click()
    page.keyboard.press("Control+Enter")
    expect(page.locator("#notice")).to_contain_text("Rate response 1 on “Correct”")
    assert_accessible(page)
    ratings = {get_response_number(page, "Oslo"): "14", get_response_number(page, "Rome"): "22"}
    page.keyboard.type(ratings["1"] + ratings["2"] + "\n")
    expect(page.get_by_role("heading", name="All done")).to_be_visible()
    row = site.create_http_client("admin").get(f"/projects/{project}/answers/").json()
    cities = [item["tool_calls"][0]["function"]["arguments"]["city"] for item in row["responses"]]
    ranks, criteria = [item.get("rank", 0) for item in row["responses"]], row["meta"]["criteria"]
    assert sorted(zip(ranks, cities, criteria["correct"], criteria["tone"], strict=True)) == [
        (0, "Bergen", None, None),
        (1, "Oslo", "yes", 4),
        (2, "Rome", "no", 2),
    ]


def test_a_double_click_skips_one_task(projects, open_page):
    page = open_page("annotator", f"/annotate/{projects['skip']}/")
    expect_task(page, 1)
    page.get_by_role("button", name="Skip").dblclick()
    expect(page.locator("#saved")).to_have_text("Saved")
    expect_task(page, 2)


def test_a_draft_outlives_its_lease(site, projects, open_page):
    url = f"/annotate/{projects['lapsed']}/"
    page = open_page("annotator", url)
    expect_task(page, 1)
    page.keyboard.type("wMine")
    expect(page.locator("#saved")).to_have_text("Saved")
    site.create_http_client("annotator").post(f"{url}stop/")
    assert site.create_http_client("admin").post(f"{url}next/", json={}).json()["cards"]
    page.reload()
    expect(page.locator("#lapsed")).to_be_visible()
    expect(page.get_by_label("Your answer")).to_have_value("Mine")


def test_an_admin_settles_a_disagreement(site, projects, open_page):
    project = projects["review"]
    for name, best in ("annotator", "alpha"), ("admin", "bravo"):
        with site.create_http_client(name) as client:
            [card] = client.post(f"/annotate/{project}/next/", json={}).json()["cards"]
            answer = {"ranks": [int(item["text"] != best) for item in card["responses"]], "rewrite": f"By {name}"}
            client.post(f"/annotate/{project}/{card['id']}/answer/", json={"answer": answer}).raise_for_status()
    page = open_page("admin", f"/projects/{project}/")
    expect(page.locator(".stats")).to_contain_text("-1.00")
    assert_accessible(page)
    page.get_by_role("link", name="Review 1").click()
    send_keys(page, "bravo")
    page.get_by_role("button", name="Use this rewrite").first.click()
    assert_accessible(page)
    page.keyboard.press("Control+Enter")
    expect(page.get_by_text("No task needs review")).to_be_visible()
    row = site.create_http_client("admin").get(f"/projects/{project}/answers/").json()
    assert {item["text"]: item.get("rank", 0) for item in row["responses"]} == {
        "By annotator": 0,
        "bravo": 1,
        "alpha": 2,
    }


def test_a_project_from_pasted_prompts_and_a_real_model(site_llm, open_page):
    page = open_page("admin", "/projects/new/", **PHONE)
    page.get_by_label("Name").fill("Browser sampling")
    page.get_by_label("Paste").check()
    page.get_by_label("Your prompts").fill("Say something.")
    for box in page.locator("[name=models]").all():
        box.set_checked(box.get_attribute("value") == site_llm)
    page.get_by_label("Max new tokens").fill("12")
    assert_accessible(page)
    page.get_by_role("button", name="Create project").click()
    page.get_by_role("link", name="Start ranking").click()
    expect(page.locator(".response")).to_have_count(4)


def test_a_criterion_with_many_labels_is_picked_by_typing(site, open_page):
    line = "Queue: " + ", ".join(f"q{number:03}" for number in range(200))
    project = evaluate_on_site(
        site, f"make_project(1, 2, 'Many labels', criteria=criteria.parse_criteria([{line!r}])).pk"
    )
    page = open_page("annotator", f"/annotate/{project}/")
    expect_task(page, 1)
    send_keys(page, "alpha")
    page.keyboard.press("e")
    for label in "q150", "q007":
        page.keyboard.type(label)
        page.keyboard.press("Enter")
    with page.expect_response(re.compile("/answer/")):
        page.keyboard.press("Enter")
    [answer] = evaluate_on_site(site, f"list_stored_answers({project})")
    assert sorted(answer["criteria"]["queue"]) == ["q007", "q150"]
