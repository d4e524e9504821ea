"""Run by smoke_client.py in an environment that has only monteq-client and its dependencies."""

import random
import sys
from importlib.util import find_spec

import monteq
from monteq.client import ExportedPolicy

name, extras = sys.argv[1:]
assert monteq.__file__.startswith(sys.prefix)
assert not any(map(find_spec, ["monteq.server", "fastapi", "numba", "pyarrow", "scipy"]))
assert bool(find_spec("gymnasium")) == (extras == "gymnasium")

with monteq.Client() as client:
    client.create_mdp(name, states=2, actions=["left", "right"], gamma=1)
    learner = client.create_learner(name, mdp=name)
    with learner.recorder(seed=0) as recorder:
        for _ in range(30):
            episode = recorder.episode()
            episode.reward(episode.act(0) == "right")
            episode.end()
    learner.send_arrays(
        lengths=[1] * 20, states=[1] * 20, actions=["left", "right"] * 10, rewards=[1, 0] * 10
    )
    learner.save_policy(name).export("policy.json")

    # The best action depends on the sign of a continuous value, and is "left" if it is missing.
    states = {"dimensions": [{"name": "offset", "continuous": True}]}
    client.create_mdp(f"{name}-network", states=states, actions=["left", "right"], gamma=1)
    learner = client.create_learner(f"{name}-network", mdp=f"{name}-network")
    assert learner.algorithm == "fitted_q"
    rng = random.Random(0)
    with learner.recorder(seed=0) as recorder:
        for _ in range(600):
            offset, episode = rng.choice([None, rng.uniform(-1, 1)]), recorder.episode()
            episode.reward((episode.act([offset]) == "right") * (offset or -1))
            episode.end()
    learner.save_policy(f"{name}-network").export("network.json")

    if extras == "gymnasium":
        import gymnasium

        from monteq.client.gymnasium import train

        env = gymnasium.make("FrozenLake-v1", is_slippery=False)
        learner = train(client, env, f"{name}-lake", episodes=150, gamma=0.9, seed=0)
        assert abs(learner.evaluation().exact_value - 0.9**5) < 1e-9
        learner = train(client, gymnasium.make("CartPole-v1"), f"{name}-pole", steps=300, seed=0)
        assert (learner.algorithm, learner.wait().steps) == ("fitted_q", 300)

assert ExportedPolicy.load("policy.json").act([0, 1]).actions == ["right", "left"]
actions = ExportedPolicy.load("network.json").act([[-0.8], [0.8], [None]]).actions
assert actions == ["left", "right", "left"]
