"""A bundle running against a simulated robot: as processes over ROS, or on a simulated clock."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import psutil
import yaml

from agents.core.onnx_agent import read_manifest
from agents.registry import AgentConfig
from harness.deploy import simulated_robot
from harness.deploy.onboard import console, policy_node, watchdog
from harness.deploy.onboard.agent_loader import LoadedAgent, load_agents
from harness.deploy.onboard.settings import NodeSettings, read_settings
from harness.deploy.onboard.terminal import Terminal
from harness.deploy.ros_bridge_client import RosBridgeBus
from harness.deploy.simulated_bus import SimulatedBus, SimulatedExecutor
from harness.deploy.simulation_session import SimulationSession
from scenes.robot.profiles import Robot

FORWARD_AGENT = "forward"  # drives straight ahead, regardless of obstacles

_QUERY_DELAY_S = 0.05


class Deployment(Protocol):
    @property
    def robot_bus(self) -> RosBridgeBus | SimulatedBus: ...

    @property
    def operator_bus(self) -> RosBridgeBus | SimulatedBus: ...

    def run_devices(self, tick_devices: Callable[[], None]) -> AbstractContextManager[None]:
        """Call `tick_devices` periodically, and stop the bundle's nodes on exit."""

    def configure(self, parameters: Mapping[str, Any], with_forward_agent: bool) -> None:
        """Stop the nodes, and set the `parameters` with which they next start."""

    def start_nodes(self) -> None:
        """Start the nodes that are not running."""

    def send_signal(self, node_name: str, signal_number: signal.Signals) -> None: ...

    def recover_from_signal(self, node_name: str, signal_number: signal.Signals) -> None:
        """Resume a suspended node, or wait until a terminated one has exited."""

    def open_console(self) -> AbstractContextManager[int]:
        """Run the console, and yield the file descriptor of its terminal's side of the link."""


class MeasurementSetup(NamedTuple):
    deployment: Deployment
    session: SimulationSession
    parameters: Mapping[str, Any]  # overrides of the bundle's ROS parameters
    rng: np.random.Generator


class ProcessDeployment:
    """The bundle's programs as subprocesses, on the wall clock."""

    def __init__(self, bundle: Path, ros_python: str, robot_bus: RosBridgeBus) -> None:
        self._bundle, self._ros_python = bundle, ros_python
        self.robot_bus, self.operator_bus = robot_bus, RosBridgeBus("navwam_stop_times", ros_python)
        self._children: dict[str, psutil.Popen] = {}
        self._signalled: Any = None

    @contextlib.contextmanager
    def run_devices(self, tick_devices: Callable[[], None]) -> Iterator[None]:
        stop_event = threading.Event()

        def simulate_devices() -> None:
            while not stop_event.is_set():
                tick_devices()
                self.robot_bus.spin(simulated_robot.PERIOD_S / 2)

        self.robot_bus.spin(0)
        with contextlib.ExitStack() as stack:
            stack.callback(self.operator_bus.close)
            self._directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            thread = threading.Thread(target=simulate_devices)
            thread.start()
            stack.callback(thread.join)
            stack.callback(stop_event.set)
            stack.callback(self._terminate_children)
            yield

    def configure(self, parameters: Mapping[str, Any], with_forward_agent: bool) -> None:
        self._terminate_children()
        values = dict(parameters)
        if with_forward_agent:
            robot_path = self._directory / "robot.yaml"
            robot_path.write_text(yaml.safe_dump(read_manifest(self._bundle)["robot"]), "utf-8")
            flags = ["--agent", FORWARD_AGENT, "--robot", str(robot_path), "--port", "0"]
            server = self._children["server"] = psutil.Popen(
                [sys.executable, "-m", "harness.serve", *flags],
                env={**os.environ, "NAVWAM_API_KEY": ""},
                stdout=subprocess.PIPE,
                text=True,
            )
            values["agents"] = f"{FORWARD_AGENT}={server.stdout.readline().split()[-1]}"
        text = yaml.safe_dump({"/**": {"ros__parameters": {"goal": "", **values}}})
        (self._directory / "params.yaml").write_text(text, encoding="utf-8")

    def start_nodes(self) -> None:
        flags = ["--ros-args", "--params-file", str(self._directory / "params.yaml")]
        for name in ("supervisor", "policy"):
            if name not in self._children:
                self._children[name] = psutil.Popen(
                    [self._ros_python, self._bundle / "scripts" / name, *flags],
                    # The trials' emergency stops must not be stored with the user's.
                    env={**os.environ, "ROS_HOME": str(self._directory)},
                    stdout=subprocess.DEVNULL,
                )

    def send_signal(self, node_name: str, signal_number: signal.Signals) -> None:
        if node_name == "watchdog":
            self._signalled = self._children["supervisor"].children()[0]
        else:
            self._signalled = self._children[node_name]
        self._signalled.send_signal(signal_number)

    def recover_from_signal(self, node_name: str, signal_number: signal.Signals) -> None:
        if signal_number == signal.SIGSTOP:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._signalled.resume()
        elif node_name != "watchdog":  # which its supervisor replaces
            while self._children[node_name].poll() is None:
                self.operator_bus.spin(watchdog.PERIOD_S)
            del self._children[node_name]

    @contextlib.contextmanager
    def open_console(self) -> Iterator[int]:
        """The console exits when its terminal closes."""
        master, slave = os.openpty()
        try:
            # Detached, so that it does not take a tmux that runs this command for its terminal.
            command = ["setsid", "--fork", self._ros_python, str(self._bundle / "scripts/console")]
            subprocess.run(command, stdin=slave, stdout=slave, stderr=slave, check=True)
            yield master
        finally:
            os.close(slave)
            os.close(master)

    def _terminate_children(self) -> None:
        for child in self._children.values():
            with contextlib.suppress(psutil.NoSuchProcess):
                child.resume()
                child.terminate()
        while self._children:
            self._children.popitem()[1].communicate()


