"""python -m harness.inspect_scene"""

import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from harness.cli.command import run_command
from harness.diagnostics.scene_inspection.report import write_inspection
from scenes.files.placement import PlacementOverrides
from scenes.robot_file import load_robot


@dataclass(frozen=True)
class Flags:
    """Print a scene's placement, size, navmesh, tiers and memory, and draw it in one picture."""

    path: tyro.conf.Positional[Path]
    """The scene file."""
    up: str | None = None
    """The axis that points up in the file, such as y or z, where that is ambiguous."""
    scale: float | None = None
    """Metres per unit of the file, such as 0.001, where that is ambiguous."""
    scene_config: Path | None = None
    """A scene_dataset_config.json. Default: one in a parent directory that lists the scene."""
    robot: str = "diablo"
    """diablo, habitat, habitat-instance or a YAML file."""
    out: Path | None = None
    """The .png to write, or a directory for it. By default runs/inspect/NAME.png."""


def main(flags: Flags) -> None:
    overrides = PlacementOverrides(flags.up, flags.scale, flags.scene_config)
    text, problems = write_inspection(flags.path, load_robot(flags.robot), overrides, flags.out)
    print(text, flush=True)
    if problems:
        sys.exit("\n".join(f"error: {problem}" for problem in problems))


if __name__ == "__main__":
    run_command(Flags, main)
