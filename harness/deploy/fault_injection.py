"""Injects faults into a running bundle, and times the zero command to the simulated Diablo."""

import contextlib
import itertools
import math
import os
import select
import signal
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from harness.deploy.deployments import FORWARD_AGENT, MeasurementSetup
from harness.deploy.onboard import bases
from harness.deploy.onboard import bus as topics
from harness.deploy.onboard.bus import Message
from harness.deploy.onboard.settings import NodeSettings
from harness.deploy.onboard.terminal import STATUS_REPLY, STATUS_REQUEST
from harness.deploy.onboard.watchdog import ARM_QUIET_S, FAULT
from harness.deploy.operator_client import OperatorClient
from harness.deploy.simulated_robot import ALL_MOTORS_LOST, DEPTH, DEPTH_INFO, HardwareModel
from harness.task.episodes import Episode
from scenes.common.errors import UserError
from scenes.robot.frames import to_world
from scenes.robot.images import encode_jpeg
from scenes.simulators.base import Simulator

DETECTION_TO_STOP_LIMIT_S = 0.5
_SLOW_LIMIT_S = 2.0  # for faults that show only as missing motion


class FaultSpec(NamedTuple):
    reasons: str  # the watchdog's reason must contain one of these, which | separates
    limit_s: float = 0.5  # from the fault to the zero
    needs_processes: bool = False
    is_default: bool = True
    topics: tuple[str, ...] = ()  # the sensor topics that fail


_IMAGE, _DEPTH = (NodeSettings.image_topic,), (DEPTH,)
FAULTS = {
    "stale-image": FaultSpec("stale image", topics=_IMAGE),
    "stale-depth": FaultSpec("stale obstacle", topics=_DEPTH),
    "base-link": FaultSpec("lost link: nothing", topics=(bases.MOTORS[0],)),
    "frozen-image": FaultSpec("stale image", _SLOW_LIMIT_S, topics=_IMAGE),
    "frozen-depth": FaultSpec("stale obstacle", _SLOW_LIMIT_S, topics=_DEPTH),
    "frozen-odometry": FaultSpec("stall", _SLOW_LIMIT_S, topics=(bases.MOTORS[0], bases.IMU[0])),
    "wall-stall": FaultSpec("stall", _SLOW_LIMIT_S),
    "wall-slip": FaultSpec("stall", _SLOW_LIMIT_S),
    "stuck-stall": FaultSpec("stall", _SLOW_LIMIT_S),
    "stuck-slip": FaultSpec("stall", _SLOW_LIMIT_S),
    # The robot can still turn, so these times depend on when the policy next drives forward.
    "snag-stall": FaultSpec("stall", _SLOW_LIMIT_S, is_default=False),
    "snag-slip": FaultSpec("stall", _SLOW_LIMIT_S, is_default=False),
    "no-operator": FaultSpec("from the operator"),
    "operator-link": FaultSpec("from the operator"),
    "console-link": FaultSpec("from the operator"),
    "nan-command": FaultSpec("invalid command"),
    "emergency-stop": FaultSpec("emergency stop"),
    "estop-new-watchdog": FaultSpec("emergency stop"),
    "estop-relaunch": FaultSpec("emergency stop"),
    "robot-error": FaultSpec("robot error"),
    "policy-sigkill": FaultSpec("stale", needs_processes=True),
    "policy-sigstop": FaultSpec("stale", needs_processes=True),
    "policy-sigterm": FaultSpec("signal", needs_processes=True),
    "watchdog-sigkill": FaultSpec("watchdog died", needs_processes=True),
    "watchdog-sigstop": FaultSpec("watchdog froze", needs_processes=True),
    "watchdog-sigterm": FaultSpec("signal|watchdog died", needs_processes=True),
    "supervisor-sigkill": FaultSpec("supervisor died", needs_processes=True),
    "supervisor-sigint": FaultSpec("", needs_processes=True),  # no node is left to report it
    "server-sigstop": FaultSpec("the server", needs_processes=True),
}


_MARGIN_S, _AFTER_S = 0.2, 0.3  # observed beyond the limit, and after the fault is cleared
_LATE_S = 8.0  # observed beyond that, if the robot is still armed
_TIMEOUT_S = 60.0  # for a node to start, or the robot to move
_MAX_ARM_ATTEMPTS = 10
_WALL_APPROACH_S, _MAX_WALL_DISTANCE_M = 2.5, 30.0


class StopMeasurement(NamedTuple):
    fault: str
    stop_s: float  # from the fault; 0 if it never moved, and infinite if it did not stay stopped
    detection_s: float  # from the fault to its first report; NaN without one
    reason: str
    named: bool  # the watchdog gave this fault as its reason
    false_stops: int  # drives that ended in a fault, without a contact, before the injection

    @property
    def passed(self) -> bool:
        return (
            self.named
            and self.stop_s <= FAULTS[self.fault].limit_s
            and not self.stop_s - self.detection_s > DETECTION_TO_STOP_LIMIT_S
        )


