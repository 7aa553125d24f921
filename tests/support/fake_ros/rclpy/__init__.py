"""The part of rclpy that onboard/ros.py uses, over Unix datagram sockets in $FAKE_ROS_DIRECTORY.

It lets the bundle's real processes run where ROS is not installed. It is not DDS.
"""

import contextlib
import itertools
import os
import pickle
import select
import socket
import sys
import tempfile
import time
import uuid
from pathlib import Path
from types import ModuleType, SimpleNamespace

import yaml

_MAX_DATAGRAM_BYTES = 50_000  # a larger message is passed as the path of a file
_SPOOL_FILE_COUNT = 16
_DISCOVERY_PERIOD_S = 0.2
_NESTED_FIELDS = {"header", "stamp", "twist", "linear", "angular", "pose", "position"}
_NESTED_FIELDS |= {"orientation", "value", "mode", "scale", "color"}


class Message:
    """Has any field. Those that are unset are zero, as in ROS."""

    def __getattr__(self, name):
        if name in _NESTED_FIELDS:
            return vars(self).setdefault(name, Message())
        if name in ("forward", "left", "sec", "nanosec", "jump_mode", "split_mode"):
            return 0
        if name == "frame_id":
            return ""
        raise AttributeError(name)

    def get_fields_and_field_types(self):
        if "stand_mode" in vars(self):
            vars(self).update(jump_mode=self.jump_mode, split_mode=self.split_mode)
        return _FieldTypes(dict.fromkeys(vars(self)))


class _FieldTypes(dict):
    def __missing__(self, name):
        return "sequence<geometry_msgs/PoseStamped>"


class _Publisher:
    def __init__(self, directory):
        self._directory, self._addresses, self._discovery_s = directory, [], 0.0
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        prefix = uuid.uuid4().hex[:8]
        paths = [directory / f"{prefix}-{index}" for index in range(_SPOOL_FILE_COUNT)]
        self._spool_paths = itertools.cycle(paths)

    def get_subscription_count(self):
        if time.monotonic() - self._discovery_s > _DISCOVERY_PERIOD_S:
            self._addresses = list(self._directory.glob("*.socket"))
            self._discovery_s = time.monotonic()
        return len(self._addresses)

    def publish(self, message):
        data = pickle.dumps(message, 4)
        if len(data) > _MAX_DATAGRAM_BYTES:
            path = next(self._spool_paths)
            path.with_suffix(".new").write_bytes(data)
            data = pickle.dumps(str(path.with_suffix(".new").replace(path)), 4)
        self.get_subscription_count()
        for address in self._addresses:
            try:
                self._socket.sendto(data, str(address))
            except (ConnectionRefusedError, FileNotFoundError):  # its process has exited
                address.unlink(missing_ok=True)
            except BlockingIOError:  # its queue is full
                continue


class _Node:
    def __init__(self):
        self.subscriptions = {}

    def get_parameters_by_prefix(self, prefix):
        path = Path(sys.argv[sys.argv.index("--params-file") + 1])
        values = yaml.safe_load(path.read_bytes())["/**"]["ros__parameters"]
        return {name: SimpleNamespace(value=value) for name, value in values.items()}

    def create_publisher(self, message_class, topic, queue_size):
        return _Publisher(_create_topic_directory(topic))

    def create_subscription(self, message_class, topic, callback, profile):
        receiver = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        receiver.setblocking(False)
        receiver.bind(str(_create_topic_directory(topic) / f"{uuid.uuid4().hex[:8]}.socket"))
        self.subscriptions[receiver] = callback, getattr(profile, "depth", profile)


class _Executor:
    def add_node(self, node):
        self._subscriptions = node.subscriptions

    def spin_once(self, timeout_s):
        for receiver in select.select(list(self._subscriptions), [], [], timeout_s)[0]:
            (callback, depth), datagrams = self._subscriptions[receiver], []
            with contextlib.suppress(BlockingIOError):
                while True:
                    datagrams.append(receiver.recv(_MAX_DATAGRAM_BYTES))
            for message in map(pickle.loads, datagrams[-depth:]):
                spooled = isinstance(message, str)
                callback(pickle.loads(Path(message).read_bytes()) if spooled else message)


def _create_topic_directory(topic):
    root = os.environ.get("FAKE_ROS_DIRECTORY") or Path(tempfile.gettempdir(), "navwam-fake-ros")
    directory = Path(root, topic.strip("/").replace("/", "."))
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def init():
    for package in ("std", "sensor", "geometry", "nav", "visualization", "motion"):
        module = sys.modules[f"{package}_msgs.msg"] = ModuleType(f"{package}_msgs.msg")
        module.__getattr__ = _get_message_class


def _get_message_class(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return Message


def create_node(name, **options):
    return _Node()


executors = SimpleNamespace(SingleThreadedExecutor=_Executor)
qos = SimpleNamespace(QoSProfile=SimpleNamespace, ReliabilityPolicy=SimpleNamespace(BEST_EFFORT=1))
