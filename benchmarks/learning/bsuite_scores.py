"""Run DeepMind's bsuite through the client and score it with bsuite's analysis (1 is best).

All experiments use one configuration: open states labelled by the observation's nonzero indices, γ
= 1, and a recorder with default settings.
"""

import argparse
import importlib
import tempfile
from statistics import mean
from typing import Any

import numpy as np
import pandas as pd
from bsuite import bsuite
from bsuite.utils.wrappers import Logging

from monteq.client import Client
from tests.support.processes import Server

EXPERIMENTS = ("bandit", "bandit_noise", "catch", "catch_noise", "deep_sea", "deep_sea_stochastic")
MIN_SCORED_EPISODES = 100  # bsuite does not score the stochastic DeepSea earlier

# bsuite's analysis of DeepSea calls a method that pandas 2 removed.
pd.Series.append = lambda series, other: pd.concat([series, other])


class InMemoryLogger(list[dict[str, Any]]):
    """A bsuite logger."""

    write = list.append


def _import_experiment_module(experiment: str, module_name: str) -> Any:
    return importlib.import_module(f"bsuite.experiments.{experiment}.{module_name}")


def _compute_score(experiment: str, log: pd.DataFrame) -> float:
    return float(_import_experiment_module(experiment, "analysis").score(log))


def _is_score_final(experiment: str, log: pd.DataFrame) -> bool:
    """Return whether more episodes cannot change the score.

    DeepSea scores 1 if it is solved within 2^size + 100 episodes, whatever happens later.
    """
    last_row = log.iloc[-1]
    if "size" not in log or last_row["episode"] < MIN_SCORED_EPISODES:
        return False
    return (
        _compute_score(experiment, log) == 1 or last_row["episode"] >= 2 ** last_row["size"] + 100
    )


def run_experiment(
    client: Client, experiment: str, setting_index: int, **settings: Any
) -> pd.DataFrame:
    """Run one setting of an experiment's sweep and return bsuite's log."""
    sweep = _import_experiment_module(experiment, "sweep")
    rows, name = InMemoryLogger(), f"{experiment}-{setting_index}"
    environment = Logging(bsuite.load(experiment, sweep.SETTINGS[setting_index]), rows)
    action_count = int(environment.action_spec().num_values)
    client.create_mdp(name, states={"open": True}, actions=action_count, gamma=1)
    log = pd.DataFrame()
    with client.create_learner(name, mdp=name, **settings).recorder(seed=setting_index) as recorder:
        for _ in range(sweep.NUM_EPISODES):
            episode, time_step = recorder.episode(), environment.reset()
            while not time_step.last():
                time_step = environment.step(
                    episode.act(str(np.flatnonzero(time_step.observation).tolist()))
                )
                episode.reward(time_step.reward)
            episode.end()
            if len(rows) > len(log):
                log = pd.DataFrame(rows).assign(**sweep.SETTINGS[setting_index])
                if _is_score_final(experiment, log):
                    break
    return log


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="*", default=EXPERIMENTS, help=", ".join(EXPERIMENTS))
    parser.add_argument("--algorithm", help="by default, the one that Monteq recommends")
    parser.add_argument(
        "--every",
        type=int,
        default=1,
        help="play every n-th setting of each sweep: 4 keeps each scale of noise, and 6 sizes",
    )
    options = parser.parse_args()
    settings = {"algorithm": options.algorithm} if options.algorithm else {}

    scores = []
    with (
        tempfile.TemporaryDirectory() as directory,
        Server(f"sqlite:///{directory}/monteq.db") as server,
        Client(server.url) as client,
    ):
        for experiment in options.experiments:
            setting_indices = range(len(_import_experiment_module(experiment, "sweep").SETTINGS))
            logs = [
                run_experiment(client, experiment, index, **settings)
                for index in setting_indices[:: options.every]
            ]
            scores.append(_compute_score(experiment, pd.concat(logs, ignore_index=True)))
            setting_scores = " ".join(f"{_compute_score(experiment, log):.2f}" for log in logs)
            summary = f"{len(logs)} of {len(setting_indices)} settings: {setting_scores}"
            print(f"{experiment:20}{scores[-1]:6.3f}  ({summary})", flush=True)
    print(f"{'mean':20}{mean(scores):6.3f}")


if __name__ == "__main__":
    main()
