"""A dataset converted once to flat files, from which training reads random frames.

Nothing is memory-mapped or cached, so memory use does not grow with the dataset.
"""

import contextlib
import json
import os
import weakref
import zlib
from array import array
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from policies.datasets import shards
from policies.datasets.dataset import Dataset, Progress, SkipList
from policies.datasets.trajectory import Trajectory
from scenes.robot.camera import RANGE_COLUMNS
from scenes.robot.images import decode_image, encode_jpeg

STORE_VERSION = 4
_MAX_RAW_PX = 64  # JPEG decoding would limit small models; larger raw images use too much disk
_HELD_OUT_INTERVAL = 20
_MAX_HELD_OUT = 256
_SPLITS = ("training", "held_out")
_METADATA, _BLOBS, _TEXTS, _FINGERPRINTS = "facts.json", "blobs", "texts.jsonl", "marks.txt"
_FILES = (*_SPLITS, _BLOBS, _TEXTS, _FINGERPRINTS)


def _make_row_type(horizon: int | None) -> np.dtype:
    fields: list[Any] = [
        ("pose", "f4", 4),  # relative to its trajectory's first position
        ("origin", "f4", 4),  # the offset subtracted from `pose`
        ("world", "i4"),  # shared by frames of one scene, or else of one trajectory
        ("frames_before", "i4"),  # in its trajectory
        ("frames_left", "i4"),
        ("frames_to_push", "i4"),  # to the next perturbed frame, or else to the last
        ("image", "i8", 2),  # this and `text` are (offset, length) in the blob file
        ("text", "i8", 2),
    ]
    if horizon is not None:
        fields += [
            ("geodesic_m", "f4"),
            ("action", "f4", (horizon, 3)),
            ("perturbed", "?"),
            ("depth_mm", "u2", (shards.DEPTH_GRID, shards.DEPTH_GRID)),
            ("room_mm", "i2", (len(shards.CLEARANCE_FORWARD_M), len(shards.CLEARANCE_LEFT_M))),
            ("range_mm", "u2", RANGE_COLUMNS),  # zeros where the dataset has none
        ]
    return np.dtype(fields, align=True)


def build_frame_store(
    dataset: Dataset, directory: Path, view_px: int, threads: int, advance: Progress
) -> None:
    """Write both splits of `dataset` to `directory`, passing trajectory counts to `advance`."""
    horizon = dataset.manifest["settings"]["horizon"] if dataset.manifest else None
    interval = max(_HELD_OUT_INTERVAL, len(dataset) // _MAX_HELD_OUT)
    unreadable: SkipList = []
    lengths_m, without_text, last_fingerprint = array("f"), 0, None
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context((directory / name).open("wb")) for name in _FILES}
        encode = partial(_encode_frames, view_px=view_px)
        for trajectory, images in dataset.map_trajectories(encode, unreadable, advance, threads):
            rows = _build_rows(trajectory, _make_row_type(horizon))
            rows["world"] = zlib.crc32(trajectory.training_fingerprint.encode()) >> 1
            rows["image"] = [_append_blob(files[_BLOBS], image) for image in images]
            rows["text"] = _append_blob(files[_BLOBS], (trajectory.goal_text or "").encode())
            files[_SPLITS[len(lengths_m) % interval == 1]].write(rows.tobytes())
            lengths_m.append(np.linalg.norm(np.diff(rows["pose"][:, :3], axis=0), axis=1).sum())
            if trajectory.goal_text:
                files[_TEXTS].write(f"{json.dumps(trajectory.goal_text)}\n".encode())
            without_text += not trajectory.goal_text
            if trajectory.training_fingerprint != last_fingerprint:
                last_fingerprint = trajectory.training_fingerprint
                kind = "scenes" if trajectory.scene_fingerprint else "trajectories"
                files[_FINGERPRINTS].write(f"{kind} {last_fingerprint}\n".encode())
    metadata = {
        "view_px": view_px,
        "horizon": horizon,
        "trajectories": len(lengths_m),
        "without_text": without_text,
        "long_m": float(np.percentile(lengths_m or [0], 95)),
        "unreadable": unreadable,
    }
    (directory / _METADATA).write_text(json.dumps(metadata))


def _encode_frames(trajectory: Trajectory, view_px: int) -> list[bytes]:
    blobs = []
    for frame, source in enumerate(trajectory.images):
        if view_px <= _MAX_RAW_PX:
            blobs.append(trajectory.view(frame, view_px).tobytes())
        elif isinstance(source, bytes) and trajectory.view(frame).shape[:2] == (view_px, view_px):
            blobs.append(source)  # encoding it again would only add noise
        else:
            blobs.append(encode_jpeg(trajectory.view(frame, view_px)))
    return blobs


