"""python -m harness.episodes"""

from dataclasses import dataclass

from harness.cli.command import run_command
from harness.cli.episode_flags import EpisodeFlags
from harness.task.episode_export import run_episode_export


@dataclass(frozen=True)
class Flags(EpisodeFlags):
    """Write the episodes that closed_loop would run, and their scenes, for habitat-lab."""


def main(flags: Flags) -> None:
    print(run_episode_export(flags.create_plan(), flags.out))


if __name__ == "__main__":
    run_command(Flags, main)
