"""Errors against recorded trajectories, as NWM's evaluation defines them, and their intervals."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from reports.formatting import format_agent_title
from reports.intervals import compute_mean_interval, compute_rate_interval
from reports.table_formats import DisplayTable

SUCCESS_RADIUS_M = 1.0
STATIONARY_CONTROL, STRAIGHT_CONTROL = "standing still", "going straight"
EPISODE_COLUMNS = [
    *("agent", "model", "horizon", "episode_id", "trajectory", "frame", "scene"),
    *("ate_m", "rpe_m", "final_error_m", "yaw_error_deg", "success", "subject_consistency"),
    *("distance_m", "turn_deg", "chained", "error"),
]
_METRICS = ("ate_m", "rpe_m", "success", "subject_consistency", "final_error_m", "yaw_error_deg")
_EXTRA_COLUMNS = (
    *("latency_ms", "flops", "peak_memory_mb", "memory"),
    *("candidates", "standing", "unreadable_trajectories"),
)


def compute_ate(predicted: np.ndarray, recorded: np.ndarray) -> np.ndarray:
    """Return the RMS position error over waypoints (..., H, >= 2), without alignment or scaling."""
    return _compute_rms(predicted[..., :2] - recorded[..., :2])


def compute_rpe(predicted: np.ndarray, recorded: np.ndarray) -> np.ndarray:
    """Return the RMS error of the H - 1 displacements between waypoints, ignoring heading."""
    return _compute_rms(np.diff(predicted[..., :2] - recorded[..., :2], axis=-2))


def score_episodes(rows: pd.DataFrame) -> pd.DataFrame:
    """Return `rows` with the errors between their (H, 3) `predicted` and `recorded` paths."""
    scores = []
    for _, group in rows.groupby("horizon"):
        predicted, recorded = np.stack(group["predicted"]), np.stack(group["recorded"])
        final_offset = predicted[:, -1] - recorded[:, -1]
        final_m = np.hypot(final_offset[:, 0], final_offset[:, 1])
        columns = {
            "ate_m": compute_ate(predicted, recorded),
            "rpe_m": compute_rpe(predicted, recorded),
            "final_error_m": final_m,
            "yaw_error_deg": np.abs(np.angle(np.exp(1j * final_offset[:, 2]), deg=True)),
            # A final error of exactly 1 m fails, regardless of rounding in the poses.
            "success": ((final_m < SUCCESS_RADIUS_M - 1e-6) & group["error"].isna()).astype(int),
            "distance_m": np.hypot(recorded[:, -1, 0], recorded[:, -1, 1]),
            "turn_deg": np.degrees(np.unwrap(recorded[..., 2])[:, -1]),
            "subject_consistency": group["subject_consistency"].astype(float),
        }
        scores.append(group.assign(**columns).round(12))  # a perfect path scores exactly 0
    return pd.concat(scores).sort_index()


def score_controls(episodes: pd.DataFrame, median_step_m: float) -> pd.DataFrame:
    """Return the scores of standing still, and of going straight at `median_step_m` per frame."""
    rows = episodes.drop_duplicates(["horizon", "episode_id"])
    controls = [
        rows.assign(
            agent=name,
            model=name,
            predicted=[np.outer(np.arange(1, h + 1), [step_m, 0, 0]) for h in rows["horizon"]],
            error=None,
            chained="no",
            subject_consistency=consistency,
        )
        for name, step_m, consistency in (
            (STATIONARY_CONTROL, 0.0, rows["start_consistency"].astype(float)),
            (STRAIGHT_CONTROL, median_step_m, np.nan),
        )
    ]
    return score_episodes(pd.concat(controls, ignore_index=True))


def get_clusters(episodes: pd.DataFrame) -> pd.Series:
    """Return each episode's cluster: its scene, or its trajectory if the scene is unknown."""
    return episodes["scene"].where(episodes["scene"].notna(), episodes["trajectory"])


