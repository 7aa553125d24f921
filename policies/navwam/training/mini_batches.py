"""Sample navwam-mini's fine-tuning batches, which add earlier frames for its memory."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator

from policies.mini.network import describe_camera, integrate_poses
from policies.navwam.config import NavwamConfig
from policies.navwam.training.batches import sample_indexed_batch
from policies.training.sources import Source
from scenes.robot.frames import to_body
from scenes.robot.profiles import Robot

MAX_HISTORY = 9  # views, including the current one
_HISTORY_PROBABILITY = 0.35  # otherwise the example is an episode's first step


class MiniBatch(NamedTuple):
    """The fields that a `NavwamBatch` also has mean the same. Odometry starts with the history."""

    images: np.ndarray
    state: np.ndarray
    teacher: np.ndarray
    motion: np.ndarray
    followed: np.ndarray
    future_state: np.ndarray
    value: np.ndarray
    cameras: np.ndarray  # (B, 3) rows of `describe_camera`
    history_mask: np.ndarray  # (B, MAX_HISTORY) whether the view of n steps ago is remembered
    history_images: np.ndarray  # (N, h, w, 3) for the N true elements of `history_mask`
    history_odometry: np.ndarray  # (N, 3)


def sample_mini_batch(
    source: Source,
    size: int,
    rng: Generator,
    config: NavwamConfig,
    goal_steps: int | None,
    recording_robot: Robot | None,
) -> MiniBatch:
    """Return `size` examples. Without `recording_robot`, recordings get the camera of `config`."""
    indices, batch = sample_indexed_batch(source, size, rng, config, goal_steps)
    frames, stride = source.frames, source.get_stride(config.step_s)
    max_ages = rng.integers(1, MAX_HISTORY, size) * (rng.random(size) < _HISTORY_PROBABILITY)
    max_ages = np.minimum(max_ages, frames.read_rows(indices)["frames_before"] // stride)
    ages = np.arange(MAX_HISTORY)
    mask = ages <= max_ages[:, None]
    rows = frames.read_rows(indices[:, None] - stride * np.minimum(ages, max_ages[:, None]))
    odometry = to_body(rows["pose"][:, -1:], rows["pose"]).astype(np.float32)

    increments = torch.tensor(np.concatenate([odometry[:, :1], batch.motion], 1))
    robot = source.robot or recording_robot
    camera = describe_camera(robot, config.camera) if robot else (1, *config.camera[1:])
    return MiniBatch(
        batch.images,
        odometry[:, 0],
        batch.teacher,
        batch.motion,
        batch.followed,
        integrate_poses(increments)[:, -1].numpy(),
        batch.value,
        np.tile(np.array(camera, np.float32), (size, 1)),
        mask,
        frames.read_images(rows[mask]),
        odometry[mask],
    )
