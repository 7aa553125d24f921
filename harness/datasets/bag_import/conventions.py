"""Convert 3D poses in any axis convention to planar REP 103 poses: x forward, y left, z up.

Frame names and /tf propose the moving frame's axes, and the motion must confirm them: a ground
robot travels along its forward axis and turns about its vertical axis. The world's vertical
follows from the moving frame's.
"""

import itertools
import math
import re
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from harness.datasets.bag_import.contents import POSITION, QUATERNION
from harness.datasets.bag_import.import_log import ImportLog
from harness.datasets.bag_import.options import BagOptions
from harness.datasets.bag_import.pose_source import BASE_FRAME, PoseSource
from scenes.common.errors import UserError, require

_DIRECTIONS = dict(zip("flubrd", [*np.eye(3), *-np.eye(3)], strict=True))
# Each matrix converts a frame's coordinates to forward, left and up.
_AXES = {
    "".join(letters): matrix
    for letters in itertools.product(_DIRECTIONS, repeat=3)
    if np.linalg.det(matrix := np.column_stack([_DIRECTIONS[letter] for letter in letters]))
}
_NAMED_AXES = {"optical": "rdf", "ned": "frd", "frd": "frd", "enu": "flu", "flu": "flu"}
_WINDOW_S = 0.5  # of one sample of the direction of travel
_MIN_WINDOW_M, _MIN_TRAVEL_M = 0.02, 0.3
_MIN_TURN_RADIUS_M = 0.5  # in a tighter turn, a sensor ahead of the axle moves sideways
_MAX_SIDESLIP_RAD = math.radians(20)
_MAX_TILT_RAD = math.radians(50)  # of a sensor's mount
_LEVEL_RAD = math.radians(8)  # a world frame with less tilt is level: 1% of error in distance
_MAX_CAMERA_YAW_RAD = math.radians(30)
# Standard deviations of the rotation: enough to estimate its axis, and more than body sway.
_MIN_AXIS_SPREAD_RAD, _MIN_TURN_SPREAD_RAD = math.radians(6), math.radians(14)


class _Motion(NamedTuple):
    """Vectors are in the moving frame."""

    steps_m: np.ndarray  # (N, 3) displacements, or none if the robot hardly travels
    travel_axis: np.ndarray | None  # the principal direction of the displacements
    turn_axis: np.ndarray  # of arbitrary sign
    turn_spread_rad: float


def validate_pose_axes(pose_axes: str | None) -> None:
    require(
        pose_axes is None or pose_axes.lower() in (*_AXES, "travel"),
        f"--pose-axes is '{pose_axes}'. Give travel, or where x, y and z point as three of the "
        "letters f, b, l, r, u and d, such as flu, frd or rdf.",
    )


def to_planar_poses(
    source: PoseSource, period_s: float, options: BagOptions, log: ImportLog
) -> tuple[np.ndarray, np.ndarray]:
    """Return (N, 3) of x, y and yaw for poses `period_s` apart, and the child frame's axes."""
    positions = source.rows[:, POSITION]
    rotations = Rotation.from_quat(source.rows[:, QUATERNION]).as_matrix()
    motion = _measure_motion(positions, rotations, period_s, options.max_speed)
    if options.pose_axes:
        axes = _get_requested_axes(options.pose_axes.lower(), source, motion)
    else:
        axes = _detect_axes(source, motion, rotations)
    up = _estimate_world_up(axes[2], motion, rotations)
    forward, name = _apply_camera_yaw(axes, source, options, log), name_axes(axes)
    if name != "flu" or up[2] < 1:
        log.notes.append(
            f"Read the axes of '{source.child_frame}' as {name}, and up in "
            f"'{source.world_frame}' as {(up.round(2) + 0).tolist()}"
        )
    world_x = np.eye(3)[0 if abs(up[0]) < 0.7 else 1]
    world_x = _normalize_vector(world_x - up * (world_x @ up))
    plane = np.stack([world_x, np.cross(up, world_x) * np.sign(np.linalg.det(axes))], 1)
    headings = rotations @ forward @ plane
    return np.column_stack([positions @ plane, np.arctan2(headings[:, 1], headings[:, 0])]), axes


def get_image_rotation_deg(source: PoseSource, axes: np.ndarray) -> int:
    """Return the anticlockwise multiple of 90 degrees that makes the camera's images upright."""
    if source.camera_rotation is None:
        return 0
    right, down, viewing = axes[2] @ source.camera_rotation
    if abs(viewing) > math.sin(_MAX_TILT_RAD):  # usually an optical frame without its rotation
        return 0
    return round(math.atan2(right, -down) / (math.pi / 2)) % 4 * 90


