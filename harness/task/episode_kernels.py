"""The compiled parts of a controller tick, over an array of `STATE_DTYPE` records.

Navmesh queries run between these kernels, so that habitat-sim can answer them in its own process.
"""

import inspect
import math
from typing import Any

import numpy as np
from numba.extending import register_jitable

from scenes.jit import compile_inline, compile_kernel
from scenes.navmesh.surface import get_distance, get_point, set_point
from scenes.robot import controller, frames
from scenes.robot.controller import SpeedLimits
from scenes.robot.profiles import TICK_S

OUTCOMES = (None, "success", "collision", "timeout", "wrong_stop", "agent_error")
RUNNING, SUCCESS, COLLISION, TIMEOUT, WRONG_STOP, AGENT_ERROR = range(len(OUTCOMES))

STATE_DTYPE = np.dtype(
    [
        ("pose", "f8", 4),
        ("start", "f8", 4),
        ("goal", "f8", 3),
        ("wheel_pose", "f8", 3),  # the planar pose that a wheel model's odometry reports
        ("chunk_origin", "f8", 3),  # the estimated pose at which the chunk was queried
        ("path_m", "f8"),
        ("distance_m", "f8"),  # geodesic, at the end of the last step
        ("start_distance_m", "f8"),
        ("time_limit_s", "f8"),
        ("scene_index", "i8"),
        ("outcome", "i8"),  # an index into OUTCOMES
        ("contact_count", "i8"),
        ("chunk_length", "i8"),  # 0 before the first chunk
        ("chunk_tick", "i8"),
        ("tick", "i8"),
        ("step_tick", "i8"),  # `tick` at the end of the last step
        ("pending_ticks", "i8"),
        ("has_contact", "?"),  # in this step
        ("has_tick_contact", "?"),
        ("was_obstacle_contact", "?"),  # the last contact was with a figure, not with the scene
        ("has_wheel_model", "?"),
        ("has_many_goals", "?"),
    ],
    align=True,
)

_CONTACT_M = 1e-4  # a larger error from the commanded position counts as a contact
_MIN_MOVE_M = 1e-7
_METRES_PER_RAD = 0.5  # weighs heading against position, as the two speed limits do

# The robot's modules cannot import numba, so their functions are made callable from kernels here.
for _module in (controller, frames):
    for _, _function in inspect.getmembers(_module, inspect.isfunction):
        register_jitable(error_model="numpy")(_function)
# These two also add their modules' source to the cache key of this module's kernels.
_compute_velocity = compile_inline(controller.compute_velocity)
_get_relative_pose = compile_inline(frames.get_relative_pose)


@compile_inline
def _get_estimated_pose(state: Any) -> frames.PlanarPose:
    """Return the pose that the controller receives, which includes odometry errors."""
    if state.has_wheel_model:
        return state.wheel_pose[0], state.wheel_pose[1], state.wheel_pose[2]
    return frames.to_planar(state.pose)


@compile_inline
def _get_chunk_pose(state: Any) -> frames.PlanarPose:
    origin = state.chunk_origin[0], state.chunk_origin[1], state.chunk_origin[2]
    return _get_relative_pose(origin, _get_estimated_pose(state))


@compile_kernel
def get_estimated_poses(states: np.ndarray, indices: np.ndarray) -> np.ndarray:
    poses = np.empty((len(indices), 3))
    for row, index in enumerate(indices):
        set_point(poses, row, _get_estimated_pose(states[index]))
    return poses


@compile_kernel
def seek_chunks(
    states: np.ndarray,
    indices: np.ndarray,
    chunks: np.ndarray,
    limits: SpeedLimits,
    delay_ticks: np.ndarray,
) -> None:
    """Set the tick from which to track each delayed chunk without reversing or cutting corners.

    At that tick, a robot that received the chunk with no delay would be nearest to this robot.
    """
    for row, index in enumerate(indices):
        state = states[index]
        chunk, pose = chunks[index, : state.chunk_length], _get_chunk_pose(state)
        undelayed_pose, min_error_m = (0.0, 0.0, 0.0), math.inf
        for tick in range(delay_ticks[row] + 1):
            forward_m, left_m, turn_rad = _get_relative_pose(undelayed_pose, pose)
            error_m = get_distance((forward_m, left_m, turn_rad * _METRES_PER_RAD), (0.0, 0.0, 0.0))
            if error_m < min_error_m:
                state.chunk_tick, min_error_m = tick, error_m
            speed, turn_rate = _compute_velocity(chunk, limits, undelayed_pose, tick * TICK_S)
            motion = frames.integrate_arc(speed * TICK_S, turn_rate * TICK_S)
            undelayed_pose = frames.compose_poses(undelayed_pose, motion)


