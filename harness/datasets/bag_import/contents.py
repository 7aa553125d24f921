"""The first pass over a bag: its topics, times, poses and calibrations, without pixels."""

import functools
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from harness.datasets.bag_import.containers import records
from harness.datasets.bag_import.containers.records import Channel, SerializedMessage
from harness.datasets.bag_import.containers.storage import read_messages
from harness.deploy.onboard.bus import get_stamp_s
from harness.deploy.onboard.image_decoding import get_encoding
from scenes.common.errors import UserError

IMAGE_TYPES = ("sensor_msgs/Image", "sensor_msgs/CompressedImage")
CAMERA_INFO_TYPE, ODOMETRY_TYPE = "sensor_msgs/CameraInfo", "nav_msgs/Odometry"
TF_TYPES = ("tf2_msgs/TFMessage", "tf/tfMessage")
POSE_TYPES = tuple(
    f"geometry_msgs/{name}"
    for name in ("PoseStamped", "PoseWithCovarianceStamped", "TransformStamped", "Pose", "Pose2D")
)
_PARSED_TYPES = (*IMAGE_TYPES, CAMERA_INFO_TYPE, ODOMETRY_TYPE, *TF_TYPES, *POSE_TYPES)
ENCODINGS = ("ros1", "cdr")
# The columns of a message's row. Images have no pose.
SEQUENCE, STAMP, RECORDING_TIME, POSITION, QUATERNION = 0, 1, 2, slice(3, 6), slice(6, 10)
_MAX_COORDINATE_M = 1e8


@dataclass
class Topic:
    name: str
    message_type: str
    encoding: str
    message_count: int = 0
    invalid_count: int = 0
    image_encodings: Counter[str] = field(default_factory=Counter)
    frame_id: str = ""
    calibrations: list[tuple[int, Any]] = field(default_factory=list)  # sequence and CameraInfo
    # Flat rows. Poses are grouped by parent and child frame.
    image_values: array[float] = field(default_factory=lambda: array("d"))
    pose_values: dict[tuple[str, str], array[float]] = field(
        default_factory=lambda: defaultdict(lambda: array("d"))
    )

    def get_image_rows(self) -> np.ndarray:
        """Return (N, 3) rows."""
        return np.asarray(self.image_values).reshape(-1, 3)

    def get_pose_rows(self) -> dict[tuple[str, str], np.ndarray]:
        """Return (N, 10) rows for each parent and child frame."""
        return {key: np.asarray(flat).reshape(-1, 10) for key, flat in self.pose_values.items()}


def scan_bag(files: Sequence[Path]) -> tuple[list[Topic], int]:
    """Return the topics of `files`, and the number of corrupt regions."""
    topics: dict[tuple[str, str], Topic] = {}

    def register_channel(channel: Channel) -> bool:
        name, message_type = key = _get_topic_key(channel)
        topics.setdefault(key, Topic(name, message_type, channel.encoding))
        return message_type in _PARSED_TYPES and channel.encoding in ENCODINGS

    calibration_keys: dict[str, list[Any]] = {}
    corrupt_count = 0
    for serialized in read_messages(files, register_channel):
        if not serialized:
            corrupt_count += 1
            continue
        topic = topics[_get_topic_key(serialized.channel)]
        topic.message_count += 1
        try:
            message = deserialize_message(serialized)
        except UserError:
            topic.invalid_count += 1
            continue
        sequence, time_s = serialized.sequence, serialized.recording_time_ns * 1e-9
        if topic.message_type in IMAGE_TYPES:
            _add_image(topic, message, sequence, time_s)
        elif topic.message_type == CAMERA_INFO_TYPE:
            topic.frame_id, key = message.header.frame_id.strip("/"), _get_calibration_key(message)
            if calibration_keys.get(topic.name) != key:
                calibration_keys[topic.name] = key
                topic.calibrations.append((sequence, message))
        else:
            for pose in message.transforms if topic.message_type in TF_TYPES else [message]:
                _add_pose(topic, pose, sequence, time_s)
    return list(topics.values()), corrupt_count


