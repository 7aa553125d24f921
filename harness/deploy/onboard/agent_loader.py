"""Loads the bundle's agent, and those of other bundles and of policy servers."""

from __future__ import annotations

import contextlib
import shlex
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

from agents.core.onnx_agent import OnnxAgent
from agents.core.protocol import Agent, close_agent
from harness.deploy.onboard.settings import NodeSettings
from scenes.common.errors import require
from scenes.robot.profiles import Robot

_QUERY_TIMEOUT_S = 600.0  # the drive's time limit comes first
_PING_PERIOD_S = 0.05
_CONNECT_TIMEOUT_S = 5.0


class LoadedAgent(NamedTuple):
    agent: Agent
    url: str | None = None


def load_agents(
    bundle: Path, manifest: dict[str, Any], settings: NodeSettings
) -> dict[str, LoadedAgent]:
    """Return the agents by name, with the one in `bundle` first."""
    sources: dict[str, str] = {}
    for entry in shlex.split(settings.agents):
        name, _, source = entry.partition("=")
        require(
            name and source and name not in sources,
            f"The parameter agents has '{entry}'. Write each once, as NAME=BUNDLE_DIRECTORY or "
            "NAME=ws://host:port, with spaces between them.",
        )
        sources[name] = source
    sources = {manifest["agent"]["name"]: manifest.get("server") or str(bundle), **sources}
    robot = Robot(**manifest["robot"])
    return {name: _load_agent(source, settings, robot) for name, source in sources.items()}


def _load_agent(source: str, settings: NodeSettings, robot: Robot) -> LoadedAgent:
    if "://" not in source:
        return LoadedAgent(OnnxAgent(source, settings.device or None))
    from agents.core.client import RemoteAgent  # only this needs websockets and msgpack

    return LoadedAgent(RemoteAgent(source, _QUERY_TIMEOUT_S, robot), source)


class ServerLink:
    """Pings a server during a drive. A query alone would detect an outage one step later."""

    def __init__(self, agent: Agent, url: str, timeout_s: float) -> None:
        self._agent = agent
        self.connected, self.lost, self._closed = False, False, threading.Event()
        threading.Thread(target=self._ping_server, args=(url, timeout_s), daemon=True).start()

    def close(self) -> None:
        """Also abort a blocked query, which would delay the next drive."""
        self._closed.set()
        with contextlib.suppress(KeyError):  # the query has just failed by itself
            close_agent(self._agent)

    def _ping_server(self, url: str, timeout_s: float) -> None:
        from agents.core.client import open_connection

        try:
            with open_connection(url, _CONNECT_TIMEOUT_S) as connection:
                connection.recv(_CONNECT_TIMEOUT_S)  # its metadata
                while not self._closed.is_set() and connection.ping().wait(timeout_s):
                    self.connected = True
                    time.sleep(_PING_PERIOD_S)
                self.lost = True  # now, since closing a dead link takes a while
        except Exception:  # after any error the link is no longer monitored
            self.lost = True
