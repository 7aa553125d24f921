"""Training batches for perception. Each view is encoded once and paired with several goals."""

from typing import NamedTuple

import numpy as np

from policies.datasets import shards
from policies.training.sources import Source
from scenes.robot.camera import RANGE_COLUMNS
from scenes.robot.profiles import Robot

GROUP_SIZE = 8  # examples from one scene, or from one recording, whose poses can be compared
SUPERSAMPLING = 2  # decoding a JPEG at half its size is quick, and keeps its colours sharp
_NEIGHBOURHOOD = 300  # frames; a scene's trajectories lie together
_LAST_FRAME_PROBABILITY = 0.55
_FRAMES_BACK = 40
_ARRIVED_M, _ARRIVED_KEEP_RATE = 0.8, 0.3


class PerceptionBatch(NamedTuple):
    """The second axis is a goal, then two views that precede it."""

    images: np.ndarray  # (B, 3, h, w, 3) uint8
    poses: np.ndarray  # (B, 3, 4) in the world
    depths_m: np.ndarray  # (B, 3, G, G); 0 where unknown
    ranges_m: np.ndarray  # (B, 3, RANGE_COLUMNS); 0 where unknown
    half_view: np.ndarray  # (B, 2)
    group: np.ndarray  # (B,) equal where poses share a world


def sample_batch(source: Source, size: int, rng: np.random.Generator) -> PerceptionBatch:
    frames, group = source.frames, np.arange(size) // GROUP_SIZE
    anchors = rng.integers(len(frames), size=group[-1] + 1)[group]
    nearby = anchors[:, None] + rng.integers(-_NEIGHBOURHOOD, _NEIGHBOURHOOD, (size, 8))
    nearby = np.column_stack([nearby.clip(0, len(frames) - 1), anchors])
    rows = frames.read_rows(nearby)
    selected = np.arange(size), (rows["world"] == rows["world"][:, -1:]).argmax(1)
    before, after = rows["frames_before"][selected], rows["frames_left"][selected]
    first, last = nearby[selected] - before, nearby[selected] + after
    goals = rng.integers(first + (last - first) // 3, last + 1)
    if source.robot:  # the end of a long recording is no more of a goal than its middle
        goals = np.where(rng.random(size) < _LAST_FRAME_PROBABILITY, last, goals)

    earliest = np.maximum(first, goals - _FRAMES_BACK)
    candidates = frames.read_rows(rng.integers(earliest[:, None], goals[:, None] + 1, (size, 6)))
    goal_rows = frames.read_rows(goals)[:, None]
    arrived = np.linalg.norm((candidates["pose"] - goal_rows["pose"])[..., :3], axis=2) < _ARRIVED_M
    kept = np.argsort(arrived & (rng.random(arrived.shape) > _ARRIVED_KEEP_RATE), 1, kind="stable")
    image_rows = np.concatenate([goal_rows, np.take_along_axis(candidates, kept[:, :2], 1)], 1)

    images = frames.read_images(image_rows, SUPERSAMPLING)
    poses = image_rows["pose"] + image_rows["origin"]
    depths_m = np.zeros((size, 3, shards.DEPTH_GRID, shards.DEPTH_GRID), np.float32)
    ranges_m = np.zeros((size, 3, RANGE_COLUMNS), np.float32)
    if source.robot:
        depths_m[:], ranges_m[:] = image_rows["depth_mm"] / 1000, image_rows["range_mm"] / 1000
    half_view = np.tile(np.array((source.robot or Robot()).half_view, np.float32), (size, 1))
    return mirror_groups(PerceptionBatch(images, poses, depths_m, ranges_m, half_view, group), rng)


def mirror_groups(batch: PerceptionBatch, rng: np.random.Generator) -> PerceptionBatch:
    """Mirror half of the groups in place. Return `batch` with random ids for groups 0, 1, ..."""
    images, poses, depths_m, ranges_m, _, group = batch
    mirrored = (rng.random(group[-1] + 1) < 0.5)[group]
    images[mirrored] = images[mirrored, :, :, ::-1]
    poses[mirrored] *= [-1, 1, 1, -1]
    for label in (depths_m, ranges_m):
        label[mirrored] = label[mirrored, ..., ::-1]
    return batch._replace(group=group + rng.integers(2**62))


def create_pair_indices(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return view and goal indices: each of the 2 * `size` views with its goal and two others."""
    views = np.arange(2 * size).repeat(3)
    examples, shifts = views // 2, np.tile([0, 1, 2, 0, 3, 4], size)
    goals = examples - examples % GROUP_SIZE + (examples + shifts) % GROUP_SIZE
    return views, np.minimum(goals, size - 1)
