"""The entry point of a bundle's programs."""

from __future__ import annotations

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Callable

from agents.core.onnx_agent import read_manifest
from harness.deploy.onboard import policy_node, supervisor
from harness.deploy.onboard.agent_loader import load_agents
from harness.deploy.onboard.bases import Motors
from harness.deploy.onboard.console import run_console
from harness.deploy.onboard.emergency_stop import EmergencyStop, get_latch_path
from harness.deploy.onboard.ros import RosBus
from harness.deploy.onboard.route_recorder import run_recorder
from harness.deploy.onboard.settings import read_settings
from harness.deploy.onboard.watchdog import Watchdog
from scenes.common.errors import UserError
from scenes.robot.profiles import Robot


def main(program: str, bundle: Path, create_bus: Callable[[str], Any] = RosBus) -> None:
    """Run supervisor, policy, console or recorder. The supervisor's child is the watchdog."""
    if program == "supervisor" and supervisor.SOCKET_VARIABLE in os.environ:
        program = "watchdog"
    try:
        _run_program(program, bundle, create_bus(f"navwam_{program}"))
    except UserError as error:
        sys.exit(f"error: {error}")


def _run_program(program: str, bundle: Path, bus: Any) -> None:
    if program == "console":
        run_console(bus)
        return
    manifest = read_manifest(bundle)
    target, robot = manifest["target"], Robot(**manifest["robot"])
    settings = read_settings(bus.get_parameters(), robot)
    if program == "recorder":
        run_recorder(bus, target, settings, robot)
    elif program == "supervisor":
        motors = Motors(bus, target, settings)
        EmergencyStop(bus, get_latch_path(), motors.stop)
        supervisor.run_supervisor(bus, motors, [sys.executable, *sys.argv])
    elif program == "watchdog":
        fault = os.environ[supervisor.FAULT_VARIABLE]
        watchdog = Watchdog(bus, target, settings, robot, get_latch_path(), fault)
        endpoint = socket.socket(fileno=int(os.environ[supervisor.SOCKET_VARIABLE]))
        supervisor.run_watchdog(bus, watchdog, endpoint)
    else:
        agents = load_agents(bundle, manifest, settings)
        for name, (agent, url) in agents.items():
            backend = url or getattr(agent, "provider", "")
            print(f"{name} on {backend}, trained on {agent.spec.trained_on or 'unstated data'}")
        node = policy_node.PolicyNode(bus, target, settings, robot, agents, ThreadPoolExecutor(1))
        signals = supervisor.SignalHandler()
        sys.stdout.flush()
        while not signals.caught:
            node.tick()
            bus.spin(policy_node.PERIOD_S)
        node.end_drive(f"signal {signals.caught}", fault=True)
        bus.spin(policy_node.PERIOD_S)
        os._exit(0)  # a query that hangs would keep the process alive
