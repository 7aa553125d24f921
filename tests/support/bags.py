"""Generate recordings of a known drive, and write them in each bag format."""

import functools
import struct
import zlib
from compression import zstd
from typing import NamedTuple

import numpy as np
import pytest
from scipy.spatial.transform import RigidTransform, Rotation

from harness.datasets.bag_import.import_log import ImportLog
from harness.datasets.bag_import.options import BagOptions
from harness.datasets.bag_import.reader import read_bag
from harness.deploy.onboard.bus import create_header
from policies.datasets.trajectory import to_odometry
from scenes.robot.profiles import Robot

pytest.importorskip("rosbags")

from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

EPOCH_S = 1_700_000_000
SPEED_M_S, TURN_RAD_S = 0.4, 0.2
LEVELS_PER_S = 20  # an image's grey level encodes its capture time
IDENTITY = RigidTransform.identity()


class Record(NamedTuple):
    time_s: float
    topic: str
    message_type: str
    fields: dict | bytes  # bytes are written without serialization


@functools.cache
def compute_pose(time_s, turn_rad_s=TURN_RAD_S):
    """Return the base's pose on a left arc, in REP 103's axes."""
    yaw = turn_rad_s * time_s
    chord_m = SPEED_M_S * time_s * np.sinc(yaw / 2 / np.pi)
    position = [chord_m * np.cos(yaw / 2), chord_m * np.sin(yaw / 2), 0]
    return RigidTransform.from_components(position, Rotation.from_rotvec([0, 0, yaw]))


def create_pose_fields(pose, stamp_s, parent, child):
    """Return fields that suit every stamped pose message type."""
    matrix = pose.as_matrix()
    point = dict(zip("xyz", matrix[:3, 3].tolist(), strict=True))
    rotation = Rotation.from_matrix(matrix[:3, :3], assume_valid=True)
    quaternion = dict(zip("xyzw", rotation.as_quat().tolist(), strict=True))
    fields = {"position": point, "orientation": quaternion}
    fields |= {"x": point["x"], "y": point["y"], "theta": np.arctan2(matrix[1, 0], matrix[0, 0])}
    return fields | {
        "header": create_header(stamp_s, parent),
        "child_frame_id": child,
        "pose": {**fields, "pose": fields},
        "transform": {"translation": point, "rotation": quaternion},
    }


def create_static_transform(parent, child, pose):
    fields = {"transforms": [create_pose_fields(pose, 0, parent, child)]}
    return Record(EPOCH_S, "/tf_static", "tf2_msgs/msg/TFMessage", fields)


def create_image_fields(pixels, encoding):
    shape = {"height": len(pixels), "width": pixels.shape[1], "step": pixels[0].nbytes}
    return {**shape, "encoding": encoding, "data": np.frombuffer(pixels.tobytes(), np.uint8)}


def render_time(time_s):
    return create_image_fields(np.full((6, 8), round(LEVELS_PER_S * time_s), np.uint8), "mono8")


def generate_drive(
    duration_s=6,
    *,
    get_pose=compute_pose,
    frames=("odom", "base_link"),
    pose_type="nav_msgs/msg/Odometry",
    render=render_time,
    image_stamp=lambda time_s: EPOCH_S + time_s,
    pose_stamp=lambda time_s: EPOCH_S + time_s,
    recording_time=lambda time_s: EPOCH_S + time_s,
    image_latency_s=0.0,
):
    """Return 20 Hz poses and 12 Hz images in arrival order. Clocks are functions of true time."""
    records = []
    for time_s in np.arange(round(duration_s * 20) + 1) / 20:
        fields = create_pose_fields(get_pose(time_s), pose_stamp(time_s), *frames)
        topic = "/tf" if "TFMessage" in pose_type else "/odom"
        records.append(Record(time_s, topic, pose_type, fields | {"transforms": [fields]}))
    for time_s in np.arange(round(duration_s * 12) + 1) / 12:
        fields = render(time_s) | {"header": create_header(image_stamp(time_s), "eye_optical")}
        message_type = "sensor_msgs/msg/" + "Compressed" * ("format" in fields) + "Image"
        records.append(Record(time_s + image_latency_s, "/eye/image", message_type, fields))
    records.sort(key=lambda record: record.time_s)
    return [record._replace(time_s=recording_time(record.time_s)) for record in records]


@functools.cache
def load_typestore(is_ros1):
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_FOXY)
    text = "geometry_msgs/TransformStamped[] transforms"
    store.register(get_types_from_msg(text, "tf2_msgs/msg/TFMessage"))
    return store


def build_message(store, message_type, fields):
    """Return a rosbags message with zeros for the values missing from `fields`."""
    values = {}
    for name, (node, detail) in store.fielddefs[message_type][1]:
        value = fields.get(name, fields.get(name.lower()))
        if node.name == "NAME":
            values[name] = build_message(store, detail, value or {})
        elif node.name == "BASE":
            values[name] = value or ("" if detail[0] == "string" else 0)
        elif detail[0][0].name == "NAME":
            values[name] = [build_message(store, detail[0][1], item) for item in value]
        else:
            values[name] = np.array([0] * detail[1] if value is None else value, detail[0][1][0])
    return store.types[message_type](**values)


