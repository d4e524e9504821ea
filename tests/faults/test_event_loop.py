"""Slow work must not run on the event loop, or occupy threads that other requests need."""

import sys
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

from monteq.schemas.algorithms import TABULAR_ALGORITHMS
from tests.faults.cluster import ApiProcess
from tests.faults.startup_hooks import (
    EVENT_LOOP_COMPILE_MESSAGE,
    install_compiler_listener,
    install_solver_barrier,
)
from tests.storage.sample_database import NONUNIFORM_POLICY, TRANSITIONS
from tests.support.api import Api, expect_success, make_episode
from tests.support.processes import Server, wait_until


class CompilerListenerProcess(ApiProcess):
    startup_hook = install_compiler_listener


def _send_all_inline_requests(http):
    api = Api(http)
    spaces = {
        (0, 1, 2): {"size": 3},
        ("a", "b", "c"): {"open": True},
        (0.1, 0.5, 0.9): {"low": 0, "high": 1, "bins": 3},
    }
    learners = []
    for states, space in spaces.items():
        mdp = api.create_mdp(space, 2, 0.9)
        for algorithm, traits in TABULAR_ALGORITHMS.items():
            target = {"target_policy": NONUNIFORM_POLICY | {"states": states}}
            needs_target = not traits.supports_control and "target_policy" in traits.settings
            learners.append(
                (
                    learner := api.create_learner(mdp, algorithm, **target if needs_target else {}),
                    states,
                )
            )
            learner.post([make_episode(states, [0, 1, 0], [1, 0.5, 2], [0.5] * 3)])
            for kind in "greedy", "epsilon_greedy", *["behavior"] * traits.supports_control:
                learner.act(states, kind=kind)
                learner.act(states[:1], kind=kind, legal_actions=[[1]], seed=1)
            if traits.explores:
                trail = expect_success(
                    http.post(f"{learner.path}/step", json={"state": states[0]})
                )["trail"]
                final_step = {"trail": trail, "reward": 1, "state": states[1], "terminated": True}
                expect_success(http.post(f"{learner.path}/step", json=final_step))
    # Last, because saving compiles kernels in a thread, which could hide a compilation in `act`.
    for learner, states in learners[:: len(TABULAR_ALGORITHMS)]:
        expect_success(
            http.post("/v1/policies", json={"name": learner.name, "learner": learner.name})
        )
        expect_success(http.post(f"/v1/policies/{learner.name}/act", json={"states": states}))


def test_nothing_compiles_on_event_loop_after_warmup(tmp_path):
    with CompilerListenerProcess(f"sqlite:///{tmp_path}/monteq.db") as api:
        api.wait_until_ready()
        api.wait_for_log_event("warmed up")
        _send_all_inline_requests(api.client)
        assert EVENT_LOOP_COMPILE_MESSAGE not in api.output, api.output


def test_nothing_compiles_on_event_loop_before_warmup(tmp_path):
    program = tmp_path / "monteq"
    program.write_text(
        f"#!{sys.executable}\nimport sys; sys.path.append({str(Path(__file__).parents[2])!r})\n"
        "from tests.faults.startup_hooks import serve_without_warmup as serve; serve()\n"
    )
    program.chmod(0o700)
    with (
        Server(f"sqlite:///{tmp_path}/monteq.db", program) as server,
        server.create_http_client() as http,
    ):
        _send_all_inline_requests(http)
        assert EVENT_LOOP_COMPILE_MESSAGE not in server.output, server.output


class BlockedSolverProcess(ApiProcess):
    startup_hook = install_solver_barrier


def test_queued_solutions_block_no_other_request_and_are_dropped_on_disconnect(tmp_path):
    with BlockedSolverProcess(f"sqlite:///{tmp_path}/monteq.db") as process:
        process.wait_until_ready()
        api = Api(process.client)
        mdp = api.create_mdp(3, 2, 0.9, transitions=TRANSITIONS)
        learner = api.create_learner(api.create_mdp())
        with ExitStack() as connections:
            for index in range(40):
                connection = connections.enter_context(
                    closing(HTTPConnection("127.0.0.1", process.port))
                )
                connection.request("GET", f"/v1/mdps/{mdp}/solution?epsilon={index / 100}")
            wait_until(lambda: "solving" in process.output)
            learner.post([make_episode([0], [0], [1])])
        assert learner.get("q")["q"][0][0] == 1
        assert api.http.delete(f"/v1/mdps/{mdp}").status_code == 204
        (tmp_path / "monteq.db.go").touch()
        assert api.http.get(f"/v1/mdps/{mdp}/solution").status_code == 404
        assert process.output.count("solving") == 2
