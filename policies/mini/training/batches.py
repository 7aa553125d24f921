"""Sample the batches of one optimiser step from the replay buffer."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from policies.datasets.shards import compute_value
from policies.mini.memory import MemoryKeys
from policies.mini.primitives import MIRRORED_PRIMITIVES
from policies.mini.training.replay import FRAME_DTYPE, RECENT_TICKS, ReplayBuffer, StepIndices
from policies.navwam.config import NavwamConfig
from policies.scout.pair_sampling import GROUP_SIZE, PerceptionBatch, mirror_groups
from policies.scout.perception import MAX_RANGE_M
from scenes.robot.frames import to_body

_COMPLETE_FRACTION = 0.9  # of a step's limits
_MIRROR_PROBABILITY = 0.7
_TRUE_GOAL_PROBABILITY = 0.5
_NEIGHBOURHOOD_TICKS, _HINDSIGHT_TICKS, _CANDIDATE_COUNT = 60, 24, 6
_PREFERRED_M, _PREFERENCE_NOISE_M = 3.0, 1.5  # of the distance between a view and its goal


class ActorBatch(NamedTuple):
    """The canvas batch's examples come first, and the recent ones last."""

    keys: MemoryKeys
    steps: np.ndarray  # (B,) of STEP_DTYPE
    recent_count: int


class CanvasBatch(NamedTuple):
    """The fields that a `NavwamBatch` also has mean the same."""

    images: np.ndarray  # (B, 3, h, w, 3): the view, and the views after H - 1 and H steps
    teacher: np.ndarray
    motion: np.ndarray
    followed: np.ndarray
    future_state: np.ndarray
    value: np.ndarray
    log_depths: np.ndarray  # (B, 1, G, G) estimated for the view
    future_depths_m: np.ndarray  # (B, 2, G, G)
    cameras: np.ndarray  # (B, 3)