def read_topic(files: Sequence[Path], topic: Topic) -> Iterator[SerializedMessage]:
    """Yield the messages of `topic` in file order."""

    def is_selected(channel: Channel) -> bool:
        is_match = _get_topic_key(channel) == (topic.name, topic.message_type)
        return is_match and channel.encoding in ENCODINGS

    yield from filter(None, read_messages(files, is_selected))


def deserialize_message(serialized: SerializedMessage) -> Any:
    """Return the message object, or raise UserError if it is corrupt."""
    channel, data = serialized.channel, serialized.data
    message_type = _get_topic_key(channel)[1]
    name = (TF_TYPES[0] if message_type in TF_TYPES else message_type).replace("/", "/msg/")
    store = _load_typestore(channel.encoding)
    try:
        if channel.encoding == "ros1":
            return store.deserialize_ros1(data, name)
        if data[:4] == records.ZSTD_MAGIC:  # rosbag2's per-message compression
            data = records.decompress_data(data, "zstd")
        return store.deserialize_cdr(data, name)
    except Exception as error:  # rosbags propagates the exceptions of its generated parsers
        raise UserError("The message cannot be deserialized.") from error


@functools.cache
def _load_typestore(encoding: str) -> Any:
    """Return the standard types, which are the same in every distribution of one ROS version."""
    from rosbags.typesys import Stores, get_types_from_msg, get_typestore

    store = get_typestore(Stores.ROS1_NOETIC if encoding == "ros1" else Stores.ROS2_FOXY)
    definition = "geometry_msgs/TransformStamped[] transforms"
    store.register(get_types_from_msg(definition, "tf2_msgs/msg/TFMessage"))
    return store


@functools.lru_cache(maxsize=1024)
def _get_topic_key(channel: Channel) -> tuple[str, str]:
    return "/" + channel.topic.strip("/"), channel.message_type.replace("/msg/", "/")


def _get_calibration_key(info: Any) -> list[Any]:
    """Return the comparable fields of a CameraInfo, other than its header."""
    values = (value for name, value in vars(info).items() if name != "header")
    return [value.tobytes() if isinstance(value, np.ndarray) else value for value in values]


def _add_image(topic: Topic, message: Any, sequence: int, time_s: float) -> None:
    if not len(message.data):
        topic.invalid_count += 1
        return
    topic.frame_id = message.header.frame_id.strip("/")
    topic.image_encodings[get_encoding(message)] += 1
    topic.image_values.extend((sequence, get_stamp_s(message), time_s))


def _add_pose(topic: Topic, message: Any, sequence: int, time_s: float) -> None:
    values = _get_pose_values(message)
    is_finite = all(abs(value) < _MAX_COORDINATE_M for value in values)
    if not (is_finite and abs(math.hypot(*values[3:]) - 1) < 0.1):
        topic.invalid_count += 1
        return
    has_header = hasattr(message, "header")
    parent = message.header.frame_id.strip("/") if has_header else ""
    child = getattr(message, "child_frame_id", "").strip("/")
    stamp_s = get_stamp_s(message) if has_header else 0
    topic.pose_values[parent, child].extend((sequence, stamp_s, time_s, *values))


def _get_pose_values(message: Any) -> tuple[float, ...]:
    """Return the position and the quaternion (x, y, z, w) of any supported pose message."""
    if hasattr(message, "theta"):
        half_rad = message.theta / 2 if math.isfinite(message.theta) else math.nan
        return message.x, message.y, 0, 0, 0, math.sin(half_rad), math.cos(half_rad)
    while hasattr(message, "pose"):
        message = message.pose
    if hasattr(message, "transform"):
        point, rotation = message.transform.translation, message.transform.rotation
    else:
        point, rotation = message.position, message.orientation
    return point.x, point.y, point.z, rotation.x, rotation.y, rotation.z, rotation.w
