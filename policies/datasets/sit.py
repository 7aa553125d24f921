"""SiT's layout: <location>/<scene>/ with a pose matrix and five cameras' images for each frame."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from policies.datasets import recorded
from policies.datasets.trajectory import Trajectory, UnreadableError, to_world_poses

POSES_DIRECTORY = "ego_trajectory"
_DEFAULT_METADATA = {"step_s": 0.1, "camera": 4}  # SiT's converter uses 4 as the front camera
# The test split of SiT's own benchmarks.
_TEST_NAMES = """Cafeteria_4 Corridor_4 Corridor_6 Courtyard_3 Courtyard_7 Hallway_5 Hallway_12
    Lobby_1 Lobby_9 Outdoor_Alley_1 Subway_Entrance_1 Subway_Entrance_3 Three_way_Intersection_6
    Three_way_Intersection_7"""
TEST_SCENES = [f"{name.rpartition('_')[0]}/{name}" for name in _TEST_NAMES.split()]


class SitDataset(recorded.RecordedDataset):
    kind = name = domain = "sit"

    def __init__(self, directory: Path, names: list[str], metadata: dict[str, Any]) -> None:
        super().__init__(directory, names, {**_DEFAULT_METADATA, **metadata})

    def _load_trajectory(self, name: str, directory: Path) -> Trajectory:
        files = recorded.list_frame_files(directory / POSES_DIRECTORY, ("txt",))
        if not files:
            raise UnreadableError(f"{directory / POSES_DIRECTORY} holds no numbered .txt files")
        frames = range(min(files), max(files) + 1)
        if len(frames) != len(files):
            missing_frame = next(frame for frame in frames if frame not in files)
            raise UnreadableError(f"{directory / POSES_DIRECTORY} lacks frame {missing_frame}")
        poses = [_read_pose(directory / POSES_DIRECTORY / files[frame]) for frame in frames]
        camera = directory / "cam_img" / str(int(self.metadata["camera"])) / "data_undist"
        images, text = recorded.find_image_paths(camera, frames), recorded.read_goal_text(directory)
        return Trajectory(name, to_world_poses(np.array(poses)), images, text)


def list_trajectory_names(directory: Path) -> list[str]:
    """Return the scene paths under `directory`, which is the dataset root or one location."""
    names = {
        path.parent.relative_to(directory).as_posix()
        for depth in ("*", "*/*")
        for part in (POSES_DIRECTORY, "cam_img")
        for path in directory.glob(f"{depth}/{part}")
    }
    return sorted(names)


def _read_pose(path: Path) -> tuple[float, float, float]:
    try:
        numbers = path.read_text("utf-8-sig").replace(",", " ").split()
        matrix = np.array(numbers, float).reshape(4, 4)  # ego to world
    except ValueError as error:
        raise UnreadableError(f"{path} is not sixteen comma-separated numbers") from error
    return matrix[0, 3], matrix[1, 3], math.atan2(matrix[1, 0], matrix[0, 0])
