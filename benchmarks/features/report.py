"""Print the stored results as Markdown tables. A run that missed its threshold ranks last."""

import math
import statistics
from collections import defaultdict

from benchmarks.features.registry import TASKS
from benchmarks.features.results import RESULTS_DIRECTORY, read_rows

type Rows = list[dict[str, str]]


def group_rows(*file_names: str, key: tuple[str, ...] = ("task",)) -> dict[str, Rows]:
    groups = defaultdict(list)
    for file_name in file_names:
        for row in read_rows(RESULTS_DIRECTORY / file_name):
            groups[", ".join(row[name] for name in key)].append(row)
    return groups


def compute_median(rows: Rows, column: str) -> float:
    return statistics.median(float(row[column] or math.inf) for row in rows)


def format_runs(rows: Rows) -> str:
    """Format the steps by seed, their median, and the median CPU seconds."""
    steps = [
        f"{int(row['steps']):,}" if row["steps"] else f">{int(row['total_steps']):,}"
        for row in rows
    ]
    medians = (f"{compute_median(rows, column):,.0f}" for column in ("steps", "cpu_seconds"))
    return " | ".join(["; ".join(steps), *medians]).replace("inf", "–")


def main() -> None:
    runs, peer_runs = group_rows("monteq.csv"), group_rows("sb3.csv", key=("task", "method"))
    print("| Task | Steps by seed | Median | CPU s | Last score by seed |\n|---|---|--:|--:|---|")
    for name in filter(runs.__contains__, TASKS):
        scores = "; ".join(f"{float(row['final_score'] or 'nan'):.4g}" for row in runs[name])
        print(f"| {name} | {format_runs(runs[name])} | {scores} |")
    print("\n| Peer | Steps by seed | Median | CPU s |\n|---|---|--:|--:|")
    best_peers: dict[str, Rows] = {}
    for name, rows in sorted(peer_runs.items(), key=lambda item: compute_median(item[1], "steps")):
        best_peers.setdefault(rows[0]["task"], rows)
        print(f"| {name} | {format_runs(rows)} |")
    for column in "steps", "cpu_seconds":
        ratios = {
            name: compute_median(runs[name], column) / compute_median(rows, column)
            for name, rows in best_peers.items()
            if name in runs
        }
        details = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items())
        print(f"\nRatio of {column}: {statistics.geometric_mean(ratios.values()):.2f} ({details})")
    print("\n| Log | Regret by seed | Median | CPU s |\n|---|---|--:|--:|")
    offer_runs = group_rows("monteq_offers.csv", "offer_peers.csv", key=("task", "method"))
    for name, rows in sorted(offer_runs.items()):
        regrets = "; ".join(f"{float(row['regret']):.3f}" for row in rows)
        regret, seconds = compute_median(rows, "regret"), compute_median(rows, "cpu_seconds")
        print(f"| {name} | {regrets} | {regret:.3f} | {seconds:.2g} |")
    all_rows = [row for rows in (*runs.values(), *offer_runs.values()) for row in rows]
    stable = [int(row["is_stable"]) for row in all_rows if row.get("is_stable")]
    covered = [
        float(row["lower"]) <= float(row.get("value") or row["final_score"]) <= float(row["upper"])
        for row in all_rows
        if row.get("lower")
    ]
    print(f"\nStable in {sum(stable)} of {len(stable)} runs")
    print(f"The interval contains the measured score in {sum(covered)} of {len(covered)} runs")


if __name__ == "__main__":
    main()
