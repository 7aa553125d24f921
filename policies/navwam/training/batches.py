"""Sample NavWAM training batches, with hindsight goals and recomputed values."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from policies.datasets import shards
from policies.datasets.dataset import Dataset
from policies.datasets.shards import CLEARANCE_FORWARD_M, CLEARANCE_LEFT_M, DEPTH_GRID
from policies.navwam.config import NavwamConfig
from policies.training.sources import Source, compute_stride
from scenes.robot.frames import to_body

_DEFAULT_GOAL_STEPS = 20
_HINDSIGHT_PROBABILITY = 0.4
_NEAR_GOAL_M = 0.8
_NEAR_GOAL_KEEP_PROBABILITY = 0.25  # the final approach and turn are otherwise 20% of the data
_FOLLOWED_TOLERANCE = 0.03  # metres and radians


class NavwamBatch(NamedTuple):
    images: np.ndarray  # (B, 4, h, w, 3) uint8: frame 2, view, and views after H - 1 and H steps
    text: np.ndarray  # (B,) the goal text
    state: np.ndarray  # (B, 3)
    teacher: np.ndarray  # (B, H, 3)
    motion: np.ndarray  # (B, H, 3) the executed motion, which the future frames result from
    followed: np.ndarray  # (B,) whether `motion` is the expert's chunk, `teacher`
    future_state: np.ndarray  # (B, 3)
    value: np.ndarray  # (B,) after the motion
    goal_pose: np.ndarray  # (B, 3) in the body frame; a target, never an input
    distance_m: np.ndarray  # (B,) to the goal
    simulated: np.ndarray  # (B,) whether the next three are known
    depths_m: np.ndarray  # (B, 2, G, G) of frame 2 and the view
    room_m: np.ndarray  # (B, R, R) clearance around the robot
    half_view: np.ndarray  # (B, 2)


def has_expert_labels(dataset: Dataset, step_s: float, goal_steps: int | None) -> bool:
    """Return whether the labels of `dataset` are its stored chunks, not its recorded motion."""
    return bool(dataset.manifest) and goal_steps is None and compute_stride(dataset, step_s) == 1


def sample_batch(
    source: Source, size: int, rng: Generator, config: NavwamConfig, goal_steps: int | None
) -> NavwamBatch:
    return sample_indexed_batch(source, size, rng, config, goal_steps)[1]


def sample_indexed_batch(
    source: Source, size: int, rng: Generator, config: NavwamConfig, goal_steps: int | None
) -> tuple[np.ndarray, NavwamBatch]:
    """Return the frame indices of a batch's current views, and the batch."""
    frames, stride = source.frames, source.get_stride(config.step_s)
    use_expert = has_expert_labels(source.dataset, config.step_s, goal_steps)
    if use_expert:
        indices, goal = _sample_expert_frames(source, size, rng, config)
    else:
        goal_steps = goal_steps or _DEFAULT_GOAL_STEPS
        indices, goal = _sample_recorded_frames(source, size, rng, config, goal_steps)
    current = frames.read_rows(indices)
    last = indices + current["frames_left"]
    goal = last if config.goal == "text" else np.minimum(goal, last)  # text describes the end

    # A recorded chunk ends at its goal, and zeros follow.
    path_indices = indices[:, None] + stride * np.arange(config.horizon + 1)
    path = frames.read_rows(np.minimum(path_indices, (last if use_expert else goal)[:, None]))
    goal_rows, poses = frames.read_rows(goal), path["pose"]
    motion = to_body(poses[:, :-1], poses[:, 1:])
    expert = current["action"][:, : config.horizon] if use_expert else motion

    # Odometry from a random origin: on a route that always succeeds, the distance from the
    # start leaks the remaining distance, which no longer holds once a policy deviates.
    origin_range = np.array([config.state_scale_m / 2, 0, config.state_scale_m / 2, np.pi])
    origins = poses[:, 0] + (rng.uniform(-1, 1, (size, 4)) * origin_range).astype(np.float32)
    state, future_state = to_body(origins, poses[:, 0]), to_body(origins, poses[:, -1])
    future_state[:, 2] = state[:, 2] + motion[..., 2].sum(1)  # unwrapped: no discontinuity at pi

    frame_2 = goal_rows
    if config.goal != "image":
        frame_2 = frames.read_rows(indices - np.minimum(stride, current["frames_before"]))
    image_rows = np.stack([frame_2, current, path[:, -2], path[:, -1]], 1)
    return indices, NavwamBatch(
        frames.read_images(image_rows),
        frames.read_texts(current),
        state,
        expert,
        motion,
        np.abs(motion - expert).max((1, 2)) < _FOLLOWED_TOLERANCE,
        future_state,
        shards.compute_value(_compute_distance_m(path[:, -1], goal_rows), config.d_max_m),
        to_body(current["pose"], goal_rows["pose"]),
        _compute_distance_m(current, goal_rows),
        *_read_geometry(source, image_rows),
    )


