"""python -m harness.generate"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from pydantic import Field

from harness.cli.command import run_command
from harness.cli.flags import ClusterFlags, SimulationFlags
from harness.datasets.generation import GenerationConfig, GenerationJob
from harness.jobs.runner import run_job
from harness.task.episodes import check_tiers
from policies.datasets.shards import SHARD_TRAJECTORIES
from scenes.catalog import list_scenes
from scenes.robot_file import load_robot
from scenes.simulators.factory import select_backend


@dataclass(frozen=True)
class Flags(ClusterFlags, SimulationFlags):
    """Record an expert's successful, contact-free trajectories, with geodesic value labels."""

    trajectories: Annotated[int, Field(ge=1, le=10_000_000)] = 256
    """The number of trajectories to keep."""
    split: str = "train"
    houses: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    """The number of generated houses. By default one per 32 trajectories."""
    tiers: tuple[str, ...] = ("ahead", "turn", "hidden")
    horizon: Annotated[int, Field(ge=1, le=64)] = 4
    """Waypoints in each frame's action chunk."""
    d_max: Annotated[float, Field(ge=0.1, le=1000)] = 10.0
    """The distance in metres at which the value reaches 0."""
    push_rate: Annotated[float, Field(ge=0, le=0.5)] = 0.15
    """The probability per step of a perturbation that moves the expert off its route."""
    image_px: int | None = None
    """The side of the stored images. By default the robot's, 224."""


def main(flags: Flags) -> None:
    robot, tiers = load_robot(flags.robot or "diablo"), check_tiers(flags.tiers)
    if flags.image_px is not None:
        robot = replace(robot, image_px=flags.image_px)
    source, count = flags.scenes or "houses", flags.trajectories
    houses = flags.houses or -(-count // SHARD_TRAJECTORIES)
    scenes = list_scenes(source, flags.split, houses, flags.hm3d_root, flags.placement_overrides)
    expert_options = flags.horizon, flags.d_max, flags.push_rate, flags.seed
    config = GenerationConfig(select_backend(flags.sim), robot, count, tiers, *expert_options)
    job = GenerationJob(config, scenes[:count], f"{Path(source).stem}-{flags.split}", flags.out)
    if summary := run_job(job, flags.create_execution_config(flags.workers)):
        print(summary)


if __name__ == "__main__":
    run_command(Flags, main)
