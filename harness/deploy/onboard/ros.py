"""The Bus implementation on rclpy, restricted to Foxy's API."""

from __future__ import annotations

import array
import importlib
import time
from typing import Any, Callable

from harness.deploy.onboard.bus import Message
from scenes.common.errors import UserError

_QUEUE_SIZE = 10


class RosBus:
    def __init__(self, name: str) -> None:
        try:
            import rclpy
            from rclpy import executors, qos
        except ImportError as error:
            raise UserError(
                f"Cannot import rclpy ({error}). Source ROS 2's setup.bash in this terminal."
            ) from error
        rclpy.init()
        self._node = rclpy.create_node(name, automatically_declare_parameters_from_overrides=True)
        self._executor = executors.SingleThreadedExecutor()
        self._executor.add_node(self._node)
        self._sensor_qos = qos.QoSProfile(depth=1, reliability=qos.ReliabilityPolicy.BEST_EFFORT)
        self._publishers: dict[str, Any] = {}

    def get_parameters(self) -> dict[str, Any]:
        """Return the parameter overrides, excluding those that ROS adds."""
        parameters = self._node.get_parameters_by_prefix("")
        builtins = ("use_sim_time", "start_type_description_service", "qos_overrides")
        return {name: p.value for name, p in parameters.items() if not name.startswith(builtins)}

    def create_publisher(self, topic: str, type_name: str) -> Callable[[Message], None]:
        cls = _import_message_class(type_name)
        publisher = self._publishers[topic] = self._node.create_publisher(cls, topic, _QUEUE_SIZE)
        return lambda fields: publisher.publish(_set_fields(cls(), fields))

    def subscribe(
        self, topic: str, type_name: str, callback: Callable[[Any], None], best_effort: bool = False
    ) -> None:
        qos = self._sensor_qos if best_effort else _QUEUE_SIZE
        self._node.create_subscription(_import_message_class(type_name), topic, callback, qos)

    def count_subscribers(self, topic: str) -> int:
        return self._publishers[topic].get_subscription_count()

    def spin(self, duration_s: float) -> None:
        end_s = self.get_time_s() + duration_s
        while (remaining_s := end_s - self.get_time_s()) > 0:
            self._executor.spin_once(remaining_s)

    def get_time_s(self) -> float:
        return time.monotonic()


def to_dict(value: Any) -> Any:
    """Return the ROS message `value` as nested dicts."""
    if hasattr(value, "get_fields_and_field_types"):
        return {name: to_dict(getattr(value, name)) for name in value.get_fields_and_field_types()}
    if isinstance(value, array.array) and value.typecode == "B":
        return value.tobytes()
    if isinstance(value, list):
        return [to_dict(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _import_message_class(type_name: str) -> Any:
    package, name = type_name.split("/")
    try:
        return getattr(importlib.import_module(f"{package}.msg"), name)
    except ImportError as error:
        raise UserError(
            f"Cannot import the ROS package {package}. Source the setup.bash of the workspace "
            "that has it. The Diablo's motion_msgs is in diablo_ros2."
        ) from error


def _set_fields(message: Any, fields: Message) -> Any:
    for name, value in fields.items():
        if isinstance(value, dict):
            _set_fields(getattr(message, name), value)
        elif isinstance(value, bytes):  # rclpy would check every byte, one at a time
            setattr(message, name, array.array("B", value))
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            type_name = message.get_fields_and_field_types()[name][len("sequence<") : -1]
            item_class = _import_message_class(type_name)
            setattr(message, name, [_set_fields(item_class(), item) for item in value])
        else:
            setattr(message, name, value)
    return message