def serialize_record(record, is_ros1):
    if isinstance(record.fields, bytes):
        return record.fields
    store = load_typestore(is_ros1)
    serialize = store.serialize_ros1 if is_ros1 else store.serialize_cdr
    message = build_message(store, record.message_type, record.fields)
    return bytes(serialize(message, record.message_type))


def write_bag(path, records, compression=None, chunk_bytes=2**20):
    """Write a ROS 1 bag, or a ROS 2 directory with MCAP if its name has "mcap". Return `path`."""
    is_ros1 = path.suffix == ".bag"
    if is_ros1:
        writer = rosbag1.Writer(path)
        writer.chunk_threshold = chunk_bytes
        if compression:
            writer.set_compression(writer.CompressionFormat[compression])
    else:
        plugin = rosbag2.StoragePlugin["MCAP" if "mcap" in path.name else "SQLITE3"]
        writer = rosbag2.Writer(path, version=8, storage_plugin=plugin)
        if compression:
            mode = rosbag2.CompressionMode[compression]
            writer.set_compression(mode, rosbag2.CompressionFormat.ZSTD)
    connections = {}
    with writer:
        for record in records:
            if record.topic not in connections:
                connections[record.topic] = writer.add_connection(
                    record.topic, record.message_type, typestore=load_typestore(is_ros1)
                )
            data = serialize_record(record, is_ros1)
            writer.write(connections[record.topic], round(record.time_s * 1e9), data)
    return path


def write_mcap(path, records, encoding="cdr", codec=None, chunk_size=20):
    """Write an MCAP file without a summary or schema data, in chunks unless `codec` is None."""
    import lz4.frame

    def pack_record(opcode, *parts):
        body = b"".join(
            struct.pack("<I", len(part)) + part.encode() if isinstance(part, str) else part
            for part in parts
        )
        return struct.pack("<BQ", opcode, len(body)) + body

    channels, blocks = {}, []
    for record in records:
        block = b""
        if record.topic not in channels:
            key = channels[record.topic] = struct.pack("<H", len(channels) + 1)
            name = record.message_type.replace("/msg/", "/" if encoding == "ros1" else "/msg/")
            block = pack_record(3, key, name, "", "")
            block += pack_record(4, key, key, record.topic, encoding, "")
        times = struct.pack("<IQQ", 0, *[round(record.time_s * 1e9)] * 2)
        data = serialize_record(record, encoding == "ros1")
        blocks.append(block + pack_record(5, channels[record.topic], times, data))
    if codec is not None:
        compress = {"": bytes, "zstd": zstd.compress, "lz4": lz4.frame.compress}[codec]
        contents = [b"".join(blocks[i : i + chunk_size]) for i in range(0, len(blocks), chunk_size)]
        blocks = []
        for content in contents:
            header = struct.pack("<QQQI", 0, 0, len(content), zlib.crc32(content))
            stored = compress(content)
            blocks.append(pack_record(6, header, codec, struct.pack("<Q", len(stored)), stored))
    magic, profile = b"\x89MCAP0\r\n", "ros1" if encoding == "ros1" else "ros2"
    footer = pack_record(15, bytes(4)) + pack_record(2, bytes(20))
    path.write_bytes(magic + pack_record(1, profile, "") + b"".join(blocks) + footer + magic)
    return path


def read_trajectories(path, robot=None, **options):
    """Return the trajectories of the bag at `path`, and the text of its log."""
    log = ImportLog()
    trajectories = list(
        read_bag(path, "bag", BagOptions(**options), robot or Robot(image_px=16), log)
    )
    return trajectories, "\n".join(log.format_lines())


def assert_matches_drive(trajectories, min_frame_count=23, count=1, turn_rad_s=TURN_RAD_S):
    """Assert that the motion is the drive's, and that each image has its capture time's pose."""
    assert len(trajectories) == count and sum(map(len, trajectories)) >= min_frame_count
    for trajectory in trajectories:
        forward_m, left_m, turn_rad = np.median(trajectory.motion()[:-1], 0)
        expected = SPEED_M_S / 4, SPEED_M_S * turn_rad_s / 32, turn_rad_s / 4
        assert (forward_m, left_m, turn_rad) == pytest.approx(expected, abs=0.002)
        times_s = [trajectory.view(frame).mean() / LEVELS_PER_S for frame in range(len(trajectory))]
        assert np.allclose(np.diff(times_s), 0.25, atol=0.22)
        expected_m = [np.linalg.norm(compute_pose(t, turn_rad_s).translation) for t in times_s]
        distances_m = np.linalg.norm(to_odometry(trajectory.poses)[:, :2], axis=1)
        assert np.allclose(distances_m, expected_m, atol=0.03)
