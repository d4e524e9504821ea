"""Learn Gymnasium's Blackjack over plain HTTP. Start the service first: `monteq serve`."""

import os
import random
import sys

import gymnasium
import httpx

EPISODES = int(sys.argv[1]) if len(sys.argv) > 1 else 150_000
ACTIONS = ["stick", "hit"]
STATE_DIMENSIONS = [
    {"name": "sum", "size": 32},
    {"name": "dealer", "size": 11},
    {"name": "ace", "size": 2},
]

api_key = os.environ.get("MONTEQ_API_KEY")
http = httpx.Client(
    base_url=os.environ.get("MONTEQ_URL", "http://127.0.0.1:8000") + "/v1",
    headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
    event_hooks={"response": [httpx.Response.raise_for_status]},
    timeout=120,
)
env = gymnasium.make("Blackjack-v1")
env.reset(seed=0)
random.seed(0)


def play_episode(policy: dict[tuple[int, ...], list[float]]) -> dict[str, list[object]]:
    episode: dict[str, list[object]] = {"states": [], "actions": [], "rewards": []}
    (state, _), terminated = env.reset(), False
    while not terminated:
        [action] = random.choices([0, 1], policy[state])
        episode["states"].append(state)
        episode["actions"].append(ACTIONS[action])
        state, reward, terminated, _, _ = env.step(action)
        episode["rewards"].append(reward)
    return episode


spaces = {"states": {"dimensions": STATE_DIMENSIONS}, "actions": {"labels": ACTIONS}}
http.post("/mdps", json={"name": "blackjack", "gamma": 1, **spaces})
http.post("/learners", json={"name": "bj", "mdp": "blackjack"})

for episode_count in range(0, EPISODES, 2000):
    table = http.get("/learners/bj/policy", params={"kind": "behavior"}).json()
    policy = dict(zip(map(tuple, table["states"]), table["probabilities"], strict=True))
    episodes = [play_episode(policy) for _ in range(min(2000, EPISODES - episode_count))]
    http.post("/learners/bj/episodes", params={"wait": 60}, json={"episodes": episodes})

print("No usable ace. H: hit, S: stick.\nDealer shows  A 2 3 4 5 6 7 8 9 10")
for total in range(20, 11, -1):
    hands = [[total, dealer, 0] for dealer in range(1, 11)]
    actions = http.post("/learners/bj/act", json={"states": hands}).json()["actions"]
    print(f"Your sum {total:3} ", *((action or "?")[0].upper() for action in actions))
