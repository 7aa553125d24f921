"""Write any dataset in the layout that GNM, ViNT, NoMaD and NWM train on."""

import json
import pickle
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from policies.datasets import gnm, recorded
from policies.datasets.dataset import Dataset, Progress, SkipList
from policies.datasets.metadata import write_metadata
from policies.datasets.trajectory import Trajectory, UnreadableError, to_odometry
from scenes.robot.images import encode_jpeg

# Those models' loaders crop every image to 4:3, which would remove a quarter of a square one.
_SIZE_PX = (320, 240)
_EXPORTED_LABELS = ("action", "perturbed", "geodesic_m")


def export_gnm(
    dataset: Dataset, directory: Path, advance: Progress, threads: int, split: bool
) -> SkipList:
    """Write or resume the export, split at perturbations if `split`. Return what is unreadable."""
    name = None if dataset.domain == Dataset.domain else dataset.domain
    metadata = {"name": name, "step_s": dataset.step_s, "spacing_m": dataset.spacing_m}
    write_metadata(directory, metadata)
    unreadable: SkipList = []
    write_segments = partial(_write_segments, directory=directory, split=split)
    for _ in dataset.map_trajectories(write_segments, unreadable, advance, threads):
        pass
    names = "".join(f"{name}\n" for name in gnm.list_trajectory_names(directory))
    (directory / "traj_names.txt").write_text(names, encoding="utf-8")
    return unreadable


def _write_segments(trajectory: Trajectory, directory: Path, split: bool) -> None:
    """Write every segment of `trajectory`, or none if an image is unreadable."""
    name, segments = trajectory.name.replace("/", "_"), trajectory.find_segments()
    if not split or len(segments) == 1:
        write_trajectory(trajectory, directory / name)
        return
    # A single frame between two perturbations has no motion to learn from.
    paths = {frames: directory / f"{name}-{frames.start}" for frames in segments if len(frames) > 1}
    try:
        for frames, path in paths.items():
            write_trajectory(trajectory.slice_frames(frames), path)
    except UnreadableError:
        for path in paths.values():
            shutil.rmtree(path, ignore_errors=True)
        raise


def write_trajectory(trajectory: Trajectory, directory: Path) -> None:
    """Write `trajectory` to `directory` atomically, unless `directory` exists."""
    if directory.exists():
        return
    temporary_path = directory.with_name(f".{directory.name}.draft")
    temporary_path.mkdir(exist_ok=True)
    try:
        for frame in range(len(trajectory)):
            image = trajectory.decode_frame(frame).resize(_SIZE_PX, Image.Resampling.BILINEAR)
            (temporary_path / f"{frame}.jpg").write_bytes(encode_jpeg(np.asarray(image)))
        poses, labels = to_odometry(trajectory.poses), trajectory.labels
        arrays = {"position": poses[:, :2], "yaw": poses[:, 2]}
        arrays |= {key: labels[key] for key in _EXPORTED_LABELS if key in labels}
        with (temporary_path / gnm.POSES_FILE).open("wb") as file:
            _PortablePickler(file, protocol=4).dump(arrays)
        if text := trajectory.goal_text:
            (temporary_path / recorded.GOAL_TEXT_FILE).write_text(text + "\n", encoding="utf-8")
        if trajectory.scene:
            scene = {"name": trajectory.scene, "fingerprint": trajectory.scene_fingerprint}
            (temporary_path / gnm.SCENE_FILE).write_text(json.dumps(scene), encoding="utf-8")
        temporary_path.rename(directory)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)


class _PortablePickler(pickle.Pickler):
    """NumPy 2's own pickles do not load in the NumPy 1 that those models pin."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return np.array, (value.tolist(), value.dtype.name)
        return NotImplemented
