"""The publish-subscribe interface that the nodes use in place of rclpy, and their topics.

Messages are published as nested dicts, and received as objects with the ROS type's attributes.
"""

from __future__ import annotations

import json
import math
from typing import Any, Callable, Dict, Protocol

from scenes.robot.frames import PlanarPose

Message = Dict[str, Any]

ARM = "navwam/arm"
ESTOP = "navwam/estop"
HEARTBEAT = "navwam/heartbeat"
GOAL = "navwam/goal"
GOAL_COMPRESSED = "navwam/goal/compressed"
GOAL_HERE = "navwam/goal_here"
MISSION = "navwam/mission"

COMMAND = "navwam/command"  # stamp: the newest image's capture time; frame_id: the drive ID
RELEASE = "navwam/release"
SAFETY = "navwam/safety"

STATUS = "navwam/status"
AGENTS = "navwam/agents"
RESULT = "navwam/result"
LABEL = "navwam/label"
PATH = "navwam/path"
VALUE = "navwam/value"
ODOMETRY = "navwam/odom"

BOOL, EMPTY, STRING = "std_msgs/Bool", "std_msgs/Empty", "std_msgs/String"
IMAGE, COMPRESSED = "sensor_msgs/Image", "sensor_msgs/CompressedImage"
CAMERA_INFO = "sensor_msgs/CameraInfo"
TWIST, TWIST_STAMPED = "geometry_msgs/Twist", "geometry_msgs/TwistStamped"


class Bus(Protocol):
    def create_publisher(self, topic: str, type_name: str) -> Callable[[Message], None]:
        """Return a reliable, volatile publisher: no earlier message can arm a new node."""

    def subscribe(
        self, topic: str, type_name: str, callback: Callable[[Any], None], best_effort: bool = False
    ) -> None:
        """`best_effort` matches any publisher's QoS, and keeps only the newest message."""

    def count_subscribers(self, topic: str) -> int: ...

    def spin(self, duration_s: float) -> None:
        """Run callbacks for `duration_s`."""

    def get_time_s(self) -> float:
        """Return the time on a monotonic clock that all processes of a machine share."""


def create_json_publisher(bus: Bus, topic: str) -> Callable[[Message], None]:
    """Return a publisher of JSON in a String, so that the package defines no message types."""
    publish = bus.create_publisher(topic, STRING)
    return lambda record: publish({"data": json.dumps(record)})


def subscribe_json(bus: Bus, topic: str, callback: Callable[[Message], None]) -> None:
    def on_message(message: Any) -> None:
        try:
            record = json.loads(message.data)
        except ValueError:
            record = None
        if isinstance(record, dict):
            callback(record)
        else:
            print(f"Ignored a message on {topic}: it is not a JSON object.", flush=True)

    bus.subscribe(topic, STRING, on_message)


def create_header(time_s: float, frame_id: str) -> Message:
    return {"stamp": {"sec": int(time_s), "nanosec": int(time_s % 1 * 1e9)}, "frame_id": frame_id}


def get_stamp_s(message: Any) -> float:
    return message.header.stamp.sec + message.header.stamp.nanosec * 1e-9


def create_twist(speed_m_s: float, turn_rad_s: float) -> Message:
    return {"linear": {"x": float(speed_m_s)}, "angular": {"z": float(turn_rad_s)}}


def create_quaternion(yaw_rad: float) -> Message:
    return {"x": 0.0, "y": 0.0, "z": math.sin(yaw_rad / 2), "w": math.cos(yaw_rad / 2)}


def create_pose(pose: PlanarPose) -> Message:
    position = {"x": float(pose[0]), "y": float(pose[1])}
    return {"position": position, "orientation": create_quaternion(pose[2])}


def get_yaw_rad(quaternion: Any) -> float:
    """Return the rotation of `quaternion` about ROS's upward z axis."""
    x, y, z, w = quaternion.x, quaternion.y, quaternion.z, quaternion.w
    return math.atan2(2 * (w * z + x * y), w**2 + x**2 - y**2 - z**2)


def to_planar_pose(position: Any, orientation: Any) -> PlanarPose:
    return position.x, position.y, get_yaw_rad(orientation)
