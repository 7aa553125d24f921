"""Any dataset as a PyTorch Dataset, for training your own model on the same examples."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from policies.datasets import Trajectory, UnreadableTrajectory, describe_unreadable, open_dataset
from policies.datasets.shards import compute_value
from scenes.common.errors import require
from scenes.robot.frames import to_body

_D_MAX_M = 10.0


class NavigationDataset(torch.utils.data.Dataset):
    """One example per frame except a trajectory's last. docs/datasets.md lists its fields.

    The goal is the trajectory's last frame. With `goal_within` it is sampled in hindsight, between
    the end of the chunk and `goal_within` frames ahead; `set_epoch` resamples it.
    """

    def __init__(
        self,
        data: str | Path,
        horizon: int = 4,
        history: int = 1,
        size_px: int = 224,
        goal_within: int | None = None,
        d_max_m: float | None = None,
        seed: int = 0,
    ) -> None:
        require(
            min(horizon, history, size_px) > 0,
            f"{horizon=}, {history=} and {size_px=} must all be over 0.",
        )
        covers_chunk = goal_within is None or goal_within >= horizon
        require(covers_chunk, f"goal_within is {goal_within}. Give at least {horizon=}.")
        require(d_max_m is None or d_max_m > 0, f"d_max_m is {d_max_m}. Give metres over 0.")
        self.source = open_dataset(data)
        manifest = self.source.manifest
        require(
            not manifest or manifest["settings"]["horizon"] >= horizon,
            f"{data} holds shorter chunks than {horizon}. Generate it with --horizon {horizon}.",
        )
        self.d_max_m = d_max_m or (manifest["d_max"] if manifest else _D_MAX_M)
        self._horizon, self._history, self._size_px = horizon, history, size_px
        self._goal_within, self._seed = goal_within, seed
        # In shared memory, so that set_epoch reaches a DataLoader's persistent workers.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        self.unreadable: list[UnreadableTrajectory] = []
        self.training_marks: set[str] = set()  # for AgentSpec.training_scenes
        names, partitions, bounds, counts = [], [], [], [0]
        for index in range(self.source.piece_count):
            partition = self.source.read(index, images=False)
            self.unreadable += partition.unreadable
            for trajectory in partition.trajectories:
                # Without teacher chunks the label is the motion, so it must exclude perturbations.
                for frames in [range(len(trajectory))] if manifest else trajectory.find_segments():
                    names.append(trajectory.name)
                    partitions.append(index)
                    bounds.append((frames[0], frames[-1]))
                    counts.append(len(frames) - 1)
                self.training_marks.add(trajectory.training_fingerprint)
        # Arrays, which a loader's forked workers share; they would copy a list of objects.
        self._names, self._partitions = np.array(names), np.array(partitions)
        self._bounds, self._starts = np.array(bounds), np.cumsum(counts)
        report = describe_unreadable(self.unreadable, len(self.source))
        require(len(self), f"{data} has no trajectory of two frames or more. {report}")
        if self.unreadable:
            warnings.warn(report, stacklevel=2)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(epoch)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        segment = np.searchsorted(self._starts, index, "right") - 1
        first, last = self._bounds[segment].tolist()
        name, frame = str(self._names[segment]), first + index - int(self._starts[segment])
        partition = self.source.read(self._partitions[segment], only={name})
        require(partition.trajectories, describe_unreadable(partition.unreadable, len(self.source)))
        return self._build_example(partition.trajectories[0], frame, last, index)

    def _build_example(
        self, trajectory: Trajectory, frame: int, last: int, index: int
    ) -> dict[str, Any]:
        goal = last
        path = np.minimum(frame + np.arange(self._horizon + 1), last)
        if self._goal_within:
            rng = np.random.default_rng([self._seed, int(self._epoch), index])
            goal = int(rng.integers(path[-1], min(frame + self._goal_within, last), endpoint=True))
        poses, labels = trajectory.poses, trajectory.labels
        motion = to_body(poses[path[:-1]], poses[path[1:]])
        image_frames = [*np.maximum(frame + np.arange(1 - self._history, 1), 0), goal, path[-1]]
        images = np.stack([trajectory.view(i, self._size_px) for i in image_frames])
        pixels = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous().float().div_(255)
        targets = {
            "state": to_body(poses[0], poses[frame]),
            "action": labels["action"][frame, : self._horizon] if "action" in labels else motion,
            "motion": motion,
            "distance_m": trajectory.compute_distance_m(frame, goal),
            "value": compute_value(trajectory.compute_distance_m(path[-1], goal), self.d_max_m),
        }
        return {
            "views": pixels[:-2],
            "goal_image": pixels[-2],
            "future_view": pixels[-1],
            **{key: torch.tensor(value, dtype=torch.float32) for key, value in targets.items()},
            "goal_text": (trajectory.goal_text or "") if goal == len(trajectory) - 1 else "",
            "trajectory": trajectory.name,
            "frame": frame,
            "goal_frame": goal,
        }
