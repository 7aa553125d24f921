"""GNM's layout, which ViNT, NoMaD and NWM share: numbered images and traj_data.pkl."""

import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from policies.datasets import recorded
from policies.datasets.pickles import read_pickle
from policies.datasets.trajectory import Trajectory, UnreadableError, to_world_poses
from policies.datasets.waypoint_units import SPACING_M

POSES_FILE = "traj_data.pkl"
SCENE_FILE = "scene.json"  # in our exports, so that a copy of training data is still recognised
_EXPORTED_DOMAINS = ("houses", "hm3d", "sit")  # the `name` of an export from another format
_NAME_PATTERNS = {
    "go_stanford": r"go_?stanford\d?",
    "recon": "recon",
    "sacson": "sacson|huron",
    "scand": "scand",
    "tartan_drive": "tartan_?drive",
}


class GnmDataset(recorded.RecordedDataset):
    kind = "gnm"

    def __init__(self, directory: Path, names: list[str], metadata: dict[str, Any]) -> None:
        # Not resolved, so that a link keeps its own name.
        self.name = metadata.get("name", Path(os.path.abspath(directory)).name)
        normalized_name = re.sub(r"[^a-z0-9]+", "_", self.name.lower())
        defaults = {}
        for public_name, pattern in _NAME_PATTERNS.items():
            if re.fullmatch(pattern, normalized_name):  # `recon_10hz` need not have RECON's rate
                self.name = self.domain = public_name
                # The format has no timestamps. GNM's converter samples at 4 Hz.
                step_s = 1 / 3 if public_name == "go_stanford" else 0.25
                defaults = {"step_s": step_s, "spacing_m": SPACING_M[public_name]}
        if metadata.get("name") in _EXPORTED_DOMAINS:
            self.domain = metadata["name"]
        super().__init__(directory, names, {**defaults, **metadata})

    def _load_trajectory(self, name: str, directory: Path) -> Trajectory:
        poses, labels = read_pose_file(directory / POSES_FILE)
        images = recorded.find_image_paths(directory, range(len(poses)))
        scene = _read_scene(directory / SCENE_FILE)
        return Trajectory(name, poses, images, recorded.read_goal_text(directory), *scene, labels)


def list_trajectory_names(directory: Path) -> list[str]:
    """Return the subdirectory names, including those with no poses so that they are reported."""
    children = sorted(child for child in directory.glob("[!.]*") if child.is_dir())
    if not any((child / POSES_FILE).exists() for child in children):
        return []
    return [
        child.name
        for child in children
        if (child / POSES_FILE).exists() or recorded.list_frame_files(child, ("jpg", "png"))
    ]


def read_pose_file(path: Path) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return world poses (T, 4) and labels: `perturbed`, in an export of simulated data.

    Yaw may be flat, a column, or an object array of one-element arrays.
    """
    record = read_pickle(path)
    if not (isinstance(record, dict) and {"position", "yaw"} <= record.keys()):
        raise UnreadableError(f"{path} is not a dict with 'position' and 'yaw'")
    position = _parse_array(record, "position", (2, 3), path)
    yaw = _parse_array(record, "yaw", (1,), path)
    if len(position) != len(yaw):
        raise UnreadableError(f"{path} has {len(position)} positions and {len(yaw)} yaws")
    labels = {}
    if "perturbed" in record:
        labels["perturbed"] = _parse_array(record, "perturbed", (1,), path, "b")[:, 0].astype(bool)
        if len(labels["perturbed"]) != len(yaw):
            raise UnreadableError(f"'perturbed' in {path} does not have {len(yaw)} values")
    return to_world_poses(np.column_stack([position[:, :2], yaw])), labels


def _parse_array(
    record: dict[str, Any], key: str, widths: tuple[int, ...], path: Path, dtype_kinds: str = "iuf"
) -> np.ndarray:
    try:
        try:
            rows = np.array(record[key])
        except ValueError:  # numbers and one-element arrays, mixed
            cells = (row if isinstance(row, list) else [row] for row in record[key])
            rows = np.array([np.hstack([np.ravel(cell) for cell in row]) for row in cells])
        rows = rows.reshape(len(rows), -1)
        if rows.dtype.kind in dtype_kinds and rows.shape[1] in widths:
            return rows.astype(np.float64)
    except ValueError, TypeError:
        pass
    raise UnreadableError(f"'{key}' in {path} is not {widths[0]} number(s) for each frame")


def _read_scene(path: Path) -> tuple[str | None, str | None]:
    try:
        record = json.loads(path.read_bytes())
        return record["name"], record["fingerprint"]
    except FileNotFoundError:
        return None, None
    except (ValueError, KeyError, TypeError) as error:
        raise UnreadableError(f"{path} is damaged ({error})") from error
