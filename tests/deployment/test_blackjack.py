"""End to end: a simulator process trains a learner, whose tables then survive SIGKILL."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.learning.tasks import load_task
from tests.support.api import Learner
from tests.support.processes import Server, build_environment

EXAMPLE = Path(__file__).parents[2] / "examples/blackjack.py"


def test_blackjack_is_learned_and_survives_sigkill(tmp_path):
    with Server(f"sqlite:///{tmp_path}/monteq.db") as server:
        stdout = subprocess.check_output(
            [sys.executable, EXAMPLE], env=build_environment(url=server.url)
        )
        assert b"Your sum  20  S S S S S S S S S S" in stdout
        with server.create_http_client() as http:
            tables = Learner(http, "bj").get_tables()
        server.stop()
        server.start()
        with server.create_http_client() as http:
            assert Learner(http, "bj").get_tables() == tables
            assert Learner(http, "bj").get()["episodes"] == 150_000

    greedy = [{"stick": 0, "hit": 1, None: -1}[action] for action in tables["policy"]["greedy"]]
    assert load_task("Blackjack-v1").compute_regret(np.array(greedy)) <= 0.05
