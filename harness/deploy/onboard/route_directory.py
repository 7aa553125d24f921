"""Reads and writes a route directory: 0.png, 1.png and so on, as in visualnav-transformer."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Callable, NamedTuple, Sequence

import numpy as np
from PIL import Image

from scenes.common.atomic_io import read_json, write_atomically, write_json
from scenes.common.errors import UserError, require

METADATA_FILE = "route.json"  # absent from a visualnav-transformer topomap
DEFAULT_SPACING_M, MIN_SPACING_M, MAX_SPACING_M = 0.5, 0.05, 5.0
MAX_IMAGE_COUNT = 10_000

_FORMAT_VERSION = 1
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff")
_MIN_TRAVEL_M = 0.04  # a smaller displacement is not yet summed, since it may be odometry noise
_MAX_GAP_M = 2.0  # between consecutive frames of a recording
_MAX_LISTED_NAMES = 10


class RouteFiles(NamedTuple):
    paths: list[Path]
    spacing_m: float | None  # None for a topomap, whose images are uncropped camera frames


def list_route_files(directory: Path, first_index: int = 0, last_index: int = -1) -> RouteFiles:
    """Return the images from `first_index` to `last_index`, which is -1 for the final image.

    Raise UserError with the names of those that are missing.
    """
    require(directory.is_dir(), f"The route {directory} is not a directory. Correct the path.")
    paths = _index_images(directory)
    require(paths, f"{directory} has no route images, which are named 0.png, 1.png and so on.")
    recorded_count, spacing_m = _read_metadata(directory / METADATA_FILE)
    image_count = max(max(paths) + 1, recorded_count)
    require(
        image_count <= MAX_IMAGE_COUNT,
        f"{directory} has image indices up to {image_count - 1}, and the limit is "
        f"{MAX_IMAGE_COUNT - 1}. Number its images from 0, or split the route.",
    )
    last_index = image_count - 1 if last_index == -1 else last_index
    require(
        first_index < last_index < image_count,
        f"{directory} has images 0 to {image_count - 1}, and route_first_index to route_last_index "
        f"is {first_index} to {last_index}. Select at least two of its images.",
    )
    indices, suffix = range(first_index, last_index + 1), paths[min(paths)].suffix
    missing_names = [f"{index}{suffix}" for index in indices if index not in paths]
    require(
        not missing_names,
        f"The route {directory} is missing {format_names(missing_names)}. Copy it again, "
        "renumber its images, or select a part with route_first_index and route_last_index.",
    )
    return RouteFiles([paths[index] for index in indices], spacing_m)


def format_names(names: Sequence[str]) -> str:
    """Return the first few of `names`, and the count of the others."""
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + f" and {omitted_count} more" * (omitted_count > 0)


def _index_images(directory: Path) -> dict[int, Path]:
    """Return the numbered images by index. Other files, such as .DS_Store, are ignored."""
    try:
        entries = sorted(directory.iterdir())
    except OSError as error:
        raise UserError(f"The route {directory} cannot be read: {error.strerror}.") from error
    paths: dict[int, Path] = {}
    for path in entries:
        if path.stem.isdecimal() and path.suffix.lower() in _IMAGE_SUFFIXES:
            existing = paths.setdefault(int(path.stem), path)
            require(existing == path, f"{existing} and {path.name} have one index. Remove one.")
    return paths


def _read_metadata(path: Path) -> tuple[int, float | None]:
    """Return the recorded image count and spacing, or 0 and None if `path` does not exist."""
    if not path.exists():
        return 0, None
    record = read_json(path, _FORMAT_VERSION)
    image_count, spacing_m = record.get("image_count", ""), record.get("spacing_m", "")
    require(
        type(image_count) is int
        and type(spacing_m) in (int, float)
        and MIN_SPACING_M <= spacing_m <= MAX_SPACING_M,
        f"{path} needs an integer image_count, and a spacing_m from {MIN_SPACING_M} to "
        f"{MAX_SPACING_M}. Restore it.",
    )
    return image_count, spacing_m


def check_output_directory(directory: Path) -> None:
    require(
        not directory.exists() or (directory.is_dir() and not any(directory.iterdir())),
        f"{directory} already exists, and may hold a route. Name a new or empty directory.",
    )


class RouteWriter:
    """Saves one view for each `spacing_m` driven. The directory is valid after every image."""

    def __init__(self, directory: Path, spacing_m: float) -> None:
        check_output_directory(directory)
        directory.mkdir(parents=True, exist_ok=True)
        self._directory, self._spacing_m = directory, spacing_m
        self._position: tuple[float, float] | None = None  # at which length_m was last updated
        self._read_view: Callable[[], np.ndarray] | None = None  # of the newest frame
        self._saved_length_m = 0.0
        self.image_count, self.length_m = 0, 0.0

    def add_frame(self, position: tuple[float, float], read_view: Callable[[], np.ndarray]) -> None:
        """Add the frame at the planar `position`. Only a saved frame calls `read_view`."""
        travel_m = math.dist(position, self._position or position)
        require(
            travel_m <= _MAX_GAP_M,
            f"The odometry moved {travel_m:.1f} m between two frames, {self.length_m:.1f} m into "
            f"the route; the limit is {_MAX_GAP_M} m. The camera paused or the odometry jumped. "
            "Record the route again.",
        )
        if self._position is None or travel_m >= _MIN_TRAVEL_M:
            self._position, self.length_m = position, self.length_m + travel_m
        self._read_view = read_view
        # After dropped frames a view repeats, so that each index keeps its distance.
        while self.length_m >= self.image_count * self._spacing_m:
            self._write_image(read_view())

    def finish_route(self) -> str:
        """Save the final view, and return a summary. Raise UserError if the robot never moved."""
        if self._read_view and self.length_m > self._saved_length_m:
            self._write_image(self._read_view())
        if self.image_count < 2:
            for name in ("0.png", METADATA_FILE):
                (self._directory / name).unlink(missing_ok=True)
            raise UserError("No route was recorded: the odometry showed no travel with an image.")
        return f"Recorded {self.image_count} images over {self.length_m:.1f} m"

    def _write_image(self, view: np.ndarray) -> None:
        require(
            self.image_count < MAX_IMAGE_COUNT,
            f"The route exceeds {MAX_IMAGE_COUNT} images. Increase the spacing, or split it.",
        )
        with write_atomically(self._directory / f"{self.image_count}.png") as path:
            Image.fromarray(view).save(path, "PNG")
        self.image_count, self._saved_length_m = self.image_count + 1, self.length_m
        record = {"image_count": self.image_count, "spacing_m": self._spacing_m}
        write_json(self._directory / METADATA_FILE, {"format_version": _FORMAT_VERSION, **record})