def sample_policy_batches(
    replay: ReplayBuffer, size: int, recent_count: int, config: NavwamConfig, rng: Generator
) -> tuple[ActorBatch, CanvasBatch]:
    """Return `size` steps for the actor, a quarter of which also train the denoiser."""
    canvas_count, horizon = max(size // 4, 1), config.horizon
    parts = [
        replay.sample_indices(rng, canvas_count, horizon, replay.frame_ticks),
        replay.sample_indices(rng, size - canvas_count - recent_count, horizon),
        replay.sample_indices(rng, recent_count, horizon, RECENT_TICKS),
    ]
    indices = StepIndices(*map(np.concatenate, zip(*parts)))
    # Only the steps that train nothing but imitation are mirrored, since only its labels are.
    steps, is_mirrored = replay.get_steps(*indices), rng.random(size) < _MIRROR_PROBABILITY
    is_mirrored[:canvas_count] = is_mirrored[size - recent_count :] = False
    for field in ("costs", "is_close", "clearances_m"):
        steps[field][is_mirrored] = steps[field][is_mirrored][:, MIRRORED_PRIMITIVES]
    actor = ActorBatch(replay.get_memory_keys(indices, is_mirrored), steps, recent_count)
    return actor, _create_canvas_batch(replay, parts[0], config)


def _create_canvas_batch(
    replay: ReplayBuffer, indices: StepIndices, config: NavwamConfig
) -> CanvasBatch:
    ticks, envs = indices.ticks[:, None] + np.arange(config.horizon + 1), indices.envs[:, None]
    episodes = replay.get_steps(ticks, envs)["episode"]
    ticks = np.minimum(ticks, ticks[:, :1] + (episodes[:, 1:] == episodes[:, :1]).sum(1)[:, None])
    steps, poses = replay.get_steps(ticks, envs), replay.get_frames(ticks, envs, "pose")
    motion = to_body(poses[:, :-1], poses[:, 1:]).astype(np.float32)
    # The controller would spend the rest of a short step on the next waypoint, so a chunk ends.
    fractions = np.abs(motion[..., ::2]) / (config.step_m, config.step_rad)
    is_short = fractions.max(2) < _COMPLETE_FRACTION
    chunks = motion * (is_short.cumsum(1) == is_short)[..., None]
    future_state = steps["odometry"][:, -1].copy()
    future_state[:, 2] = steps["odometry"][:, 0, 2] + motion[..., 2].sum(1)  # unwrapped
    distances_m = np.abs(steps["distance_m"][:, -1] - steps["subgoal_offset_m"][:, 0])
    return CanvasBatch(
        replay.get_frames(ticks[:, [0, -2, -1]], envs, "image"),
        chunks,
        motion,
        (chunks == motion).all((1, 2)),
        future_state,
        compute_value(distances_m, config.d_max_m).astype(np.float32),
        replay.get_log_depths(*indices),
        replay.get_frames(ticks[:, -2:], envs, "depths_m"),
        replay.cameras[indices.envs],
    )


def sample_perception_batch(replay: ReplayBuffer, size: int, rng: Generator) -> PerceptionBatch:
    """Return `size` goals with two views each. A goal is its episode's, or a later view."""
    group = np.arange(size) // GROUP_SIZE
    anchors, envs = replay.sample_indices(rng, group[-1] + 1, 0, replay.frame_ticks)
    anchors, envs = anchors[group, None], envs[group, None]
    scenes = replay.get_steps(anchors, envs)["scene"]

    def sample_ticks(centres: np.ndarray, low: int, high: int) -> np.ndarray:
        """Return candidate ticks near `centres`. Those in another scene become `centres`."""
        ticks = centres + rng.integers(low, high + 1, (size, _CANDIDATE_COUNT))
        ticks = ticks.clip(max(replay.tick_count - replay.frame_ticks, 0), replay.tick_count - 1)
        return np.where(replay.get_steps(ticks, envs)["scene"] == scenes, ticks, centres)

    def select_best(ticks: np.ndarray, costs: np.ndarray, count: int) -> np.ndarray:
        return np.take_along_axis(ticks, costs.argsort(1)[:, :count], 1)

    # A view is like a goal image if the robot arrived facing it and it shows some depth.
    ticks = sample_ticks(anchors, -_NEIGHBOURHOOD_TICKS, _NEIGHBOURHOOD_TICKS)
    ranges_m = replay.get_frames(ticks, envs, "ranges_m").clip(max=2).mean(2)
    centres = select_best(ticks, rng.random(ticks.shape) - ranges_m / 2, 1)
    episodes = replay.get_steps(centres, envs)["episode"]
    is_true_goal = rng.random((size, 1)) < _TRUE_GOAL_PROBABILITY
    frames = np.empty((size, 3), FRAME_DTYPE)
    for field in FRAME_DTYPE.names or ():
        frames[field][:, :1] = replay.get_frames(centres, envs, field)
        frames[field][:, :1][is_true_goal] = replay.get_goals(episodes, envs, field)[is_true_goal]

    ticks = np.where(
        is_true_goal,
        sample_ticks(centres, -_NEIGHBOURHOOD_TICKS // 2, _NEIGHBOURHOOD_TICKS),
        sample_ticks(centres, -_HINDSIGHT_TICKS, 0),
    )
    offsets_m = (replay.get_frames(ticks, envs, "pose") - frames["pose"][:, :1])[..., :3]
    distances_m = np.linalg.norm(offsets_m, axis=2)
    preferred_m = rng.normal(_PREFERRED_M, _PREFERENCE_NOISE_M, ticks.shape)
    ticks = select_best(ticks, np.abs(distances_m - preferred_m), 2)
    for field in FRAME_DTYPE.names or ():
        frames[field][:, 1:] = replay.get_frames(ticks, envs, field)

    # The encoder works in the reference camera's units.
    scales, half_view = replay.cameras[envs, :1], replay.cameras[envs[:, 0], 1:]
    frames["pose"][..., :3] /= scales
    depths_m = frames["depths_m"] / scales[..., None]
    ranges_m = (frames["ranges_m"] / scales).clip(max=MAX_RANGE_M)
    images, poses = frames["image"].copy(), frames["pose"].copy()
    return mirror_groups(PerceptionBatch(images, poses, depths_m, ranges_m, half_view, group), rng)
