"""Run inside the image by `make image`: starts the service there, and learns from one batch."""

import json
import os
import subprocess
import sys
import time

from monteq import Client

start_time = time.monotonic()
command = ["monteq", "serve", "--host", "127.0.0.1", "--port", "0"]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
    try:
        for line in server.stderr:
            print(line, end="", file=sys.stderr)
            if '"listening"' in line:
                break
        with Client(json.loads(line)["url"]) as client:
            client.create_mdp("coin", states=1, actions=["heads", "tails"], gamma=1)
            learner = client.create_learner("coin", mdp="coin")
            episodes = [
                {"states": [0], "actions": [side], "rewards": [reward]}
                for side, reward in [("heads", 0), ("tails", 1)] * 20
            ]
            learner.send(episodes)
            assert learner.policy()[0] == "tails"
    finally:
        server.terminate()
assert server.returncode == 0
print(
    f"User {os.getuid()} learned the policy {time.monotonic() - start_time:.1f} s after the start."
)
