"""The duration and peak memory of whole commands, at a base size and at ten times it."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from scenes.common.errors import require

COMMANDS = ("dataset", "closed_loop", "report", "train", "offline")
_POLL_INTERVAL_S = 0.1


class CommandCost(NamedTuple):
    name: str
    size: str
    seconds: float
    peak_bytes: int


def time_commands(names: Collection[str], scale: int, directory: Path) -> Iterator[CommandCost]:
    """Yield the cost of each command in `names`, after running any that writes its input."""
    data, run, model, scores = (directory / f"{n}-{scale}" for n in ("data", "run", "model", "out"))
    houses = 2 * scale
    scene_flags = ["--sim", "embedded", "--houses", houses]
    evaluation_flags = [
        *scene_flags,
        "--split",
        "dev",
        "--agent",
        "oracle",
        "--episodes",
        80 * scale,
    ]
    offline_flags = ["--data", data, "--features", "none", "--allow-training-data"]
    jobs: dict[str, tuple[str, list[object]]] = {
        "dataset": (
            f"{32 * scale} trajectories in {houses} houses",
            ["generate", *scene_flags, "--trajectories", 32 * scale, "--out", data],
        ),
        "closed_loop": (
            f"{80 * scale} episodes in {houses} houses",
            ["closed_loop", *evaluation_flags, "--out", run],
        ),
        "report": (f"{80 * scale} episodes", ["report", run]),
        "train": (
            f"{4 * scale} steps on {32 * scale} trajectories",
            ["train", "--data", data, "--steps", 4 * scale, "--out", model],
        ),
        "offline": (
            f"{20 * scale} episodes",
            ["offline", *offline_flags, "--episodes", 20 * scale, "--out", scores],
        ),
    }
    prerequisites = {"report": "closed_loop", "train": "dataset", "offline": "dataset"}
    for name, (size, (command, *flags)) in jobs.items():
        if name in names or name in map(prerequisites.get, names):
            arguments = [sys.executable, "-m", f"harness.{command}", *map(str, flags)]
            cost = CommandCost(name, size, *_measure_command(arguments, directory / "command.log"))
            if name in names:
                yield cost


def _measure_command(arguments: list[str], log_path: Path) -> tuple[float, int]:
    started_s, peak_bytes = time.perf_counter(), 0
    with log_path.open("w") as file:
        process = psutil.Popen(arguments, stdout=file, stderr=subprocess.STDOUT)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            processes = [process, *process.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in processes))
        time.sleep(_POLL_INTERVAL_S)
    require(
        not process.returncode, f"{' '.join(arguments[2:])} failed:\n{log_path.read_text()[-1500:]}"
    )
    return time.perf_counter() - started_s, peak_bytes
