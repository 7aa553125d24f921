"""python -m harness.check_agent"""

from dataclasses import dataclass

from harness.cli.agent_flags import AgentFlags
from harness.cli.command import run_command
from harness.diagnostics.agent_checker import AgentCheckError, check_agent
from scenes.robot_file import load_robot

__all__ = ["AgentCheckError", "check_agent"]


@dataclass(frozen=True)
class Flags(AgentFlags):
    """Check agents for wrong shapes and units, mirrored axes, leaking state and an unused goal."""

    robot: str = "diablo"
    """diablo, habitat or a YAML file."""


def main(flags: Flags) -> None:
    for config in flags.create_agent_configs(load_robot(flags.robot)):
        print(check_agent(config, config.robot))


if __name__ == "__main__":
    run_command(Flags, main)
