"""habitat-lab's path metrics for scalars or arrays, guarded against division by zero."""

from typing import Any

import numpy as np

_MIN_DISTANCE_M = 1e-9  # a stationary agent that starts at the goal scores 1


def compute_spl(success: Any, geodesic_m: Any, path_m: Any) -> Any:
    shortest_m = np.maximum(geodesic_m, _MIN_DISTANCE_M)
    return success * shortest_m / np.maximum(shortest_m, path_m)


def compute_soft_spl(geodesic_m: Any, final_distance_m: Any, path_m: Any) -> Any:
    """Return SPL with success replaced by the fraction of `geodesic_m` that was covered."""
    progress = np.maximum(0, 1 - final_distance_m / np.maximum(geodesic_m, _MIN_DISTANCE_M))
    return compute_spl(progress, geodesic_m, path_m)
