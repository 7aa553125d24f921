"""The configuration of a supervised training job. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from policies.training.presets import ModelOptions
from scenes.common.errors import require


@dataclass(frozen=True)
class TrainingConfig:
    data: Sequence[tuple[str | Path, float]]  # each dataset, and its sampling weight
    model_options: ModelOptions = field(default_factory=ModelOptions)
    schedule: dict[str, Any] = field(default_factory=dict)  # overrides of the preset's
    output_directory: Path | None = None
    processes: int | None = None
    save_steps: int | None = None
    loader_workers: int | None = None
    wandb_project: str | None = None


def parse_datasets(entries: Sequence[str]) -> list[tuple[Path, float]]:
    """Return the directory and weight of each --data entry, by default the one dataset in data/."""
    if entries:
        return [_parse_entry(entry) for entry in entries]
    paths = [path.parent for path in sorted(Path("data").glob("*/manifest.json"))]
    require(paths, "There is no dataset in data/. Run python -m harness.generate, or give --data.")
    names = " ".join(map(str, paths))
    require(len(paths) == 1, f"data/ holds several datasets. Choose with --data from: {names}")
    return [(paths[0], 1.0)]


def _parse_entry(entry: str) -> tuple[Path, float]:
    directory, colon, suffix = entry.rpartition(":")
    if not colon or Path(entry).exists():
        return Path(entry), 1.0
    try:
        weight = float(suffix)
    except ValueError:
        return Path(entry), 1.0  # a missing directory with a colon in its name
    require(1e-6 <= weight <= 1e6, f"The weight of {directory} is {weight}. Use 1e-6 to 1e6.")
    return Path(directory), weight
