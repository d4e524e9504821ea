"""The simulated tasks by group and by name."""

from benchmarks.features.call_center import CALL_CENTER_TASK
from benchmarks.features.gymnasium_tasks import GYMNASIUM_TASKS
from benchmarks.features.held_out_tasks import HELD_OUT_TASKS
from benchmarks.features.lost_sales import LOST_SALES_TASKS
from benchmarks.features.tuning_tasks import TUNING_TASKS

TASK_GROUPS = {
    "gymnasium": GYMNASIUM_TASKS,
    "operations": [*LOST_SALES_TASKS, CALL_CENTER_TASK],
    "tuning": TUNING_TASKS,
    "held_out": HELD_OUT_TASKS,
}
TASKS = {task.name: task for tasks in TASK_GROUPS.values() for task in tasks}
