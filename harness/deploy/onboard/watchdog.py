"""The only publisher of motion. It forwards the policy's commands while armed and fault-free."""

from __future__ import annotations

import math
import uuid
from pathlib import Path
from typing import Any

from harness.deploy.onboard import bus as topics
from harness.deploy.onboard.bases import Motors, open_base
from harness.deploy.onboard.bus import Bus, Message
from harness.deploy.onboard.emergency_stop import EmergencyStop
from harness.deploy.onboard.obstacles import ObstacleMonitor
from harness.deploy.onboard.settings import NodeSettings
from harness.deploy.onboard.stall import StallDetector
from scenes.robot.profiles import Robot

PERIOD_S = 0.04
DISARMED, STANDING_UP, ARMED, FAULT = "disarmed", "standing up", "armed", "fault"
# The minimum interval between arm requests, so that a repeating publisher cannot clear a fault.
ARM_QUIET_S = 1.5

_STAND_TIMEOUT_S = 10.0
_SETTLE_S = 1.0  # for the body to reach its height after it has risen
_REPORT_PERIOD_S = 0.2


class Watchdog:
    def __init__(
        self,
        bus: Bus,
        target: str,
        settings: NodeSettings,
        robot: Robot,
        latch_path: Path,
        fault: str = "",
    ) -> None:
        self._bus, self._settings = bus, settings
        self.motors, self._base = Motors(bus, target, settings), open_base(bus, target, settings)
        self._obstacles = ObstacleMonitor(bus, settings, robot, self._base)
        self._estop = EmergencyStop(bus, latch_path, lambda: self.halt("emergency stop"))
        self._stall_detector = self._create_stall_detector()
        self.motors.monitor_topic()
        self.state, self.reason = (FAULT, fault) if fault else (DISARMED, "not armed yet")
        self._drive_id = self._refusal = ""
        self._blocked = False
        self._target = self._sent = (0.0, 0.0)
        self._command_s = self._image_s = self._heartbeat_s = self._reported_s = -math.inf
        self._request_s = self._tick_s = self._armed_s = self._ready_s = bus.get_time_s()
        self._attended = False
        self._last_report: Message = {}
        self._publish_report = topics.create_json_publisher(bus, topics.SAFETY)
        bus.subscribe(topics.ARM, topics.BOOL, self._on_arm)
        bus.subscribe(topics.HEARTBEAT, topics.EMPTY, self._on_heartbeat, best_effort=True)
        bus.subscribe(topics.COMMAND, topics.TWIST_STAMPED, self._on_command)
        topics.subscribe_json(bus, topics.RELEASE, self._on_release)

    def tick(self) -> None:
        """Publish one command. Zero is repeated indefinitely, since the driver may discard one."""
        now_s = self._bus.get_time_s()
        if self._active and (fault := self._find_fault()):
            self.halt(fault)
        if self.state == STANDING_UP:
            self._step_stand_up(now_s)
        elif self.state == ARMED:
            self._step_motion(min(now_s - self._tick_s, 2 * PERIOD_S))
        else:
            self.motors.stop()
            self._obstacles.reset_clock_offsets()
        self._tick_s = now_s
        report = {
            "state": self.state,
            "reason": self.reason,
            "drive": self._drive_id,
            "blocked": self._blocked,
            "estop": self._estop.engaged,
            "refused": self._refusal,
            "not_ready": "" if self._active else self._find_fault() or "",
        }
        if report != self._last_report or now_s - self._reported_s > _REPORT_PERIOD_S:
            self._publish_report(report)
            self._last_report, self._reported_s = report, now_s

    def halt(self, reason: str, state: str = FAULT) -> None:
        self.state, self.reason = state, reason
        self._target = self._sent = (0.0, 0.0)
        self._blocked = False
        self.motors.stop()

    @property
    def _active(self) -> bool:
        return self.state in (STANDING_UP, ARMED)

    def _find_fault(self) -> str | None:
        settings = self._settings
        if self._estop.engaged:
            return "emergency stop (r in the console releases it)"
        if self._get_age_s(self._command_s) > settings.command_timeout_s:
            return "stale command: the policy is not answering"
        if abs(self._get_age_s(self._image_s)) > settings.image_timeout_s:
            return f"stale image on {settings.image_topic}"
        attended = not settings.allow_unattended or (self._attended and self._active)
        if attended and self._get_age_s(self._heartbeat_s) > settings.link_timeout_s:
            if self._active:
                return "lost link: no heartbeat from the operator"
            return "no heartbeat from the operator. Start the console"
        for monitor in (self._base, self._obstacles, self.motors):
            if fault := monitor.find_fault():
                return fault
        if self.state == ARMED and not self._base.ready:
            return "robot error: it is no longer standing, or the handset has taken over"
        return self._stall_detector.find_fault() if self.state == ARMED else None

    def _create_stall_detector(self) -> StallDetector:
        return StallDetector(self._settings.base_lag_s, self._base.pose, self._bus.get_time_s())

    def _get_age_s(self, time_s: float) -> float:
        return self._bus.get_time_s() - time_s

    def _step_stand_up(self, now_s: float) -> None:
        if not self._base.ready:
            self._ready_s = now_s + _SETTLE_S
        if now_s - self._armed_s > _STAND_TIMEOUT_S:
            self.halt("robot error: it did not stand up. Is the handset switched off?")
        elif self._base.crouched:
            self.motors.request_stand()
        else:
            self.motors.stop()
            if now_s >= self._ready_s:
                self.state, self._stall_detector = ARMED, self._create_stall_detector()

    def _step_motion(self, elapsed_s: float) -> None:
        settings, (speed, turn) = self._settings, self._target
        min_speed, max_speed = self._obstacles.get_speed_range()
        self._blocked = (speed > 0 and max_speed == 0) or (speed < 0 and min_speed == 0)
        speed = max(min_speed, min(max_speed, speed))
        speed_step = settings.max_accel_m_s2 * elapsed_s
        turn_step = math.radians(settings.max_turn_accel_deg_s2) * elapsed_s
        self._sent = (
            _clamp_velocity(speed, self._sent[0], settings.max_speed_m_s, speed_step),
            _clamp_velocity(turn, self._sent[1], math.radians(settings.max_turn_deg_s), turn_step),
        )
        self.motors.send_velocity(*self._sent)
        self._stall_detector.add_sample(self._sent, self._base.pose, self._bus.get_time_s())

    def _on_arm(self, message: Any) -> None:
        if not message.data:
            if self._active:
                self.halt("disarmed by the operator", DISARMED)
            return
        repeated = self._get_age_s(self._request_s) < ARM_QUIET_S
        self._request_s = self._bus.get_time_s()
        if self._active:
            return
        if repeated:
            self._refusal = self._refusal or f"wait {ARM_QUIET_S} s between requests to arm"
            return
        self._refusal = self._find_fault() or ""
        if not self._refusal:
            self.state, self.reason, self._drive_id = STANDING_UP, "", uuid.uuid4().hex[:8]
            self._armed_s = self._ready_s = self._bus.get_time_s()
            self._attended = self._get_age_s(self._heartbeat_s) <= self._settings.link_timeout_s

    def _on_heartbeat(self, _: Any) -> None:
        self._heartbeat_s, self._attended = self._bus.get_time_s(), True

    def _on_command(self, message: Any) -> None:
        velocity = message.twist.linear.x, message.twist.angular.z
        if not all(map(math.isfinite, velocity)):
            if self._active:
                self.halt("invalid command: it is NaN or infinite")
            return
        self._command_s, self._image_s = self._bus.get_time_s(), topics.get_stamp_s(message)
        is_current = self.state == ARMED and message.header.frame_id == self._drive_id
        self._target = velocity if is_current else (0.0, 0.0)

    def _on_release(self, record: Message) -> None:
        if self._active and record.get("drive") == self._drive_id:
            self.halt(str(record.get("reason")), FAULT if record.get("fault") else DISARMED)


def _clamp_velocity(target: float, previous: float, limit: float, max_increase: float) -> float:
    """Clamp `target` to `limit` and its growth to `max_increase`. Braking is never limited."""
    low, high = min(previous, 0.0) - max_increase, max(previous, 0.0) + max_increase
    return max(low, -limit, min(high, limit, target))
