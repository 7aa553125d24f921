"""Read Habitat's `scene_instance.json`: a stage and the objects placed in it, Y-up in metres."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scenes.common.errors import UserError, require
from scenes.files.dataset_config import (
    DATASET_SUFFIX,
    Attributes,
    check_config_exists,
    find_dataset_configs,
    list_scene_instances,
    load_config,
)
from scenes.files.primitives import INVISIBLE, Instances, compose_transform, parse_floats
from scenes.files.read_urdf import Shape, read_urdf
from scenes.files.templates import get_template_library

_IDENTITY = np.eye(4)


class PlacedAsset(NamedTuple):
    """A point p of `source` is at `pose` @ (`frame` @ p - its origin)."""

    source: Path | Shape
    pose: np.ndarray
    frame: np.ndarray = _IDENTITY
    is_centred: bool = False  # whether the origin is the centre of its bounding box, or zero
    is_visible: bool = True


def list_placed_assets(path: Path, config: Path | None) -> list[PlacedAsset]:
    """Return the stage and the objects of the scene instance at `path`. No mesh is read."""
    document, config = load_config(path), config or _find_dataset_config(path)
    check_config_exists(config)

    def read_template(section_name: str, entry: Attributes) -> Attributes:
        return get_template_library(config, section_name).read_template(entry["template_name"])

    stage, assets = document["stage_instance"], []
    if stage["template_name"] != "NONE":
        template = read_template("stages", stage)
        # habitat-sim ignores the transform in `stage_instance`, so objects are placed without it.
        frame = _get_frame(template, {"uniform_scale": template.get("units_to_meters", 1)})
        assets += _place_asset(template, stage, _IDENTITY, frame, False)
    for entry in document.get("object_instances", []):
        template = read_template("objects", entry)
        origins = [str(e.get("translation_origin")).lower() for e in (entry, document)]
        is_at_com = next((o for o in origins if o in ("com", "asset_local")), "com") == "com"
        frame = _get_frame(template, entry)
        if is_at_com and "COM" in template:
            frame[:3, 3] = -_get_scale(template, entry) * template["COM"]
        is_centred = is_at_com and "COM" not in template
        assets += _place_asset(template, entry, _get_pose(entry), frame, is_centred)
    for entry in document.get("articulated_object_instances", []):
        template = read_template("articulated_objects", entry)
        scale = template.get("uniform_scale", 1) * entry.get("uniform_scale", 1)
        pose, joints = _get_pose(entry, scale), entry.get("initial_joint_pose", [])
        positions = [joints[key] for key in sorted(joints)] if isinstance(joints, dict) else joints
        visuals = read_urdf(_require_asset(path, template["urdf_filepath"]), positions)
        assets += [PlacedAsset(source, pose @ transform) for source, transform in visuals]
    for asset in assets:
        if isinstance(asset.source, Path):
            _require_asset(path, asset.source)
    return assets


def read_placed_assets(
    assets: list[PlacedAsset], read_asset: Callable[[Path], list[Instances]]
) -> list[Instances]:
    """Return the draws of `assets` in the world frame. Each file is read once."""
    sources = dict.fromkeys(asset.source for asset in assets)
    draws_by_source = {
        s: read_asset(s) if isinstance(s, Path) else s.build_draws() for s in sources
    }
    placed = []
    for source, pose, frame, is_centred, is_visible in assets:
        draws = [draw.apply_transform(frame) for draw in draws_by_source[source]]
        if is_centred:
            pose = pose @ compose_transform(-_compute_bounds_centre(draws))
        if not is_visible:
            draws = [d._replace(primitive=replace(d.primitive, material=INVISIBLE)) for d in draws]
        placed += [draw.apply_transform(pose) for draw in draws]
    return placed


def _find_dataset_config(path: Path) -> Path:
    """Return the nearest dataset config above `path`, preferring one that lists it."""
    path = Path(os.path.abspath(path))
    if not (configs := find_dataset_configs(path)):
        raise UserError(
            f"{path} names its stage and objects through a *.{DATASET_SUFFIX}, and no directory "
            "above it has one. Give that file with --scene-config."
        )
    return next((config for config in configs if path in list_scene_instances(config)), configs[0])


def _require_asset(path: Path, asset: Path) -> Path:
    require(os.path.isfile(asset), f"{path} needs {asset}. Download the rest of the dataset.")
    return asset


def _place_asset(
    template: Attributes, entry: Attributes, pose: np.ndarray, frame: np.ndarray, is_centred: bool
) -> list[PlacedAsset]:
    """Return the asset of `template`, or nothing if it is neither visible nor collidable."""
    is_visible = bool(entry.get("is_instance_visible", template.get("is_visible", True)))
    asset = PlacedAsset(template["render_asset"], pose, frame, is_centred, is_visible)
    return [asset] if is_visible or template.get("is_collidable", True) else []


def _get_pose(entry: Attributes, scale: float = 1) -> np.ndarray:
    w, x, y, z = parse_floats(entry.get("rotation", [1, 0, 0, 0]), 4)
    translation = parse_floats(entry.get("translation", [0, 0, 0]), 3)
    return compose_transform(translation, (x, y, z, w), float(scale))


def _get_scale(template: Attributes, entry: Attributes) -> np.ndarray:
    scale = np.ones(3) * template.get("scale", 1) * entry.get("uniform_scale", 1)
    return np.array(parse_floats(scale * entry.get("non_uniform_scale", 1), 3))


def _get_frame(template: Attributes, entry: Attributes) -> np.ndarray:
    """Return the matrix that rotates the template's `up` to +Y and `front` to -Z, then scales."""
    up = np.array(parse_floats(template.get("up", [0, 1, 0]), 3))
    front = np.array(parse_floats(template.get("front", [0, 1, 0] if up[2] else [0, 0, -1]), 3))
    up, front = up / np.linalg.norm(up), front / np.linalg.norm(front)
    frame = np.eye(4)
    if abs(up @ front) < 1e-4:  # habitat-sim ignores axes that are not perpendicular
        frame[:3, :3] = np.cross(front, up), up, -front
    return compose_transform(scale=_get_scale(template, entry)) @ frame


def _compute_bounds_centre(draws: list[Instances]) -> np.ndarray:
    """Return the centre of the union of the primitives' transformed boxes, as habitat-sim does."""
    corners = []
    for draw in draws:
        bounds = np.array([draw.primitive.positions.min(0), draw.primitive.positions.max(0)])
        box = bounds[np.array(list(np.ndindex(2, 2, 2))), range(3)]
        corners.append(draw.transform_points(box).reshape(-1, 3))
    points = np.concatenate(corners)
    return (points.min(0) + points.max(0)) / 2