def _build_rows(trajectory: Trajectory, row_type: np.dtype) -> np.ndarray:
    rows = np.zeros(len(trajectory), row_type)
    origin = trajectory.poses[0] * [1, 1, 1, 0]
    rows["pose"] = trajectory.poses - origin
    rows["origin"] = origin if trajectory.scene else 0  # a recording's may be too large for f4
    rows["frames_before"] = np.arange(len(rows))
    rows["frames_left"] = rows["frames_before"][::-1]
    segments = trajectory.find_segments()
    rows["frames_to_push"] = [frames[-1] - frame for frames in segments for frame in frames]
    for name in trajectory.labels.keys() & set(row_type.names or ()):
        rows[name] = trajectory.labels[name]
    return rows


def _append_blob(file: BinaryIO, data: bytes) -> tuple[int, int]:
    return file.tell(), file.write(data)


class FrameStore:
    """One split of a store. Its files stay open, so cache eviction cannot stop a run.

    A pickle holds paths and no frames, so each spawned worker opens its own file handles.
    """

    def __init__(self, directory: Path, held_out: bool = False) -> None:
        names = _SPLITS[held_out], _BLOBS, _TEXTS, _FINGERPRINTS
        metadata = json.loads((directory / _METADATA).read_bytes())
        self._open_files(metadata, [str(directory.absolute() / name) for name in names])

    def _open_files(self, metadata: dict[str, Any], paths: list[str]) -> None:
        self.metadata, self._row_type = metadata, _make_row_type(metadata["horizon"])
        self._files = [open(path, "rb", size) for path, size in zip(paths, (0, 0, -1, -1))]  # noqa: SIM115
        self._rows, self._blobs, self._texts, self._fingerprints = self._files
        self._row_count = self._rows.seek(0, os.SEEK_END) // self._row_type.itemsize
        for file in self._files:
            weakref.finalize(self, file.close)

    def __getstate__(self) -> tuple[dict[str, Any], list[tuple[str, str]]]:
        # On Linux, a file that was evicted from the cache can still be opened through /proc.
        paths = [(file.name, f"/proc/{os.getpid()}/fd/{file.fileno()}") for file in self._files]
        return self.metadata, paths

    def __setstate__(self, state: tuple[dict[str, Any], list[tuple[str, str]]]) -> None:
        metadata, paths = state
        self._open_files(metadata, [path if os.path.exists(path) else link for path, link in paths])

    def __len__(self) -> int:
        return self._row_count

    def read_rows(self, frames: np.ndarray) -> np.ndarray:
        """Return the rows at the indices `frames`. A trajectory's frames are consecutive."""
        size, indices = self._row_type.itemsize, frames.ravel().tolist()
        data = b"".join(_read_span(self._rows, index * size, size) for index in indices)
        return np.frombuffer(data, self._row_type).reshape(frames.shape)

    def read_images(self, rows: np.ndarray, shrink: int = 1) -> np.ndarray:
        """Return uint8 (*rows.shape, px, px, 3). JPEGs are downscaled by `shrink`: 2, 4 or 8."""
        size_px = self.metadata["view_px"]
        blobs = [_read_span(self._blobs, *span) for span in rows["image"].reshape(-1, 2).tolist()]
        if size_px <= _MAX_RAW_PX:
            images = [np.frombuffer(blob, np.uint8) for blob in blobs]
        else:
            size_px //= shrink
            images = [decode_image(blob, size_px) for blob in blobs]
        return np.stack(images).reshape(*rows.shape, size_px, size_px, 3)

    def read_texts(self, rows: np.ndarray) -> np.ndarray:
        """Return the goal text of each of `rows`, or "" if its trajectory has none."""
        return np.array([_read_span(self._blobs, *span).decode() for span in rows["text"].tolist()])

    def iterate_texts(self) -> Iterator[str]:
        self._texts.seek(0)
        return map(json.loads, self._texts)

    def read_fingerprints(self, kind: str) -> set[str]:
        """Return the fingerprints of `kind`: `scenes`, or `trajectories` with no known scene."""
        self._fingerprints.seek(0)
        lines = (line.decode().split() for line in self._fingerprints)
        return {value for line_kind, value in lines if line_kind == kind}


def _read_span(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)
