"""Write any dataset as a LeRobotDataset v3.0, without importing LeRobot."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from policies.datasets.dataset import Dataset, Progress, SkipList
from policies.datasets.statistics import RunningStatistics, compute_statistics
from policies.datasets.trajectory import Trajectory
from scenes.common.atomic_io import write_json
from scenes.common.errors import require
from scenes.robot.frames import to_body
from scenes.robot.images import encode_jpeg

_VIEW, _GOAL = "observation.images.front", "observation.images.goal"
_STATE = "observation.state"
_AXIS_NAMES = {_STATE: ["x_m", "y_m", "yaw_rad"], "action": ["dx_m", "dy_m", "dyaw_rad"]}
_DEFAULT_TASK = "Go to the place in the goal image."
_FILE_PATTERN = "chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_FILE_MB, _CHUNK_FILES = 100, 1000
_IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_SAMPLED_FRAMES, _SAMPLED_STRIDE_PX = 8, 8  # of each episode, for the images' statistics

type _Columns = dict[str, np.ndarray]


def export_lerobot(
    dataset: Dataset, directory: Path, advance: Progress, threads: int, split: bool
) -> SkipList:
    """Write the export, ending episodes at perturbations if `split`. Return what is unreadable."""
    fps = round(1 / dataset.step_s)
    require(
        abs(fps * dataset.step_s - 1) < 0.02,
        f"LeRobot needs a whole number of frames a second, and {dataset.directory} has "
        f"{1 / dataset.step_s:.3g}. Set step_s in its dataset.yaml, or use --format gnm.",
    )
    writer, manifest = _LeRobotWriter(directory, fps), dataset.manifest
    unreadable: SkipList = []
    for trajectory, views in dataset.map_trajectories(_encode_views, unreadable, advance, threads):
        writer.add_trajectory(trajectory, views, split)
    if writer.episode_count:
        writer.write_metadata(manifest["settings"]["robot"]["name"] if manifest else None)
    return unreadable


class _EncodedView(NamedTuple):
    jpeg: bytes
    pixels: np.ndarray  # a subsample, uint8
    size_px: int


class _LeRobotWriter:
    """Buffers the episodes of one Parquet file at a time."""

    def __init__(self, directory: Path, fps: int) -> None:
        self._directory, self._fps = directory, fps
        self.episode_count = self._frame_count = self._file_count = self._buffered_bytes = 0
        self._tables: list[pa.Table] = []
        self._episodes: list[dict[str, Any]] = []
        self._tasks: dict[str, int] = {}
        self._features: dict[str, Any] = {}
        self._statistics: dict[str, RunningStatistics] = {}

    def add_trajectory(
        self, trajectory: Trajectory, views: list[_EncodedView], split: bool
    ) -> None:
        """Add the episodes of `trajectory`, which all keep its goal and origin."""
        task, data = trajectory.goal_text or _DEFAULT_TASK, _compute_measurements(trajectory)
        for frames in trajectory.find_segments() if split else [range(len(trajectory))]:
            # Without a teacher label, a segment's last action is the perturbation.
            is_perturbed = frames.stop < len(trajectory) and "action" not in trajectory.labels
            rows = slice(frames.start, frames.stop - is_perturbed)
            if views[rows]:
                columns = {name: column[rows] for name, column in data.items()}
                self._add_episode(views[rows], views[-1], columns, task)

    def _add_episode(
        self, views: list[_EncodedView], goal: _EncodedView, measurements: _Columns, task: str
    ) -> None:
        count = len(views)
        frames = np.arange(count)
        columns = {
            **measurements,
            "timestamp": (frames / self._fps).astype(np.float32),
            "frame_index": frames,
            "episode_index": np.full(count, self.episode_count),
            "index": self._frame_count + frames,
            "task_index": np.full(count, self._tasks.setdefault(task, len(self._tasks))),
        }
        self._features = self._features or _describe_features(columns, goal.size_px)
        images = {_VIEW: [view.jpeg for view in views], _GOAL: [goal.jpeg] * count}
        arrays = {k: pa.array([{"bytes": data} for data in v], _IMAGE) for k, v in images.items()}
        arrays.update({name: _to_arrow(column) for name, column in columns.items()})
        self._tables.append(pa.table(arrays))

        episode = {
            "episode_index": self.episode_count,
            "tasks": [task],
            "length": count,
            "dataset_from_index": self._frame_count,
            "dataset_to_index": self._frame_count + count,
        }
        chunk, file = divmod(self._file_count, _CHUNK_FILES)
        for prefix in ("data", "meta/episodes"):
            episode |= {f"{prefix}/chunk_index": chunk, f"{prefix}/file_index": file}
        sampled = np.unique(np.linspace(0, count - 1, _SAMPLED_FRAMES).round().astype(int))
        pixels = {_VIEW: np.array([views[frame].pixels for frame in sampled]), _GOAL: goal.pixels}
        samples = {name: values.reshape(-1, 3, 1, 1) / 255 for name, values in pixels.items()}
        samples.update({name: column.reshape(count, -1) for name, column in columns.items()})
        for name, values in samples.items():
            self._statistics.setdefault(name, RunningStatistics()).add_rows(values, count)
            for key, value in compute_statistics(values, count).items():
                episode[f"stats/{name}/{key}"] = value
        self._episodes.append(episode)
        self.episode_count += 1
        self._frame_count += count
        self._buffered_bytes += self._tables[-1].nbytes
        if self._buffered_bytes > _FILE_MB << 20:
            self._flush_episodes()

    def write_metadata(self, robot_name: str | None) -> None:
        self._flush_episodes()
        meta = self._directory / "meta"
        tasks = pd.Index(list(self._tasks), name="task")
        pd.DataFrame({"task_index": range(len(tasks))}, tasks).to_parquet(meta / "tasks.parquet")
        summaries = {name: values.compute_summary() for name, values in self._statistics.items()}
        write_json(meta / "stats.json", summaries)
        info = {
            "codebase_version": "v3.0",
            "robot_type": robot_name,
            "total_episodes": self.episode_count,
            "total_frames": self._frame_count,
            "total_tasks": len(tasks),
            "chunks_size": _CHUNK_FILES,
            "data_files_size_in_mb": _FILE_MB,
            "video_files_size_in_mb": 2 * _FILE_MB,
            "fps": self._fps,
            "splits": {"train": f"0:{self.episode_count}"},
            "data_path": f"data/{_FILE_PATTERN}",
            "video_path": None,
            "features": self._features,
        }
        write_json(meta / "info.json", info)  # last: without it LeRobot opens nothing

    def _flush_episodes(self) -> None:
        if not self._tables:
            return
        chunk, file = divmod(self._file_count, _CHUNK_FILES)
        name = _FILE_PATTERN.format(chunk_index=chunk, file_index=file)
        data, episodes = self._directory / "data" / name, self._directory / "meta/episodes" / name
        for path in (data, episodes):
            path.parent.mkdir(parents=True, exist_ok=True)
        # A dictionary for each episode's row group stores its goal image once.
        schema, dictionary_columns = self._tables[0].schema, [f"{_GOAL}.bytes"]
        with pq.ParquetWriter(data, schema, use_dictionary=dictionary_columns) as writer:
            for table in self._tables:
                writer.write_table(table)
        pq.write_table(pa.Table.from_pylist(self._episodes), episodes)
        self._tables, self._episodes, self._buffered_bytes = [], [], 0
        self._file_count += 1


def _encode_views(trajectory: Trajectory) -> list[_EncodedView]:
    views = []
    for frame, stored in enumerate(trajectory.images):
        image = trajectory.view(frame)  # decodes every frame, to detect corrupt images
        jpeg = stored if isinstance(stored, bytes) else encode_jpeg(image)
        pixels = image[::_SAMPLED_STRIDE_PX, ::_SAMPLED_STRIDE_PX].copy()
        views.append(_EncodedView(jpeg, pixels, len(image)))
    return views


def _compute_measurements(trajectory: Trajectory) -> _Columns:
    count, labels = len(trajectory), trajectory.labels
    columns = {
        _STATE: to_body(trajectory.poses[0], trajectory.poses),
        "action": labels["action"][:, 0] if "action" in labels else trajectory.motion(),
        "distance_m": trajectory.compute_distance_m(np.arange(count), count - 1),
    }
    if "action" in labels:
        columns["teacher_chunk"] = labels["action"].reshape(count, -1)
        columns["perturbed"] = labels["perturbed"]
    return {name: column.astype(np.float32) for name, column in columns.items()}


def _describe_features(columns: _Columns, size_px: int) -> dict[str, Any]:
    image = "image", [size_px, size_px, 3], ["height", "width", "channels"]
    features: dict[str, tuple[Any, ...]] = {_VIEW: image, _GOAL: image}
    for name, column in columns.items():
        features[name] = column.dtype.name, [column[0].size], _AXIS_NAMES.get(name)
    return {name: dict(zip(("dtype", "shape", "names"), row)) for name, row in features.items()}


def _to_arrow(column: np.ndarray) -> pa.Array:
    if column.ndim == 1:
        return pa.array(column)
    return pa.FixedSizeListArray.from_arrays(column.ravel(), column.shape[1])
