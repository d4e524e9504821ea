"""Coverage of a learner's interval on a large, sparsely sampled continuing task.

    python -m benchmarks.lost_sales_coverage [--runs 3] [--steps 200000]

The task is Zipkin's lost-sales inventory with lead time 4, Poisson demand with mean 5, holding cost
1 and penalty 4. `empirical_model` learns on it with the best base-stock policy as its `baseline`.
"""

import argparse

import numpy as np

from benchmarks.comparison_coverage import LIMITS
from benchmarks.learning.dynamics import Ints
from monteq.algorithms.policy_snapshot import TabularPolicy
from monteq.algorithms.registry import create_tabular_algorithm
from monteq.algorithms.update import compute_delta
from monteq.core.batch import Batch
from monteq.core.fixed_policy import FixedPolicy
from monteq.core.mdp import Mdp
from monteq.evaluation.learners import LearnerEvaluator
from monteq.schemas.learners import LearnerSpec
from monteq.schemas.mdps import MdpSpec

STOCK_LEVELS, ORDER_SIZES, BASE_STOCK_LEVEL, MEAN_DEMAND, PENALTY = 36, 14, 25, 5, 4
SHAPE = STOCK_LEVELS, ORDER_SIZES, ORDER_SIZES, ORDER_SIZES  # the stock and the open orders
BATCH_STEPS, TRUE_VALUE_STEPS = 2000, 1_000_000


def simulate_step(state: int, order: int, demand: int) -> tuple[int, float]:
    stock, pipeline = divmod(state, ORDER_SIZES**3)
    arriving, later_orders = divmod(pipeline, ORDER_SIZES**2)
    next_stock = min(max(stock - demand, 0) + arriving, STOCK_LEVELS - 1)
    cost = max(stock - demand, PENALTY * (demand - stock))
    return next_stock * ORDER_SIZES**3 + later_orders * ORDER_SIZES + order, -cost


def simulate_reward_rate(actions: Ints, rng: np.random.Generator) -> float:
    state, total, orders = 0, 0.0, actions.tolist()
    for demand in rng.poisson(MEAN_DEMAND, TRUE_VALUE_STEPS).tolist():
        state, reward = simulate_step(state, orders[state], demand)
        total += reward
    return total / TRUE_VALUE_STEPS


def train_learner(step_count: int, rng: np.random.Generator) -> LearnerEvaluator:
    positions = np.indices(SHAPE).sum(axis=0).ravel()
    baseline = np.eye(ORDER_SIZES)[np.clip(BASE_STOCK_LEVEL - positions, 0, ORDER_SIZES - 1)]
    spaces = {"states": {"size": len(positions)}, "actions": {"size": ORDER_SIZES}}
    mdp = Mdp(MdpSpec(name="task", objective="average_reward", **spaces))
    spec = LearnerSpec(name="learner", mdp="task", algorithm="empirical_model", baseline={})
    algorithm = create_tabular_algorithm(mdp, spec, FixedPolicy(baseline, [], True))
    batches, state, illegal = [], 0, np.zeros((1, ORDER_SIZES), bool)
    for version in range(1, step_count // BATCH_STEPS + 1):
        policy, rows = TabularPolicy(algorithm), []
        for demand in rng.poisson(MEAN_DEMAND, BATCH_STEPS).tolist():
            row = policy.compute_probabilities(np.array([state]), illegal, "behavior", None)[0]
            order = min(int(row.cumsum().searchsorted(rng.random(), "right")), ORDER_SIZES - 1)
            next_state, reward = simulate_step(state, order, demand)
            rows.append((state, order, reward, row[order]))
            state = next_state
        states, actions, rewards, probabilities = np.array(rows).T.copy()
        batch = Batch(
            np.array([0, BATCH_STEPS]),
            states.astype(np.int32),
            actions.astype(np.int32),
            rewards,
            np.array([state], np.int32),
            probabilities,
            continued=np.array([version > 1]),
        )
        batches.append(batch)
        algorithm.apply_delta(compute_delta(algorithm, {version: batch}, LIMITS)[0], version)
    return LearnerEvaluator.from_batches(algorithm, batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=200_000)
    options = parser.parse_args()
    for seed in range(options.runs):
        evaluator = train_learner(options.steps, rng := np.random.default_rng(seed))
        result, policy = evaluator.evaluate_own_policy(), TabularPolicy(evaluator.algorithm)
        states = np.arange(evaluator.algorithm.states.size, dtype=np.int32)
        actions = policy.get_greedy_actions(states, policy.get_illegal_mask(states))
        print(
            f"true cost {-simulate_reward_rate(actions, rng):.3f}, estimate {-result.value:.3f} "
            f"({-result.upper:.3f} to {-result.lower:.3f}), logged {-result.logged_value:.3f}",
            result.reason or "",
        )


if __name__ == "__main__":
    main()
