"""Write the trajectories of bags as a GNM dataset, resuming after the last complete bag."""

import importlib.util
import re
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import asdict, fields
from pathlib import Path

from harness.datasets.bag_import.conventions import validate_pose_axes
from harness.datasets.bag_import.discovery import find_bags, get_bag_name
from harness.datasets.bag_import.import_log import ImportLog
from harness.datasets.bag_import.options import BagOptions
from harness.datasets.bag_import.reader import read_bag
from harness.jobs.output_directory import claim_output_directory
from harness.jobs.progress import show_progress
from policies.datasets import Trajectory
from policies.datasets.export_gnm import write_trajectory
from policies.datasets.metadata import write_metadata
from scenes.cache import hash_values
from scenes.common.atomic_io import read_json, write_json
from scenes.common.errors import UserError, require
from scenes.robot.profiles import Robot

_FORMAT_VERSION = 1
_IMPORTER_VERSION = 2  # increase it when the same bag gives other trajectories


def import_bags(paths: Sequence[Path], options: BagOptions, robot: Robot, out: Path | None) -> str:
    """Import the bags under `paths` into the directory `out`, and return a summary."""
    require(paths, "Name at least one bag, or a directory of bags.")
    require(importlib.util.find_spec("rosbags"), "Bags need rosbags: pip install '.[bags]'")
    validate_pose_axes(options.pose_axes)
    bags, errors = _assign_names(find_bags(paths)), []
    settings = {field.name: getattr(options, field.name) for field in fields(BagOptions)}
    sizes_bytes = {name: _measure_size_bytes(path) for name, path in bags.items()}
    settings.update(robot=asdict(robot), bags=sizes_bytes, importer_version=_IMPORTER_VERSION)
    directory = out or Path("data", f"bags-{hash_values(settings)[:8]}")
    record_path = directory / "import.json"
    initial = {"format_version": _FORMAT_VERSION, "settings": settings, "imported": {}, "logs": {}}
    with claim_output_directory(record_path, initial), show_progress("Bags", len(bags)) as advance:
        record = read_json(record_path, _FORMAT_VERSION)
        for name, path in bags.items():
            log = ImportLog()
            try:
                if name not in record["imported"]:
                    trajectories = read_bag(path, name, options, robot, log)
                    record["imported"][name] = _write_trajectories(trajectories, directory)
                    record["logs"][name] = log.format_lines()
                    write_json(record_path, record)
            except UserError as error:
                errors.append("\n  ".join([f"{path}: {error}", *log.format_lines()]))
            advance(1)
        lengths = [length for bag_lengths in record["imported"].values() for length in bag_lengths]
        if not lengths:
            record_path.unlink()  # so that the directory accepts other flags
            raise UserError("\n".join(["Nothing could be imported.", *errors]))
        write_metadata(directory, {"step_s": options.step})
    lines = [f"{bags[name]}: {line}" for name in bags for line in record["logs"].get(name, [])]
    lines += [f"Left out {error}" for error in errors]
    return "".join(f"{line}\n" for line in lines) + (
        f"Imported {len(lengths):,} trajectories, with {sum(lengths):,} frames, to {directory}\n"
        f"Fine-tune: python -m harness.train --init navwam-nano --data {directory}"
    )


def _write_trajectories(trajectories: Iterable[Trajectory], directory: Path) -> list[int]:
    """Write all `trajectories`, or none if reading fails, and return their frame counts."""
    lengths = {}
    try:
        for trajectory in trajectories:
            write_trajectory(trajectory, directory / trajectory.name)
            lengths[trajectory.name] = len(trajectory)
    except UserError:
        for name in lengths:
            shutil.rmtree(directory / name)
        raise
    return list(lengths.values())


def _assign_names(bags: list[Path]) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for path in bags:
        name = re.sub(r"[^\w-]+", "-", get_bag_name(path))
        while name.lower() in map(str.lower, paths):
            name += "+"
        paths[name] = path
    return paths


def _measure_size_bytes(path: Path) -> int:
    """Return the size of the bag at `path`, excluding SQLite's transient journal files."""
    files = path.iterdir() if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files if not file.name.endswith(("-shm", "-wal")))
