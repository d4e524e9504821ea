"""The maps in a browser, against a live service."""

import itertools
import os
import re

import pytest
from playwright.sync_api import expect

from tests.dashboard import sample_learners
from tests.dashboard.page_queries import (
    get_trace,
    get_traces,
    hover_plot,
    locate_rows,
    locate_ticks,
)
from tests.dashboard.sample_learners import create_learner_with_mdp, make_dimensions, train_bandit
from tests.support.api import make_episode
from tests.support.processes import wait_until


def test_blackjack_map_matches_textbook_layout(sqlite_api, visit):
    learner = sample_learners.train_blackjack(sqlite_api, [20_000] * 3 + [100_000] * 2)
    page = visit(learner)
    expect(page.locator("#policy figcaption")).to_have_text(["ace = 1", "ace = 0"])
    expect(locate_ticks(page, "x")).to_have_text([str(card) for card in range(1, 11)])
    expect(locate_ticks(page, "y")).to_have_text([str(total) for total in range(12, 22)])
    assert (
        locate_ticks(page, "y").last.bounding_box()["y"]
        < locate_ticks(page, "y").first.bounding_box()["y"]
    )
    expect(page.locator("#policy .annotation")).to_have_text(["stick", "hit"] * 2)

    hard_hand_query = {"search": "[[12, 21], [1, 10], 0]"}
    z_values = [z for row in get_traces(page, "#policy", 1)[0]["z"] for z in row]
    greedy = [["stick", "hit"][z % 2] for z in z_values]  # z of 2 or 3 means unsettled
    assert greedy == learner.get("policy", **hard_hand_query)["greedy"]
    assert [z < 2 for z in z_values] == learner.get("choices", **hard_hand_query)["settled"]
    assert z_values[-10:] == [0] * 10  # sticking on 21 is settled
    assert max(z_values) >= 2  # some states are unsettled
    values = [value for row in get_traces(page, "#values", 1)[0]["z"] for value in row]
    assert values == learner.get("values", **hard_hand_query)["values"]
    expect(page.locator("#evaluation")).to_contain_text("the greedy policy's value")

    page.get_by_role("combobox", name="Rows").focus()
    page.keyboard.press("ArrowDown")  # to `dealer`, which swaps the axes
    expect(locate_ticks(page, "y")).to_have_text([str(card) for card in range(1, 11)])
    expect(page.get_by_role("combobox", name="Rows")).to_be_focused()
    page.get_by_role("combobox", name="Panels").select_option("none")
    page.get_by_role("combobox", name=re.compile("^ace")).select_option("1")
    expect(page.locator("#policy .plot")).to_have_count(1)
    wait_until(lambda: "ace 1" in get_traces(page, "#policy")[0]["hovertext"][0][0])


def test_grid_shows_arrows_and_optimum_in_narrow_viewport(sqlite_api, visit):
    learner = sample_learners.train_grid(sqlite_api, 10)
    page = visit(learner, width=360)
    arrows = "→ → → → ↓  ↑ ↑ → → ↓  ↑ ← ↓ → ↓  ↑ → S ← ↓  ↑ → ↑ ← ←"
    suffixes = ["" if settled else "?" for settled in learner.get("choices")["settled"]]
    assert suffixes[3] == suffixes[8] == "?"  # two exact ties
    labels = [arrow + suffix for arrow, suffix in zip(arrows.split(), suffixes, strict=True)]
    expect(page.locator("#policy .textpoint")).to_have_text(labels)
    assert (
        locate_ticks(page, "y").first.bounding_box()["y"]
        < locate_ticks(page, "y").last.bounding_box()["y"]
    )
    expect(page.locator("#values .textpoint").first).to_have_text("3.5")
    expect(page.locator("#evaluation")).to_contain_text("That is the optimum")
    optimum = get_trace(page, "#curve", "Optimum")
    assert optimum["y"] == [learner.get("evaluation")["optimal_value"]] * 2
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