@compile_kernel
def compute_motions(
    states: np.ndarray, indices: np.ndarray, chunks: np.ndarray, limits: SpeedLimits
) -> np.ndarray:
    """Return the commanded (length, turn) of the next tick; zeros before and after a chunk."""
    motions = np.zeros((len(indices), 2))
    for row, index in enumerate(indices):
        state = states[index]
        if state.chunk_length:
            chunk, elapsed_s = chunks[index, : state.chunk_length], state.chunk_tick * TICK_S
            speed, turn_rate = _compute_velocity(chunk, limits, _get_chunk_pose(state), elapsed_s)
            motions[row, 0], motions[row, 1] = speed * TICK_S, turn_rate * TICK_S
        state.chunk_tick += 1
    return motions


@compile_kernel
def begin_motions(
    states: np.ndarray, indices: np.ndarray, motions: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Apply the turns. Return the index, scene index, start and end of each translation."""
    moving, scene_indices = np.empty(len(indices), np.int64), np.empty(len(indices), np.int64)
    starts, ends, count = np.empty((len(indices), 3)), np.empty((len(indices), 3)), 0
    for row, index in enumerate(indices):
        state = states[index]
        pose = state.pose
        target = frames.to_world(pose, frames.integrate_arc(motions[row, 0], motions[row, 1]))
        if abs(motions[row, 0]) > _MIN_MOVE_M:
            moving[count], scene_indices[count] = index, state.scene_index
            set_point(starts, count, (pose[0], pose[1], pose[2]))
            set_point(ends, count, (target[0], target[1], target[2]))
            count += 1
        for axis in range(4):
            pose[axis] = target[axis]
        state.has_tick_contact = False
    return moving[:count], scene_indices[:count], starts[:count], ends[:count]


@compile_kernel
def finish_motions(
    states: np.ndarray, moving: np.ndarray, starts: np.ndarray, reached: np.ndarray
) -> None:
    """Move each robot from its commanded position to the one that it `reached` on the navmesh."""
    for row, index in enumerate(moving):
        state, position = states[index], get_point(reached, row)
        pose = state.pose
        error_m = math.hypot(position[0] - pose[0], position[2] - pose[2])
        state.has_tick_contact = error_m > _CONTACT_M
        state.was_obstacle_contact &= not state.has_tick_contact
        state.path_m += get_distance(get_point(starts, row), position)
        pose[0], pose[1], pose[2] = position


@compile_kernel
def apply_contacts(
    states: np.ndarray, indices: np.ndarray, contact_fails: bool, radius_m: float
) -> np.ndarray:
    """End the episodes that collided. Return the others that may be within `radius_m` of a goal."""
    near, count = np.empty(len(indices), np.int64), 0
    for index in indices:
        state = states[index]
        state.has_contact |= state.has_tick_contact
        euclidean_m = math.hypot(state.goal[0] - state.pose[0], state.goal[2] - state.pose[2])
        if state.has_contact and contact_fails:
            state.outcome = COLLISION
        elif state.has_many_goals or euclidean_m < radius_m:  # no path is shorter than a line
            near[count] = index
            count += 1
    return near[:count]


@compile_kernel
def advance_clocks(states: np.ndarray, indices: np.ndarray, tick_count: int) -> np.ndarray:
    """Add `tick_count` ticks and apply time limits. Return the episodes with ticks pending."""
    driving, count = np.empty(len(indices), np.int64), 0
    for index in indices:
        state = states[index]
        state.tick += tick_count
        state.pending_ticks -= tick_count
        if state.outcome == RUNNING and state.tick * TICK_S >= state.time_limit_s - 1e-6:
            state.outcome = TIMEOUT
        if state.outcome == RUNNING and state.pending_ticks > 0:
            driving[count] = index
            count += 1
    return driving[:count]
