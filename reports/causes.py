"""The causes that a trace records for a failure: the obstacle's direction and goal visibility."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

BEHIND_DEG = 135  # from the heading

OBSTACLE_LABELS = {
    "in_view": "in view",
    "blind_spot": "in a blind spot",
    "side": "to the side",
    "behind": "behind",
    "edge": "at a floor edge",
    "person": "person",
    "furniture": "moved furniture",
}
OBSTACLE_RULES = {
    "in_view": "At contact, the obstacle was inside the camera's field of view.",
    "blind_spot": "It was ahead, but below or above the camera's field of view.",
    "side": f"It was outside the horizontal field of view, within {BEHIND_DEG}° of the heading.",
    "behind": f"It was more than {BEHIND_DEG}° from the heading.",
    "edge": "There was no obstacle: the robot reached a drop, a hole or the end of the navmesh.",
    "person": "The robot drove into a person.",
    "furniture": "It drove into a piece that the moved_furniture condition added.",
}
GOAL_SEEN_RULE = (
    "The goal counts as seen if its position, at camera height, was inside the field of view and "
    "not occluded by the scene in any observation. On a route, the goal is the last subgoal."
)
FUTURE_VIEW_NOTE = (
    "The true future view is rendered at the plan's last waypoint, which the robot may never "
    "reach. It is black where the scene has no surface, as inside a wall."
)
OBSTACLE_COUNT_COLUMNS = {key: f"obstacle_{key}_count" for key in OBSTACLE_LABELS}
CAUSE_COUNT_COLUMNS = [*OBSTACLE_COUNT_COLUMNS.values(), "goal_seen_failures"]
CAUSE_COUNT_COLUMNS += ["goal_unseen_failures"]

_NOTICEABLE_VOID_FRACTION = 0.25


def build_cause_indicators(episodes: pd.DataFrame) -> np.ndarray:
    """Return a 0 or 1 for each of `episodes` and `CAUSE_COUNT_COLUMNS`.

    An episode that recorded no causes has a row of NaN, so that its group's counts are unknown.
    """
    goal_seen = episodes["goal_seen"].to_numpy(float, na_value=np.nan)
    is_failure = episodes["success"].to_numpy() == 0
    columns = [episodes["obstacle"].isin([key]).to_numpy() for key in OBSTACLE_LABELS]
    columns += [is_failure & (goal_seen == 1), is_failure & (goal_seen == 0)]
    return np.where(np.isnan(goal_seen)[:, None], np.nan, np.column_stack(columns))


def describe_future_view(frame: Mapping[str, Any]) -> str:
    """Return the notice for the `future` view of a replay `frame`, or "" if it needs none."""
    sentences = []
    if frame.get("future_blocked"):
        sentences.append("The plan hits an obstacle before this pose.")
    if (frame.get("future_void") or 0) > _NOTICEABLE_VOID_FRACTION:
        sentences.append("The black area has no surface, as inside a wall or outside the scene.")
    return " ".join(sentences)
