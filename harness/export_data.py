"""python -m harness.export_data"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from harness.cli.command import run_command
from harness.datasets.export import export_dataset


@dataclass(frozen=True)
class Flags:
    """Copy a dataset into the format that another model trains on."""

    data: str
    """A native, GNM or SiT dataset. DIR@train and DIR@names.txt select trajectories."""
    format: Literal["gnm", "lerobot"] = "gnm"
    """gnm is what GNM, ViNT, NoMaD and NWM read. lerobot is LeRobotDataset v3.0."""
    out: Path | None = None
    """By default in data/, named after the dataset."""
    keep_pushes: bool = False
    """Do not split trajectories at the expert's perturbations. For world models, not policies."""


def main(flags: Flags) -> None:
    print(export_dataset(flags.data, flags.format, flags.out, split=not flags.keep_pushes))


if __name__ == "__main__":
    run_command(Flags, main)
