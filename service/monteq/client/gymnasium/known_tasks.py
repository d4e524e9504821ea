"""Names for the dimensions and actions of Gymnasium's own tasks. Only people read them."""

from typing import NamedTuple

from gymnasium.envs.toy_text import BlackjackEnv, CliffWalkingEnv, FrozenLakeEnv, TaxiEnv

from monteq.client.connection import JsonObject

_TAXI_LOCATIONS = ["red", "green", "yellow", "blue"]


class _TaskNames(NamedTuple):
    """Each field is a space-separated list."""

    state_dimensions: str
    discrete_actions: str = ""
    action_dimensions: str = ""


_CART_POLE = _TaskNames(
    "cart_position cart_velocity pole_angle pole_angular_velocity", "push_left push_right"
)
# By class name, since importing LunarLander requires Box2D.
_NAMES_BY_CLASS = {
    "CartPoleEnv": _CART_POLE,
    "CartPoleVectorEnv": _CART_POLE,
    "MountainCarEnv": _TaskNames("position velocity", "push_left coast push_right"),
    "Continuous_MountainCarEnv": _TaskNames("position velocity", action_dimensions="force"),
    "AcrobotEnv": _TaskNames(
        "cos_angle_1 sin_angle_1 cos_angle_2 sin_angle_2 angular_velocity_1 angular_velocity_2",
        "negative_torque no_torque positive_torque",
    ),
    "PendulumEnv": _TaskNames("cos_angle sin_angle angular_velocity", action_dimensions="torque"),
    "LunarLander": _TaskNames(
        "x y x_velocity y_velocity angle angular_velocity left_leg_contact right_leg_contact",
        "idle left_engine main_engine right_engine",
        "main_engine side_engine",
    ),
}


def name_dimensions(spec: JsonObject, env: object) -> None:
    """Replace the default dimension names in `spec`, if the unwrapped `env` is a known task."""
    if names := _find_task_names(env):
        for field, text in ("states", names.state_dimensions), ("actions", names.action_dimensions):
            dimensions = spec[field].get("dimensions", ())
            for dimension, name in zip(dimensions, text.split(), strict=False):
                dimension["name"] = name


def get_display_spec(env: object) -> JsonObject | None:
    """Return the MDP's `display` field for an unwrapped environment, or None if it is unknown."""
    match env:
        case FrozenLakeEnv():
            return _build_grid_display(["left", "down", "right", "up"], env.nrow, env.ncol)
        case CliffWalkingEnv():
            return _build_grid_display(["up", "right", "down", "left"], *env.shape)
        case TaxiEnv():
            passenger = {"name": "passenger", "labels": [*_TAXI_LOCATIONS, "aboard"]}
            destination = {"name": "destination", "labels": _TAXI_LOCATIONS}
            moves = ["south", "north", "east", "west", "pickup", "dropoff"]
            return _build_grid_display(moves, 5, 5, passenger, destination)
        case BlackjackEnv():
            hand = [{"name": "sum", "size": 32}, {"name": "dealer", "size": 11}]
            states = {"dimensions": [*hand, {"name": "usable_ace", "labels": ["no", "yes"]}]}
            return {
                "states": states,
                "actions": {"labels": ["stick", "hit"]},
                "grid": ["sum", "dealer"],
            }
    names = _find_task_names(env)
    if names and names.discrete_actions and not getattr(env, "continuous", False):
        return {"actions": {"labels": names.discrete_actions.split()}}
    return None


def _find_task_names(env: object) -> _TaskNames | None:
    """Match the exact class: a subclass may have other observations."""
    is_built_in = type(env).__module__.startswith("gymnasium.envs.")
    return _NAMES_BY_CLASS.get(type(env).__name__) if is_built_in else None


def _build_grid_display(
    actions: list[str], row_count: int, column_count: int, *extra_dimensions: JsonObject
) -> JsonObject:
    dimensions = [
        {"name": "row", "size": row_count},
        {"name": "column", "size": column_count},
        *extra_dimensions,
    ]
    return {
        "states": {"dimensions": dimensions},
        "actions": {"labels": actions},
        "grid": ["row", "column"],
    }
