"""Split a bag's image timestamps and odometry into fixed-rate tracks."""

from typing import NamedTuple

import numpy as np

from scenes.robot.frames import wrap_angle

_MAX_ODOMETRY_GAP_S = 1.0  # poses are not interpolated across a longer gap
_JUMP_M, _JUMP_RAD = 0.1, 0.2  # tolerance beyond the motion at maximum speed
_MAX_TURN_RAD_S = 5.0
_STATIONARY_M, _STATIONARY_RAD = 0.01, 0.02
_MAX_PAUSE_S = 2.0  # in a longer pause the robot may have been carried, unseen by odometry
MIN_FRAMES = 5
_MAX_FRAMES = 4000  # a trajectory's images are held in memory
_MAX_CANDIDATES = 4  # images to try for one frame


class BagTrack(NamedTuple):
    """The candidate images of each frame, nearest first. The last repeats if there are too few."""

    images: np.ndarray  # (T, _MAX_CANDIDATES) indices
    poses: np.ndarray  # (T, _MAX_CANDIDATES, 3) of x, y and yaw


def find_tracks(
    image_times_s: np.ndarray,
    pose_times_s: np.ndarray,
    poses: np.ndarray,
    step_s: float,
    max_speed_m_s: float,
) -> list[BagTrack]:
    """Return tracks of one frame per `step_s`, omitting pauses. Both times must increase."""
    is_break = np.diff(pose_times_s) > _MAX_ODOMETRY_GAP_S
    is_break |= _find_jumps(pose_times_s, poses, 1, max_speed_m_s)
    tracks = []
    for rows in np.split(np.arange(len(poses)), np.flatnonzero(is_break) + 1):
        times_s = pose_times_s[rows]
        start = image_times_s.searchsorted(times_s[0])
        stop = image_times_s.searchsorted(times_s[-1], "right")
        if stop - start < MIN_FRAMES:
            continue
        axes = (*poses[rows, :2].T, np.unwrap(poses[rows, 2]))
        image_poses = np.column_stack(
            [np.interp(image_times_s[start:stop], times_s, axis) for axis in axes]
        )
        for run in _resample_times(image_times_s[start:stop], step_s):
            planar = image_poses[run]
            kept = _find_moving_frames(planar[:, 0])
            planar[..., 2] = wrap_angle(planar[..., 2])
            pauses = np.flatnonzero(np.diff(kept) > max(_MAX_PAUSE_S / step_s, 1)) + 1
            for segment in np.split(kept, np.union1d(pauses, np.arange(0, len(kept), _MAX_FRAMES))):
                if len(segment) >= MIN_FRAMES:
                    tracks.append(BagTrack(start + run[segment], planar[segment]))
    return tracks


def find_pose_outliers(times_s: np.ndarray, poses: np.ndarray, max_speed_m_s: float) -> np.ndarray:
    """Return the mask of single poses that jump away from two neighbours that agree."""
    is_jump = _find_jumps(times_s, poses, 1, max_speed_m_s)
    is_outlier = np.zeros(len(poses), bool)
    is_outlier[1:-1] = is_jump[:-1] & is_jump[1:] & ~_find_jumps(times_s, poses, 2, max_speed_m_s)
    return is_outlier


def _find_jumps(
    times_s: np.ndarray, poses: np.ndarray, stride: int, max_speed_m_s: float
) -> np.ndarray:
    """Return whether the pose `stride` rows after each pose is unreachable from it."""
    gaps_s, deltas = times_s[stride:] - times_s[:-stride], poses[stride:] - poses[:-stride]
    return (np.hypot(deltas[:, 0], deltas[:, 1]) > max_speed_m_s * gaps_s + _JUMP_M) | (
        np.abs(wrap_angle(deltas[:, 2])) > _MAX_TURN_RAD_S * gaps_s + _JUMP_RAD
    )


def _resample_times(times_s: np.ndarray, step_s: float) -> list[np.ndarray]:
    """Return the indices of the times nearest to each tick, in runs split at empty ticks."""
    ticks = np.round((times_s - times_s[0]) / step_s).astype(np.int64)
    order = np.lexsort((np.abs(times_s - times_s[0] - ticks * step_s), ticks))
    unique_ticks, first, counts = np.unique(ticks[order], return_index=True, return_counts=True)
    ranks = np.minimum(np.arange(_MAX_CANDIDATES), counts[:, None] - 1)
    return np.split(order[first[:, None] + ranks], np.flatnonzero(np.diff(unique_ticks) > 1) + 1)


def _find_moving_frames(planar: np.ndarray) -> np.ndarray:
    """Return the frames that translate or rotate: pauses would teach a policy to stop."""
    kept, rows = [0], planar.tolist()
    for index, (x, y, yaw) in enumerate(rows):
        last = rows[kept[-1]]
        if (
            abs(complex(x - last[0], y - last[1])) > _STATIONARY_M
            or abs(yaw - last[2]) > _STATIONARY_RAD
        ):
            kept.append(index)
    return np.array(kept)
