"""The only response fields that may differ from an earlier release's. The changelog says why.

By release, then by kind of learner, then by route: the fields. A kind is an algorithm, with
" with a target" added where an `empirical_model` has one; or "the learner NAME"; or "*" for all.
A learner's status is the route "status". For example:

    "0.1.0": {"mc_control": {"q": {"standard_errors", "reason"}, "status": {"warnings"}}}
"""

# A few equal returns in a noisy task no longer have an error of 0.
_STANDARD_ERROR_FLOOR = {"q": {"standard_errors"}, "values": {"standard_errors"}}
# Next to a value that includes the tails of truncated episodes, this includes them too or is null.
_WITH_TAILS = {"evaluation": {"logged_value"}}
# One evaluator scores the greedy policy of every control learner on its log.
_INTERVALS = {"standard_error", "lower", "upper", "difference_standard_error"}
_INTERVALS |= {"difference_lower", "difference_upper"}
_GREEDY_FIELDS = _INTERVALS | {"value", "logged_value", "difference", "verdict", "reason"}
_GREEDY_FIELDS |= {"coverage", "effective_sample_size", "mean_weight"}
_GREEDY_EVALUATION = {"evaluation": _GREEDY_FIELDS}
_REWARD_RATES = {"reward_rate", "reward_rate_lower", "reward_rate_upper"}
# The backlog is applied by the current algorithm, and most errors are withheld.
_CHANGED_ALGORITHM = {
    "q": {"q", "c", "log_c", "standard_errors", "reason"},
    "values": {"values", "standard_errors", "reason"},
    "policy": {"greedy", "probabilities"},
}

REVISED = {
    "0.1.0": {
        "*": {"history": {"values"}},
        "mc_basic": _STANDARD_ERROR_FLOOR | _GREEDY_EVALUATION,
        "mc_exploring_starts": _GREEDY_EVALUATION,
        "off_policy_control": _GREEDY_EVALUATION,
        "mc_epsilon_greedy": _STANDARD_ERROR_FLOOR | _GREEDY_EVALUATION,
        "mc_control": _CHANGED_ALGORITHM | _GREEDY_EVALUATION,
        # Its tables are withheld, as its evaluation always was.
        "the learner flattered": {
            "q": {"q", "standard_errors", "reason"},
            "values": {"values", "standard_errors", "reason"},
        },
        "mc_prediction": _WITH_TAILS,
        # The error of a difference allows for a rare outcome that the log lacks.
        "off_policy_prediction": {"evaluation": {"logged_value", "difference_standard_error"}},
        # Plans and values are recomputed from the unchanged counts.
        "empirical_model": {
            "q": {"q", "standard_errors", "reason"},
            "values": {"values", "standard_errors", "reason"},
            "policy": {"greedy", "probabilities"},
            "evaluation": _GREEDY_FIELDS | {"exact_value"},
        },
        "empirical_model with a target": _STANDARD_ERROR_FLOOR
        | {
            "evaluation": {
                "logged_value",
                "standard_error",
                "difference",
                "difference_standard_error",
            }
        },
    },
    "0.2.0": {
        "mc_basic": _GREEDY_EVALUATION,
        "mc_exploring_starts": _GREEDY_EVALUATION,
        "mc_epsilon_greedy": _GREEDY_EVALUATION,
        "off_policy_control": _GREEDY_EVALUATION,
        # The update rule and the behavior policy have fewer heuristics. `exact_value` follows the
        # greedy policy, which here is decided by rewards that are pure noise.
        "mc_control": _CHANGED_ALGORITHM | {"evaluation": _GREEDY_FIELDS | {"exact_value"}},
        "mc_prediction": _WITH_TAILS,
        "off_policy_prediction": _WITH_TAILS,
        "empirical_model": {
            "evaluation": _GREEDY_FIELDS | _REWARD_RATES | {"headroom"},
            # Learning records the plan's value, with no interval.
            "history": {"values", "lower", "upper"},
            # The errors have no term for unseen states: a value that depends on them is null.
            # The correction for maximization bias follows the greedy plan's new penalties.
            "q": {"q", "standard_errors", "reason"},
            "values": {"values", "standard_errors", "reason"},
            "policy": {"probabilities"},  # of the behavior policy, which has fewer heuristics
        },
        # The margin by which an action must beat the baseline has changed.
        "the learner careful": {"policy": {"greedy"}, "evaluation": {"exact_value"}},
        "empirical_model with a target": {"evaluation": _INTERVALS, "history": {"lower", "upper"}},
    },
}

# `empirical_model` evaluates its target policy on the log, so it has no value once that is pruned.
REVISED["0.2.0, pruned"] = REVISED["0.2.0"] | {
    "empirical_model with a target": {
        "evaluation": _GREEDY_FIELDS | _REWARD_RATES,
        "history": {"values", "lower", "upper"},
    },
}
