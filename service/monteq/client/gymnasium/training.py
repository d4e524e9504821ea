"""The training loop: creates an MDP and a learner for an environment, and runs rollouts."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, NamedTuple

from gymnasium import Space

from monteq.client.client import Client
from monteq.client.connection import JsonObject
from monteq.client.evaluation_summary import format_estimates
from monteq.client.gymnasium.discretization import BinsLike, Bounds
from monteq.client.gymnasium.environments import Environment, get_spaces
from monteq.client.gymnasium.rollouts import run_rollouts
from monteq.client.gymnasium.spaces import iter_axes
from monteq.client.gymnasium.specs import spec_of
from monteq.client.learner import Learner
from monteq.errors import Conflict, InvalidInput, NotFound
from monteq.schemas.algorithms import ALGORITHMS, AlgorithmName
from monteq.schemas.mdps import MdpInfo, SpaceSpec
from monteq.schemas.reads import Evaluation

DEFAULT_GAMMA = 0.99
# The default budgets. A step of `fitted_q` costs far more CPU time than one of a table learner.
DEFAULT_TABLE_EPISODES, DEFAULT_TABLE_STEPS = 10_000, 1_000_000
DEFAULT_NETWORK_STEPS, DEFAULT_EVALUATION_EPISODES = 50_000, 10
# An evaluation costs far more than a batch, so `until` is called only when the step count has
# grown by this factor.
EVALUATION_GROWTH_FACTOR = 1.25
FIRST_EVALUATION_STEPS = 200


class Budget(NamedTuple):
    episodes: int | None
    steps: int | None
    evaluation_episodes: int  # played by the greedy policy, after the others


def train(
    client: Client,
    env: Environment,
    name: str,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    until: Callable[[Evaluation], bool] | None = None,
    evaluation_episodes: int | None = None,
    gamma: float | None = None,
    bins: BinsLike = None,
    action_bins: BinsLike = None,
    algorithm: AlgorithmName | None = None,
    seed: int | None = None,
    max_steps: int | None = None,
    on_episode: Callable[[float], object] | None = None,
    verbose: bool = True,
    **settings: Any,
) -> Learner:
    """Train the learner `name`, creating it and its MDP if they do not exist.

    Training stops after `episodes` or `steps`, or when `until(evaluation)` is true. Then the greedy
    policy plays `evaluation_episodes`; `choose_budget` has the defaults. `settings` go to
    `Client.create_learner`. `on_episode` is called with each episode's undiscounted return.
    `verbose` prints the final evaluation.
    """
    learner = prepare_learner(client, env, name, gamma, bins, action_bins, algorithm, **settings)
    budget = choose_budget(learner, episodes, steps, evaluation_episodes, until is not None)
    with closing(run_training(learner, env, budget, until, seed, max_steps)) as results:
        for score, _ in results:
            if on_episode is not None:
                on_episode(score)
    if verbose:
        info = learner.wait()
        print(f"{name}: {info.episodes:,} episodes, {info.steps:,} steps")
        for field, text in format_estimates(learner.evaluation()).items():
            print(f"  {field}: {text}")
    return learner


def prepare_learner(
    client: Client,
    env: Environment,
    name: str,
    gamma: float | None,
    bins: BinsLike,
    action_bins: BinsLike,
    algorithm: AlgorithmName | None,
    **settings: Any,
) -> Learner:
    """Create or find the MDP and the learner. An existing MDP supplies the omitted arguments."""
    if algorithm in ALGORITHMS and not ALGORITHMS[algorithm].explores:
        exploring = (other for other, traits in ALGORITHMS.items() if traits.explores)
        raise InvalidInput(
            f"{algorithm} does not explore from the environment's own start states: "
            f"train with one of {', '.join(exploring)}"
        )
    try:
        spec = _build_existing_spec(client.mdp(name), env, gamma, bins, action_bins)
    except NotFound:
        if bins is None and algorithm in ALGORITHMS and ALGORITHMS[algorithm].tabular:
            bins = "auto"
        spec = spec_of(env, bins, action_bins) | {
            "gamma": DEFAULT_GAMMA if gamma is None else gamma
        }
    try:
        client.create_mdp(name, **spec)
        return client.create_learner(name, mdp=name, algorithm=algorithm, **settings)
    except Conflict as error:
        raise Conflict(f"{error}: train under another name") from None


def choose_budget(
    learner: Learner,
    episodes: int | None,
    steps: int | None,
    evaluation_episodes: int | None,
    has_stopping_rule: bool,
) -> Budget:
    """Apply the defaults. An explicit budget is never exceeded unless the caller says so."""
    default_evaluation_episodes = 0
    if episodes is None and steps is None:
        if ALGORITHMS[learner.algorithm].tabular:
            episodes = None if has_stopping_rule else DEFAULT_TABLE_EPISODES
            steps = DEFAULT_TABLE_STEPS
        else:
            steps, default_evaluation_episodes = DEFAULT_NETWORK_STEPS, DEFAULT_EVALUATION_EPISODES
    if evaluation_episodes is None:
        evaluation_episodes = default_evaluation_episodes
    return Budget(episodes, steps, evaluation_episodes)


def run_training(
    learner: Learner,
    env: Environment,
    budget: Budget,
    until: Callable[[Evaluation], bool] | None,
    seed: int | None,
    max_steps: int | None,
) -> Generator[tuple[float, int]]:
    """Yield each episode's return and the step count. Closing the generator flushes."""
    next_evaluation_step, run_seed = FIRST_EVALUATION_STEPS, _derive_seed(learner, seed)
    with learner.recorder(seed=run_seed) as recorder:
        for score in run_rollouts(
            recorder, env, budget.episodes, budget.steps, run_seed, max_steps
        ):
            yield score, recorder.steps
            if until and recorder.steps >= next_evaluation_step:
                next_evaluation_step = round(EVALUATION_GROWTH_FACTOR * recorder.steps)
                recorder.flush()
                if until(learner.evaluation()):
                    break
    if episodes := budget.evaluation_episodes:
        training_steps, run_seed = recorder.steps, _derive_seed(learner, seed)
        with learner.recorder("greedy", seed=run_seed) as recorder:
            for score in run_rollouts(recorder, env, episodes, None, run_seed, max_steps):
                yield score, training_steps + recorder.steps


