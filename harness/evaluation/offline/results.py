"""Combine an offline job's unit files into its tables, page and terminal summary."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from harness.evaluation.offline.sampling import EpisodeSelection
from harness.evaluation.offline.work_units import PredictionUnit, load_trajectories, read_rows
from policies.datasets import UnreadableTrajectory, describe_unreadable
from reports.offline import page, scores
from reports.table_formats import format_text_table, write_csv
from scenes.common.errors import require
from scenes.robot.images import decode_image

UnitGrid = dict[tuple[str, int], list[PredictionUnit]]  # by agent name and horizon


def write_results(
    directory: Path,
    metadata: dict[str, Any],
    selection: EpisodeSelection,
    grid: UnitGrid,
    cost_paths: dict[tuple[str, int], Path],
    consistency_paths: list[Path],
) -> str:
    """Return the terminal summary, and add the excluded trajectories and notes to `metadata`."""
    data, (rows, corrupt) = metadata["data"], _collect_rows(grid, consistency_paths)
    unreadable = sorted([*selection.unreadable, *map(UnreadableTrajectory._make, corrupt.items())])
    message = describe_unreadable(unreadable, data["trajectories"])
    # A trajectory that is unreadable for one agent is excluded for all, to keep them comparable.
    rows = [row for row in rows if row["trajectory"] not in corrupt]
    require(rows, f"Nothing can be scored. {message}")
    metadata.update(unreadable=dict(unreadable), too_short=selection.too_short)
    if unreadable:
        metadata["notes"].insert(0, message)

    models = {name: spec["name"] for name, spec in metadata["agents"].items()}
    episodes = scores.score_episodes(pd.DataFrame(rows))
    episodes["model"] = episodes["agent"].map(models)
    controls = scores.score_controls(episodes, data["usual_step_m"])
    extras = {
        (name, horizon): {
            **{key: metadata["agents"][name][key] for key in ("standing", "candidates")},
            "unreadable_trajectories": len(unreadable),
            **json.loads(path.read_bytes()),
        }
        for (name, horizon), path in cost_paths.items()
    }
    summary = scores.summarise_scores(episodes, data["spacing_m"], extras)
    control_summary = scores.summarise_scores(controls, data["spacing_m"], {})
    metadata["notes"] += scores.describe_agent_errors(episodes)
    write_csv(summary, directory / "offline.csv")
    write_csv(control_summary.dropna(axis=1, how="all"), directory / "controls.csv")
    write_csv(episodes[scores.EPISODE_COLUMNS], directory / "episodes.csv")
    write_csv(scores.build_waypoint_table(episodes), directory / "waypoints.csv")
    results = page.OfflineResults(metadata, episodes, controls, summary, control_summary)
    page.write_page(directory, results, list(_load_examples(grid, episodes)))
    title = f"\nErrors against {data['name']}. Rows in brackets use no camera."
    table = format_text_table(scores.build_console_table(summary, control_summary))
    return "\n".join([title, table, *metadata["notes"], f"\nReport: {directory / page.PAGE_FILE}"])


def _collect_rows(
    grid: UnitGrid, consistency_paths: list[Path]
) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """Return a row per agent, horizon and episode, and the reason for each corrupt trajectory."""
    consistency = {
        (name, horizon, episode_id): value
        for path in consistency_paths
        for name, horizon, episode_id, value in json.loads(path.read_bytes())["scores"]
    }
    rows, corrupt = [], {}
    for (name, horizon), units in grid.items():
        stored = {row["episode_id"]: row for unit in units for row in read_rows(unit.path)}
        for episode in (episode for unit in units for episode in unit.episodes):
            row, key = stored[episode.episode_id], (horizon, episode.episode_id)
            if row["unreadable"]:
                corrupt[episode.trajectory] = row["unreadable"]
                continue
            row.update(
                agent=name,
                horizon=horizon,
                trajectory=episode.trajectory,
                frame=episode.frame,
                scene=episode.scene,
                recorded=episode.path[:horizon],
                predicted=np.reshape(row["predicted"], (horizon, 3)),
                subject_consistency=consistency.get((name, *key)),
                start_consistency=consistency.get((scores.STATIONARY_CONTROL, *key)),
            )
            rows.append(row)
    return rows, corrupt


def _load_examples(grid: UnitGrid, episodes: pd.DataFrame) -> Iterator[page.ExampleEpisode]:
    max_horizon = episodes["horizon"].max()
    groups = zip(*(units for (_, horizon), units in grid.items() if horizon == max_horizon))
    sources = {e.episode_id: (e, units) for units in groups for e in units[0].episodes}
    for episode_id in page.select_examples(episodes):
        episode, units = sources[episode_id]
        trajectory = load_trajectories(units[0].dataset, [episode])[0][episode.trajectory]
        goal_offset = units[0].config.goal_offset
        views = {"start": trajectory.view(episode.frame)}
        views[f"goal, frame +{goal_offset}"] = trajectory.view(episode.frame + goal_offset)
        for unit in units:
            for row in read_rows(unit.path, with_views=True):
                if row["episode_id"] == episode_id and row["view"]:
                    offset = row["view_frame"]
                    if offset != goal_offset:
                        views[f"recorded +{offset}"] = trajectory.view(episode.frame + offset)
                    views[f"{unit.agent_config.name} predicts +{offset}"] = decode_image(
                        row["view"]
                    )
        yield page.ExampleEpisode(episode_id, views)
