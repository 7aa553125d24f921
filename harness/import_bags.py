"""python -m harness.import_bags"""

from dataclasses import dataclass
from pathlib import Path

import tyro

from harness.cli.command import run_command
from harness.datasets.bag_import.importer import import_bags
from harness.datasets.bag_import.options import BagOptions
from scenes.robot_file import load_robot


@dataclass(frozen=True)
class Flags(BagOptions):
    """Turn your robot's recordings into a dataset for harness.train and harness.offline."""

    bags: tyro.conf.Positional[tuple[Path, ...]] = ()
    """ROS 1 .bag files, ROS 2 bag directories, .mcap files, or directories that contain them."""
    robot: str = "diablo"
    """Images are cropped to this robot's view: a profile's name or a YAML file."""
    out: Path | None = None
    """By default in data/, named after the settings. The same command again resumes."""


def main(flags: Flags) -> None:
    print(import_bags(flags.bags, flags, load_robot(flags.robot), flags.out))


if __name__ == "__main__":
    run_command(Flags, main)
