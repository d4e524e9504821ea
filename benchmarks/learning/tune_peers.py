"""Tune each peer's hyperparameters per task and cost, and save the results in peers.csv."""

import argparse
import csv
import math
import time
from pathlib import Path

from benchmarks.learning.costs import SEED_COUNT, LearningCosts, iter_cumulative_costs
from benchmarks.learning.peers import HYPERPARAMETER_GRIDS, PEERS, Q_LEARNING, create_peer
from benchmarks.learning.tasks import PEER_TRIALS, SEPSIS_TRIALS, TRIALS, expand_group_names

RESULTS_PATH = Path(__file__).with_name("peers.csv")
COLUMNS = ["task", "peer", *LearningCosts._fields, "setting_for_steps", "setting_for_lost"]


def read_results() -> list[dict[str, str]]:
    with RESULTS_PATH.open(newline="") as file:
        return list(csv.DictReader(file))


def load_best_costs(name: str, peers: tuple[str, ...] = PEERS) -> LearningCosts | None:
    """Return the minimum of each cost over `peers` on task `name`, or None without results."""
    rows = [row for row in read_results() if row["task"] == name and row["peer"] in peers]
    return (
        LearningCosts(*(min(float(row[cost]) for row in rows) for cost in LearningCosts._fields))
        if rows
        else None
    )


def _evaluate_setting(
    name: str, peer: str, setting: dict[str, float], best_costs: LearningCosts
) -> LearningCosts:
    """Measure a setting's costs. Both are monotone, so stop once neither can beat `best_costs`."""
    trial = TRIALS[name]
    seeds = trial.expand_seeds(range(1 if name in SEPSIS_TRIALS else SEED_COUNT))
    runners = [create_peer(peer, trial, seed, setting) for seed in seeds]
    for budget, costs in iter_cumulative_costs(trial, runners):
        steps_are_final = costs.steps < math.inf or costs.steps_played >= best_costs.steps
        if budget < trial.episode_count and steps_are_final and costs.lost > best_costs.lost:
            return costs._replace(lost=math.inf, regret=math.inf, steps_played=math.inf)
    return costs


def tune_peer(name: str, peer: str) -> dict[str, object]:
    best_costs, costs_by_setting = LearningCosts(*[math.inf] * 4), {}
    # The model-based peers' settings affect only exploration, so they have no effect offline.
    ignores_settings = TRIALS[name].create_logged_policy and peer != Q_LEARNING
    for setting in HYPERPARAMETER_GRIDS[peer][: 1 if ignores_settings else None]:
        costs = _evaluate_setting(name, peer, setting, best_costs)
        costs_by_setting[" ".join(f"{key}={value:g}" for key, value in setting.items())] = costs
        best_costs = LearningCosts(*map(min, best_costs, costs, strict=True))
    return {
        "task": name,
        "peer": peer,
        **{cost: f"{amount:.6g}" for cost, amount in best_costs._asdict().items()},
        "setting_for_steps": min(
            costs_by_setting, key=lambda setting: costs_by_setting[setting].steps
        ),
        "setting_for_lost": min(
            costs_by_setting, key=lambda setting: costs_by_setting[setting].lost
        ),
    }


def _save_result(row: dict[str, object]) -> None:
    rows = {(result["task"], result["peer"]): result for result in [*read_results(), row]}
    with RESULTS_PATH.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(
            rows[task, peer] for task in TRIALS for peer in PEERS if (task, peer) in rows
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tasks", nargs="*", default=list(PEER_TRIALS), help="tasks or groups of them"
    )
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    options = parser.parse_args()
    for name in expand_group_names(options.tasks):
        for peer in options.peers if TRIALS[name].has_costs else ():
            start_time = time.process_time()
            _save_result(row := tune_peer(name, peer))
            print(*row.values(), f"{time.process_time() - start_time:.0f} s", sep="  ", flush=True)


if __name__ == "__main__":
    main()
