"""Read runs, and group them into set-ups within which agents are comparable."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from reports.failures import OUTCOME_COLUMNS, classify_outcome
from reports.metrics import compute_soft_spl, compute_spl
from reports.run_format import CONTROLS, STRESS, TRACES, WRONG_GOAL, iter_traces, read_run_metadata
from reports.style import SeriesStyle, get_series_style
from reports.task_metrics import ROUTE_COLUMNS, TASK_METRICS, select_task_metrics

_KEYS = ["agent", "episode_id", "scene", "tier"]
PART_KEYS = {TRACES: [], CONTROLS: ["control"], STRESS: ["stress", "severity"]}
_COPIED = ["path_m", "contacts", "latency_ms", "error", "blank_goal", "time_limit_s"]
_CAUSES = ["goal_seen", "obstacle", "contact_bearing_deg"]
_CONTACT_POINT = ["contact_x", "contact_y", "contact_z"]
_DERIVED = ["outcome", "ending", "geodesic_m", "final_distance_m", "closest_m", "steps", "time_s"]
# The aspects in which the runs of a set-up must agree, and the settings that define each.
_SETUP_SETTINGS = {
    "protocol": ["protocol"],
    "robot": ["robot"],
    "simulator": ["simulator"],
    "timing": ["realtime"],
    "episodes": ["scenes", "episodes", "tiers", "seed", "random_goal_yaw"],
}
_POSE_TOLERANCE = 1e-3  # metres and radians


@dataclass(eq=False)
class Run:
    directory: Path
    name: str
    metadata: dict[str, Any]
    parts: dict[str, pd.DataFrame] = field(default_factory=dict)
    endpoints: dict[str, np.ndarray] = field(default_factory=dict)  # each episode's start and goal
    labels: dict[str, str] = field(default_factory=dict)  # each agent's name in the report

    @property
    def settings(self) -> dict[str, Any]:
        return self.metadata["settings"]


@dataclass(eq=False)
class EvaluationSetup:
    """Runs that have the same protocol, robot, simulator, timing and episodes."""

    runs: list[Run]
    differences: list[str]  # from the first set-up
    styles: dict[str, SeriesStyle] = field(default_factory=dict)  # consistent across set-ups

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings

    @property
    def on_robot(self) -> bool:
        return self.settings["simulator"] == "robot"

    @property
    def agents(self) -> dict[str, dict[str, Any]]:
        """Each agent's spec, by label."""
        return {
            label: {"name": name, "standing": "unknown", "flops": None}
            | run.metadata["agents"][name]
            | {"thinking": (run.settings.get("thinking") or {}).get(name)}
            for run in self.runs
            for name, label in run.labels.items()
        }

    @property
    def models(self) -> dict[str, str]:
        """The model of each agent and fixed control, by label."""
        controls = [name for run in self.runs for name in run.parts[CONTROLS]["control"].unique()]
        models = {name: name for name in controls if name != WRONG_GOAL}
        return models | {label: spec["name"] for label, spec in self.agents.items()}

    def collect_episodes(self, part: str = TRACES) -> pd.DataFrame:
        """Return one row per agent and episode in `part`, with labels in the `agent` column."""
        tables = []
        for run in self.runs:
            table = run.parts[part]
            labels = table["agent"].map(run.labels)
            if part == CONTROLS:
                labels = labels.mask(table["agent"] == table["control"], table["agent"])
            tables.append(table.assign(agent=labels, run=run.name))
        table = _concat_nonempty(tables).dropna(subset="agent")
        table.insert(1, "model", table["agent"].map(self.models))
        # A run that is given twice, or a control that two runs share, counts once.
        return table.drop_duplicates([*_KEYS[:2], *PART_KEYS[part]], ignore_index=True)


def read_setups(run_directories: Sequence[Path]) -> list[EvaluationSetup]:
    directories = {directory.resolve(): directory for directory in run_directories}
    name_counts = Counter(path.name for path in directories)
    setups: list[EvaluationSetup] = []
    for path, directory in directories.items():
        run = read_run(directory, path.name if name_counts[path.name] == 1 else str(directory))
        for setup in setups:
            if not any(_find_differences(run, other) for other in setup.runs):
                setup.runs.append(run)
                break
        else:
            first_runs = setups[0].runs if setups else []
            aspects = [aspect for other in first_runs for aspect in _find_differences(run, other)]
            setups.append(EvaluationSetup([run], list(dict.fromkeys(aspects))))
    styles: dict[str, SeriesStyle] = {}
    for setup in setups:
        _label_agents(setup.runs)
        for label in setup.agents:
            setup.styles[label] = styles.setdefault(label, get_series_style(len(styles)))
    return setups


def read_run(directory: Path, name: str) -> Run:
    run = Run(directory, name, read_run_metadata(directory))
    run.parts = {part: _read_episodes(run, part) for part in PART_KEYS}
    return run


