"""Coverage of `fitted_q`'s 95% intervals, from a policy's own segments and from logs.

python -m benchmarks.network_coverage --runs 40
"""

import argparse
import time
from dataclasses import replace

import numpy as np

from monteq.algorithms.fitted_q.offline import fit_policy
from monteq.algorithms.fitted_q.segment_statistics import Estimate
from monteq.core.batch import FINAL_TERMINATED, Batch
from monteq.core.mdp import Mdp
from monteq.evaluation.function_approximation import CrossFittedLog, summarize_segments
from monteq.schemas.learners import LearnerSpec
from monteq.schemas.mdps import MdpSpec

DIMENSIONS = [{"name": name, "continuous": True} for name in "xyz"]
MDP = Mdp(MdpSpec(name="m", gamma=0.9, states={"dimensions": DIMENSIONS}, actions={"size": 2}))
SPEC = LearnerSpec(name="l", mdp="m", algorithm="fitted_q").apply_defaults(MDP.gamma)
# By name: the episode length, and whether the log has behavior probabilities.
SCENARIOS = {"one step": (1, True), "no probabilities": (1, False), "two steps": (2, True)}
EPISODE_COUNT, TRUTH_EPISODE_COUNT = 600, 50_000


def simulate_episodes(get_probabilities, episode_count, length, rng):
    """Return a batch and its mean return. Rewards are 0 or 1, and actions shift the state."""
    states, steps = rng.normal(size=(episode_count, 3)), []
    for _ in range(length):
        probabilities = get_probabilities(states)
        actions = rng.random(episode_count) < probabilities
        logits = states[:, 1] - 1 + actions * (states[:, 0] - 0.5 * states[:, 1])
        rewards = rng.random(episode_count) < 1 / (1 + np.exp(-logits))
        steps.append(
            (states, actions, rewards, np.where(actions, probabilities, 1 - probabilities))
        )
        states = 0.5 * states + rng.normal(size=states.shape) + np.outer(actions, [0, 0.5, 0])
    states, actions, rewards, probabilities = (
        np.stack(column, 1) for column in zip(*steps, strict=True)
    )
    batch = Batch(
        np.arange(episode_count + 1) * length,
        np.zeros(actions.size, np.int32),
        actions.ravel().astype(np.int32),
        rewards.ravel().astype(float),
        np.full(episode_count, FINAL_TERMINATED, np.int32),
        probabilities.ravel(),
        measurements={"states": states.reshape(-1, 3)},
    )
    return batch, (rewards @ MDP.gamma ** np.arange(length)).mean()


def compute_logging_probabilities(states):
    return 0.2 + 0.6 / (1 + np.exp(-2 * states[:, 1]))


def run_scenario(length, has_probabilities, seed):
    """Return the estimate of `learned`, and the true value of the policy that is served."""
    rng = np.random.default_rng(seed)
    batch, _ = simulate_episodes(compute_logging_probabilities, EPISODE_COUNT, length, rng)
    batch = batch if has_probabilities else replace(batch, probabilities=np.empty(0))
    result = CrossFittedLog(MDP, SPEC, batch).compare_policies({"": None}).to_evaluation("")
    served = fit_policy(MDP, SPEC, batch)
    return result, simulate_episodes(served.select_actions, TRUTH_EPISODE_COUNT, length, rng)[1]


def print_segment_coverage():
    """Monte Carlo means of returns whose true mean is 1. Equal returns get no interval."""
    rng = np.random.default_rng(0)
    for count in 5, 20, 100:
        samples = {
            "exponential": rng.exponential(size=(1000, count)),
            "rare": 20.0 * (rng.random((1000, count)) < 0.05),
        }
        for name, runs in samples.items():
            results = [
                summarize_segments(
                    Estimate(run.mean(), run.var(ddof=1), count, run.min(), run.max())
                )
                for run in runs
            ]
            holds = [item.lower <= 1 <= item.upper for item in results if np.isfinite(item.lower)]
            print(f"{count} segments, {name}: {sum(holds)} of {len(holds)} intervals hold")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=40)
    parser.add_argument("scenarios", nargs="*", choices=SCENARIOS)
    arguments = parser.parse_args()
    run_count = arguments.runs
    print_segment_coverage()
    for name in arguments.scenarios or SCENARIOS:
        scenario, start_time = SCENARIOS[name], time.process_time()
        runs = [run_scenario(*scenario, seed) for seed in range(run_count)]
        runs = [(result, truth) for result, truth in runs if np.isfinite(result.lower)]
        covered_count = sum(result.lower <= truth <= result.upper for result, truth in runs)
        width = np.mean([result.upper - result.lower for result, _ in runs])
        bias = np.mean([result.value - truth for result, truth in runs])
        print(
            f"{name}: {covered_count} of {len(runs)} intervals hold, in {run_count} runs; "
            f"width {width:.3f}, bias {bias:+.3f}, {time.process_time() - start_time:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