@pytest.mark.skipif("FIREFOX" in os.environ, reason="its colour scheme cannot be set through BiDi")
def test_plots_follow_color_scheme(sqlite_api, visit):
    page = visit(train_bandit(sqlite_api, 1, 2, [0], lambda _: 0), scheme="dark")
    expect(locate_ticks(page, "x").first).to_have_css("fill", "rgb(154, 166, 182)")
    page.emulate_media(color_scheme="light")
    expect(locate_ticks(page, "x").first).to_have_css("fill", "rgb(89, 100, 116)")


def test_integer_states_are_mapped_and_searched_as_they_are_displayed(sqlite_api, visit):
    moves = ["south", "north", "east", "west", "pickup", "dropoff"]
    space = make_dimensions(row=2, column=3)
    space["dimensions"].append({"name": "passenger", "labels": ["red", "green", "blue", "taxi"]})
    display = {"states": space, "actions": {"labels": moves}, "grid": ["row", "column"]}
    with_green = range(1, 24, 4)
    learner = train_bandit(
        sqlite_api, 24, 6, with_green, lambda state: state // 4, spec={"display": display}
    )
    page = visit(learner)
    expect(page.locator("#policy .textpoint")).to_have_text(["↓", "↑", "→", "←", "P", "D"])
    expect(page.locator("#policy .legend")).to_contain_text("Ppickup")
    expect(page.get_by_role("combobox", name=re.compile("^passenger"))).to_have_value("1")
    page.get_by_label("Search row").fill("1")
    page.get_by_label("Search column").fill("2")
    expect(locate_rows(page, "#q")).to_have_text([re.compile("^2112greendropoff")])
    page.get_by_label("Search state").fill("9")
    expect(locate_rows(page, "#q")).to_have_text([re.compile("^902greeneast")])


def test_integer_actions_use_ordinal_color_scale(sqlite_api, visit):
    page = visit(train_bandit(sqlite_api, 30, 21, range(30), lambda stock: max(20 - stock, 0)))
    orders = [str(max(20 - stock, 0)) for stock in range(30)]
    expect(page.locator("#policy .textpoint")).to_have_text(orders)
    expect(page.locator("#policy .scale")).to_have_text("020")
    reds = [int(color[1:3], 16) for _, color in get_traces(page, "#policy")[0]["colorscale"][:22:2]]
    assert reds == sorted(set(reds), reverse=True)


def test_many_actions_and_long_labels_are_distinct_in_narrow_viewport(sqlite_api, visit):
    kinds, regions = ["new", "loyal", "lapsed", "student"], ["north", "east", "west"]
    segments = [f"customer_segment_{kind}" for kind in kinds]
    territories = [f"{region}_of_the_sales_territory" for region in regions]
    space = [{"name": "segment", "labels": segments}, {"name": "place", "labels": territories}]
    states = list(itertools.product(segments, territories))
    offers = {"labels": [f"offer_of_the_type_{number}" for number in range(12)]}
    page = visit(
        train_bandit(sqlite_api, {"dimensions": space}, offers, states, states.index), width=360
    )
    expect(page.locator("#policy .textpoint")).to_have_text(list("ABCDEFGHIJKL"))
    expect(page.locator("#policy .legend")).to_contain_text("Loffer_of_the_type_11")
    assert len({color for _, color in get_traces(page, "#policy")[0]["colorscale"]}) == 2 * 12
    expect(locate_ticks(page, "y")).to_have_text([f"…{kind}" for kind in kinds])
    expect(locate_ticks(page, "x")).to_have_text(["north…", "east…", "west…"])


def test_bins_have_their_edges_on_the_axes(sqlite_api, visit):
    wear = {"name": "wear", "low": 0, "high": 0.9, "bins": 3}
    space = {"dimensions": [wear, {"name": "load", "edges": [-5, 1500.25]}]}
    states = list(itertools.product([0.1, 0.4, 0.8], [-9, 0, 2000]))
    page = visit(train_bandit(sqlite_api, space, 2, states, lambda state: state[0] > 0.5))
    expect(locate_ticks(page, "y")).to_have_text(["0", "0.3", "0.6", "0.9"])
    expect(locate_ticks(page, "x")).to_have_text(["−5", "1500.25"])
    assert get_traces(page, "#policy")[0]["z"] == [[0, 0, 0], [0, 0, 0], [1, 1, 1]]
    expect(hover_plot(page, "#policy")).to_contain_text("wear 0.3 to 0.6, load −5 to 1500.25")
    page.get_by_label("Search wear").fill("0.65")
    page.get_by_label("Search load").fill("..-7")
    expect(locate_rows(page, "#q").locator("th")).to_have_text(["0.6 and upbelow −5"])


