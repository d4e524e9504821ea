"""Measure Monteq's defaults through a temporary server, and store the results."""

import argparse
from pathlib import Path

from benchmarks.features.offers import OFFER_TASKS
from benchmarks.features.registry import TASK_GROUPS, TASKS
from benchmarks.features.results import RESULTS_DIRECTORY, save_row
from benchmarks.features.runs import run_offer_task, run_simulated_task
from benchmarks.speed.harness import run_server

offer_tasks = {task.name: task for task in OFFER_TASKS}
groups = {name: [task.name for task in tasks] for name, tasks in TASK_GROUPS.items()}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "tasks", nargs="*", choices=[*groups, *TASKS, *offer_tasks], help="default: all but held_out"
)
parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
parser.add_argument("--until", choices=["threshold", "budget", "stability"], default="threshold")
parser.add_argument(
    "--budget-factor", type=float, default=1, help="give up after this multiple of the step budget"
)
parser.add_argument("--output-directory", type=Path, default=RESULTS_DIRECTORY)
arguments = parser.parse_args()
selection = arguments.tasks or ["gymnasium", "operations", "tuning", *offer_tasks]
names = [name for item in selection for name in groups.get(item, [item])]

with run_server() as (server, _):
    for seed in arguments.seeds:
        for name in names:
            if name in offer_tasks:
                row = run_offer_task(server, offer_tasks[name], seed)
                save_row(arguments.output_directory / "monteq_offers.csv", row)
            else:
                row = run_simulated_task(
                    server, TASKS[name], seed, arguments.until, arguments.budget_factor
                )
                save_row(arguments.output_directory / "monteq.csv", row)
