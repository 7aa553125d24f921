"""Choose the episodes of a unit that keep views, and render those views for the report.

The choice depends only on the unit's index and its own outcomes, so it is the same for any order,
sharding or worker count.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from harness.rollout.loop import Rollout
from harness.task.episodes import Episode
from reports import run_format
from reports.run_format import Trace
from scenes.obstacles.figures import stack_figures
from scenes.robot.frames import to_world
from scenes.simulators.base import Simulator

_PREVIEW_UNITS = 2
_REPLAYED_UNITS = 12
_FAILURE_REPLAYS_PER_UNIT = 2
_REPLAY_FRAMES = 60
_DENSE_STEPS = 4  # at the end of a replay, which are never skipped
_LAST_VIEW_OFFSETS = (4, 1, 0)  # steps before the final pose; the last observation is at 1
_BLOCKED_M = 0.01


def count_preview_episodes(batch_index: int, episodes: Sequence[Episode]) -> int:
    """Return how many of a unit's first `episodes` request predicted views: one per tier."""
    return len({episode.tier for episode in episodes}) * (batch_index < _PREVIEW_UNITS)


def collect_predictions(rollout: Rollout) -> dict[int, np.ndarray]:
    """Return the last predicted view of each step that a replay of `rollout` would show."""
    steps = _list_replay_steps(len(rollout.state.poses) - 1)
    return {
        step: decision.predicted_views[-1]
        for step, decision in zip(rollout.query_pose_indices, rollout.decisions)
        if decision.predicted_views is not None and step in steps
    }


def select_replays(batch_index: int, preview_count: int, rows: Sequence[Trace]) -> list[int]:
    """Return the indices of the `rows` of unit `batch_index` that get a full replay.

    Failures come before successful previews. The first preview is always included, so that agents
    have a replay in common and their predicted views can be compared.
    """
    budget = preview_count + _FAILURE_REPLAYS_PER_UNIT * (batch_index < _REPLAYED_UNITS)
    groups: dict[tuple[str, str], list[int]] = {}
    for index, row in enumerate(rows):
        if row["outcome"] != "success":
            groups.setdefault((row["tier"], row["outcome"]), []).append(index)
    # One of each tier and outcome before a second of any. Units start at different groups.
    kinds = list(groups.values())
    start = batch_index % max(len(kinds), 1)
    rounds = itertools.zip_longest(*kinds[start:], *kinds[:start])
    failures = [index for index in itertools.chain(*rounds) if index is not None]
    previews = range(preview_count)
    return list(dict.fromkeys([*previews[:1], *failures, *previews]))[:budget]


def add_replays(
    simulator: Simulator, batch_index: int, episodes: Sequence[Episode], rows: Sequence[Trace]
) -> None:
    """Add `goal_view` and `frames` to the selected ones of an agent's unstressed `rows`.

    Each row has `predictions`, from `collect_predictions`.
    """
    for index in select_replays(batch_index, count_preview_episodes(batch_index, episodes), rows):
        goal_view = run_format.encode_view(episodes[index].render_goal_image(simulator))
        rows[index].update(goal_view=goal_view, frames=list(_render_frames(simulator, rows[index])))


def render_last_views(rollout: Rollout) -> dict[str, Any]:
    """Return the trace columns `goal_thumbnail` and `last_views`, as seen under the stress."""
    simulator, state, stress = rollout.simulator, rollout.state, rollout.stress
    steps = sorted({max(len(state.poses) - 1 - offset, 0) for offset in _LAST_VIEW_OFFSETS})
    ticks = [state.step_tick_indices[step] for step in steps]
    figures = stack_figures([state.tick_figures[t] for t in ticks]) if state.obstacles else None
    views = stress.render_views(simulator, np.array(state.poses)[steps], figures)
    goal_image = stress.render_goal_image(simulator, rollout.episode, state.obstacles)
    if (subgoal := rollout.get_last_subgoal()) is not None:
        goal_image = rollout.render_route_images(subgoal[None])[0]
    goal_thumbnail, *thumbnails = map(run_format.encode_thumbnail, [goal_image, *views])
    last_views = [{"step": step, "view": view} for step, view in zip(steps, thumbnails)]
    return {"goal_thumbnail": goal_thumbnail, "last_views": last_views}


def _render_frames(simulator: Simulator, row: Trace) -> Iterator[dict[str, Any]]:
    subgoal_indices, shown_index = row.get("subgoal_indices", []), None
    for step in _list_replay_steps(len(row["poses"]) - 1):
        pose, future, fields = np.array(row["poses"][step]), None, dict[str, Any]()
        if (predicted := row["predictions"].get(step)) is not None:
            waypoints = np.reshape(row["waypoints"][step], (-1, 3))
            future, fields = _render_future(simulator, pose, waypoints)
        if step < len(subgoal_indices) and subgoal_indices[step] not in (None, shown_index):
            shown_index = subgoal_indices[step]
            subgoal = simulator.render([row["route"][shown_index]])[0]
            fields["subgoal"] = run_format.encode_thumbnail(subgoal)  # until the next is given
        view = simulator.render([pose])[0]
        yield run_format.encode_replay_frame(step, view, predicted, future) | fields


def _list_replay_steps(step_count: int) -> list[int]:
    """Return the pose indices of a replay, which subsamples a long episode except at its end."""
    strided = range(0, step_count, max(-(-step_count // _REPLAY_FRAMES), 1))
    return sorted({*strided, *range(max(step_count - _DENSE_STEPS, 0), step_count + 1)})


def _render_future(
    simulator: Simulator, pose: np.ndarray, waypoints: np.ndarray
) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the view at the last of `waypoints` from `pose`, and the frame's fields about it."""
    position, is_blocked = pose[:3], False
    for waypoint in waypoints.tolist():
        pose = to_world(pose, waypoint)
        if not is_blocked:
            position = simulator.scene.navmesh.try_step(position, pose)
            is_blocked = bool(np.hypot(*(position - pose[:3])[::2]) > _BLOCKED_M)
            pose[1] = position[1]  # follows ramps and stairs
    views, depths_m = simulator.render_with_depth([pose])
    return views[0], {"future_blocked": is_blocked, "future_void": float((depths_m == 0).mean())}