def _sample_recorded_frames(
    source: Source, size: int, rng: Generator, config: NavwamConfig, goal_steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return frame and hindsight goal indices. Perturbed chunks are resampled: motion is the label.

    The loop terminates, because the chunk of a trajectory's last frame has no motion.
    """
    frames, stride = source.frames, source.get_stride(config.step_s)
    indices, goal_offset, pending = np.zeros(size, int), np.zeros(size, int), np.arange(size)
    while len(pending):
        indices[pending] = rng.integers(len(frames), size=len(pending))
        goal_offset[pending] = stride * rng.integers(1, goal_steps + 1, len(pending))
        rows = frames.read_rows(indices[pending])
        chunk_frames = np.minimum(rows["frames_left"], stride * config.horizon)
        if config.goal != "text":
            chunk_frames = np.minimum(chunk_frames, goal_offset[pending])
        pending = pending[chunk_frames > rows["frames_to_push"]]
    return indices, indices + goal_offset


def _sample_expert_frames(
    source: Source, size: int, rng: Generator, config: NavwamConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Return frame indices, and indices of goals for which the expert's chunks are valid."""
    frames = source.frames
    candidates = rng.integers(len(frames), size=2 * size)
    rows = frames.read_rows(candidates)
    is_dropped = rng.random(len(candidates)) > _NEAR_GOAL_KEEP_PROBABILITY
    skipped = (rows["geodesic_m"] < _NEAR_GOAL_M) & is_dropped
    kept = np.argsort(skipped, kind="stable")[:size]
    indices, current = candidates[kept], rows[kept]
    last = indices + current["frames_left"]

    # A later frame on the route is as good a goal, if the chunk does not reach it and the
    # robot came to it facing along the route.
    later = rng.integers(indices, last + 1)
    arrival = frames.read_rows(np.maximum(later[:, None] - np.arange(3), 0))
    progress_m = current["geodesic_m"] - arrival["geodesic_m"][:, 0]
    beyond_chunk = progress_m > (config.horizon + 1) * config.step_m
    on_route = ~arrival["perturbed"][:, 1:].any(1)
    use_hindsight = rng.random(size) < _HINDSIGHT_PROBABILITY
    return indices, np.where(beyond_chunk & on_route & use_hindsight, later, last)


def _compute_distance_m(rows: np.ndarray, goals: np.ndarray) -> np.ndarray:
    """Return the distance from `rows` to `goals`: geodesic in simulation, else Euclidean."""
    if "geodesic_m" in (rows.dtype.names or ()):
        return np.abs(rows["geodesic_m"] - goals["geodesic_m"])
    return np.linalg.norm((rows["pose"] - goals["pose"])[:, :3], axis=1)


def create_empty_geometry(size: int) -> tuple[np.ndarray, ...]:
    """Return a batch's last four fields for recordings: no depth, and no nearby obstacle."""
    depths_m = np.zeros((size, 2, DEPTH_GRID, DEPTH_GRID), np.float32)
    clearance_m = np.ones((size, len(CLEARANCE_FORWARD_M), len(CLEARANCE_LEFT_M)), np.float32)
    return np.zeros(size, bool), depths_m, clearance_m, np.ones((size, 2), np.float32)


def _read_geometry(source: Source, image_rows: np.ndarray) -> tuple[np.ndarray, ...]:
    simulated, depths_m, clearance_m, half_view = create_empty_geometry(len(image_rows))
    if robot := source.robot:
        depths_m[:] = image_rows["depth_mm"][:, :2] / 1000
        clearance_m[:] = image_rows["room_mm"][:, 1] / 1000
        simulated[:], half_view[:] = True, robot.half_view
    return simulated, depths_m, clearance_m, half_view
