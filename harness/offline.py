"""python -m harness.offline"""

from dataclasses import dataclass
from pathlib import Path

from harness.cli.agent_flags import AgentFlags
from harness.cli.command import run_command
from harness.cli.flags import ClusterFlags
from harness.evaluation.offline.job import score_offline
from harness.evaluation.offline.options import OfflineOptions
from scenes.robot_file import load_robot


@dataclass(frozen=True)
class Flags(ClusterFlags, OfflineOptions, AgentFlags):
    """Score agents against recorded trajectories, without driving."""

    robot: str = "diablo"
    """The robot that made the recordings: a profile or a YAML file. Simulated data has its own."""
    out: Path | None = None
    """The output directory, by default named after the settings. The same command resumes it."""
    workers: int | None = None
    """Worker processes. By default one per core, as memory allows."""


def main(flags: Flags) -> None:
    execution = flags.create_execution_config(flags.workers)
    agents = flags.create_agent_configs(load_robot(flags.robot))
    if summary := score_offline(agents, flags, flags.out, execution):
        print(summary)


if __name__ == "__main__":
    run_command(Flags, main)
