"""python -m harness.practise"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from harness.cli.command import run_command
from harness.cli.flags import ClusterFlags, SimulationFlags
from harness.jobs.runner import run_job
from harness.task.episodes import TIERS, check_tiers
from policies.weights import SCOUT_MODEL, find_checkpoint
from scenes.catalog import list_scenes
from scenes.robot_file import load_robot
from scenes.simulators.factory import select_backend


@dataclass(frozen=True)
class Flags(ClusterFlags, SimulationFlags):
    """Train the denoiser of the scout, a modular baseline, with DAgger on the states it visits."""

    senses: str = SCOUT_MODEL
    """The output of harness.train --model scout-senses. By default the shipped perception."""
    init: str | None = None
    """The scout whose denoiser is fine-tuned, or none for random weights. By default --senses if
    that is a whole scout, and otherwise the shipped one. direct-scout has no shipped one."""
    model: Literal["navwam-nano-scout", "direct-scout"] = "navwam-nano-scout"
    split: str = "train"
    houses: Annotated[int, Field(ge=1, le=100_000)] = 120
    """The number of generated houses. The scenes are divided among the rounds."""
    tiers: tuple[str, ...] = tuple(TIERS)
    rounds: Annotated[int, Field(ge=1, le=100)] = 3
    """The teacher drives in the first round, and the scout in the others."""
    episodes: Annotated[int, Field(ge=1, le=256)] = 16
    """Episodes per scene."""
    steps: Annotated[int, Field(ge=1, le=10_000_000)] = 700
    """Training steps per round."""
    lessons_from: Path | None = None
    """Collect no samples, and train on those of this finished job with the same settings."""


def main(flags: Flags) -> None:
    from harness.training.dagger import DaggerConfig, DaggerJob  # torch is slow to import

    robot, tiers = load_robot(flags.robot or "diablo"), check_tiers(flags.tiers)
    source, overrides = flags.scenes or "houses", flags.placement_overrides
    scenes = list_scenes(source, flags.split, flags.houses, flags.hm3d_root, overrides)
    counts = flags.rounds, flags.episodes, flags.steps
    config = DaggerConfig(flags.model, select_backend(flags.sim), robot, *counts, flags.seed, tiers)
    perception_path = find_checkpoint(flags.senses)
    job = DaggerJob(config, scenes, perception_path, flags.init, flags.lessons_from, flags.out)
    if summary := run_job(job, flags.create_execution_config(flags.workers)):
        print(summary)


if __name__ == "__main__":
    run_command(Flags, main)