def test_departures_from_the_baseline_are_marked_and_listed(sqlite_api, visit):
    baseline = {"greedy": [0] * 6}
    learner = create_learner_with_mdp(sqlite_api, 6, 2, "empirical_model", baseline=baseline)
    pairs = itertools.product(range(6), range(2))
    learner.post(
        [make_episode([state], [action], [int(action == (state >= 4))]) for state, action in pairs]
        * 100
    )
    page = visit(learner)
    assert [round(x) for x in get_trace(page, "#policy", "departures")["x"]] == [4, 5]
    expect(page.locator("#policy")).to_contain_text("departs from the baseline (2 states here)")
    page.get_by_label("Only departures").check()
    expect(locate_rows(page, "#q").locator("th")).to_have_text(["4", "5"])


def test_large_space_centers_on_visited_states_and_restores_view_on_reload(sqlite_api, visit):
    learner = create_learner_with_mdp(
        sqlite_api, make_dimensions(x=1000, y=1000), 2, "mc_epsilon_greedy"
    )
    states = [0, 0], [499, 720], [499, 720], [501, 721], [501, 721], [999, 999]
    learner.post([make_episode([state], [1], [state[0]]) for state in states])
    page = visit(learner, expected_errors=[422])
    assert get_traces(page, "#values")[0]["z"] == [[499, None, None], [None, None, 501]]
    for axis in "xy":
        page.get_by_role("combobox", name=re.compile(f"^{axis}")).select_option("900 to 999")
    page.get_by_label("Search x").fill("500..5000")
    expected = ["501721", "999999"]
    expect(locate_rows(page, "#q").locator("th")).to_have_text(expected)

    page.reload()
    expect(locate_rows(page, "#q").locator("th")).to_have_text(expected)
    assert get_traces(page, "#values")[0]["z"] == [[999]]
    page.get_by_label("Only with data").uncheck()
    page.get_by_label("Search y").fill("999")
    expect(page.locator("#q .pager")).to_contain_text("1–10 of 500 states")
    page.get_by_label("Search y").fill("1000")
    expect(page.locator("#q")).to_contain_text("1000 is not an integer from 0 to 999.")
    choices_urls = [request.url for request in page.requests if "/choices?" in request.url]
    assert max(int(re.search(r"limit=(\d+)", url)[1]) for url in choices_urls) == 100 * 100


def test_html_in_labels_is_escaped_in_tables_plots_and_tooltips(sqlite_api, visit):
    markup = '<a href="/x">&lt;%{x}</a><br><img src=x>'
    space = {"dimensions": [{"name": "<i>x</i>", "labels": ["<b>a</b>"]}]}
    actions = {"labels": [markup, "constructor"]}
    learner = create_learner_with_mdp(sqlite_api, space, actions, "mc_epsilon_greedy")
    episodes = [
        make_episode([["<b>a</b>"]], [markup], [1]),
        make_episode([["<b>a</b>"]], ["constructor"], [0]),
    ]
    learner.post(episodes * 30, tag=markup)
    page = visit(learner)
    expect(locate_ticks(page, "x")).to_have_text(["<b>a</b>"])
    expect(page.locator("#policy .xtitle")).to_have_text("<i>x</i>")
    expect(page.locator("#policy .annotation")).to_have_text(f"{markup[:6]}…{markup[-5:]}")
    expect(hover_plot(page, "#policy")).to_contain_text(f"{markup}: 1")
    for section in ("#policy .legend", "#q", "#batches table"):
        expect(page.locator(section)).to_contain_text(markup)
    expect(page.locator("main a, main img, main b")).to_have_count(0)
