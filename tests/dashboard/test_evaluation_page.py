"""Evaluations, curves and comparisons in a browser, against a live service."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.dashboard import sample_learners
from tests.dashboard.page_queries import get_trace, get_traces, locate_rows
from tests.dashboard.sample_learners import create_learner_with_mdp
from tests.support.api import expect_success, make_episode
from tests.support.offers import CONTINUOUS_STATES, sample_offers
from tests.support.processes import wait_until


def extract_numbers(locator):
    text = locator.inner_text().replace("−", "-").replace("95%", "")
    return [float(number) for number in re.findall(r"-?\d+(?:\.\d+)?", text)]


def sample_bandit_episodes(rng, success_rates, episode_count):
    actions = rng.integers(len(success_rates), size=episode_count).tolist()
    return [
        make_episode([0], [action], [int(rng.random() < success_rates[action])])
        for action in actions
    ]


def test_headline_shows_greedy_value_with_interval_and_headroom(sqlite_api, visit):
    learner, rng = create_learner_with_mdp(sqlite_api, 1, 2, None), np.random.default_rng(0)
    for _ in range(6):
        learner.post(sample_bandit_episodes(rng, [0.5, 0.51], 200))
    score, history = learner.get("evaluation"), learner.get("history")
    page = visit(learner)
    expect(page.locator(".headline")).to_contain_text("the greedy policy's value")
    expected = [score[name] for name in ("value", "lower", "upper")]
    assert extract_numbers(page.locator(".headline")) == pytest.approx(expected, abs=0.005)
    headroom = page.get_by_text("More learning could add at most")
    assert extract_numbers(headroom) == pytest.approx([score["headroom"]], rel=0.05)
    assert get_trace(page, "#curve", "Greedy policy")["y"] == history["values"]
    assert get_trace(page, "#curve", "Return as played")["y"] == history["mean_returns"]
    band = get_trace(page, "#curve", "Greedy policy, 95% interval")["y"]
    assert set(band) == set(history["lower"] + history["upper"]) - {None}


def test_continuing_task_shows_reward_rate_and_drift_warning(sqlite_api, visit):
    spec = {"gamma": None, "objective": "average_reward"}
    learner, rng = (
        create_learner_with_mdp(sqlite_api, 1, 2, None, spec=spec),
        np.random.default_rng(0),
    )
    for chunk_index in range(20):
        rewards = rng.normal(4 if chunk_index < 10 else 12, size=200).tolist()
        run = make_episode([0] * 201, [0, 1] * 100, rewards, durations=[2] * 200, truncated=True)
        learner.post([run | {"continued": chunk_index > 0}])
    score = learner.get("evaluation")
    page = visit(learner)
    expect(page.locator(".headline")).to_contain_text("reward per unit of time")
    expected = [score[f"reward_rate{suffix}"] for suffix in ("", "_lower", "_upper")]
    assert extract_numbers(page.locator(".headline")) == pytest.approx(expected, abs=0.05)
    expect(page.locator(".summary .notice")).to_contain_text("The world changed at about step")
    expect(page.locator("#curve .xtitle")).to_have_text("batches")


def test_evaluation_card_shows_interval_and_verdict(sqlite_api, visit):
    learner = sample_learners.create_offer_evaluator(sqlite_api, discount_probability=0.3)
    score = learner.get("evaluation")
    card = visit(learner).locator("#evaluation")
    expect(card.locator("strong")).to_have_text(f"{score['value']:.3f}")
    expect(card).to_contain_text(f"95% interval: {score['lower']:.3f} to {score['upper']:.3f}")
    expect(card).to_contain_text("does better, by more than chance explains")


def test_second_learning_curve_is_overlaid(sqlite_api, visit):
    first, second = (
        create_learner_with_mdp(sqlite_api, 1, 2, "mc_epsilon_greedy") for _ in range(2)
    )
    for reward, learner in enumerate([first, second, second]):
        learner.post([make_episode([0], [0], [reward])])
    page = visit(first)
    page.get_by_role("combobox", name="Beside").select_option(second.name)
    name = f"{second.name}: return as played"
    expect(page.locator("#curve .legend")).to_contain_text(name)
    page.reload()
    assert [line["y"] for line in get_traces(page, "#curve")] == [[0], [1, 2]]
    second.post([make_episode([0], [0], [3])])
    wait_until(lambda: get_trace(page, "#curve", name)["y"] == [1, 2, 3])


def test_comparison_plots_difference_intervals(sqlite_api, visit):
    learner, rng = create_learner_with_mdp(sqlite_api, 1, 2, None), np.random.default_rng(0)
    learner.post(sample_bandit_episodes(rng, [0.2, 0.8], 1000))
    names = [f"{learner.name}-{kind}" for kind in ("bad", "good")]
    for action, name in enumerate(names):
        source_learner = sqlite_api.create_learner(learner.name)
        source_learner.post([make_episode([0], [action], [1])])
        expect_success(
            sqlite_api.http.post(
                "/v1/policies", json={"name": name, "learner": source_learner.name}
            )
        )
    page = visit(learner)
    expect(page.locator("#comparison").get_by_role("checkbox")).to_have_count(3)
    with page.expect_response("**/compare") as response:
        page.get_by_role("button", name="Compare").click()
    expect(locate_rows(page, "#comparison").locator(".badge")).to_have_text(
        ["better", "better", "worse"]
    )
    scores = response.value.json()["candidates"]
    assert [score["name"] for score in scores] == ["newly learned", *reversed(names)]
    for trace, score in zip(get_traces(page, "#comparison"), scores, strict=True):
        (gain,), error_bars = trace["x"], trace["error_x"]
        bounds = [gain - error_bars["arrayminus"][0], gain + error_bars["array"][0]]
        assert bounds == pytest.approx([score["difference_lower"], score["difference_upper"]])
    learner.post(sample_bandit_episodes(rng, [0.2, 0.8], 1))
    expect(page.locator("#comparison")).to_contain_text("The log has grown since.")


def test_network_page_shows_score_length_curve_batches_and_comparison(sqlite_api, visit):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(CONTINUOUS_STATES), None)
    rng = np.random.default_rng(0)
    for _ in range(2):
        learner.post(sample_offers(rng, 150))
    evaluation, page = learner.get("evaluation"), visit(learner)
    expect(page.locator(".headline")).to_contain_text("the served policy's score")
    expected = [evaluation[name] for name in ("score", "score_lower", "score_upper")]
    assert extract_numbers(page.locator(".headline")) == pytest.approx(expected, abs=0.005)
    expect(page.locator("#evaluation .diagnostics")).to_contain_text("Episode length1")
    returns = learner.get("history")["mean_returns"]
    assert get_trace(page, "#curve", "Return as played")["y"] == returns
    expect(locate_rows(page, "#batches")).to_have_count(2)
    page.get_by_role("button", name="Compare").click()
    expect(locate_rows(page, "#comparison").first).to_contain_text("better")
    expect(page.locator("#no-tables")).to_be_visible()
    expect(page.locator("#maps")).to_have_count(0)
