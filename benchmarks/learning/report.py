"""The results table: costs relative to the best peer for each task, and means for each group."""

import math
from collections.abc import Collection
from statistics import geometric_mean

from benchmarks.learning.calibration import CoverageCounts
from benchmarks.learning.runs import TrialResult
from benchmarks.learning.scenarios import DriftRecoveryResult, EarlyStoppingResult, WarmStartResult
from benchmarks.learning.tasks import TRIALS
from benchmarks.learning.tune_peers import load_best_costs

INTERVAL_NAMES = ("values", "q", "value", "headroom")
EVALUATION_STAGES = ("early", "late")
MAX_DISPLAYED_REGRET = 99  # at γ = 1 a nonterminating policy has unbounded regret
LEGEND = """\
×: over the best peer tuned for the task. >: never good, so all steps played count; <: no peer was.
Intervals, early then late: the % given / the % of those that held. Width: of `value`, late."""


class Report:
    def __init__(self, peers: tuple[str, ...], measures: Collection[str]) -> None:
        self._peers, self._interval_names = peers, INTERVAL_NAMES if "intervals" in measures else ()
        self._runs_all_episodes = set(measures) != {"steps"}
        self._ratios: list[tuple[float, float]] = []
        self._coverage_counts: list[dict[tuple[str, str], CoverageCounts]] = []

    def format_header(self) -> str:
        cost_headers = (
            f"{'':24}{'steps':>10}{'×':>7}{'lost':>8}{'×':>7}{'regret':>7}{'peer':>7}{'CPU s':>6}"
        )
        interval_headers = "".join(f"{name:^17}" for name in self._interval_names)
        return f"{cost_headers}  {interval_headers}{'width' if interval_headers else ''}"

    def add_row(self, name: str, result: TrialResult) -> str:
        trial, costs, peer_costs = TRIALS[name], result.costs, load_best_costs(name, self._peers)
        steps = costs.steps if trial.has_costs else math.nan
        has_lost = trial.has_costs and self._runs_all_episodes and not trial.create_logged_policy
        lost = costs.lost if has_lost else math.nan
        steps_ratio, lost_ratio, sign = math.nan, math.nan, ""
        if peer_costs:
            lost_ratio = lost / peer_costs.lost
            if steps < math.inf or peer_costs.steps < math.inf:
                steps_ratio = min(steps, costs.steps_played) / min(
                    peer_costs.steps, peer_costs.steps_played
                )
                sign = ">" if steps == math.inf else "<" if peer_costs.steps == math.inf else ""
        self._ratios.append((steps_ratio, lost_ratio))
        self._coverage_counts.append(result.coverage_counts)
        text = (
            f"{name:24}{_format_number(steps, ',.0f'):>10}{sign + _format_ratio(steps_ratio):>7}"
            f"{_format_number(lost, '.3f'):>8}{_format_ratio(lost_ratio):>7}"
            f"{min(costs.regret, MAX_DISPLAYED_REGRET):z7.3f}"
            f"{_format_number(peer_costs.regret if peer_costs else math.nan, 'z.3f'):>7}"
            f"{result.cpu_seconds:6.1f}  "
        )
        value_counts = result.coverage_counts.get(("late", "value"), CoverageCounts())
        width = (
            f"{value_counts.width_sum / value_counts.reported_count:5.2f}"
            if value_counts.reported_count
            else ""
        )
        return text + self._format_coverage([result.coverage_counts]) + width

    def flush_means(self) -> str:
        """Format and reset the group's means: geometric for ratios, arithmetic for coverage."""
        steps, lost = (
            geometric_mean([ratio for ratio in column if ratio > 0] or [math.nan])
            for column in zip(*self._ratios, strict=True)
        )
        text = f"{'  mean':34}{_format_ratio(steps):>7}{'':8}{_format_ratio(lost):>7}{'':22}"
        text += self._format_coverage(self._coverage_counts)
        self._ratios, self._coverage_counts = [], []
        return text

    def _format_coverage(self, counts_by_task: list[dict[tuple[str, str], CoverageCounts]]) -> str:
        text = ""
        for name in self._interval_names:
            for stage in EVALUATION_STAGES:
                task_counts = [
                    counts_by_key.get((stage, name), CoverageCounts())
                    for counts_by_key in counts_by_task
                ]
                report_rates = [
                    counts.reported_count / counts.requested_count
                    for counts in task_counts
                    if counts.requested_count
                ]
                coverage_rates = [
                    counts.covered_count / counts.reported_count
                    for counts in task_counts
                    if counts.reported_count
                ]
                text += f"{_format_mean_percent(report_rates):>3}/"
                text += f"{_format_mean_percent(coverage_rates):<4}"
            text += " "
        return text


def _format_number(number: float, format_spec: str) -> str:
    return (
        "" if math.isnan(number) else "never" if number == math.inf else format(number, format_spec)
    )


def _format_ratio(ratio: float) -> str:
    return _format_number(ratio, ".2f" if ratio < 10 else ".0f")


def _format_mean_percent(fractions: list[float]) -> str:
    return f"{100 * sum(fractions) / len(fractions):.0f}" if fractions else "-"


def format_scenario_result(
    result: WarmStartResult | DriftRecoveryResult | EarlyStoppingResult,
) -> str:
    fields = result._asdict().items()
    return ", ".join(
        f"{name.replace('_', ' ')} {_format_number(value, 'z.3f')}" for name, value in fields
    )
