"""The Parquet datasets that harness.generate writes. Each shard is one partition."""

import itertools
import re
from collections.abc import Container, Iterator
from pathlib import Path

import numpy as np

from policies.datasets import shards
from policies.datasets.dataset import Dataset, NameFilter, Partition
from policies.datasets.trajectory import Trajectory, UnreadableTrajectory
from scenes.common.errors import UserError, require
from scenes.robot.profiles import Robot

_POSE_COLUMNS = ("x", "y", "z", "yaw")
_SMALL_COLUMNS = ("trajectory_id", "scene", "goal_text", *_POSE_COLUMNS, "geodesic_m", "perturbed")
_LARGE_COLUMNS = ("image", "action", "depth_mm", "room_mm", "range_mm")
_GRID_ROWS = {"depth_mm": shards.DEPTH_GRID, "room_mm": len(shards.CLEARANCE_FORWARD_M)}
_SCENE_PATTERNS = {"houses": r"house-\w+-\d+", "hm3d": r"\d{5}-\w+"}


class SimulatedDataset(Dataset):
    kind = "parquet"

    def __init__(self, directory: Path, names: list[str] | None = None) -> None:
        manifest = self.manifest = shards.read_manifest(directory)
        require(manifest.get("complete"), f"{directory} is unfinished. Rerun harness.generate.")
        settings = self._settings = manifest["settings"]
        self.directory, self.name = directory, directory.resolve().name
        self.robot = Robot(**settings["robot"])
        self._scenes, self._kept_count = settings["scenes"], manifest["kept"]
        self.spacing_m = self.robot.step_limits[0]
        for domain, pattern in _SCENE_PATTERNS.items():
            if all(re.fullmatch(pattern, scene) for scene in self._scenes):
                self.domain = domain
        self.domain = manifest.get("domain", self.domain)  # absent up to release 0.4.0
        self._files = [path.name for path in shards.list_shard_paths(directory)]
        self.piece_count = len(self._files)
        self._id_count = settings["trajectories"]
        self._unused_ids = self._find_unused_ids(manifest.get("failed_scenes", {}))
        self._selected = None if names is None else frozenset(names)
        unknown_names = [name for name in names or () if not self._has_name(name)]
        require(
            not unknown_names,
            f"{directory} has no trajectory {', '.join(unknown_names[:10])}. "
            f"Its names are the ids 0 to {self._id_count - 1}, except those of failed scenes.",
        )

    @property
    def step_s(self) -> float:
        return self._settings["step_s"]

    def __len__(self) -> int:
        return self._kept_count if self._selected is None else len(self._selected)

    def read(self, piece: int, images: bool = True, only: NameFilter = None) -> Partition:
        path, trajectories = self.directory / self._files[piece], []
        reason = "its shard is missing. Run the harness.generate command again."
        try:
            if rows := shards.read_shard(path, _SMALL_COLUMNS + _LARGE_COLUMNS * images, only):
                trajectories = self._split_trajectories(rows)
        except UserError as error:
            reason = str(error)
        found = {trajectory.name for trajectory in trajectories}
        expected = self._list_expected_names(piece) or ([] if found else [path.name])
        selected = {
            name
            for name in (*found, *expected)
            if (self._selected is None or name in self._selected) and (only is None or name in only)
        }
        lost = [name for name in expected if name in selected and name not in found]
        trajectories = [trajectory for trajectory in trajectories if trajectory.name in selected]
        return Partition(trajectories, [UnreadableTrajectory(name, reason) for name in lost])

    def _split_trajectories(self, rows: dict[str, np.ndarray]) -> list[Trajectory]:
        ids, poses = rows["trajectory_id"], np.column_stack([rows[name] for name in _POSE_COLUMNS])
        labels = {name: rows[name] for name in ("geodesic_m", "perturbed")}
        if "image" in rows:
            labels["action"] = rows["action"].reshape(len(ids), -1, 3)
            for name, size in _GRID_ROWS.items():
                labels[name] = rows[name].reshape(len(ids), size, -1)
            if rows["range_mm"].size:
                labels["range_mm"] = rows["range_mm"]
        bounds = [0, *(np.flatnonzero(np.diff(ids)) + 1).tolist(), len(ids)]
        return [
            Trajectory(
                str(ids[start]),
                poses[start:end],
                rows["image"][start:end].tolist() if "image" in rows else (),
                rows["goal_text"][end - 1] or None,
                rows["scene"][start],
                self._scenes.get(rows["scene"][start]),
                {name: column[start:end] for name, column in labels.items()},
            )
            for start, end in itertools.pairwise(bounds)
        ]

    def _list_expected_names(self, piece: int) -> list[str]:
        """Return the ids of shard `piece` from the file names, even if it is corrupt or lost."""
        files = self._files[piece : piece + 2]
        first_ids = [Path(file).stem.removeprefix("shard-") for file in files]
        if not all(first.isdecimal() for first in first_ids):
            return []
        start, end = [*map(int, first_ids), self._id_count][:2]
        return [str(id_) for id_ in range(start if piece else 0, end) if self._has_id(id_)]

    def _find_unused_ids(self, failed_scenes: Container[str]) -> frozenset[int]:
        """Return the ids of the shards that were not written because their scene failed."""
        scenes, files = list(self._scenes), set(self._files)
        unused_ids = frozenset(
            id_
            for scene_index, ids, file in shards.plan_shards(self._id_count, len(scenes))
            if scenes[scene_index] in failed_scenes and file not in files
            for id_ in ids
        )
        # A scene can fail after some of its shards were written, and one of those can be lost.
        lost_count = len(unused_ids) - (self._id_count - self._kept_count)
        require(
            lost_count <= 0,
            f"{self.directory} lacks the shards of {lost_count:,} trajectories. "
            "Run its harness.generate command again.",
        )
        return unused_ids

    def _has_id(self, id_: int) -> bool:
        return id_ < self._id_count and id_ not in self._unused_ids

    def _has_name(self, name: str) -> bool:
        return name.isdecimal() and name == str(int(name)) and self._has_id(int(name))

    def _iterate_identity(self) -> Iterator[object]:
        yield self.manifest, sorted(self._selected or ())
        yield [(file, (self.directory / file).stat().st_size) for file in self._files]
