"""The free distance in each camera direction, computed from a depth image."""

import numpy as np

from scenes.jit import compile_kernel
from scenes.robot.camera import compute_ray_slopes
from scenes.robot.profiles import Robot

_DROP_M = 0.15  # a surface this far below the robot's base is a drop-off


def compute_obstacle_ranges(depths_m: np.ndarray, robot: Robot, column_count: int) -> np.ndarray:
    """Return (N, `column_count`) metres along the optical axis, left first; inf where free."""
    image_count, height, width = depths_m.shape
    row_slopes = compute_ray_slopes(height, robot.half_view[1]).astype("f4")
    band_m = np.array([-_DROP_M, robot.max_climb_m, robot.height_m]) - robot.camera_height_m
    nearest_m = np.full((image_count, width), np.inf, np.float32)
    _scan_depths(depths_m, row_slopes, band_m.astype("f4"), robot.camera_height_m, nearest_m)
    return np.minimum.reduceat(nearest_m, np.arange(column_count) * width // column_count, 1)


@compile_kernel
def _scan_depths(
    depths_m: np.ndarray,
    row_slopes: np.ndarray,
    band_m: np.ndarray,
    camera_height_m: float,
    nearest_m: np.ndarray,
) -> None:
    drop_m, low_m, high_m, no_hit = band_m[0], band_m[1], band_m[2], np.float32(np.inf)
    for index in range(len(depths_m)):
        for y, slope in enumerate(row_slopes):
            floor_m = np.float32(-camera_height_m / slope) if slope < 0 else no_hit
            for x in range(depths_m.shape[2]):
                depth_m = depths_m[index, y, x]
                height_m = depth_m * slope
                range_m = depth_m if (low_m < height_m) & (height_m < high_m) else no_hit
                range_m = floor_m if (depth_m == 0) | (height_m < drop_m) else range_m
                previous_m = nearest_m[index, x]
                nearest_m[index, x] = range_m if range_m < previous_m else previous_m
