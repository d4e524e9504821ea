"""Withheld values, insufficient data, outages and authentication failures."""

import re
import signal
import subprocess

from playwright.sync_api import expect

from tests.dashboard import sample_learners
from tests.dashboard.page_queries import get_traces, get_y_range, locate_rows
from tests.dashboard.sample_learners import create_learner_with_mdp
from tests.support.api import Api, expect_success, make_episode
from tests.support.processes import MONTEQ_EXECUTABLE, Server, build_environment

NETWORK_ERROR_TEXT = "The service does not answer."


def test_a_withheld_value_is_explained_and_not_drawn(sqlite_api, visit):
    learner = sample_learners.create_offer_evaluator(sqlite_api, discount_probability=0)
    page = visit(learner)
    expect(page.locator("#evaluation")).to_contain_text("Withheld")
    expect(page.locator("#evaluation")).to_contain_text(
        learner.get("evaluation")["reason"], ignore_case=True
    )
    assert [trace["name"] for trace in get_traces(page, "#curve")] == ["Return as played"]


def test_value_map_is_hidden_when_evaluation_is_withheld(sqlite_api, visit):
    source_learner = create_learner_with_mdp(sqlite_api, 2, 2, "mc_epsilon_greedy")
    source_learner.post([make_episode([0, 1], [0, 0], [n % 2, 7], [1, 1]) for n in range(40)])
    expect_success(
        sqlite_api.http.post(
            "/v1/policies", json={"name": source_learner.name, "learner": source_learner.name}
        )
    )
    leaking_settings = {
        "target_policy": {"policy": source_learner.name},
        "replay": {"learner": source_learner.name},
    }
    page = visit(
        sqlite_api.create_learner(source_learner.name, "off_policy_prediction", **leaking_settings)
    )
    expect(page.locator("#values")).to_contain_text("Withheld: the target policy was learned from")
    expect(page.locator("#values .plot")).to_have_count(0)
    expect(locate_rows(page, "#q").locator("td:nth-of-type(2) .value")).to_have_text(["–", "–"])


def test_headline_requires_minimum_episode_count(sqlite_api, visit):
    learner = create_learner_with_mdp(sqlite_api, 1, 2, "mc_epsilon_greedy")
    learner.post([make_episode([0], [0], [5])])
    headline = visit(learner).locator(".headline")
    expect(headline).to_contain_text("Too early")
    learner.post([make_episode([0], [0], [0])] * 49)
    learner.post([make_episode([0], [0], [100])])
    expect(headline).to_have_text(re.compile(r"^2\.1 the greedy policy's value"))


def test_headline_falls_back_to_recent_returns_without_a_value(sqlite_api, visit):
    learner = create_learner_with_mdp(sqlite_api, 1, 2, "mc_epsilon_greedy")
    for rewards in [5], [0] * 49, [100]:
        learner.post([make_episode([0], [0], [reward]) for reward in rewards])
    assert sqlite_api.http.post(f"{learner.path}/prune", json={"through": 3}).is_success
    headline = visit(learner).locator(".headline")
    expect(headline).to_have_text(re.compile("^2 the mean return of the latest 50 episodes"))


def test_rounding_error_does_not_set_axis_range(sqlite_api, visit):
    learner = create_learner_with_mdp(sqlite_api, 2, 1, "mc_epsilon_greedy")
    for state, reward in enumerate([0.3, 0.1 + 0.2]):
        learner.post([make_episode([state], [0], [reward])])
    page = visit(learner)
    for section in "#curve", "#batches":
        low, high = get_y_range(page, section)
        assert high - low > 0.1
    expect(page.locator("#values .legend")).to_have_text("0.3 in all of these states")


def test_empty_state_reports_skipped_episodes(sqlite_api, visit):
    learner = create_learner_with_mdp(sqlite_api, 2, 2, "mc_epsilon_greedy")
    learner.post([make_episode([0, 1], [0], [1], truncated=True)] * 50)
    empty_state = visit(learner).locator("#empty-state")
    expect(empty_state).to_have_text("Nothing is learned yet: 50 episodes went unused.")


def test_plots_and_sections_recover_after_outage(sqlite_api, visit, tab):
    learner = create_learner_with_mdp(sqlite_api, 2, 2, "mc_epsilon_greedy")
    learner.post([make_episode([0], [0], [1]), make_episode([1], [0], [1])])
    tab.route("**/plotly.min.js", lambda route: route.abort())
    page = visit(learner, expected_errors=["ERR_FAILED", "Loading failed"])
    expect(page.locator("#curve")).to_contain_text("The plots did not load. Trying again.")
    expect(locate_rows(page, "#q")).to_have_count(2)

    page.route("**/v1/**", lambda route: route.abort())
    page.get_by_label("Search state").fill("1")
    for selector in "#q", "#connection":
        expect(page.locator(selector)).to_contain_text(NETWORK_ERROR_TEXT)
    page.unroute_all()
    expect(locate_rows(page, "#q")).to_have_count(1)
    assert get_traces(page, "#curve")[0]["y"] == [1]
    expect(page.locator("body")).not_to_contain_text(re.compile("does not answer|did not load"))


def test_key_prompt_unresponsive_server_and_key_revocation(visit, tmp_path):
    database_url = f"sqlite:///{tmp_path}/monteq.db"

    def run_keys_command(*arguments):
        environment = build_environment(database_url=database_url)
        return subprocess.check_output(
            [MONTEQ_EXECUTABLE, "keys", *arguments], env=environment, text=True
        )

    with Server(database_url, require_key=True, no_worker=True) as server:
        page = visit(url=server.url, expected_errors=[401])
        indicator = page.locator("#connection")
        key = run_keys_command("create", "me", "--role", "write").strip()
        for attempt in ("wrong", key):
            expect(page.get_by_label("Key", exact=True)).to_be_focused()
            expect(page.get_by_text("unknown or revoked")).to_have_count(int(attempt == key))
            page.keyboard.insert_text(attempt)
            page.keyboard.press("Enter")
        expect(page.locator("pre")).to_have_text(f"monteq train Blackjack-v1 --url {server.url}")

        with server.create_http_client(headers={"Authorization": f"Bearer {key}"}) as http:
            learner = create_learner_with_mdp(Api(http), 2, 2, "mc_control", "first")
            expect_success(learner.try_post([make_episode([0], [0], [1])] * 1234))
        cells = ["mc_control", "first", "0", "1,234 steps", "just now", "–"]
        expect(locate_rows(page, "main").locator("td")).to_have_text(cells)
        page.get_by_role("link", name="first").press("Enter")
        expect(page.locator("h1")).to_have_text("first")
        page.reload()
        expect(page.locator("#empty-state")).to_contain_text("1 batch is waiting for a worker")
        assert not [request for request in page.requests if key in request.url]

        expect(indicator).to_have_text("Live")
        server.popen.send_signal(signal.SIGSTOP)
        expect(indicator).to_contain_text(f"{NETWORK_ERROR_TEXT} This is as of")
        server.popen.send_signal(signal.SIGCONT)
        expect(indicator).to_have_text("Live")
        run_keys_command("revoke", "me")
        expect(indicator).to_contain_text("The service needs a key.")
        expect(page.get_by_text("unknown or revoked")).to_be_visible()
        page.goto("about:blank")  # stop polling before the server shuts down
