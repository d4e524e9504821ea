"""The tables and the log in a browser, against a live service."""

import json
import re

from playwright.sync_api import expect

from tests.dashboard import sample_learners
from tests.dashboard.page_queries import get_trace, get_traces, get_y_range, locate_rows
from tests.dashboard.sample_learners import create_learner_with_mdp
from tests.support.api import expect_success, make_episode
from tests.support.processes import wait_until


def test_polling_preserves_selection_and_focus_and_pauses_when_hidden(sqlite_api, visit):
    learner = create_learner_with_mdp(sqlite_api, 30, 2, "mc_epsilon_greedy")
    page = visit(learner, expected_errors=[404])
    expect(page.locator("#empty-state")).to_have_text("No episodes yet.")
    learner.post([make_episode([state], [0], [1]) for state in range(1, 30)])
    next_page = page.locator("#q").get_by_role("button", name="Next")
    next_page.press("Enter")
    expect(locate_rows(page, "#q").first.locator("th")).to_have_text("11")
    expect(locate_rows(page, "#batches")).to_have_count(1)
    locate_rows(page, "#q").nth(2).locator("th").evaluate(
        "cell => getSelection().selectAllChildren(cell)"
    )
    ui_state_script = "[scrollY, String(getSelection()), document.activeElement.textContent]"
    scroll_y, *selection_and_focus = page.evaluate(ui_state_script)
    assert scroll_y > 0
    button_y = next_page.bounding_box()["y"]
    assert selection_and_focus == ["13", "Next"]

    # Visiting state 0 shifts every row down.
    learner.post([make_episode([0], [0], [1]), make_episode([13], [0], [3])])
    expect(locate_rows(page, "#q").nth(3)).to_contain_text("2.0 ± 1.0")
    expect(locate_rows(page, "#batches")).to_have_count(2)
    wait_until(lambda: get_traces(page, "#curve")[0]["x"] == [29, 31])
    assert page.evaluate(ui_state_script)[1:] == selection_and_focus
    assert (
        abs(next_page.bounding_box()["y"] - button_y) < 50
    )  # the browser may follow the moved rows

    request_count = len(page.requests)
    for _ in range(2):
        page.wait_for_event("requestfinished")
    assert all(poll.url.endswith("?policies=false") for poll in page.requests[request_count:])

    page.evaluate("Object.defineProperty(document, 'hidden', {value: true, configurable: true})")
    request_count = len(page.requests)
    learner.post([make_episode([1], [1], [0])])
    page.wait_for_timeout(1500)
    assert page.requests[request_count:] == []
    page.evaluate("delete document.hidden; document.dispatchEvent(new Event('visibilitychange'))")
    expect(locate_rows(page, "#batches")).to_have_count(3)

    sqlite_api.http.delete(learner.path).raise_for_status()
    expect(page.locator("main")).to_contain_text("No learner has this name")


def test_state_search_by_name_in_narrow_viewport(sqlite_api, visit):
    names = [f"stock={number}" for number in reversed(range(5000))]
    long_name = "warehouse/north/aisle-12/" * 4 + "the-end"
    learner = create_learner_with_mdp(sqlite_api, {"open": True}, 4, "mc_epsilon_greedy")
    learner.post([make_episode([name], [3], [1]) for name in [*names, long_name]])
    page = visit(learner, width=360)
    expect(page.locator("#no-map")).to_contain_text("names with no order")
    page.get_by_label("Search state").fill("Stock=1 ")
    expect(page.locator("#q .pager")).to_contain_text("1–10 of 1,111 states")
    expect(locate_rows(page, "#q").first.locator("th")).to_have_text("stock=1")

    page.get_by_label("Search state").fill("aisle")
    name = locate_rows(page, "#q").locator("th")
    expect(name).to_have_text([long_name])
    box = name.bounding_box()
    assert (
        page.locator("#q .table-scroll").evaluate("it => (it.scrollLeft = 200, it.scrollLeft)")
        == 200
    )
    assert name.bounding_box()["x"] == box["x"]
    text = name.locator("bdi").bounding_box()
    assert text["x"] < 0 < text["x"] + text["width"] <= box["x"] + box["width"] < 360 / 2
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_label_search_matches_substrings(sqlite_api, visit):
    winds = ["north-east", "south", "north-west", "North"]
    learner = create_learner_with_mdp(
        sqlite_api, {"dimensions": [{"name": "wind", "labels": winds}]}, 2, "mc_basic"
    )
    learner.post([make_episode([[wind]], [0], [1]) for wind in winds])
    page = visit(learner)
    page.get_by_label("Search wind").fill("north")
    expect(locate_rows(page, "#q").locator("th")).to_have_text(
        ["North", "north-east", "north-west"]
    )