def summarise_scores(
    episodes: pd.DataFrame,
    spacing_m: float | None,
    extras: Mapping[tuple[str, int], Mapping[str, Any]],
) -> pd.DataFrame:
    """Return one row per agent and horizon, including the columns that `extras` has for it."""
    rows = []
    for (agent, horizon), group in episodes.groupby(["agent", "horizon"], sort=False):
        model = group["model"].iloc[0]
        row = {"agent": agent, "model": model, "horizon": horizon, "episodes": len(group)}
        for metric in _METRICS:
            estimator = compute_rate_interval if metric == "success" else compute_mean_interval
            names = metric, f"{metric}_low", f"{metric}_high"
            row.update(zip(names, estimator(group[metric], get_clusters(group))))
        for name in ("ate", "rpe"):
            row[f"{name}_units"] = row[f"{name}_m"] / spacing_m if spacing_m else np.nan
        row["chained"] = next((mode for mode in group["chained"] if mode != "no"), "no")
        row["agent_errors"] = int(group["error"].notna().sum())
        row.update({name: extras.get((agent, horizon), {}).get(name) for name in _EXTRA_COLUMNS})
        rows.append(row)
    dtypes = dict.fromkeys(["latency_ms", "flops", "peak_memory_mb", "candidates"], float)
    return pd.DataFrame(rows).astype(dtypes)


def build_waypoint_table(episodes: pd.DataFrame) -> pd.DataFrame:
    """Return one row per predicted pose in `episodes`, with the recorded pose."""
    row_indices = np.repeat(np.arange(len(episodes)), episodes["horizon"])
    columns = {"step": np.concatenate([np.arange(1, h + 1) for h in episodes["horizon"]])}
    for prefix, source in (("", "predicted"), ("recorded_", "recorded")):
        names = (prefix + name for name in ("forward_m", "left_m", "yaw_rad"))
        columns.update(zip(names, np.concatenate(episodes[source].tolist()).T))
    keys = episodes[["agent", "model", "horizon", "episode_id"]]
    return keys.iloc[row_indices].assign(**columns)


def describe_agent_errors(episodes: pd.DataFrame) -> list[str]:
    return [
        f"{agent} failed {len(failed):,} times ({failed['error'].iloc[0]}). Each is scored as "
        "standing still from there, and never as a success."
        for agent, failed in episodes.dropna(subset="error").groupby("agent", sort=False)
    ]


def format_score(value: float, format_spec: str = ".3f") -> str:
    return "-" if pd.isna(value) else format(value, format_spec)


def format_score_interval(row: Mapping[str, Any], metric: str, format_spec: str = ".3f") -> str:
    low, high = row[f"{metric}_low"], row[f"{metric}_high"]
    return "" if pd.isna(low) else f"{low:{format_spec}} to {high:{format_spec}}"


def build_console_table(summary: pd.DataFrame, controls: pd.DataFrame) -> list[list[str]]:
    rows = summary.to_dict("records")
    rows += [
        {**row, "agent": f"({row['agent']})", "model": "-"} for row in controls.to_dict("records")
    ]
    header = ["horizon", "agent", "model", "ATE m", "95%", "RPE m", "within 1 m", "consistency"]
    return [[*header, "latency ms"]] + [
        [
            str(row["horizon"]),
            row["agent"],
            row["model"],
            format_score(row["ate_m"]),
            format_score_interval(row, "ate_m"),
            format_score(row["rpe_m"]),
            format_score(row["success"], ".0%"),
            format_score(row["subject_consistency"]),
            format_score(row["latency_ms"], ",.1f"),
        ]
        for row in sorted(rows, key=lambda row: row["horizon"])
    ]


def build_display_table(summary: pd.DataFrame, controls: pd.DataFrame) -> DisplayTable:
    """Return the console table with episode counts and full headers, for LaTeX and downloads."""
    data = pd.concat([summary, controls.dropna(axis=1, how="all")], ignore_index=True)
    data = data.sort_values("horizon", kind="stable")
    header = ["Agent", "Model", "Horizon", "Episodes", "ATE (m)", "95% interval", "RPE (m)"]
    header += [f"Within {SUCCESS_RADIUS_M:g} m", "Subject consistency", "Latency (ms)"]
    rows = [
        [agent, model, horizon, f"{episode_count:,}", *cells]
        for (horizon, agent, model, *cells), episode_count in zip(
            build_console_table(summary, controls)[1:], data["episodes"]
        )
    ]
    caption = "Errors against recorded trajectories. Agents in brackets use no camera."
    titles = {a: format_agent_title(a, model) for a, model in zip(data["agent"], data["model"])}
    return DisplayTable("offline", caption, [header, *rows], 2, data, titles)


def _compute_rms(offsets: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(offsets).sum(-1).mean(-1))
