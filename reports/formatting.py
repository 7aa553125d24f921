"""Format values consistently for the page, the terminal and exported tables."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import pandas as pd

from reports.causes import OBSTACLE_COUNT_COLUMNS, OBSTACLE_LABELS
from reports.failures import OUTCOMES
from reports.run_format import WRONG_GOAL

Row = Mapping[str, Any]

MISSING_VALUE, RANGE_DASH = "\N{EM DASH}", "\N{EN DASH}"
METRIC_NAMES = {
    "success": "Success",
    "spl": "SPL",
    "soft_spl": "SoftSPL",
    "path_efficiency": "Path efficiency",
    "final_distance_m": "Final distance (m)",
    "latency_ms": "Latency (ms)",
}
_AGENT_TITLES = {
    "navwam": "NavWAM",
    "direct": "Direct policy",
    "nwm_cem": "NWM + CEM",
    "cosmos_cem": "Cosmos + CEM",
    "gnm": "GNM",
    "vint": "ViNT",
    "nomad": "NoMaD",
    "omnivla": "OmniVLA",
    "omnivla_edge": "OmniVLA-edge",
    **{name: name.capitalize() for name in ("scout", "oracle", "random", "forward", "still")},
}


def format_metric(metric: str, value: float) -> str:
    if pd.isna(value):
        return MISSING_VALUE
    if math.isinf(value):
        return "\N{INFINITY}"
    if metric == "distance_per_collision_m":
        return f"{value:,.1f}" if value < 100 else f"{value:,.0f}"
    if metric == "success":
        return f"{value:.1%}"
    if metric == "latency_ms":
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 1 else f"{value:.3f}"
    return f"{value:.2f}"


def format_interval(row: Row, metric: str) -> str:
    bounds = row[f"{metric}_low"], row[f"{metric}_high"]
    if pd.isna(bounds[0]):
        return ""
    if metric == "success":
        return f"{100 * bounds[0]:.1f}{RANGE_DASH}{100 * bounds[1]:.1f}"
    return RANGE_DASH.join(format_metric(metric, bound) for bound in bounds)


def format_success(row: Row) -> str:
    return f"{row['success']:.1%} ({row['success_count']}/{row['episodes']})"


def format_distance_bin(row: Row) -> str:
    from_m, to_m = row["from_m"], row["to_m"]
    return f"over {from_m:g} m" if math.isinf(to_m) else f"{from_m:g}{RANGE_DASH}{to_m:g} m"


def format_gap(gap: float) -> str:
    """Return `gap` in signed percentage points."""
    return f"{100 * gap:+.1f}".replace("-", "\N{MINUS SIGN}") if gap else "0"


def format_gap_interval(pair: Row) -> str:
    return f"{format_gap(pair['gap_low'])} to {format_gap(pair['gap_high'])}"


def format_p_value(p: float) -> str:
    # Three decimals near the significance level, so that 0.048 and 0.052 do not both read 0.05.
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}" if p < 0.1 else f"p = {p:.2f}"


def format_si(value: float, separator: str = "") -> str:
    """Return `value` to three significant digits, then `separator` and an SI prefix."""
    power = min(max(int(math.log10(value) // 3), 0), 6)
    return f"{value / 1000**power:.3g}{separator}{' kMGTPE'[power].strip()}"


def format_flops(count: float | None) -> str:
    return MISSING_VALUE if not count or pd.isna(count) else f"{format_si(count, ' ')}FLOPs"


def format_standing(spec: Row) -> str:
    """Return the qualifier that a reader needs to compare the agent of `spec` with others."""
    if spec.get("privileged"):
        return "sees the map"
    if spec["standing"] != "unknown":
        return str(spec["standing"])
    return "blind" if spec.get("history") == 0 else "standing unknown"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def join_names(names: list[str], max_count: int = 4) -> str:
    if len(names) > max_count:
        names = [*names[: max_count - 1], f"{len(names) - max_count + 1} others"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def format_main_failures(row: Row) -> str:
    counts = Counter({name.replace("_", " "): row[f"{name}_count"] for name in OUTCOMES[1:]})
    return ", ".join(f"{name} {count:,}" for name, count in (+counts).most_common(3)) or "none"


def format_causes(row: Row) -> str:
    """Return the causes of the failures in a summary `row`, or "" if it has no recorded ones."""
    if pd.isna(unseen_count := row["goal_unseen_failures"]):
        return ""
    counts = Counter({OBSTACLE_LABELS[key]: row[c] for key, c in OBSTACLE_COUNT_COLUMNS.items()})
    parts = []
    if obstacles := (+counts).most_common():
        parts.append("obstacle " + ", ".join(f"{label} {count:,}" for label, count in obstacles))
    if failure_count := unseen_count + row["goal_seen_failures"]:
        failures = format_count(failure_count, "failure")
        parts.append(f"goal never seen in {unseen_count:,} of {failures}")
    return "; ".join(parts)


def format_agent(label: str, model: str) -> str:
    """Return the agent's `label`, followed by its `model` unless they are the same."""
    return label if model.casefold() == label.casefold() else f"{label} ({model})"


def format_agent_title(label: str, model: str) -> str:
    """Return the name of a built-in agent as a paper prints it. Other labels are unchanged."""
    name, variant = re.findall(r"([^@ ]*)@?(.*)", label, re.DOTALL)[0]
    if name not in _AGENT_TITLES:
        return label
    title = _AGENT_TITLES[name]
    if name != "scout" and model.endswith("-scout"):  # up to release 0.6.0 it had no agent name
        title = f"Scout, run as {name}"
    return f"{title} {variant}" if "@" in label else title + variant


def describe_control(control: str) -> str:
    return {WRONG_GOAL: "shown a wrong goal", "oracle": "sees the map"}.get(control, "blind")


def format_control_name(row: Row) -> str:
    name = format_agent(row["agent"], row["model"])
    return f"{name} with a wrong goal" if row["control"] == WRONG_GOAL else name
