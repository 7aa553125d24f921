"""The transform from a scene file's frame to the world frame: up axis, unit and origin."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import scipy

from scenes.cache import get_cached_directory
from scenes.common.errors import UserError, require
from scenes.files.dataset_config import read_stage_attributes
from scenes.files.hm3d import find_stored_navmesh
from scenes.files.mesh import FILE_TO_WORLD
from scenes.files.scene_file import (
    READER_VERSION,
    estimate_centre,
    get_conventions,
    has_basis_textures,
    hash_scene_content,
    read_mesh,
)
from scenes.levelling import compute_tilt_deg, find_nearest_file_axis
from scenes.orientation import AXES, ORIENTATION_VERSION, OrientationEstimator, get_axis_name

type PlacementSource = Literal["flag", "config", "habitat", "format", "geometry"]

_MAX_OFFSET_M = 1000  # beyond it, single precision is coarser than 0.1 mm


@dataclass(frozen=True)
class PlacementOverrides:
    """The user's `--up`, `--scale` and `--scene-config`. They take precedence over any config."""

    up: str | None = None
    scale: float | None = None  # metres per file unit
    config: Path | None = None

    def __post_init__(self) -> None:
        if self.up is not None:
            object.__setattr__(self, "up", str(self.up).lower().lstrip("+"))
            require(self.up in AXES, f"--up is '{self.up}'. Use one of: {' '.join(AXES)}.")
        require(
            self.scale is None or 1e-9 <= self.scale <= 1e6,
            f"--scale is {self.scale}. Give the metres in one unit of the file, such as 0.001.",
        )


NO_OVERRIDES = PlacementOverrides()


@dataclass(frozen=True)
class Placement:
    """A point p of the file is at `to_world` @ p + `shift_m`."""

    to_world: np.ndarray
    shift_m: np.ndarray
    navmesh: Path | None  # the stored one, if any
    source: PlacementSource  # what determined the up axis

    @property
    def is_habitat_default(self) -> bool:
        """Whether this is the transform that habitat-sim applies to a file with no config."""
        return np.array_equal(self.to_world, FILE_TO_WORLD) and not self.shift_m.any()

    def to_json(self) -> dict[str, Any]:
        scales = np.linalg.norm(self.to_world, axis=0)
        vertical = self.to_world[1] / scales
        return {
            "up": get_axis_name(vertical),
            "tilt_deg": round(compute_tilt_deg(vertical), 2),
            "scale": float(f"{scales.mean():.9g}"),
            "source": self.source,
            "to_world": self.to_world.tolist(),
            "shift_m": self.shift_m.tolist(),
        }


def find_placement(path: Path, overrides: PlacementOverrides) -> Placement:
    """Return the placement. Only a scene with no declared axis and no navmesh is levelled."""
    attributes = read_stage_attributes(path, overrides.config)
    rotation, scale = _parse_transform(path, attributes)
    up, conventions = AXES[overrides.up] if overrides.up else None, get_conventions(path)
    scale, navmesh = overrides.scale or scale, find_stored_navmesh(path, attributes)
    is_habitat_asset = navmesh or has_basis_textures(path)
    centre = np.zeros(3) if is_habitat_asset else estimate_centre(path, overrides.config)
    source: PlacementSource = "config" if up is None else "flag"
    if rotation is None and not is_habitat_asset:
        convention = AXES[conventions.up] if conventions.is_up_specified else None
        vertical, scale = _estimate_transform(path, centre, convention, up, scale)
        rotation = _create_level_rotation(vertical)
        if up is None:
            is_conventional = convention is not None and get_axis_name(vertical) == conventions.up
            source = "format" if is_conventional else "geometry"
    elif up is not None:
        rotation = _create_rotation(up)
    elif rotation is None:
        rotation, source = _create_rotation(AXES[conventions.habitat_up]), "habitat"
    to_world = rotation * (1.0 if scale is None else scale)  # Habitat's default is metres
    centre_m = to_world @ centre
    shift_m = np.where(np.abs(centre_m) > _MAX_OFFSET_M, -centre_m.round(), 0.0)
    return Placement(to_world, shift_m, navmesh, source)


def _parse_transform(path: Path, attributes: dict[str, Any]) -> tuple[np.ndarray | None, Any]:
    rotation, scale = None, None
    try:
        if "up" in attributes:
            rotation = _create_rotation(attributes["up"], attributes.get("front"))
        if attributes.keys() & {"scale", "units_to_meters"}:
            scale = np.ones(3) * attributes.get("scale", 1) * attributes.get("units_to_meters", 1)
            if not ((scale > 0) & (scale < 1e6)).all():
                raise ValueError("a scale is not positive")
    except (ValueError, TypeError) as error:
        raise UserError(
            f"The Habitat config of {path} is invalid ({error}). Give 'up' and 'front' as "
            "perpendicular vectors such as [0, 1, 0] and [0, 0, -1], and scales above 0."
        ) from error
    return rotation, scale


def _create_rotation(up: Any, front: Any = None) -> np.ndarray:
    """Return the file-to-world rotation. `front` defaults to -Z for Y-up and +Y for Z-up."""
    up = np.array(up, float).reshape(3)
    if front is None:
        front = np.cross(up, [1, 0, 0]) if up[1:].any() else [0, 0, -1]
    with np.errstate(all="ignore"):
        up, front = (v / np.linalg.norm(v) for v in (up, np.array(front, float).reshape(3)))
    if not abs(up @ front) < 1e-4:
        raise ValueError("up and front are not perpendicular")
    return np.array([np.cross(front, up), up, -front]) + 0.0


def _create_level_rotation(up: np.ndarray) -> np.ndarray:
    """Return the rotation for the file axis nearest to `up`, after the shortest turn onto it."""
    file_axis = find_nearest_file_axis(up)
    if np.array_equal(up, file_axis):
        return _create_rotation(file_axis)
    levelling = scipy.spatial.transform.Rotation.align_vectors(file_axis, up)[0].as_matrix()
    return _create_rotation(file_axis) @ levelling


def _estimate_transform(
    path: Path, centre: np.ndarray, convention: np.ndarray | None, up: np.ndarray | None, scale: Any
) -> tuple[np.ndarray, Any]:
    """Return the vertical and `scale`. Estimate those that are None, and the tilt of `up`."""

    def write_estimate(directory: Path) -> None:
        matrix = np.eye(3) * (1.0 if scale is None else scale)
        triangles = read_mesh(path, matrix, -matrix @ centre).triangles
        estimator = OrientationEstimator(triangles, str(path), is_in_metres=scale is not None)
        vertical = estimator.find_up(convention) if up is None else estimator.refine_up(up)
        unit_m = estimator.find_unit_m(vertical, convention is not None) if scale is None else 1.0
        (directory / "found.json").write_text(json.dumps([vertical.tolist(), unit_m]))
        expected_up = convention if up is None else up
        if unit_m != 1 or expected_up is None or not np.array_equal(vertical, expected_up):
            message = "%s: %s is up, %.1f degrees off, at %g m per unit, judging by its geometry."
            axis, scale_m = get_axis_name(vertical).upper(), unit_m * matrix.max()
            logging.getLogger("scenes").warning(
                message, path, axis, compute_tilt_deg(vertical), scale_m
            )

    key = hash_scene_content(path), up, scale, convention, ORIENTATION_VERSION, READER_VERSION
    estimate_path = get_cached_directory("shape", key, write_estimate) / "found.json"
    vertical, unit_m = json.loads(estimate_path.read_text())
    return np.array(vertical), unit_m if scale is None else scale
