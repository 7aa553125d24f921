"""The placement and camera height of each of a job's scenes, which only its workers open."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from scenes.cache import hash_values
from scenes.common.atomic_io import write_json
from scenes.robot.profiles import Robot
from scenes.scene import Scene

PLACEMENTS_DIRECTORY = ".placements"

_MAX_PRINTED_PLACEMENTS = 5
_HEIGHT_TOLERANCE_M = 0.05
_SOURCE_NAMES = {
    "flag": "--up",
    "config": "a Habitat config",
    "habitat": "Habitat's convention",
    "format": "glTF's convention",
    "geometry": "the geometry",
}


def record_placement(output_directory: Path, scene_name: str, scene: Scene) -> None:
    """Record the placement of `scene`. A worker calls this before it commits a unit."""
    directory = output_directory / PLACEMENTS_DIRECTORY
    if not (path := directory / f"{hash_values(scene_name)}.json").exists():
        fields = {**scene.placement.to_json(), "camera_height_m": round(scene.camera_height_m, 3)}
        directory.mkdir(exist_ok=True)
        with FileLock(directory / "write.lock"):
            write_json(path, {scene_name: fields})


def read_placements(output_directory: Path) -> dict[str, dict[str, Any]]:
    """Return the recorded placements by scene name."""
    paths = (output_directory / PLACEMENTS_DIRECTORY).glob("*.json")
    return dict(sorted(item for path in paths for item in json.loads(path.read_bytes()).items()))


def describe_placement(fields: Mapping[str, Any]) -> str:
    """Return a phrase for the `fields` of `Placement.to_json`."""
    text = f"{fields['up'].upper()} up (from {_SOURCE_NAMES[fields['source']]})"
    if fields["tilt_deg"]:
        text += f", levelled by {fields['tilt_deg']:.1f} degrees"
    return f"{text}, {fields['scale']:g} m per unit"


def describe_camera_height(heights_m: list[float], robot: Robot) -> str:
    """Return a phrase for the range of the camera's true `heights_m`."""
    bounds = dict.fromkeys(f"{height_m:.2f}" for height_m in (min(heights_m), max(heights_m)))
    text = f"{' to '.join(bounds)} m above the floor"
    if max(heights_m) > robot.camera_height_m + _HEIGHT_TOLERANCE_M:
        text += f" ({robot.camera_height_m:g} m above the stored navmesh, as in habitat-lab)"
    return text


def describe_placements(placements: Mapping[str, Mapping[str, Any]], robot: Robot) -> str:
    """Return terminal lines: the most common `placements`, and the camera's height."""
    names_by_text = defaultdict(list)
    for name, fields in placements.items():
        names_by_text[describe_placement(fields)].append(name)
    groups, lines = sorted(names_by_text.items(), key=lambda group: -len(group[1])), []
    for text, names in groups[:_MAX_PRINTED_PLACEMENTS]:
        subject = names[0] if len(names) == 1 else f"{len(names):,} scenes"
        lines.append(f"Placement of {subject if subject.isprintable() else repr(subject)}: {text}")
    if omitted := groups[_MAX_PRINTED_PLACEMENTS:]:
        lines.append(f"Other placements: {len(omitted):,}, in the output's metadata")
    if heights_m := [fields["camera_height_m"] for fields in placements.values()]:
        lines.append(f"Camera: {describe_camera_height(heights_m, robot)}")
    return "".join(f"{line}\n" for line in lines)