def concat_setup_tables(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate one table per set-up. Several `tables` are numbered in a `setup` column."""
    if len(tables) == 1:
        return tables[0]
    table = _concat_nonempty([table.assign(setup=index) for index, table in enumerate(tables, 1)])
    return table[["setup", *table.columns.drop("setup")]]


def build_episode_table(setups: Sequence[EvaluationSetup], part: str = TRACES) -> pd.DataFrame:
    table = concat_setup_tables([setup.collect_episodes(part) for setup in setups])
    return table if sum(len(setup.runs) for setup in setups) > 1 else table.drop(columns="run")


def _concat_nonempty(tables: list[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat([table for table in tables if len(table)] or tables[:1], ignore_index=True)


def _read_episodes(run: Run, part: str) -> pd.DataFrame:
    radius_m, rows = run.settings["protocol"]["radius_m"], []
    copied = [*_KEYS, *PART_KEYS[part], *_COPIED, *_CAUSES, *ROUTE_COLUMNS, *TASK_METRICS]
    columns = [*copied, *OUTCOME_COLUMNS, "goal", "contact_point"]
    for trace in iter_traces(run.directory, columns, part):
        distances_m, delays_s, poses = trace["distances_m"], trace["delays_s"], trace["poses"]
        outcomes = classify_outcome(trace, radius_m), trace["outcome"]
        step_count = max(len(poses), len(distances_m)) - 1
        closest_m = distances_m.min() if len(distances_m) > step_count else np.nan
        progress = distances_m[0], distances_m[-1], closest_m, step_count, trace["times_s"][-1]
        delay_ms = 1000 * delays_s[delays_s > 0].mean() if delays_s.any() else np.nan
        contact_point = trace["contact_point"] if len(trace["contact_point"]) else [np.nan] * 3
        row = [*(trace[name] for name in copied), *outcomes, *progress, delay_ms, *contact_point]
        rows.append(row)
        if part == TRACES:
            run.endpoints[trace["episode_id"]] = np.concatenate([*poses[:1], trace["goal"]])
    table = pd.DataFrame(rows, columns=[*copied, *_DERIVED, "thinking_ms", *_CONTACT_POINT])
    measures = [name for name in table if name.endswith(("_m", "_ms", "_s", "_deg", "severity"))]
    dtypes: dict[str, Any] = dict.fromkeys([*measures, *_CONTACT_POINT, *TASK_METRICS], float)
    # These are null in runs of earlier releases.
    table = table.astype(dtypes | {"blank_goal": "Int8", "goal_seen": "Int8", "obstacle": "str"})
    table["collisions"] = table["collisions"].astype("Int64")

    success = (table["ending"] == "success").astype(int)
    geodesic_m, path_m = table["geodesic_m"], table["path_m"]
    table = table.assign(
        success=success,
        spl=compute_spl(success, geodesic_m, path_m),
        soft_spl=compute_soft_spl(geodesic_m, table["final_distance_m"], path_m),
        path_efficiency=compute_spl(success, geodesic_m - radius_m, path_m),
    )
    columns = [*_KEYS, *PART_KEYS[part], "success", "spl", "soft_spl", "path_efficiency", "outcome"]
    columns += ["geodesic_m", "path_m", "final_distance_m", "steps", "contacts", "latency_ms"]
    columns += ["ending", "closest_m", "time_s", "time_limit_s", "blank_goal"]
    columns += ROUTE_COLUMNS * bool(table["route_m"].notna().any())
    columns += [*_CAUSES, *_CONTACT_POINT, *select_task_metrics(table), "error"]
    return table[columns + ["thinking_ms"] * bool(run.settings.get("realtime"))]


def _find_differences(run: Run, other: Run) -> list[str]:
    aspects = [
        aspect
        for aspect, keys in _SETUP_SETTINGS.items()
        if any((run.settings.get(key) or None) != (other.settings.get(key) or None) for key in keys)
    ]
    plan_hashes = {run.settings.get("plan"), other.settings.get("plan")} - {None}  # not in format 1
    if len(plan_hashes) > 1 or not (aspects or _has_same_endpoints(run, other)):
        aspects.append("episodes")
    return aspects


def _has_same_endpoints(run: Run, other: Run) -> bool:
    """Compare starts and goals: another release may sample differently from the same settings."""
    episode_ids = run.endpoints.keys() & other.endpoints.keys()
    offsets = [run.endpoints[key] - other.endpoints[key] for key in episode_ids]
    return bool(np.abs(offsets).max(initial=0) <= _POSE_TOLERANCE)


def _label_agents(runs: Sequence[Run]) -> None:
    """Set the `labels` of `runs`. Different agents with one name get their run's name appended."""
    for index, run in enumerate(runs):
        for name in run.metadata["agents"]:
            same_name = [other for other in runs if name in other.metadata["agents"]]
            same_agent = [other for other in same_name if _is_same_agent(run, other, name)]
            assigned = [other.labels[name] for other in same_agent if other in runs[:index]]
            label = name if same_agent == same_name else f"{name} ({run.name})"
            run.labels[name] = [*assigned, label][0]


def _is_same_agent(run: Run, other: Run, name: str) -> bool:
    """Return whether agent `name` has the same fingerprint and path lengths in both runs."""
    fingerprints = {r.metadata["agents"][name].get("fingerprint") for r in (run, other)}
    tables = (r.parts[TRACES] for r in (run, other))
    first_m, second_m = (t[t["agent"] == name].set_index("episode_id")["path_m"] for t in tables)
    return len(fingerprints) == 1 and not ((first_m - second_m).abs() > _POSE_TOLERANCE).any()