def test_values_are_rounded_to_their_precision(sqlite_api, visit):
    learner = create_learner_with_mdp(sqlite_api, 6, 1, "mc_prediction")
    returns = [[1500.1] * 2, [1500.25] * 2, [1500.4] * 2, [0.3, 0.1 + 0.2], [2, 2 + 4e-7]]
    learner.post(
        [
            make_episode([state], [0], [episode_return])
            for state, state_returns in enumerate(returns)
            for episode_return in state_returns
        ]
    )
    values = locate_rows(visit(learner), "#q").locator("td:nth-of-type(3) .value")
    expect(values).to_have_text(["1,500.1", "1,500.25", "1,500.4", "0.3", "2"])


def test_navigation_between_outlier_batches(sqlite_api, visit):
    page = visit(sample_learners.create_long_log(sqlite_api))
    excluded = json.loads(page.locator("#batches pre").inner_text())
    assert excluded == [[140, 140], [700, 700], [1402, 1402]]
    low, high = get_y_range(page, "#batches")
    assert -1 < low < high < 2  # outliers do not affect the range
    for row_pattern in "1402.*−500", "700.*9,999", "140.*1,000,000,000":
        page.get_by_role("button", name="Earlier mark").click()
        expect(locate_rows(page, "#batches").first).to_have_text(re.compile(f"^{row_pattern}"))
    page.get_by_role("button", name="Later mark").click()
    expect(page.locator("#batches tr.outlier th")).to_have_text("700")
    page.get_by_label("Go to batch").fill("1234")
    expect(page.locator("#batches .pager")).to_contain_text("Batches 1227–1234 of 1500")
    page.locator("#batches .scatter").nth(1).locator(".point").first.click(force=True)
    expect(locate_rows(page, "#batches").first.locator("th")).to_have_text("140")


def test_failed_batch_is_highlighted(sqlite_api, visit):
    learner = create_learner_with_mdp(sqlite_api, {"open": True}, 2000, "mc_epsilon_greedy")
    oversized_batch = [make_episode([f"state {number}"], [0], [-7]) for number in range(10_001)]
    assert (
        expect_success(learner.try_post(oversized_batch, wait=60, tag="bad-hour"))["status"]
        == "failed"
    )
    page = visit(learner)
    expect(page.locator("#empty-state")).to_have_text("Nothing is learned yet: 1 batch has failed.")
    for number in range(10):
        learner.post([make_episode([f"cart {number}"], [1999], [number])])
    expect(page.locator("#batches .pager")).to_contain_text("of 11")
    expect(page.locator(".statistics .danger dd")).to_have_text("1")
    assert get_trace(page, "#batches", "failed")["x"] == [1, 1, None]
    expect(page.locator("#batches pre")).to_have_text("[[1,1]]")
    page.get_by_role("button", name="Earlier mark").click()
    expect(locate_rows(page, "#batches")).to_have_text(
        [re.compile("failed.*MAX_CELLS.*−7.*bad-hour")]
    )
    page.get_by_label("Search state").fill("RT 7")
    expect(locate_rows(page, "#q")).to_have_text([re.compile("^cart 7.*1999: 7")])
