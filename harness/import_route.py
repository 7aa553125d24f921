"""python -m harness.import_route"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro
from pydantic import Field

from harness.cli.command import run_command
from harness.datasets.bag_import.options import BagOptions
from harness.datasets.bag_import.route_importer import import_route
from harness.deploy.onboard.route_directory import DEFAULT_SPACING_M, MAX_SPACING_M, MIN_SPACING_M
from scenes.robot_file import load_robot


@dataclass(frozen=True, kw_only=True)
class Flags(BagOptions):
    """Convert one recorded drive to a route that a robot bundle follows."""

    bag: tyro.conf.Positional[Path]
    """A ROS 1 .bag file, a ROS 2 bag directory or an .mcap file, with images and odometry."""
    subgoal_spacing: Annotated[float, Field(ge=MIN_SPACING_M, le=MAX_SPACING_M)] = DEFAULT_SPACING_M
    """Metres driven between two images."""
    robot: str = "diablo"
    """Images are cropped to this robot's view: a profile's name or a YAML file."""
    out: Path | None = None
    """A new or empty directory. By default data/route-BAG."""


def main(flags: Flags) -> None:
    print(import_route(flags.bag, flags, load_robot(flags.robot), flags.subgoal_spacing, flags.out))


if __name__ == "__main__":
    run_command(Flags, main)