def name_axes(axes: np.ndarray) -> str:
    """Return the name of the convention nearest to `axes`."""
    return max(_AXES, key=lambda name: (_AXES[name] * axes).sum())


def mirror_axes_name(name: str) -> str:
    """Return the axes with the same forward direction and opposite turns: frd for flu."""
    return name.translate(str.maketrans("lrud", "rldu"))


def _measure_motion(
    positions: np.ndarray, rotations: np.ndarray, period_s: float, max_speed_m_s: float
) -> _Motion:
    stride = max(round(_WINDOW_S / period_s), 1)
    positions, samples = positions[::stride], Rotation.from_matrix(rotations[::stride])
    steps_m = np.zeros((0, 3))
    if len(positions) > 1:
        turns = (samples[:-1].inv() * samples[1:]).as_rotvec()
        # The chord of an arc points along the heading at its midpoint.
        midpoints = samples[:-1] * Rotation.from_rotvec(turns / 2)
        steps_m = midpoints.apply(np.diff(positions, axis=0), inverse=True)
        lengths_m = np.linalg.norm(steps_m, axis=1)
        min_lengths_m = np.maximum(
            np.linalg.norm(turns, axis=1) * _MIN_TURN_RADIUS_M, _MIN_WINDOW_M
        )
        is_travel = (lengths_m > min_lengths_m) & (lengths_m < max_speed_m_s * stride * period_s)
        # Odometry resets are outliers, and must not outweigh the travel.
        limit_m = 2 * np.median(lengths_m[is_travel]) if is_travel.any() else 0
        steps_m = steps_m[is_travel] * np.minimum(limit_m / lengths_m[is_travel], 1)[:, None]
    travel_axis = None
    if np.linalg.norm(steps_m, axis=1).sum() >= _MIN_TRAVEL_M:
        travel_axis = np.linalg.eigh(steps_m.T @ steps_m)[1][:, -1]
        travel_axis *= math.copysign(1, steps_m.sum(0) @ travel_axis)
    # The mean of rotations about one axis preserves that axis, and shrinks the other two.
    _, gains, axes = np.linalg.svd(rotations.mean(0))
    return _Motion(steps_m, travel_axis, axes[0], math.sqrt(2 * (gains[0] - gains[1])))


def _get_named_axes(frame: str) -> str | None:
    words = re.split("[^a-z]+", frame.lower())
    return next((_NAMED_AXES[word] for word in _NAMED_AXES if word in words), None)


def _get_requested_axes(name: str, source: PoseSource, motion: _Motion) -> np.ndarray:
    if name != "travel":
        return _AXES[name]
    up = _AXES[_get_named_axes(source.child_frame) or "flu"][2]
    if motion.travel_axis is None or abs(motion.travel_axis @ up) > math.sin(_MAX_TILT_RAD):
        raise UserError(
            f"--pose-axes travel needs {_MIN_TRAVEL_M} m of travel perpendicular to the vertical "
            f"axis of '{source.child_frame}'. Name its axes instead, such as --pose-axes rdf."
        )
    left = _normalize_vector(np.cross(up, motion.travel_axis))
    return np.stack([np.cross(left, up), left, up])


def _detect_axes(source: PoseSource, motion: _Motion, rotations: np.ndarray) -> np.ndarray:
    """Return the first plausible axes that the motion confirms, or raise UserError."""
    is_base = bool(BASE_FRAME.search(source.child_frame))
    named = _get_named_axes(source.child_frame)
    declared = _AXES[named] if named else None
    if source.camera_rotation is not None and not is_base:
        declared = _AXES["rdf"] @ source.camera_rotation.T
    expected = _AXES["flu"] if declared is None else declared
    if declared is None and not is_base and _get_named_axes(source.world_frame) == "rdf":
        expected = _AXES["rdf"]
    may_reverse = is_base or declared is not None or not source.child_frame
    if _matches_motion(expected, motion, may_reverse):
        axes = expected
    else:
        matches = [name for name in ("rdf", "flu") if _matches_motion(_AXES[name], motion, False)]
        if not matches or motion.travel_axis is None:
            raise UserError(_describe_mismatch(source, expected, motion, rotations))
        axes, named = _AXES[matches[0]], None
    # Motion cannot distinguish up from down, so the world frame's name must agree.
    world_name = _get_named_axes(source.world_frame)
    if (rotations.mean(0) @ axes[2]) @ _AXES[world_name or "flu"][2] > -0.7:
        return axes
    if named == "frd" and not world_name:  # the world frame is NED too
        return axes
    name = name_axes(axes)
    require(
        not named and (world_name or (source.child_frame and not is_base)),
        f"'{source.child_frame}' is upside down in '{source.world_frame}', so one of them is "
        f"misnamed and turns may be mirrored. Give --pose-axes {name} if '{source.child_frame}' "
        f"has the axes {name}, or --pose-axes {mirror_axes_name(name)} if it is inverted.",
    )
    return axes * [[1], [-1], [-1]]


