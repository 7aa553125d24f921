"""The base of the real-robot formats: one directory per trajectory, and a dataset.yaml."""

import hashlib
import os
import re
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from policies.datasets.dataset import Dataset, NameFilter, Partition, SkipList
from policies.datasets.metadata import METADATA_FILE, find_metadata_file
from policies.datasets.trajectory import Trajectory, UnreadableError, UnreadableTrajectory
from policies.datasets.waypoint_units import SPACING_M
from scenes.common.errors import UserError

GOAL_TEXT_FILE = "goal.txt"
_PARTITION_SIZE = 32
_FRAME_FILE = re.compile(r"(\d+)\.(\w+)")


class RecordedDataset(Dataset):
    def __init__(self, directory: Path, names: list[str], metadata: dict[str, Any]) -> None:
        self.directory, self.names, self.metadata = directory, names, metadata
        self.spacing_m = metadata.get("spacing_m")
        self.piece_count = -(-len(names) // _PARTITION_SIZE)

    @property
    def step_s(self) -> float:
        """Checked on use, so that a dataset of unknown rate opens for code that needs no rate."""
        if "step_s" not in self.metadata:
            path = find_metadata_file(self.directory) or self.directory / METADATA_FILE
            raise UserError(
                f"The frame rate of {self.directory} is unknown, because its format stores none. "
                f"Write the seconds between frames in {path}, such as `step_s: 0.25` for 4 Hz. "
                f"For an unchanged public dataset, write `name:` and one of {', '.join(SPACING_M)}."
            )
        return self.metadata["step_s"]

    def __len__(self) -> int:
        return len(self.names)

    def read(self, piece: int, images: bool = True, only: NameFilter = None) -> Partition:
        partition = Partition([], [])
        for name in self.names[piece * _PARTITION_SIZE : (piece + 1) * _PARTITION_SIZE]:
            if only is not None and name not in only:
                continue
            try:
                if not (self.directory / name).is_dir():
                    raise UnreadableError(f"{self.directory / name} is missing")
                trajectory = self._load_trajectory(name, self.directory / name)
                if not np.isfinite(trajectory.poses).all():
                    frame = np.argmin(np.isfinite(trajectory.poses).all(1))
                    raise UnreadableError(f"the pose of frame {frame} is not finite")
                partition.trajectories.append(trajectory)
            except (UnreadableError, OSError) as error:
                partition.unreadable.append(UnreadableTrajectory(name, str(error)))
        return partition

    @abstractmethod
    def _load_trajectory(self, name: str, directory: Path) -> Trajectory: ...

    def _iterate_identity(self) -> Iterator[object]:
        unreadable: SkipList = []
        for trajectory in self.stream(unreadable):
            sizes = [os.stat(image).st_size for image in trajectory.images]
            poses = hashlib.sha256(trajectory.poses.tobytes()).hexdigest()
            yield trajectory.name, poses, sizes, trajectory.goal_text
        yield [name for name, _ in unreadable]


def list_frame_files(directory: Path, suffixes: tuple[str, ...]) -> dict[int, str]:
    """Return the file names in `directory` by frame number, with or without zero padding."""
    matches = map(_FRAME_FILE.fullmatch, sorted(os.listdir(directory)))
    return {int(match[1]): match[0] for match in matches if match and match[2].lower() in suffixes}


def find_image_paths(directory: Path, frames: range) -> list[str]:
    files = list_frame_files(directory, ("jpg", "jpeg", "png"))
    missing = [frame for frame in frames if frame not in files]
    if missing:
        raise UnreadableError(
            f"{directory} lacks {len(missing):,} of its {len(frames):,} images, "
            f"starting with frame {missing[0]}"
        )
    prefix = os.path.join(directory, "")  # Path objects would dominate the scan time
    return [prefix + files[frame] for frame in frames]


def read_goal_text(directory: Path) -> str | None:
    try:
        return " ".join((path := directory / GOAL_TEXT_FILE).read_text("utf-8-sig").split()) or None
    except FileNotFoundError:
        return None
    except UnicodeError as error:
        raise UnreadableError(f"{path} is not UTF-8. Save it as UTF-8.") from error