def _derive_seed(learner: Learner, seed: int | None) -> int | None:
    """A resumed run must not replay the same random stream as new samples."""
    return None if seed is None else seed + (learner.wait().steps << 32)


def _build_existing_spec(
    stored: MdpInfo, env: Environment, gamma: float | None, bins: BinsLike, action_bins: BinsLike
) -> JsonObject:
    """Build the spec of `env` with the stored bins, names and objective, for comparison."""
    states, actions = get_spaces(env)
    if bins in (None, "auto"):
        bins = _get_stored_dimensions(stored.states, states, "state", bins == "auto") or bins
    if action_bins in (None, "auto"):
        action_bins = _get_stored_dimensions(stored.actions, actions, "action", True)
    spec = spec_of(env, bins, action_bins)
    for field, stored_space in ("states", stored.states), ("actions", stored.actions):
        pairs = zip(spec[field].get("dimensions", ()), stored_space.dimensions or (), strict=False)
        for dimension, stored_dimension in pairs:
            dimension["name"] = stored_dimension.name
    if gamma is None:
        return spec | {"gamma": stored.gamma, "objective": stored.objective}
    return spec | {"gamma": gamma}


def _get_stored_dimensions(
    stored: SpaceSpec, space: Space[Any], role: str, binned_only: bool
) -> list[JsonObject] | None:
    """Return the stored specs of the continuous axes of `space`, or None if the counts differ."""
    measured = [
        dimension.model_dump(exclude={"name"})
        for dimension in stored.dimensions or ()
        if dimension.bins or dimension.edges or (dimension.continuous and not binned_only)
    ]
    expected_count = sum(isinstance(axis, Bounds) for axis in iter_axes(space, role))
    return measured if measured and len(measured) == expected_count else None
