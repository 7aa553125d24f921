"""Named objects in a scene, stored in `<name>.objects.json`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scenes.files.gltf import translate_parse_errors
from scenes.files.hm3d import get_scene_name


class Landmark(NamedTuple):
    name: str
    position: Sequence[float]  # its centre, in the world frame
    radius_m: float = 0.5


def get_landmarks_path(scene_path: Path) -> Path:
    return scene_path.with_name(f"{get_scene_name(scene_path)}.objects.json")


def write_landmarks(scene_path: Path, landmarks: Sequence[Landmark]) -> None:
    entries = [landmark._asdict() for landmark in landmarks]
    get_landmarks_path(scene_path).write_text(json.dumps(entries))


def read_landmarks(scene_path: Path) -> list[Landmark]:
    path = get_landmarks_path(scene_path)
    if not path.is_file():
        return []
    with translate_parse_errors(path):
        landmarks = [Landmark(**entry) for entry in json.loads(path.read_bytes())]
        return [
            Landmark(str(name), np.array(position, float).reshape(3).tolist(), float(radius_m))
            for name, position, radius_m in landmarks
        ]
