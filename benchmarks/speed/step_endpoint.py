"""Throughput of `/step` with concurrent simulators."""

import json
import random
import statistics
import time
from bisect import bisect
from functools import partial
from itertools import accumulate

import gymnasium
import numpy as np
import uvloop

from benchmarks.speed import baselines
from benchmarks.speed.harness import REPEAT_COUNT, print_result, run_server
from benchmarks.speed.small_requests import (
    CONNECTION_COUNT,
    RequestGenerator,
    encode_request,
    generate_load,
    repeat_request,
)
from monteq.client.gymnasium import spec_of

LOAD_SECONDS = 3


def measure_step_endpoint() -> None:
    """Calls of /step a second from 16 simulators, until the default learner has applied them."""
    with run_server() as (server, client):
        for task in "Taxi-v4", "FrozenLake8x8-v1":
            env = gymnasium.make(task)
            client.create_mdp(task, gamma=0.99, **spec_of(env))
            learner = client.create_learner(task, mdp=task)
            create_requests = partial(_generate_step_requests, env, f"/v1/learners/{task}/step")
            health_rates, step_rates = [], []
            for _ in range(1 + REPEAT_COUNT):  # the first run is a warm-up
                health_rates.append(
                    uvloop.run(
                        generate_load(
                            server.url, repeat_request(encode_request("GET", "/healthz")), 1
                        )
                    )
                )
                start_time = time.perf_counter()
                call_count = uvloop.run(generate_load(server.url, create_requests, LOAD_SECONDS))
                info = learner.wait()
                step_rates.append(call_count / (time.perf_counter() - start_time))
            baseline, rate = statistics.median(health_rates[1:]), statistics.median(step_rates[1:])
            length = f"{info.steps / info.episodes:.0f} steps an episode"
            print_result(
                task, f"{rate:6.0f} a second  {rate / baseline:4.0%} of /healthz, {length}", "50%"
            )

    step = {"state": [3], "action": [1], "reward": [-1.0], "behavior_probability": [0.5]}
    reverb_throughput = baselines.measure_reverb(
        {name: np.array(column) for name, column in step.items()}, CONNECTION_COUNT
    )
    print_result(
        "Reverb, queueing items of one step",
        f"{reverb_throughput:6.0f} a second" if reverb_throughput else "not installed",
    )


def _generate_step_requests(env: gymnasium.Env, path: str) -> RequestGenerator:
    """Yield `/step` requests, sampling from the environment's `P`, which is faster than `step`."""
    unwrapped, time_limit, sample_uniform = (
        env.unwrapped,
        env.spec.max_episode_steps,
        random.Random().random,
    )
    start_cdf = list(accumulate(unwrapped.initial_state_distrib.tolist()))
    while True:
        state = bisect(start_cdf, sample_uniform() * start_cdf[-1])
        response = json.loads((yield encode_request("POST", path, {"state": state})))
        for length in range(1, time_limit + 1):
            outcomes = unwrapped.P[state][
                response["action"]
            ]  # all are equally likely in these tasks
            _, state, reward, terminated = outcomes[int(sample_uniform() * len(outcomes))]
            request = {"trail": response["trail"], "reward": reward, "state": int(state)}
            flags = {"terminated": bool(terminated), "truncated": length == time_limit}
            response = json.loads((yield encode_request("POST", path, request | flags)))
            if terminated:
                break