def _matches_motion(axes: np.ndarray, motion: _Motion, may_reverse: bool) -> bool:
    is_turning = motion.turn_spread_rad > _MIN_TURN_SPREAD_RAD
    if is_turning and abs(motion.turn_axis @ axes[2]) < math.cos(_MAX_TILT_RAD):
        return False
    if motion.travel_axis is None:
        return True
    forward_m, left_m, up_m = np.abs(motion.steps_m @ axes.T).sum(0)
    forward, left, _ = axes @ motion.travel_axis
    return bool(
        max(left_m, up_m) < forward_m * math.tan(_MAX_TILT_RAD)
        and abs(left) < math.sin(_MAX_SIDESLIP_RAD)
        and (may_reverse or forward > 0)
    )


def _describe_mismatch(
    source: PoseSource, expected: np.ndarray, motion: _Motion, rotations: np.ndarray
) -> str:
    name = name_axes(expected)
    is_turning = motion.turn_spread_rad > _MIN_AXIS_SPREAD_RAD
    evidence = [f"turns about {(motion.turn_axis.round(2) + 0).tolist()}"] * is_turning
    if motion.travel_axis is not None:
        evidence.append(f"travels along {(motion.travel_axis.round(2) + 0).tolist()}")
    matches = [
        candidate
        for candidate, axes in _AXES.items()
        if np.linalg.det(axes) > 0 and _matches_motion(axes, motion, False)
    ]
    # Prefer the candidate whose vertical is the world's +z, and then its +y.
    preferred_up = np.array([0, 1, 2]) @ rotations.mean(0)
    matches.sort(key=lambda candidate: -_AXES[candidate][2] @ preferred_up)
    return (
        f"the frame '{source.child_frame}' {' and '.join(evidence)}, which contradicts the axes "
        f"{name} (f, b, l, r, u, d: forward, back, left, right, up, down). Say where its x, y and "
        f"z point: --pose-axes {matches[0] if matches else 'travel'} fits the motion, and "
        f"--pose-axes {name} is right if the robot did move sideways or backwards."
        + " Its orientation never changes: check that the topic reports one."
        * (motion.turn_spread_rad < 1e-4)
    )


def _estimate_world_up(child_up: np.ndarray, motion: _Motion, rotations: np.ndarray) -> np.ndarray:
    """Return the vertical in the world frame, which may be a tilted sensor's initial frame."""
    refined_up, alignment = child_up, motion.turn_axis @ child_up
    if motion.turn_spread_rad > _MIN_AXIS_SPREAD_RAD and abs(alignment) > math.cos(_MAX_TILT_RAD):
        refined_up = motion.turn_axis * np.sign(alignment)
    travel = np.zeros(3) if motion.travel_axis is None else motion.travel_axis
    if abs(travel @ refined_up) < math.sin(_MAX_TILT_RAD):
        refined_up = refined_up - travel * (travel @ refined_up)
    up = _normalize_vector(rotations.mean(0) @ refined_up)
    nearest = max(_DIRECTIONS.values(), key=lambda direction: direction @ up)
    is_level = up @ nearest > math.cos(_LEVEL_RAD) or (
        np.median(rotations @ child_up @ nearest) > math.cos(_LEVEL_RAD)
        and np.abs(rotations @ travel @ nearest).mean() < math.sin(_LEVEL_RAD)
    )
    return nearest if is_level else up


def _apply_camera_yaw(
    axes: np.ndarray, source: PoseSource, options: BagOptions, log: ImportLog
) -> np.ndarray:
    """Return the forward axis: the robot's, or that of a chosen camera that faces elsewhere."""
    if source.camera_rotation is None:
        return axes[0]
    viewing = source.camera_rotation[:, 2]
    yaw_rad = math.atan2(viewing @ axes[1], viewing @ axes[0])
    if abs(viewing @ axes[2]) > math.sin(_MAX_TILT_RAD) or abs(yaw_rad) < _MAX_CAMERA_YAW_RAD:
        return axes[0]
    description = f"camera faces {math.degrees(yaw_rad):.0f} degrees left of the robot's heading"
    require(
        options.image_topic,
        f"/tf says that the {description}. Name its topic with --image-topic to import the motion "
        "relative to that camera.",
    )
    log.notes.append(f"The {description}, and the motion is relative to the camera")
    return viewing


def _normalize_vector(vector: np.ndarray) -> np.ndarray:
    return vector / max(np.linalg.norm(vector), 1e-12)
