"""The operator's client of a running bundle: sends missions and arm requests, receives status."""

import base64
import math
import uuid
from collections.abc import Callable
from typing import Any

from harness.deploy.onboard import bus as topics
from harness.deploy.onboard.bus import Bus, Message
from harness.deploy.onboard.console import format_status
from harness.deploy.onboard.watchdog import ARM_QUIET_S, ARMED, STANDING_UP
from scenes.common.errors import UserError

_PERIOD_S = 0.05
_RESEND_S = 1.0
_CONNECT_TIMEOUT_S = 30.0


class OperatorClient:
    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self.confirm_operator: Callable[[], bool] = lambda: True  # polled before each heartbeat
        self._arm = bus.create_publisher(topics.ARM, topics.BOOL)
        self.publish_estop = bus.create_publisher(topics.ESTOP, topics.BOOL)
        self._heartbeat = bus.create_publisher(topics.HEARTBEAT, topics.EMPTY)
        self._publish_mission = topics.create_json_publisher(bus, topics.MISSION)
        self._request_s = -math.inf
        self.policy_status: Message = {}
        self.watchdog_status: Message = {}
        self.result: Message = {}
        self.metadata: Message = {}
        topics.subscribe_json(bus, topics.STATUS, self.policy_status.update)
        topics.subscribe_json(bus, topics.SAFETY, self.watchdog_status.update)
        topics.subscribe_json(bus, topics.RESULT, self.result.update)
        topics.subscribe_json(bus, topics.AGENTS, self.metadata.update)

    @property
    def active(self) -> bool:
        return self.watchdog_status.get("state") in (STANDING_UP, ARMED)

    def wait_until(self, condition: Callable[[], Any], timeout_s: float = math.inf) -> bool:
        """Spin until `condition`. Only this sends heartbeats: a hang elsewhere stops the robot."""
        end_s = self.bus.get_time_s() + timeout_s
        while not condition():
            if self.bus.get_time_s() > end_s:
                return False
            if self.confirm_operator():
                self._heartbeat({})
            self.bus.spin(_PERIOD_S)
        return True

    def sleep(self, duration_s: float) -> None:
        self.wait_until(lambda: False, duration_s)

    def connect(self) -> None:
        self.bus.spin(0)
        if not self.wait_until(lambda: self.metadata and self.watchdog_status, _CONNECT_TIMEOUT_S):
            raise UserError(
                "No idle bundle answers. Launch one, with the same ROS_DOMAIN_ID as this terminal."
            )

    def send_mission(self, photo: bytes, **fields: Any) -> str:
        """Return the mission's ID once the robot has acknowledged it."""
        mission_id, goal = uuid.uuid4().hex, base64.b64encode(photo).decode()
        end_s = self.bus.get_time_s() + _CONNECT_TIMEOUT_S
        while self.bus.get_time_s() < end_s:
            self._publish_mission({**fields, "id": mission_id, "goal": goal})
            if self.wait_until(lambda: self.policy_status.get("mission") == mission_id, _RESEND_S):
                return mission_id
        raise UserError(f"The robot did not accept the goal ({format_status(self.policy_status)}).")

    def arm(self) -> bool:
        self.wait_until(lambda: self.bus.get_time_s() - self._request_s > ARM_QUIET_S + 0.2)
        status, self._request_s = self.watchdog_status, self.bus.get_time_s()
        previous_id = status.get("drive")
        self._arm({"data": True})
        if self.wait_until(lambda: status.get("drive") not in (previous_id, ""), ARM_QUIET_S):
            return True
        self.disarm()  # in case the request is merely late
        return False

    def disarm(self) -> None:
        self._arm({"data": False})
