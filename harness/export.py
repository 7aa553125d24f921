"""python -m harness.export"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from harness.cli.agent_flags import AgentFlags
from harness.cli.command import run_command
from harness.deploy.bundle import write_bundle
from scenes.robot_file import load_robot


@dataclass(frozen=True)
class Flags:
    """Write a ROS 2 package that runs a policy on a robot, behind a watchdog."""

    agent: str = "navwam"
    """navwam, direct or scout, as ONNX; or ws://host:port, for any agent behind harness.serve."""
    checkpoint: str | None = None
    """The weights. By default the shipped ones."""
    sampler_steps: int | None = None
    """Denoising steps. By default the model's own."""
    target: Literal["diablo", "ros2"] = "diablo"
    """ros2 is any base that takes a Twist and publishes Odometry."""
    robot: str = "diablo"
    """Its size, camera and speed limits: a profile's name or a YAML file."""
    out: Path | None = None
    """By default runs/bundle-TARGET."""


def main(flags: Flags) -> None:
    options = {"checkpoint": flags.checkpoint, "sampler_steps": flags.sampler_steps}
    values = {name: (str(value),) for name, value in options.items() if value is not None}
    (config,) = AgentFlags((flags.agent,), **values).create_agent_configs(load_robot(flags.robot))
    write_bundle(config, flags.target, flags.out or Path("runs", f"bundle-{flags.target}"))


if __name__ == "__main__":
    run_command(Flags, main)
