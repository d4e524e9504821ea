"""The settings and capabilities of each algorithm."""

from typing import Any, Literal, NamedTuple

AlgorithmName = Literal[
    "mc_prediction",
    "mc_basic",
    "mc_exploring_starts",
    "mc_epsilon_greedy",
    "off_policy_prediction",
    "off_policy_control",
    "mc_control",
    "empirical_model",
    "fitted_q",
]

DEFAULT_ALGORITHM: AlgorithmName = "empirical_model"
DEFAULT_EPSILON = 0.1


class AlgorithmTraits(NamedTuple):
    settings: dict[str, Any]  # the accepted settings and their defaults (None: no default)
    supports_control: bool = True  # can optimize a policy, not only evaluate one
    explores: bool = False  # its `behavior` policy covers all actions without exploring starts
    needs_probabilities: bool = False  # requires the behavior probability of each logged action
    batchwise: bool = False  # each batch's means replace the previous ones, so boundaries matter
    stepwise: bool = False  # learns from single transitions, so chunking episodes is lossless
    supports_average_reward: bool = False
    tabular: bool = True  # has a row for each state, so the states must be enumerable


_SAMPLE_MEAN_SETTINGS = {"visits": "first", "truncation": "bootstrap", "recency": 0.0}
_ON_POLICY_SETTINGS = _SAMPLE_MEAN_SETTINGS | {"step_size": None}
_CONTROL_SETTINGS = {"initial_policy": None}
_EPSILON_GREEDY_SETTINGS = _CONTROL_SETTINGS | {"epsilon": DEFAULT_EPSILON, "epsilon_decay": None}

ALGORITHMS: dict[AlgorithmName, AlgorithmTraits] = {
    "mc_prediction": AlgorithmTraits(_ON_POLICY_SETTINGS, supports_control=False),
    "mc_basic": AlgorithmTraits(
        _ON_POLICY_SETTINGS | _CONTROL_SETTINGS | {"visits": "initial", "truncation": "terminal"},
        batchwise=True,
    ),
    "mc_exploring_starts": AlgorithmTraits(_ON_POLICY_SETTINGS | _CONTROL_SETTINGS),
    "mc_epsilon_greedy": AlgorithmTraits(
        _ON_POLICY_SETTINGS | _EPSILON_GREEDY_SETTINGS, explores=True
    ),
    "off_policy_prediction": AlgorithmTraits(
        _SAMPLE_MEAN_SETTINGS | {"estimator": "weighted", "target_policy": None},
        supports_control=False,
        needs_probabilities=True,
    ),
    "off_policy_control": AlgorithmTraits(
        _SAMPLE_MEAN_SETTINGS | _EPSILON_GREEDY_SETTINGS | {"visits": "every"},
        explores=True,
        needs_probabilities=True,
    ),
    "mc_control": AlgorithmTraits(
        _SAMPLE_MEAN_SETTINGS | _CONTROL_SETTINGS | {"visits": "every"}, explores=True
    ),
    "empirical_model": AlgorithmTraits(
        _CONTROL_SETTINGS
        | {"truncation": "bootstrap"}
        | dict.fromkeys(("target_policy", "baseline", "half_life_steps")),
        explores=True,
        stepwise=True,
        supports_average_reward=True,
    ),
    "fitted_q": AlgorithmTraits(
        {"truncation": "bootstrap"}
        | dict.fromkeys(("baseline", "half_life_steps", "epsilon", "trace_decay")),
        explores=True,
        supports_average_reward=True,
        tabular=False,
    ),
}
TABULAR_ALGORITHMS = {name: traits for name, traits in ALGORITHMS.items() if traits.tabular}
