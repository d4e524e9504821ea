"""Each function prints a soak measurement, and returns whether it meets its target."""

import statistics


def check_timing(label, seconds, target):
    summary = f"median {statistics.median(seconds):.3f} s, worst {max(seconds):.3f} s"
    return check_result(
        label, f"{summary} of {len(seconds)} (target {target} s)", max(seconds) < target
    )


def check_result(label, summary, is_met):
    print(f"  {label}: {summary}{'' if is_met else '  MISSED'}", flush=True)
    return is_met
