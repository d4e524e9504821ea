"""Benchmark a learner on each task against the best peer algorithm tuned for that task."""

import argparse
import json
import pkgutil
import tempfile
from contextlib import ExitStack
from functools import partial

from benchmarks.learning import report, runs, scenarios
from benchmarks.learning.agents import HttpAgent, InProcessAgent
from benchmarks.learning.costs import SEED_COUNT
from benchmarks.learning.peers import PEERS
from benchmarks.learning.tasks import TRIAL_GROUPS, TRIALS
from monteq.client import Client
from tests.support.processes import Server

SCENARIOS = ("baseline", "initial_policy", "change", "stopping")


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning", description=__doc__)
    parser.add_argument(
        "tasks",
        nargs="*",
        default=["gymnasium", "tuning"],
        help=f"tasks, groups ({', '.join(TRIAL_GROUPS)}) or scenarios ({', '.join(SCENARIOS)})",
    )
    parser.add_argument("--algorithm", help="by default, the one that Monteq recommends")
    parser.add_argument("--settings", type=json.loads, default={}, help="the learner's, as JSON")
    parser.add_argument("--agent", type=pkgutil.resolve_name, help="module:name of another learner")
    parser.add_argument("--http", action="store_true", help="go through the client and a server")
    parser.add_argument("--measures", nargs="+", choices=runs.MEASURES, default=runs.MEASURES)
    parser.add_argument("--seeds", type=int, default=SEED_COUNT)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    options = parser.parse_args()
    if unknown := set(options.tasks) - {*TRIALS, *TRIAL_GROUPS, *SCENARIOS}:
        parser.error(f"unknown tasks {sorted(unknown)}; expected any of {', '.join(TRIALS)}")
    return options


def run_benchmark(
    create_agent: runs.AgentFactory,
    names: list[str],
    seeds: range = range(SEED_COUNT),
    measures: tuple[str, ...] = runs.MEASURES,
    peers: tuple[str, ...] = PEERS,
) -> None:
    """Print a table for the tasks and groups in `names`, then run the scenarios in it."""
    table = report.Report(peers, measures)
    groups = [list(TRIAL_GROUPS[name]) for name in names if name in TRIAL_GROUPS]
    groups = [group for group in (*groups, [name for name in names if name in TRIALS]) if group]
    if groups:
        print(table.format_header())
    for group in groups:
        for name in group:
            result = runs.run_trial(TRIALS[name], create_agent, seeds, measures)
            print(table.add_row(name, result), flush=True)
        print(table.flush_means())
    for name in filter(SCENARIOS.__contains__, names):
        if name == "change":
            result = scenarios.measure_drift_recovery(create_agent, seeds)
            print("demand triples:", report.format_scenario_result(result))
        elif name == "stopping":
            for task in scenarios.EARLY_STOPPING_TASKS:
                result = scenarios.measure_early_stopping(task, create_agent, seeds)
                print(f"{name} on {task}:", report.format_scenario_result(result))
        else:
            for task in scenarios.HEURISTIC_POLICIES:
                result = scenarios.measure_warm_start(task, create_agent, seeds, name)
                print(f"{name} on {task}:", report.format_scenario_result(result))


def main() -> None:
    options = _parse_options()
    settings = options.settings | ({"algorithm": options.algorithm} if options.algorithm else {})
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    print(report.LEGEND)
    with ExitStack() as stack:
        agent_class = options.agent or InProcessAgent
        if options.http:
            directory = stack.enter_context(tempfile.TemporaryDirectory())
            server = stack.enter_context(Server(f"sqlite:///{directory}/monteq.db"))
            agent_class = partial(HttpAgent, stack.enter_context(Client(server.url)))
        run_benchmark(
            partial(agent_class, **settings), options.tasks, seeds, options.measures, options.peers
        )


if __name__ == "__main__":
    main()
