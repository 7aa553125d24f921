"""Metrics that only some tasks or stress conditions record.

Each key of `TASK_METRICS` is a float column of the traces. It appears in the CSV files, the tables
and the terminal summary of the runs in which any episode has a value.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd

from reports import intervals


class TaskMetric(NamedTuple):
    title: str  # with its unit
    compute_interval: Callable[[Any, Any], intervals.Interval]  # of values and their scenes
    source_columns: tuple[str, ...] = ()  # if given, the values are these columns, not its own


ROUTE_COLUMNS = ["route_m", "collisions"]  # per episode, and not summarised
TASK_METRICS: dict[str, TaskMetric] = {
    "completion": TaskMetric("Fraction of the route completed", intervals.compute_rate_interval),
    "distance_per_collision_m": TaskMetric(
        "Distance per collision (m)", intervals.compute_exposure_interval, ("path_m", "collisions")
    ),
    "cross_track_m": TaskMetric("Cross-track error (m)", intervals.compute_mean_interval),
    "closest_person_m": TaskMetric("Closest person (m)", intervals.compute_mean_interval),
    "obstacle_count": TaskMetric("People or pieces", intervals.compute_mean_interval),
}


def select_task_metrics(table: pd.DataFrame) -> list[str]:
    """Return the keys of `TASK_METRICS` for which `table` has a value."""
    return [name for name in TASK_METRICS if name in table and table[name].notna().any()]
