"""python -m harness.serve"""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from agents.core.server import ServerLimits
from agents.serving import serve_agent
from harness.cli.agent_flags import AgentFlags
from harness.cli.command import run_command
from scenes.common.errors import require
from scenes.robot_file import load_robot


@dataclass(frozen=True)
class Flags(AgentFlags):
    """Serve one agent over the openpi protocol. Set $NAVWAM_API_KEY to ask clients for a key."""

    robot: str = "diablo"
    """diablo, habitat or a YAML file."""
    host: str = "127.0.0.1"
    """0.0.0.0 admits other machines, and requires $NAVWAM_API_KEY."""
    allow_unauthenticated: bool = False
    """Listen on a non-loopback --host without a key."""
    port: Annotated[int, Field(ge=0, le=65_535)] = 8000
    """0 picks a free one."""
    max_message_mb: Annotated[float, Field(ge=0.01, le=4000)] = ServerLimits.max_message_bytes / 1e6
    max_connections: Annotated[int, Field(ge=1, le=4096)] = ServerLimits.max_connections
    idle_timeout: Annotated[float, Field(ge=0.1, le=1_000_000)] = ServerLimits.idle_timeout_s
    """Seconds without a message after which a connection is closed."""


def main(flags: Flags) -> None:
    require(len(flags.agent) == 1, "A server has one agent. Start one for each, on its own --port.")
    (config,) = flags.create_agent_configs(load_robot(flags.robot))
    max_message_bytes = int(flags.max_message_mb * 1e6)
    limits = ServerLimits(max_message_bytes, flags.idle_timeout, flags.max_connections)
    serve_agent(config, flags.host, flags.port, limits, flags.allow_unauthenticated)


if __name__ == "__main__":
    run_command(Flags, main)
