"""The renderers of a job's frames, which may differ between shards, Ray nodes and resumptions."""

import json
from pathlib import Path

from filelock import FileLock

from scenes.cache import hash_values
from scenes.common.atomic_io import write_json
from scenes.simulators.base import Simulator

RENDERERS_DIRECTORY = ".renderers"


def record_renderer(output_directory: Path, simulator: Simulator) -> None:
    """Record `simulator`'s renderer. A worker calls this before it commits a unit."""
    description = simulator.describe_renderer()
    path = output_directory / RENDERERS_DIRECTORY / f"{hash_values(description)}.json"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            write_json(path, description)


def read_renderers(output_directory: Path) -> dict[str, str]:
    """Return the entries for a record's `versions`, with differing values joined by semicolons."""
    paths = (output_directory / RENDERERS_DIRECTORY).glob("*.json")
    descriptions = [json.loads(path.read_bytes()) for path in paths]
    keys = sorted({key for description in descriptions for key in description})
    return {key: "; ".join(sorted({d[key] for d in descriptions if key in d})) for key in keys}