class SimulatedDeployment:
    """The bundle's policy with this installation's nodes, in one process and without ROS."""

    def __init__(self, bundle: Path, bus: SimulatedBus) -> None:
        manifest = read_manifest(bundle)
        self.robot_bus = self.operator_bus = self._bus = bus
        self._target, self._robot = manifest["target"], Robot(**manifest["robot"])
        self._agents = load_agents(bundle, manifest, NodeSettings(device="cpu"))
        forward_agent = AgentConfig(FORWARD_AGENT, self._robot).create_agent()
        self._agents[FORWARD_AGENT] = LoadedAgent(forward_agent)
        self._executor = SimulatedExecutor(bus, _QUERY_DELAY_S)

    @contextlib.contextmanager
    def run_devices(self, tick_devices: Callable[[], None]) -> Iterator[None]:
        self._bus.timers["devices"] = tick_devices, simulated_robot.PERIOD_S
        with tempfile.TemporaryDirectory() as directory:
            self._latch_path = Path(directory, "emergency-stop")
            yield

    def configure(self, parameters: Mapping[str, Any], with_forward_agent: bool) -> None:
        self._settings = read_settings(parameters, self._robot)
        self._bus.stop_node("watchdog")
        self._bus.stop_node("policy")

    def start_nodes(self) -> None:
        if "watchdog" not in self._bus.timers:
            self._start_watchdog("")
        if "policy" not in self._bus.timers:
            arguments = self._bus, self._target, self._settings, self._robot, self._agents
            create_node = functools.partial(policy_node.PolicyNode, *arguments, self._executor)
            self._bus.start_node("policy", create_node, policy_node.PERIOD_S)

    def send_signal(self, node_name: str, signal_number: signal.Signals) -> None:
        """Discard the watchdog and its state. There is no supervisor on this clock."""
        self._bus.stop_node("watchdog")

    def recover_from_signal(self, node_name: str, signal_number: signal.Signals) -> None:
        if node_name == "watchdog":
            self._start_watchdog("the watchdog died")

    @contextlib.contextmanager
    def open_console(self) -> Iterator[int]:
        console_socket, terminal_socket = socket.socketpair()  # synchronous, unlike a pty
        with console_socket, terminal_socket:
            terminal = Terminal(console_socket.fileno(), self._bus.get_time_s)
            create_node = functools.partial(console.Console, self._bus, terminal)
            self._bus.start_node("console", create_node, console.PERIOD_S)
            try:
                yield terminal_socket.fileno()
            finally:
                self._bus.stop_node("console")

    def _start_watchdog(self, fault: str) -> None:
        arguments = self._bus, self._target, self._settings, self._robot, self._latch_path, fault
        self._bus.start_node("watchdog", lambda: watchdog.Watchdog(*arguments), watchdog.PERIOD_S)
