"""python -m harness.ablation"""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from harness.cli.command import run_command
from harness.cli.training_flags import TrainingFlags
from harness.evaluation.offline.options import OfflineOptions
from harness.jobs.execution_config import ExecutionConfig


@dataclass(frozen=True)
class Flags(TrainingFlags):
    """Train on each of the paper's four sets of targets, at equal budgets, and score the models.

    --init may be an earlier ablation's directory, in which each row finds its own checkpoint.
    """

    test: str | None = None
    """The dataset to score on. Without it the models are only trained, as for an early phase."""
    seeds: Annotated[int, Field(ge=1, le=100)] = 1
    """Models for each row. With two or more, intervals include the variance between seeds."""
    episodes: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    """This and the next two are as in harness.offline."""
    preset: Literal["go_stanford", "sit"] | None = None
    workers: int | None = None
    chain: Literal["imagined", "recorded"] = "recorded"
    """The observation after 4 of 8 steps. By default recorded, since one row predicts no views."""
    cem_candidates: Annotated[int, Field(ge=5, le=100_000)] = 120
    """This and the next configure the planner of the row that predicts no actions."""
    cem_repeats: Annotated[int, Field(ge=1, le=100)] = 3


def main(flags: Flags) -> None:
    config, seeds = flags.create_training_config(), range(flags.seed, flags.seed + flags.seeds)
    scoring = OfflineOptions(
        flags.test, episodes=flags.episodes, preset=flags.preset, chain=flags.chain, features="none"
    )
    cem_options = {"cem_candidates": flags.cem_candidates, "cem_repeats": flags.cem_repeats}
    from harness.training.ablation import run_ablation  # imports torch, which --help does not need

    print(run_ablation(config, seeds, scoring, cem_options, ExecutionConfig(flags.workers)))


if __name__ == "__main__":
    run_command(Flags, main)
