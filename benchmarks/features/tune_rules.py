"""Search the grid of each rule on tuning seeds, and score the best point on scoring seeds."""

import sys
from functools import partial
from itertools import product

from benchmarks.features.call_center import CALL_CENTER_TASK, RESERVATION_RULE
from benchmarks.features.registry import TASKS
from benchmarks.features.task import TUNING_SEED, Rule, Task


def tune_rule(task: Task, rule: Rule) -> None:
    points = [dict(zip(rule.grid, values, strict=True)) for values in product(*rule.grid.values())]
    options = {"first_seed": TUNING_SEED}
    best = max(
        points, key=lambda point: task.score_policy(partial(rule.function, **point), **options).mean
    )
    score = task.score_policy(partial(rule.function, **best))
    note = "" if best == rule.parameters else f", but the task has {rule.parameters}"
    print(f"{task.name}, {rule.description}: {score.mean:.4g} ± {score.standard_error:.2g}", end="")
    print(f" with {best}{note}", flush=True)


def main() -> None:
    for task in map(TASKS.__getitem__, sys.argv[1:] or TASKS):
        if task.rule:
            tune_rule(task, task.rule)
        if task is CALL_CENTER_TASK:
            tune_rule(task, RESERVATION_RULE)


if __name__ == "__main__":
    main()
