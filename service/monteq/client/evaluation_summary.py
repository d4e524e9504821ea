"""An evaluation as lines of text, for `train` and the command line."""

from monteq.errors import format_number
from monteq.schemas.reads import Evaluation


def format_estimates(evaluation: Evaluation) -> dict[str, str]:
    """Return the estimates that `evaluation` has, each with its interval, by display name."""
    value = format_estimate(evaluation.value, evaluation.lower, evaluation.upper)
    if evaluation.value == evaluation.reward_rate:  # average reward, or both are None
        value = "withheld" if value is None else None
    fields = {
        "score": format_estimate(evaluation.score, evaluation.score_lower, evaluation.score_upper),
        "episode length": format_estimate(
            evaluation.episode_length,
            evaluation.episode_length_lower,
            evaluation.episode_length_upper,
        ),
        "value": value,
        "reward per unit of time": format_estimate(
            evaluation.reward_rate, evaluation.reward_rate_lower, evaluation.reward_rate_upper
        ),
        "because": evaluation.reason,
        "headroom": format_estimate(evaluation.headroom),
        "exact value": format_estimate(evaluation.exact_value),
        "optimal value": format_estimate(evaluation.optimal_value),
    }
    return {name: text for name, text in fields.items() if text is not None}


def format_estimate(
    value: float | None, lower: float | None = None, upper: float | None = None
) -> str | None:
    if value is None:
        return None
    if lower is None or upper is None:
        return format_number(value)
    return (
        f"{format_number(value)} (95% interval: {format_number(lower)} to {format_number(upper)})"
    )
