"""Serve an agent from a subprocess, so that it can be restarted if it hangs or crashes."""

import contextlib
import os
import signal
from dataclasses import asdict

from agents.core import auth
from agents.core.server import AgentServer, ServerLimits
from agents.names import format_agent_label
from agents.process import ProcessAgent
from agents.registry import AgentConfig
from scenes.common.errors import UserError

_FACTORY = "agents.registry:create_agent_from_fields"


def serve_agent(
    config: AgentConfig, host: str, port: int, limits: ServerLimits, allow_unauthenticated: bool
) -> None:
    """Serve the agent of `config` until SIGINT or SIGTERM."""
    key, robot = os.environ.get(auth.SERVER_KEY_VARIABLE), asdict(config.robot)
    auth.check_server_key(host, key, allow_unauthenticated)  # before loading, which takes minutes
    agent = ProcessAgent(config.name, _FACTORY, asdict(config), config.timeout_s)
    with contextlib.closing(agent):
        try:
            server = AgentServer(agent, host, port, key, limits, robot, allow_unauthenticated)
        except OSError as error:
            message = f"Cannot listen on {host}, port {port} ({error.strerror})."
            raise UserError(f"{message} Use another --port or --host.") from error
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            label = format_agent_label(config.name, agent.spec.name)
            print(f"Serving {label} at {server.url}", flush=True)
            server.serve_forever()
        server.shutdown()
