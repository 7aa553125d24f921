"""Write the drive in one bag as a route directory."""

import functools
import importlib.util
import os
import tempfile
from pathlib import Path

from harness.datasets.bag_import.conventions import validate_pose_axes
from harness.datasets.bag_import.discovery import find_bags, get_bag_name
from harness.datasets.bag_import.import_log import ImportLog
from harness.datasets.bag_import.options import BagOptions
from harness.datasets.bag_import.reader import read_bag
from harness.deploy.onboard.route_directory import RouteWriter, check_output_directory
from scenes.common.errors import UserError, require
from scenes.robot.profiles import Robot


def import_route(
    path: Path, options: BagOptions, robot: Robot, spacing_m: float, out: Path | None
) -> str:
    """Write the route of the bag at `path` to the directory `out`, and return a summary."""
    require(importlib.util.find_spec("rosbags"), "Bags need rosbags: pip install '.[bags]'")
    validate_pose_axes(options.pose_axes)
    bags, log = find_bags([path]), ImportLog()
    require(len(bags) == 1, f"{path} holds {len(bags)} bags, and a route is one. Name that one.")
    name = get_bag_name(bags[0])
    directory = out or Path("data", f"route-{name}")
    check_output_directory(directory)
    directory.parent.mkdir(parents=True, exist_ok=True)
    # Staged, because read_bag can invalidate the trajectories that it has already yielded.
    with tempfile.TemporaryDirectory(prefix=".import-", dir=directory.parent) as staging:
        writer = RouteWriter(Path(staging), spacing_m)
        try:
            # A pause splits the drive into trajectories, whose poses share one frame.
            for trajectory in read_bag(bags[0], name, options, robot, log):
                for frame, (x_m, _, z_m, _) in enumerate(trajectory.poses):
                    writer.add_frame((x_m, z_m), functools.partial(trajectory.view, frame))
            summary = writer.finish_route()
        except UserError as error:
            raise UserError("\n  ".join([f"{path}: {error}", *log.format_lines()])) from error
        directory.mkdir(exist_ok=True)
        for file in list(Path(staging).iterdir()):
            os.replace(file, directory / file.name)
    return "\n".join([*log.format_lines(), f"{summary} to {directory}"])
