"""Synthetic recordings and short training runs."""

import pickle
from dataclasses import replace
from unittest import mock

import numpy as np
from PIL import Image

from harness.train import Flags
from harness.training.supervised import train_model
from policies.datasets.waypoint_units import SPACING_M
from policies.training.presets import PRESETS
from tests.support.recordings import write_step_metadata

VIEWS = np.random.default_rng(0).integers(0, 255, (2, 48, 48, 3), np.uint8)


def write_arc_recordings(directory, step_m=0.1, turns=(0.05, 0, 0)):
    """Write a GNM dataset of arcs with identical images, whose goal text is the turn direction."""
    for index, turn_rad in enumerate(turns):
        (run_directory := directory / f"run{index}").mkdir(parents=True)
        yaw = turn_rad * np.arange(12)
        position = index + step_m * np.column_stack([np.cos(yaw), np.sin(yaw)]).cumsum(0)
        poses = {"position": position, "yaw": yaw}
        (run_directory / "traj_data.pkl").write_bytes(pickle.dumps(poses))
        (run_directory / "goal.txt").write_text("go left" if turn_rad > 0 else "go right")
        for frame in range(12):
            Image.fromarray(VIEWS[0]).save(run_directory / f"{frame}.png")
    has_known_rate = directory.name in SPACING_M
    return directory if has_known_rate else write_step_metadata(directory)


def run_training(data, output_directory, held_out=1, **flags):
    flags = {"steps": 2, "batch_size": 4, "out": output_directory, **flags}
    presets = {name: replace(preset, held_out=held_out) for name, preset in PRESETS.items()}
    with mock.patch.dict(PRESETS, presets):
        return train_model(Flags(data=tuple(map(str, data)), **flags).create_training_config())
