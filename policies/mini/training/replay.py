"""The most recent steps of parallel environments, in ring buffers of ticks by environments."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from policies.mini import memory
from policies.mini.actor import CLEARANCE_SAMPLES
from policies.mini.memory import MemoryKeys
from policies.mini.primitives import PRIMITIVE_COUNT
from policies.scout.perception import VIEW_PX
from scenes.robot.camera import RANGE_COLUMNS

DEPTH_GRID = 24
RECENT_TICKS = 32  # over which advantages are estimated
_DISCOUNT, _TRACE_DECAY = 0.97, 0.9
_MIN_EPISODE_STEPS = 4  # on average, which bounds the goals that the stored frames need

FRAME_DTYPE = np.dtype(
    [
        ("image", "u1", (VIEW_PX, VIEW_PX, 3)),
        ("depths_m", "f4", (DEPTH_GRID, DEPTH_GRID)),
        ("ranges_m", "f4", RANGE_COLUMNS),
        ("pose", "f4", 4),
    ],
    align=True,
)
STEP_DTYPE = np.dtype(
    [
        ("step", "i8"),  # in its episode
        ("episode", "i8"),  # in its environment
        ("scene", "i8"),
        ("odometry", "f4", 3),
        ("distance_m", "f4"),  # to the episode's goal
        ("subgoal_offset_m", "f4"),  # from the pose of the goal image to the episode's goal
        ("goal_age", "i8"),  # steps since the goal image changed
        ("costs", "f4", PRIMITIVE_COUNT),
        ("is_close", "?", PRIMITIVE_COUNT),  # whether a primitive passes close to contact
        ("clearances_m", "f2", (PRIMITIVE_COUNT, CLEARANCE_SAMPLES)),
        ("primitive", "i8"),  # the one that was executed
        ("choice", "i8"),  # the policy's, which the teacher may have overridden
        ("log_probability", "f4"),  # of `choice`
        ("is_on_policy", "?"),  # whether `reward` is the result of `choice`
        ("is_terminal", "?"),  # whether `choice` ends the return
        ("reward", "f4"),
        ("baseline", "f4"),  # the critic's estimate
        ("advantage", "f4"),
    ],
    align=True,
)


class StepIndices(NamedTuple):
    ticks: np.ndarray
    envs: np.ndarray


class ReplayBuffer:
    """Frames are large, so they are kept for fewer ticks than steps and memory entries are."""

    def __init__(
        self, cameras: np.ndarray, step_capacity: int, frame_capacity: int, device: torch.device
    ) -> None:
        """`cameras` has a row for each environment. The capacities count all environments."""
        self.cameras, self.env_count, self.tick_count = cameras, len(cameras), 0
        self._step_ticks = step_capacity // self.env_count + memory.SPAN_STEPS
        self.frame_ticks = max(frame_capacity // self.env_count, RECENT_TICKS)
        self._steps = np.zeros((self._step_ticks, self.env_count), STEP_DTYPE)
        # The entries as they were observed, and then mirrored.
        self._entries = torch.empty(2, self._steps.size, *memory.ENTRY_SHAPE, device=device)
        self._frames = np.zeros((self.frame_ticks, self.env_count), FRAME_DTYPE)
        self._log_depths = np.zeros((*self._frames.shape, 1, DEPTH_GRID, DEPTH_GRID), np.float32)
        goal_shape = self.frame_ticks // _MIN_EPISODE_STEPS, self.env_count
        self._goals = np.zeros(goal_shape, FRAME_DTYPE)

    def add_goal(self, env: int, episode: int, frame: np.ndarray) -> None:
        self._goals[episode % len(self._goals), env] = frame

    def add_tick(self, frames: np.ndarray, entries: Tensor, log_depths: Tensor) -> np.ndarray:
        """Store one observation of each environment, and return its step records to be filled."""
        row, frame_row = self.tick_count % self._step_ticks, self.tick_count % self.frame_ticks
        variants = torch.stack([entries, memory.mirror_entries(entries)])
        self._entries[:, row * self.env_count : (row + 1) * self.env_count] = variants
        self._frames[frame_row], self._log_depths[frame_row] = frames, log_depths.cpu().numpy()
        self.tick_count += 1
        return self._steps[row]

    def add_rewards(self, rewards: np.ndarray) -> None:
        """Add to the last tick's rewards those that only its next observations determine."""
        self._steps[(self.tick_count - 1) % self._step_ticks]["reward"] += rewards

    def update_advantages(self) -> None:
        """Recompute the generalised advantage estimates of the last RECENT_TICKS."""
        following = self._steps[(self.tick_count - 1) % self._step_ticks]
        following["advantage"] = 0
        for tick in range(self.tick_count - 2, max(self.tick_count - RECENT_TICKS, 0) - 1, -1):
            steps = self._steps[tick % self._step_ticks]
            future = following["baseline"] + _TRACE_DECAY * following["advantage"]
            returns = steps["reward"] + _DISCOUNT * ~steps["is_terminal"] * future
            is_last = following["step"] == 0  # an episode's final observation has no action
            steps["advantage"] = np.where(is_last, 0, returns - steps["baseline"])
            following = steps

    def sample_indices(
        self, rng: np.random.Generator, count: int, horizon: int, max_age: int | None = None
    ) -> StepIndices:
        """Return steps that have `horizon` later ticks, and at most `max_age` ticks of age."""
        max_age = max_age or self._step_ticks - memory.SPAN_STEPS
        first, stop = max(self.tick_count - max_age, 0), self.tick_count - horizon
        ticks = rng.integers(min(first, stop - 1), stop, count)
        return StepIndices(ticks, rng.integers(self.env_count, size=count))

    def get_steps(self, ticks: np.ndarray, envs: np.ndarray) -> np.ndarray:
        return self._steps[ticks % self._step_ticks, envs]

    def get_frames(self, ticks: np.ndarray, envs: np.ndarray, field: str) -> np.ndarray:
        return self._frames[field][ticks % self.frame_ticks, envs]

    def get_log_depths(self, ticks: np.ndarray, envs: np.ndarray) -> np.ndarray:
        """Return the encoder's estimates, as they were during the rollout."""
        return self._log_depths[ticks % self.frame_ticks, envs]

    def get_goals(self, episodes: np.ndarray, envs: np.ndarray, field: str) -> np.ndarray:
        return self._goals[field][episodes % len(self._goals), envs]

    def get_memory_keys(
        self, indices: StepIndices, is_mirrored: np.ndarray | None = None
    ) -> MemoryKeys:
        steps = self.get_steps(*indices)
        offsets = indices.envs + (0 if is_mirrored is None else is_mirrored * self._steps.size)
        ticks, first_rows, episode_steps, goal_ages = (
            torch.tensor(array.copy(), device=self._entries.device)
            for array in (indices.ticks, offsets, steps["step"], steps["goal_age"])
        )
        ages, _ = memory.select_memory_steps(episode_steps)
        rows = (ticks[:, None] - ages.clamp(min=0)) % self._step_ticks
        rows = rows * self.env_count + first_rows[:, None]
        return MemoryKeys(self._entries.flatten(0, 1), rows, ages, goal_ages)