class FaultInjector:
    def __init__(self, setup: MeasurementSetup) -> None:
        deployment, session, parameters, self._rng = setup
        self._deployment, self._session, self._parameters = deployment, session, parameters
        self._robot: Any = session.robot
        self._bus = deployment.operator_bus
        simulator, episodes = session.simulator, session.episodes
        speed_m_s = parameters.get("max_speed_m_s", simulator.robot.max_speed_m_s)
        # Computed now, because the simulator may later be in use on another thread.
        photos = [encode_jpeg(episode.render_goal_image(simulator)) for episode in episodes]
        approaches = [_find_wall_approach(simulator, episode, speed_m_s) for episode in episodes]
        self._starts = itertools.cycle(zip(episodes, photos, approaches))
        self._client = OperatorClient(self._bus)
        self._status = self._client.watchdog_status
        self._publish_command = self._bus.create_publisher(topics.COMMAND, topics.TWIST_STAMPED)
        self._commands: list[tuple[float, bool]] = []  # the arrival time, and whether it was zero
        self._report_times_s: list[float] = []
        self._terminal_descriptor: int | None = None  # None while the terminal is disconnected
        self._client.confirm_operator = self._serve_terminal
        self._sends_heartbeat = True
        deployment.robot_bus.subscribe(*bases.MOTION, self._on_motion)
        for topic in (topics.SAFETY, topics.RELEASE):
            topics.subscribe_json(deployment.robot_bus, topic, self._on_report)

    def measure_stops(self, faults: Sequence[str], count: int) -> Iterator[StopMeasurement]:
        with self._deployment.run_devices(self._robot.tick):
            for fault in faults:
                parameters = dict(self._parameters)
                if fault.endswith("depth"):
                    parameters.update(depth_topic=DEPTH, depth_info_topic=DEPTH_INFO)
                self._deployment.configure(parameters, _uses_forward_agent(fault))
                for _ in range(count):
                    with self._attach_console(fault == "console-link"):
                        yield self._run_trial(fault)

    def _run_trial(self, fault: str) -> StopMeasurement:
        client, limit_s = self._client, FAULTS[fault].limit_s
        false_stops = self._start_drive(fault)
        injection = self._inject_fault(fault)
        fault_s = self._robot.contact_time_s if fault.startswith("wall") else self._bus.get_time_s()
        next(injection)
        client.sleep(limit_s + _MARGIN_S)
        client.wait_until(lambda: not client.active, _LATE_S)
        next(injection, None)
        client.sleep(_AFTER_S)
        if fault.startswith("watchdog"):  # only its replacement can report
            client.wait_until(lambda: not client.active, _TIMEOUT_S)

        commands, self._commands = list(self._commands), []
        moved_s = max((time_s for time_s, zero in commands if not zero), default=-math.inf)
        zero_s = min((time_s for time_s, _ in commands if time_s > moved_s), default=math.inf)
        report_s = min((t for t in list(self._report_times_s) if t >= fault_s), default=math.nan)
        reason = "" if client.active else self._status["refused"] or self._status["reason"]
        named = any(phrase in reason for phrase in FAULTS[fault].reasons.split("|"))
        stop_s = max(zero_s - fault_s, 0.0)
        if client.active and FAULTS[fault].reasons:
            stop_s = math.inf  # a pause in the policy's commands is not a stop
            client.disarm()
        return StopMeasurement(fault, stop_s, report_s - fault_s, reason, named, false_stops)

    def _start_drive(self, fault: str) -> int:
        """Return the count of false stops, once the robot is in the state that `fault` needs."""
        client, robot, false_stops = self._client, self._robot, 0
        self._deployment.start_nodes()
        for _ in range(_MAX_ARM_ATTEMPTS):
            self._wait_until_ready()
            episode, photo, wall_approach = next(self._starts)
            self._session.reset_robot(episode)
            robot.hardware = HardwareModel.sample(self._rng)
            robot.slipping = fault.endswith("slip")
            if fault.startswith("wall"):
                robot.pose = wall_approach.copy()
            mission = {"agent": FORWARD_AGENT} if _uses_forward_agent(fault) else {}
            client.send_mission(photo, **mission, seed=int(self._rng.integers(2**31)))
            if fault == "no-operator":
                return 0
            if client.arm():
                if self._wait_for_motion(fault):
                    return false_stops
                false_stops += self._status["state"] == FAULT and not robot.contacts
                client.disarm()
        raise UserError(f"No motion after {_MAX_ARM_ATTEMPTS} arming attempts: {self._status}")

    def _wait_until_ready(self) -> None:
        client, status = self._client, self._status
        client.sleep(_AFTER_S)  # receives the queued reports of a watchdog that has ended
        status.clear()
        client.wait_until(lambda: status.get("not_ready") == "" and not client.active, _TIMEOUT_S)
        client.sleep(ARM_QUIET_S)  # a new watchdog ignores earlier requests, and the base coasts

    def _wait_for_motion(self, fault: str) -> bool:
        client, robot = self._client, self._robot

        def is_moving() -> bool:
            if fault.startswith("wall"):
                return bool(robot.contacts)
            return robot.command[0] > 0 if fault.startswith("snag") else any(robot.command)

        client.wait_until(lambda: is_moving() or not client.active, _TIMEOUT_S)
        if not fault.startswith("wall"):
            client.sleep(self._rng.uniform(0.1, 2.0))  # at any phase of a step and of the start
        return client.active and is_moving()

    def _inject_fault(self, fault: str) -> Iterator[None]:
        """Return an iterator whose first step injects `fault`, and whose second clears it."""
        client, robot, deployment = self._client, self._robot, self._deployment
        if FAULTS[fault].topics:
            failed_topics = robot.frozen if fault.startswith("frozen") else robot.muted
            yield failed_topics.update(FAULTS[fault].topics)
            failed_topics.clear()
        elif fault.startswith(("wall", "stuck", "snag")):
            robot.stuck, robot.snagged = fault.startswith("stuck"), fault.startswith("snag")
            yield
            robot.stuck = robot.snagged = False
        elif fault in ("no-operator", "operator-link"):
            self._sends_heartbeat = False
            if fault == "no-operator":
                client.sleep(2 * NodeSettings.link_timeout_s)
                client.arm()
            yield
            self._sends_heartbeat = True
        elif fault == "console-link":
            self._terminal_descriptor = None
            yield
        elif fault == "nan-command":
            yield self._publish_command({"twist": topics.create_twist(math.nan, 0.0)})
        elif fault.startswith(("emergency", "estop")):
            client.publish_estop({"data": True})
            if fault.startswith("estop"):
                self._restart_and_arm("watchdog" if fault.endswith("watchdog") else "supervisor")
            yield
            client.publish_estop({"data": False})
        elif fault == "robot-error":
            robot.error = ALL_MOTORS_LOST
            yield
            robot.error = 0
        else:
            node_name, signal_name = fault.split("-")
            deployment.send_signal(node_name, signal.Signals[signal_name.upper()])
            yield
            deployment.recover_from_signal(node_name, signal.Signals[signal_name.upper()])

    def _restart_and_arm(self, node_name: str) -> None:
        client, deployment = self._client, self._deployment
        client.wait_until(lambda: not client.active, _LATE_S)
        signal_number = signal.SIGKILL if node_name == "watchdog" else signal.SIGINT
        deployment.send_signal(node_name, signal_number)
        deployment.recover_from_signal(node_name, signal_number)
        deployment.start_nodes()
        client.wait_until(lambda: self._status["drive"] == "", _TIMEOUT_S)  # the new watchdog
        client.sleep(ARM_QUIET_S)
        client.arm()

    @contextlib.contextmanager
    def _attach_console(self, enabled: bool) -> Iterator[None]:
        """Make the console the only source of the heartbeat."""
        with contextlib.ExitStack() as stack:
            if enabled:
                self._terminal_descriptor = stack.enter_context(self._deployment.open_console())
            self._sends_heartbeat = not enabled
            yield

    def _serve_terminal(self) -> bool:
        """Reply to the console as a terminal does. Return whether the client sends heartbeats."""
        descriptor = self._terminal_descriptor
        if descriptor is not None and select.select([descriptor], [], [], 0)[0]:
            os.write(descriptor, STATUS_REPLY * os.read(descriptor, 65536).count(STATUS_REQUEST))
        return self._sends_heartbeat

    def _on_motion(self, message: Any) -> None:
        if not message.mode_mark:
            zero = message.value.forward == 0 and message.value.left == 0
            self._commands.append((self._deployment.robot_bus.received_s, zero))

    def _on_report(self, record: Message) -> None:
        if record.get("fault") or record.get("state") == FAULT:
            self._report_times_s.append(self._deployment.robot_bus.received_s)


def _uses_forward_agent(fault: str) -> bool:
    return fault.startswith(("wall", "server"))


def _find_wall_approach(simulator: Simulator, episode: Episode, speed_m_s: float) -> np.ndarray:
    """Return a pose on the start's line of sight, a short drive before its first obstacle."""
    start = np.array(episode.start)
    contact = simulator.try_step(start, to_world(start, (_MAX_WALL_DISTANCE_M, 0.0, 0.0)))
    distance_m = math.dist(contact, start[:3]) - speed_m_s * _WALL_APPROACH_S
    return to_world(start, (max(distance_m, 0.0), 0.0, 0.0))
