from itertools import pairwise

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit, TransformAction, TransformObservation, TransformReward
from gymnasium.wrappers.vector import DictInfoToList

from monteq.client.gymnasium import spec_of, train
from monteq.client.gymnasium.action_masks import make_mask_decoder
from monteq.client.gymnasium.spaces import build_space_spec
from monteq.core.mdp import Mdp
from monteq.core.network_behavior import EXPLORATION_POLICY_ID
from monteq.errors import Conflict, InvalidInput
from monteq.schemas.mdps import MdpSpec
from tests.client.conftest import read_log


class CounterEnv(gymnasium.Env):
    """State and reward count up from 10. Action 7 terminates; the mask depends on the count."""

    observation_space = spaces.Discrete(2000, start=10)
    action_space = spaces.Discrete(3, start=5)

    def __init__(self, can_terminate=True):
        self.can_terminate = can_terminate

    def get_info(self):
        return {"action_mask": np.array([self.count % 2, 1, self.can_terminate], np.int8)}

    def reset(self, *, seed=None, options=None):
        self.count = 10
        return self.count, self.get_info()

    def step(self, action):
        assert self.get_info()["action_mask"][action - 5]
        self.count += 1
        return self.count, self.count, action == 7, False, self.get_info()


class EchoEnv(gymnasium.Env):
    """One step, with reward 1 if the action equals the observation."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.observation = self.observation_space.sample()
        return self.observation, {}

    def step(self, action):
        assert action in self.action_space
        actual, expected = (
            spaces.flatten(self.action_space, value) for value in (action, self.observation)
        )
        return self.observation, float(np.array_equal(actual, expected)), True, False, {}


def make_vectorizer(mode):
    return lambda make_env: SyncVectorEnv([make_env] * 3, autoreset_mode=mode)


def vectorize_with_info_list(make_env):
    return DictInfoToList(make_vectorizer(AutoresetMode.SAME_STEP)(make_env))


def test_frozen_lake_reaches_optimal_value(client, name):
    env = gymnasium.make("FrozenLake-v1", is_slippery=False)
    evaluation = train(client, env, name, episodes=150, gamma=0.9, seed=0).evaluation()
    assert evaluation.exact_value == pytest.approx(0.9**5)
    assert client.solution(name).values[0] == pytest.approx(0.9**5)


@pytest.mark.parametrize("has_time_limit", [True, False])
@pytest.mark.parametrize(
    "build_env",
    [lambda make_env: make_env(), *map(make_vectorizer, AutoresetMode), vectorize_with_info_list],
)
def test_log_matches_environment_steps(client, name, build_env, has_time_limit):
    env, scores = (
        build_env(lambda: TimeLimit(CounterEnv(), 3) if has_time_limit else CounterEnv()),
        [],
    )
    limit = None if has_time_limit else 3
    learner = train(
        client,
        env,
        name,
        episodes=20,
        seed=0,
        max_steps=limit,
        on_episode=scores.append,
        algorithm="mc_epsilon_greedy",
        epsilon=1,
    )
    log = read_log(learner)
    assert learner.wait().episodes == len(scores) == 20
    assert sum(scores) == sum(row["reward"] for row in log)
    assert any(row["truncated"] for row in log)
    for row in log:
        assert (row["state"], row["reward"]) == (10 + row["step"], 11 + row["step"])
        assert row["legal_actions"] == ([5, 6, 7] if row["state"] % 2 else [6, 7])
        assert row["terminated"] == (row["action"] == 7)
        assert row["truncated"] == (row["step"] == 2 and row["action"] != 7)
        assert row.get("next_state") == (13 if row["truncated"] else None)


def test_nonterminating_environment_is_truncated(client, name):
    info = train(client, CounterEnv(can_terminate=False), name, episodes=1).wait()
    assert (info.steps, info.truncated_episodes) == (1000, 1)


@pytest.mark.parametrize(
    "build_env", [lambda make_env: make_env(), make_vectorizer(AutoresetMode.NEXT_STEP)]
)
@pytest.mark.parametrize(
    "space",
    [
        spaces.MultiDiscrete([[2], [2]], start=[[1], [-4]]),
        spaces.Tuple([spaces.Discrete(2, start=3), spaces.Dict(lit=spaces.MultiBinary(1))]),
    ],
)
def test_nested_spaces_round_trip(client, name, space, build_env):
    policy = train(client, build_env(lambda: EchoEnv(space)), name, episodes=60, seed=0).policy()
    assert len(policy.states) == 4
    assert policy.greedy == policy.states


@pytest.mark.parametrize(
    ("environment", "optimum"),
    [("CliffWalking-v1", -13), ("Taxi-v4", 7.93), ("Blackjack-v1", None)],
)
def test_extracted_dynamics_give_known_optimum(client, name, environment, optimum):
    learner = train(client, gymnasium.make(environment), name, episodes=2, gamma=1, seed=0)
    assert learner.evaluation().optimal_value == pytest.approx(optimum)


def test_dynamics_are_omitted_if_possibly_invalid():
    assert "transitions" in spec_of(gymnasium.make_vec("FrozenLake-v1", 2))
    assert "transitions" not in spec_of(TransformReward(gymnasium.make("FrozenLake-v1"), abs))
    assert "transitions" not in spec_of(gymnasium.make("Taxi-v4", fickle_passenger=True))


def test_step_budget_is_exact(client, name):
    for index, env in enumerate(
        [CounterEnv(), make_vectorizer(AutoresetMode.NEXT_STEP)(CounterEnv)]
    ):
        assert train(client, env, f"{name}-{index}", steps=23, seed=0).wait().steps == 23


def test_native_vector_environment_truncates_without_mixing_episodes(client, name):
    env = gymnasium.make_vec("CartPole-v1", 4)
    settings = {"algorithm": "mc_epsilon_greedy", "bins": 2, "max_steps": 14, "seed": 0}
    learner = train(client, env, name, episodes=40, **settings)
    log = read_log(learner)
    assert learner.wait().episodes == 40
    assert 0 < sum(row["truncated"] for row in log) < 40
    for previous_row, row in pairwise(log):
        if row["step"]:  # the cart moves for 0.02 s at its speed
            expected_position = previous_row["cart_position"] + 0.02 * previous_row["cart_velocity"]
            assert row["cart_position"] == pytest.approx(expected_position, abs=1e-6)
        else:
            assert max(abs(row[field]) for field, *_ in learner.mdp.state_dimensions) <= 0.05


def make_mask(*entries):
    return np.array(entries, np.int8)


TWO_BY_THREE = spaces.MultiDiscrete([2, 3], start=[0, 4])
NESTED = spaces.Dict(
    lights=spaces.MultiBinary(2), move=spaces.Tuple([spaces.Discrete(2, start=3), TWO_BY_THREE])
)
NESTED_MASK = {
    "lights": make_mask(2, 1),
    "move": (make_mask(0, 1), (make_mask(1, 0), make_mask(0, 0, 1))),
}


@pytest.mark.parametrize(
    ("space", "mask", "legal"),
    [
        (TWO_BY_THREE, (make_mask(0, 1), make_mask(1, 0, 1)), [(1, 4), (1, 6)]),
        (TWO_BY_THREE, make_mask(0, 1, 1, 0, 1), [(1, 4), (1, 6)]),
        (spaces.MultiDiscrete([[2], [2]]), ((make_mask(0, 1),), (make_mask(1, 0),)), [(1, 0)]),
        (spaces.MultiBinary([1, 3]), make_mask([0, 2, 1]), [(0, 0, 1), (0, 1, 1)]),
        (spaces.Tuple([spaces.Discrete(2)] * 2), (None, make_mask(0, 1)), [(0, 1), (1, 1)]),
        (NESTED, NESTED_MASK, [(0, 1, 4, 0, 6), (1, 1, 4, 0, 6)]),
    ],
)
def test_mask_decodes_for_each_space_type(space, mask, legal):
    assert list(make_mask_decoder(space)(mask)) == legal
    with pytest.raises(InvalidInput, match="action_mask"):
        make_mask_decoder(space)(make_mask(1, 1, 1, 1, 1, 1, 1))


@pytest.mark.parametrize("wrap", [lambda env: env, DictInfoToList])
def test_nested_mask_reaches_each_sub_environment(client, name, wrap):
    class MaskedEnv(EchoEnv):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)[0], {"action_mask": NESTED_MASK}

    env = wrap(SyncVectorEnv([lambda: MaskedEnv(NESTED)] * 2))
    log = read_log(train(client, env, name, episodes=6, algorithm="mc_epsilon_greedy"))
    assert [len(row["legal_actions"]) for row in log] == [2] * 6


def test_integer_box_is_continuous_only_if_large():
    small_box, large_box = (spaces.Box(-1, high, (2,), np.int16) for high in (3, 2000))
    assert build_space_spec(small_box, "state")["dimensions"][1] == {
        "name": "state_1",
        "size": 5,
        "start": -1,
    }
    assert build_space_spec(large_box, "state")["dimensions"][1]["continuous"]


def test_second_run_reuses_stored_bins(client, name):
    env, settings = gymnasium.make("Pendulum-v1"), {"algorithm": "mc_epsilon_greedy", "steps": 30}
    train(client, env, name, bins=[4, 3, {"edges": [-1, 1]}], **settings)
    learner = train(client, env, name, **settings)
    assert (learner.mdp.states.shape, learner.wait().steps) == ((4, 3, 3), 60)
    assert learner.policy().actions == [(-2,), (-1,), (0,), (1,), (2,)]
    with pytest.raises(Conflict, match="another name"):
        train(client, gymnasium.make("MountainCar-v0"), name, **settings)


@pytest.mark.parametrize(
    ("environment", "last_dimension", "actions"),
    [
        ("CartPole-v1", "pole_angular_velocity", ["push_left", "push_right"]),
        ("MountainCar-v0", "velocity", ["push_left", "coast", "push_right"]),
        ("Acrobot-v1", "angular_velocity_2", ["negative_torque", "no_torque", "positive_torque"]),
        ("Pendulum-v1", "angular_velocity", [[-2], [-1], [0], [1], [2]]),
    ],
)
def test_known_task_has_named_continuous_dimensions(environment, last_dimension, actions):
    env = gymnasium.make(environment)
    mdp = Mdp(MdpSpec(name="task", gamma=1.0, **spec_of(env)))
    assert {kind for _, kind, _ in mdp.state_dimensions} == {"continuous"}
    assert mdp.state_dimensions[-1].name == last_dimension
    assert mdp.display_actions.decode(np.arange(len(actions))) == actions
    wrapped_spec = spec_of(TransformObservation(env, np.negative, None))
    assert wrapped_spec["states"]["dimensions"][0]["name"] == "state_0"


def test_existing_mdp_keeps_its_bins_names_and_discount(client, name):
    dimensions = [{"name": f"state_{axis}", "low": -1, "high": 1, "bins": 3} for axis in range(4)]
    client.create_mdp(name, states={"dimensions": dimensions}, actions=2, gamma=0.9)
    learner = train(client, gymnasium.make("CartPole-v1"), name, steps=5)
    assert (learner.algorithm, learner.mdp.gamma) == ("empirical_model", 0.9)
    assert learner.mdp.state_dimensions[0] == ("state_0", "binned", 3)


@pytest.mark.parametrize("env_count", [None, 3])
def test_box_observation_trains_network_reproducibly(client, name, capsys, env_count):
    logs = []
    for run in range(2):
        env = gymnasium.make_vec("CartPole-v1", 3) if env_count else gymnasium.make("CartPole-v1")
        learner = train(client, env, f"{name}-{run}", steps=250, seed=0)
        assert (learner.algorithm, learner.wait().steps) == ("fitted_q", 250)
        logs.append(read_log(learner))
    assert logs[0] == logs[1]
    assert logs[0][-1]["monteq_policy_id"] == EXPLORATION_POLICY_ID  # interrupted by the budget
    assert "250 steps" in capsys.readouterr().out


def test_unbounded_dimension_is_binned_from_random_rollouts():
    class UnboundedEnv(gymnasium.Env):
        observation_space = spaces.Box(-np.inf, np.inf, (3,), float)
        action_space = spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return self.np_random.normal([5000, 0, 7], [10, 1e-4, 0]), {}

        def step(self, action):
            return self.reset()[0], 0, False, False, {}

    offset, narrow, constant = spec_of(UnboundedEnv(), "auto")["states"]["dimensions"]
    assert 4900 < offset["low"] < 4990 < 5010 < offset["high"] < 5100
    assert -1e-3 < narrow["low"] < -1e-4 < 1e-4 < narrow["high"] < 1e-3
    assert constant["low"] < 7 < constant["high"]


@pytest.mark.parametrize(
    ("space", "bins", "message"),
    [
        (spaces.Box(0, 255, (84, 84), np.uint8), None, "at most 1024 dimensions, got 7,056"),
        (spaces.Box(0, 1, (17,)), "auto", "binned automatically, got 17"),
        (spaces.Box(0, 1, (2,)), [3], "2 continuous state dimensions, got 1"),
        (spaces.Box(0, 1, (2,)), 0, "at least one bin"),
        (spaces.Box(0, 1, (2,)), "many", "a count, a list or .auto."),
        (spaces.Discrete(2), 5, "no continuous dimensions"),
        (spaces.Text(3), None, "got Text"),
    ],
)
def test_unsupported_space_or_bins_are_rejected(space, bins, message):
    with pytest.raises(InvalidInput, match=message):
        build_space_spec(space, "state", bins)


def test_taxi_display_matches_encoding_and_stored_mdp_resumes(client, name):
    env = gymnasium.make("Taxi-v4")
    spec_without_display = {
        field: value for field, value in spec_of(env).items() if field != "display"
    }
    client.create_mdp(name, gamma=0.99, **spec_without_display)
    client.create_learner(name, mdp=name, algorithm="mc_control")
    learner = train(client, env, name, episodes=1)
    display_states = learner.mdp.display_states.decode(np.array([env.unwrapped.encode(3, 1, 4, 2)]))
    assert (learner.algorithm, display_states) == ("mc_control", [[3, 1, "aboard", "yellow"]])
    assert "display" not in spec_of(TransformAction(env, lambda action: 5 - action, None))


def test_resumed_run_with_same_seed_gets_new_samples(client, name):
    for _ in range(3):
        learner = train(client, gymnasium.make("Blackjack-v1"), name, steps=1, seed=0)
    assert len({(row["state_0"], row["state_1"]) for row in read_log(learner)}) == 3
