"""The DAgger dataset: the states that the scout visited, with the teacher's action at each."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from policies.datasets.shards import compute_value
from policies.navwam.config import NavwamConfig
from policies.scout.mapping.spatial_memory import MemoryFeatures, mirror_features
from policies.scout.teacher import plan_chunk, select_heading
from scenes.common.atomic_io import write_atomically
from scenes.common.errors import UserError
from scenes.robot.frames import to_body

VERSION = 1  # increment when the meaning of a field changes, such as the memory's features


class DaggerSamples(NamedTuple):
    """One row per step. All fields but the first two are those of NavWAM's training batch."""

    memory: np.ndarray
    aim_rad: np.ndarray
    images: np.ndarray
    state: np.ndarray
    teacher: np.ndarray
    motion: np.ndarray
    followed: np.ndarray
    future_state: np.ndarray
    value: np.ndarray
    room_m: np.ndarray


def label_episode(
    config: NavwamConfig,
    memories: np.ndarray,
    thumbnails: np.ndarray,
    poses: np.ndarray,
    distances_m: np.ndarray,
    room_m: np.ndarray,
) -> DaggerSamples:
    """Return one sample per step. `thumbnails` is (T, 2, ...): the goal and the view.

    `poses` and `distances_m` have T + 1 rows.
    """
    count = len(memories)
    window = np.minimum(np.arange(count)[:, None] + np.arange(config.horizon + 1), count)
    motion, state = to_body(poses[window[:, :-1]], poses[window[:, 1:]]), to_body(poses[0], poses)
    future_state = state[window[:, -1]]
    future_state[:, 2] = state[:-1, 2] + motion[..., 2].sum(1)
    aims_rad = np.array([select_heading(MemoryFeatures.from_vector(row)) for row in memories])
    chunks = np.array([plan_chunk(memory, config) for memory in memories])
    futures = thumbnails[np.minimum(window[:, -2:], count - 1), 1]
    value = compute_value(distances_m[window[:, -1]], config.d_max_m)
    images = np.concatenate([thumbnails, futures], 1)
    # The scout replans at every step, so the recorded future is valid for any of its chunks.
    followed = np.ones(count, bool)
    targets = chunks, motion, followed, future_state, value, room_m
    samples = memories, aims_rad, images, state[:-1], *targets
    return DaggerSamples(*(x.astype(np.float32) if x.dtype == np.float64 else x for x in samples))


def concatenate_samples(parts: Sequence[DaggerSamples]) -> DaggerSamples:
    return DaggerSamples(*map(np.concatenate, zip(*parts)))


def sample_batch(samples: DaggerSamples, size: int, rng: np.random.Generator) -> DaggerSamples:
    """Return `size` random rows of `samples`, half of them mirrored left to right."""
    rows = rng.integers(len(samples.memory), size=size)
    batch, half = DaggerSamples(*(field[rows] for field in samples)), slice(size // 2)
    batch.memory[half] = mirror_features(batch.memory[half])
    batch.aim_rad[half] *= -1
    batch.images[half] = batch.images[half, :, :, ::-1]
    batch.room_m[half] = batch.room_m[half, :, ::-1]
    for planar in (batch.state, batch.teacher, batch.motion, batch.future_state):
        planar[half, ..., 1:] *= -1
    return batch


def write_samples(path: Path, samples: DaggerSamples) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **samples._asdict())


def read_samples(path: Path) -> DaggerSamples:
    try:
        with np.load(path) as arrays:
            return DaggerSamples(**arrays)
    except (BadZipFile, ValueError, TypeError, EOFError) as error:
        raise UserError(f"{path} is damaged ({error}). Delete it and rerun the command.") from error
