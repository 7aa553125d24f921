"""The velocity output and the state feedback of a Diablo and of a generic ROS 2 base."""

from __future__ import annotations

import math
import time
from collections import deque
from typing import Any

from harness.deploy.onboard.bus import Bus, create_header, create_twist, get_yaw_rad, to_planar_pose
from harness.deploy.onboard.settings import NodeSettings
from scenes.robot.frames import PlanarPose, compose_poses, integrate_arc, wrap_angle

MOTION = "/diablo/MotionCmd", "motion_msgs/MotionCtrl"
MOTORS = "/diablo/sensor/Motors", "motion_msgs/LegMotors"
IMU = "/diablo/sensor/Imu", "sensor_msgs/Imu"
BODY = "/diablo/sensor/Body_state", "motion_msgs/RobotStatus"
DISCONNECTED, INITIALISING, CROUCHED, STANDING, LOWERING, RISING = range(6)
HANDSET, SDK = 0, 1

_BODY_TIMEOUT_S = 1.0  # published at 10 Hz; the wheel topic shows a lost link sooner
_MAX_SPEED_M_S, _SLIP_M = 3.0, 0.1  # a larger encoder increment is a counting error
_COMMAND_HISTORY = 100  # sent commands that may still be in transit: 4 s of them
_FOREIGN_COMMAND_HOLD_S = 1.0


class Motors:
    """The only writer of motion commands. It cannot request the Diablo's jump or dance modes."""

    def __init__(self, bus: Bus, target: str, settings: NodeSettings) -> None:
        self._bus, self._is_diablo, self._settings = bus, target == "diablo", settings
        self._topic, self._type_name = MOTION if self._is_diablo else settings.velocity_output
        self._publish = bus.create_publisher(self._topic, self._type_name)
        self._sent_commands: deque[tuple[float, float]] = deque(maxlen=_COMMAND_HISTORY)
        self._foreign_command_s = -math.inf

    def monitor_topic(self) -> None:
        """Make `find_fault` report non-zero commands from other publishers."""
        self._bus.subscribe(self._topic, self._type_name, self._on_command, best_effort=True)

    def find_fault(self) -> str | None:
        if self._bus.get_time_s() - self._foreign_command_s < _FOREIGN_COMMAND_HOLD_S:
            return f"another node publishes motion on {self._topic}. Stop that node"
        return None

    def send_velocity(self, speed_m_s: float, turn_rad_s: float) -> None:
        if speed_m_s or turn_rad_s:
            self._sent_commands.append((speed_m_s, turn_rad_s))
        if self._is_diablo:  # every message sets the height, and the default of 0 would lower it
            value = {"forward": speed_m_s, "left": turn_rad_s, "up": self._settings.body_height}
            self._publish({"mode_mark": False, "value": value})
        elif self._settings.stamped_velocity:
            header = create_header(time.time(), self._settings.base_frame)
            self._publish({"header": header, "twist": create_twist(speed_m_s, turn_rad_s)})
        else:
            self._publish(create_twist(speed_m_s, turn_rad_s))

    def stop(self) -> None:
        self.send_velocity(0.0, 0.0)

    def request_stand(self) -> None:
        self._publish({"mode_mark": True, "mode": {"stand_mode": True}})

    def _on_command(self, message: Any) -> None:
        if self._is_diablo:
            command = message.value.forward, message.value.left
        else:
            velocity = getattr(message, "twist", message)
            command = velocity.linear.x, velocity.angular.z
        if any(command) and command not in self._sent_commands:
            self._foreign_command_s = self._bus.get_time_s()


class OdometryBase:
    """A base that publishes Odometry, and is always ready to drive."""

    crouched, ready = False, True

    def __init__(self, bus: Bus, settings: NodeSettings) -> None:
        self._bus, self._settings = bus, settings
        self.pose: PlanarPose = (0.0, 0.0, 0.0)
        self._received_s: dict[str, float] = {}
        self._timeouts_s: dict[str, float] = {}
        self._subscribe_sensors()

    def find_fault(self) -> str | None:
        for topic, timeout_s in self._timeouts_s.items():
            if self._bus.get_time_s() - self._received_s.get(topic, -math.inf) > timeout_s:
                return f"lost link: nothing valid on {topic}"
        return None

    def _subscribe_sensors(self) -> None:
        self._monitor_topic(self._settings.odometry_topic, "nav_msgs/Odometry", self._on_odometry)

    def _monitor_topic(self, topic: str, type_name: str, handle: Any, min_s: float = 0.0) -> None:
        """Subscribe `handle`, which validates a message, with a timeout of at least `min_s`."""

        def on_message(message: Any) -> None:
            if handle(message):
                self._received_s[topic] = self._bus.get_time_s()

        self._timeouts_s[topic] = max(min_s, self._settings.link_timeout_s)
        self._bus.subscribe(topic, type_name, on_message, best_effort=True)

    def _on_odometry(self, message: Any) -> bool:
        pose = to_planar_pose(message.pose.pose.position, message.pose.pose.orientation)
        if valid := math.isfinite(sum(pose)):
            self.pose = pose
        return valid


class DiabloBase(OdometryBase):
    """Distance comes from the wheels, and heading from the IMU, since the wheels skid in turns."""

    _travel_m: float | None = None
    _yaw_rad: float | None = None
    _turn_rad = 0.0
    _body: Any = None

    def find_fault(self) -> str | None:
        if self._body and self._body.error_msg:
            return f"robot error {self._body.error_msg}"
        if self._body and self._body.robot_mode_msg == DISCONNECTED:
            return "lost link: the driver has no connection to the motor board"
        return super().find_fault()

    def _subscribe_sensors(self) -> None:
        self.ready = False
        self._monitor_topic(*MOTORS, self._on_motors)
        self._monitor_topic(*IMU, self._on_imu)
        self._monitor_topic(*BODY, self._on_body, _BODY_TIMEOUT_S)

    def _on_body(self, message: Any) -> bool:
        self._body, self.crouched = message, message.robot_mode_msg == CROUCHED
        self.ready = message.robot_mode_msg == STANDING and message.ctrl_mode_msg != HANDSET
        return True

    def _on_imu(self, message: Any) -> bool:
        yaw_rad = get_yaw_rad(message.orientation)
        if not math.isfinite(yaw_rad):
            return False
        if self._yaw_rad is not None:
            self._turn_rad += wrap_angle(yaw_rad - self._yaw_rad)
        self._yaw_rad = yaw_rad
        return True

    def _on_motors(self, message: Any) -> bool:
        revolutions = message.left_wheel_enc_rev + message.right_wheel_enc_rev
        angle_sum_rad = message.left_wheel_pos + message.right_wheel_pos + 2 * math.pi * revolutions
        travel_m = angle_sum_rad / 2 * self._settings.wheel_radius_m
        if not math.isfinite(travel_m):
            return False
        if self._travel_m is not None:
            length_m = travel_m - self._travel_m
            gap_s = self._bus.get_time_s() - self._received_s[MOTORS[0]]
            length_m *= abs(length_m) < _MAX_SPEED_M_S * gap_s + _SLIP_M
            self.pose = compose_poses(self.pose, integrate_arc(length_m, self._turn_rad))
        self._travel_m, self._turn_rad = travel_m, 0.0
        return True


def open_base(bus: Bus, target: str, settings: NodeSettings) -> OdometryBase:
    return (DiabloBase if target == "diablo" else OdometryBase)(bus, settings)
