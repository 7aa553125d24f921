"""Classify each episode's outcome from its trace alone."""

import numpy as np

from reports.run_format import Trace

_WINDOW_S = 10.0
_NEAR_MISS_M = 0.5  # beyond the success radius
_STATIONARY_M = 0.25
_CIRCLE_M = 2.0
_DRIFT_M = 0.5
_LOST_M = 2.0
_HIGH_LATENCY_S = _WINDOW_S / 4

# In order of precedence.
OUTCOME_RULES = {
    "success": "Reached the goal, as the protocol defines it.",
    "agent_error": "The agent failed, or returned waypoints that cannot be followed.",
    "lost": f"On a route, in most of its last {_WINDOW_S:.0f} s its subgoal was over "
    f"{_LOST_M:.0f} m behind it, or that far beyond the furthest valid subgoal.",
    "collision": "Contact ended the episode.",
    "wrong_stop": "The agent stopped outside the success radius.",
    "near_miss": f"Time ran out after it had come within {_NEAR_MISS_M} m of the success radius.",
    "spinning": f"In its last {_WINDOW_S:.0f} s it turned through 90° or more on the spot, or "
    f"drove a full circle within {_CIRCLE_M:.0f} m.",
    "stuck": f"In its last {_WINDOW_S:.0f} s it stayed within {_STATIONARY_M} m.",
    "drift": f"It ended over {_DRIFT_M} m further from the goal than it had been, or drove for "
    f"its last {_WINDOW_S:.0f} s without getting nearer than before.",
    "timeout": "Time ran out while it was still approaching, or waiting for inference.",
}
OUTCOMES = tuple(OUTCOME_RULES)
# The trace columns that `classify_outcome` reads, besides poses, distances and times.
OUTCOME_COLUMNS = ["outcome", "verdict", "delays_s", "subgoal_errors_m"]


def classify_outcome(trace: Trace, radius_m: float) -> str:
    if trace.get("verdict") in OUTCOME_RULES:
        return trace["verdict"]
    if trace["outcome"] not in ("success", "agent_error") and _is_lost(trace):
        return "lost"
    if trace["outcome"] != "timeout":
        return trace["outcome"]
    distances_m, times_s = trace["distances_m"], trace["times_s"]
    closest_m = distances_m.min()
    # Starting near the goal does not count as a near miss.
    if closest_m < min(radius_m + _NEAR_MISS_M, distances_m[0] - _STATIONARY_M):
        return "near_miss"

    window_start = _find_window_start(times_s)
    poses = trace["poses"][window_start:]
    extent_m = np.linalg.norm(poses[:, :3] - poses[-1, :3], axis=1).max()
    yaw_range_rad = np.ptp(np.unwrap(poses[:, 3]))
    # In real-time mode, a high-latency agent is stationary between chunks without being stuck.
    is_waiting = trace["delays_s"].max(initial=0) > _HIGH_LATENCY_S
    if extent_m < _CIRCLE_M and yaw_range_rad >= 2 * np.pi:
        return "spinning"
    if extent_m < _STATIONARY_M and not is_waiting:
        return "spinning" if yaw_range_rad >= np.pi / 2 else "stuck"
    is_stalled = window_start > 0 and not is_waiting and distances_m.argmin() <= window_start
    return "drift" if is_stalled or distances_m[-1] - closest_m > _DRIFT_M else "timeout"


def _find_window_start(times_s: np.ndarray) -> int:
    return max(int(np.searchsorted(times_s, times_s[-1] - _WINDOW_S, "right")) - 1, 0)


def _is_lost(trace: Trace) -> bool:
    errors_m = trace.get("subgoal_errors_m", ())  # NaN where the agent reported no subgoal
    if not len(errors_m):
        return False
    return bool((np.abs(errors_m[_find_window_start(trace["times_s"]) :]) > _LOST_M).mean() > 0.5)
