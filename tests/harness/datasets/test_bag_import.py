import shutil

import numpy as np
import pytest
from PIL import Image

from harness import import_bags
from harness.datasets.bag_import.tracks import find_tracks
from harness.deploy.onboard import bus as topics
from policies.datasets import open_dataset
from policies.datasets.trajectory import to_odometry
from scenes.common.errors import UserError
from scenes.robot.images import encode_jpeg
from scenes.robot.profiles import Robot
from tests.support import bags
from tests.support.bags import EPOCH_S, Record


def compute_pose(time_s):
    """Return the pose: 2 s forward, 2 s rotating through pi, 2 s paused, a jump, 2 s forward."""
    yaw = 2.5 + 0.5 * np.clip(time_s - 2, 0, 2)
    return 0.5 * min(time_s, 2) + (time_s >= 6) * (5 + 0.5 * (time_s - 6)), 0.0, yaw


def generate_messages(compressed, tf, cameras, camera_clock_s):
    for tick in range(400):
        time_s = tick / 50
        header, pose = (
            topics.create_header(EPOCH_S + time_s, "/odom"),
            topics.create_pose(compute_pose(time_s)),
        )
        if tf:
            transform = {"translation": pose["position"], "rotation": pose["orientation"]}
            links = [{"header": header, "child_frame_id": "base", "transform": transform}, {}]
            yield time_s, "/tf", "tf2_msgs/msg/TFMessage", {"transforms": links}
        else:
            yield (
                time_s,
                "/odom",
                "nav_msgs/msg/Odometry",
                {"header": header, "pose": {"pose": pose}},
            )
        if tick % 2:
            continue
        # Red encodes the capture time, and the margins lie outside the robot's view.
        capture_s = time_s + 0.01
        image = np.zeros((24, 48, 3), np.uint8)
        image[..., 0], image[:, :2, 2] = 30 * capture_s, 255
        fields = {"header": topics.create_header(EPOCH_S + capture_s + camera_clock_s, "camera")}
        for camera in cameras:
            if compressed:
                fields.update(format="jpeg", data=list(encode_jpeg(image)))
            else:
                fields.update(height=24, width=48, step=144, encoding="bgr8")
                fields.update(data=image[..., ::-1].ravel())
            message_type = "sensor_msgs/msg/" + "Compressed" * compressed + "Image"
            yield capture_s + 0.3 * (not camera_clock_s), camera, message_type, fields


def write_bag(path, compressed=False, tf=False, cameras=("/eye/image",), camera_clock_s=0):
    messages = generate_messages(compressed, tf, cameras, camera_clock_s)
    records = [Record(EPOCH_S + time_s, *rest) for time_s, *rest in messages]
    return bags.write_bag(path, sorted(records, key=lambda record: record.time_s))


def import_and_read(out, *paths, **flags):
    import_bags.main(import_bags.Flags(bags=paths, out=out, **flags))
    dataset = open_dataset(out)
    assert dataset.step_s == 0.25
    return list(dataset.stream([]))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("one.bag", {}),
        ("one.bag", {"compressed": True, "tf": True}),
        ("sqlite", {"compressed": True}),
        ("sqlite", {"camera_clock_s": -EPOCH_S + 50}),
        ("mcap", {"tf": True}),
    ],
)
def test_imported_poses_are_interpolated_to_image_timestamps(tmp_path, name, options):
    bag = write_bag(tmp_path / name, **options)
    if name == "mcap":
        bag = shutil.move(next(bag.glob("*.mcap")), tmp_path / "bare.mcap")
    first, second = import_and_read(tmp_path / "data", bag)
    assert (len(first), len(second)) == pytest.approx((17, 8), abs=1)
    motion = first.motion()
    assert ((motion[:, 2] > 0.1) & (np.hypot(*motion[:, :2].T) < 1e-6)).sum() >= 7
    for trajectory in (first, second):
        for frame, (x, _, yaw) in enumerate(to_odometry(trajectory.poses)):
            red, _, blue = trajectory.view(frame).mean((0, 1))
            expected = compute_pose(red / 30 + 0.02)
            assert abs(x - expected[0]) < 0.04 and np.cos(yaw - expected[2]) > 0.999 and blue < 8


def test_ambiguous_image_topic_raises_and_output_directory_stays_usable(tmp_path):
    bag = write_bag(tmp_path / "two", cameras=("/left/image", "/right/image", "/depth/image"))
    with pytest.raises(UserError, match="--image-topic: /depth/image /left/image /right/image"):
        import_and_read(tmp_path / "data", bag)
    assert len(import_and_read(tmp_path / "data", bag, image_topic="left/image")) == 2


def test_corrupt_bag_is_reported_and_other_bags_are_imported(tmp_path, capsys):
    (tmp_path / "bags").mkdir()
    valid_bag = write_bag(tmp_path / "bags" / "whole.bag")
    valid_bag.with_name("cut.bag").write_bytes(valid_bag.read_bytes()[:3000])
    for _ in range(2):
        assert len(import_and_read(tmp_path / "data", tmp_path / "bags")) == 2
        assert "cut.bag: it cannot be read" in capsys.readouterr().out


def test_gaps_in_either_stream_split_a_trajectory():
    times_s = np.arange(0, 12, 0.05)
    poses = np.column_stack([0.5 * times_s, 0 * times_s, 0 * times_s])
    has_pose = (times_s <= 3) | (times_s >= 4.5)
    images_s = times_s[(times_s < 8) | (times_s > 9)]
    tracks = find_tracks(images_s, times_s[has_pose], poses[has_pose], 0.25, 3)
    assert len(tracks) == 3
    for track in tracks:
        assert np.allclose(track.poses[..., 0], 0.5 * images_s[track.images])
        assert np.allclose(np.diff(images_s[track.images[:, 0]]), 0.25, atol=0.11)


@pytest.mark.parametrize(("wait_s", "lengths"), [(1, [25]), (3, [13, 12])])
def test_pause_is_omitted_and_long_pause_splits_trajectory(wait_s, lengths):
    times_s = np.arange(0, 10, 0.25)
    forward_m = np.interp(times_s, [0, 3, 3 + wait_s, 6 + wait_s], [0, 1, 1, 2])
    poses = np.column_stack([forward_m, 0 * times_s, 0 * times_s])
    assert [len(track.images) for track in find_tracks(times_s, times_s, poses, 0.25, 3)] == lengths


def read_drive(tmp_path, records, **options):
    return bags.read_trajectories(bags.write_mcap(tmp_path / "drive.mcap", records), **options)


def render_jpeg(time_s):
    pixels = np.full((6, 8, 3), round(bags.LEVELS_PER_S * time_s), np.uint8)
    return {"format": "jpeg", "data": list(encode_jpeg(pixels))}


@pytest.mark.parametrize("data", [[], [0xFF, 0xD8, 0xFF], None])
def test_invalid_image_is_counted_and_replaced_by_its_neighbour(tmp_path, capsys, data):
    records = bags.generate_drive(render=render_jpeg)
    index = [i for i, record in enumerate(records) if record.topic == "/eye/image"][36]
    fields = b"\0\1\0\0" if data is None else records[index].fields | {"data": data}
    records[index] = records[index]._replace(fields=fields)
    bag = bags.write_mcap(tmp_path / "drive.mcap", records)
    for _ in range(2):  # a resumed import repeats the log
        bags.assert_matches_drive(import_and_read(tmp_path / "data", bag), 25)
        assert "Skipped 1 x " in capsys.readouterr().out


@pytest.mark.parametrize(
    "pose",
    [
        {"position": {"x": np.nan}, "orientation": {"w": 1}},
        {"position": {"x": 1}},
        {"position": {"x": 40}, "orientation": {"w": 1}},
    ],
)
def test_invalid_pose_is_counted_and_interpolated_over(tmp_path, pose):
    records = bags.generate_drive()
    [record for record in records if record.topic == "/odom"][60].fields["pose"] = {"pose": pose}
    trajectories, log = read_drive(tmp_path, records)
    bags.assert_matches_drive(trajectories, 25)
    assert "Skipped 1 x " in log


def test_unrelated_topics_change_nothing(tmp_path):
    records = bags.generate_drive()
    expected_log = read_drive(tmp_path, records)[1]
    depth = bags.create_image_fields(np.ones((6, 8), np.uint16), "16UC1")
    calibration = {"header": {"frame_id": "other"}, "k": [900, 0, 4, 0, 900, 3, 0, 0, 1]}
    records += [
        Record(EPOCH_S, "/lamp/_service_event", "lamp_msgs/srv/Switch_Event", b"junk"),
        Record(EPOCH_S, "/schemaless", "", b"{}"),
        Record(EPOCH_S, "/broken/odom", "nav_msgs/msg/Odometry", b"junk"),
        Record(EPOCH_S, "/snapshot", "sensor_msgs/msg/Image", bags.render_time(0)),
        Record(EPOCH_S, "/other/camera_info", "sensor_msgs/msg/CameraInfo", calibration),
        *[Record(EPOCH_S, "/range/image", "sensor_msgs/msg/Image", depth)] * 9,
    ]
    trajectories, log = read_drive(tmp_path, records)
    bags.assert_matches_drive(trajectories)
    assert log == expected_log


@pytest.mark.parametrize(
    ("message_type", "fields", "message"),
    [
        ("sensor_msgs/msg/CompressedImage", {"format": "h264", "data": [1]}, "video codec"),
        ("ffmpeg_image_transport_msgs/msg/FFMPEGPacket", b"packet", "video codec"),
        ("sensor_msgs/msg/Image", {"encoding": "32FC1", "data": [1]}, "is depth"),
        ("foxglove.RawImage", b"", r"no valid sensor_msgs/Image.*/video \(foxglove.RawImage"),
    ],
)
def test_bag_without_colour_images_names_what_it_has(tmp_path, message_type, fields, message):
    records = [record for record in bags.generate_drive(1) if record.topic == "/odom"]
    with pytest.raises(UserError, match=message):
        read_drive(tmp_path, [*records, Record(EPOCH_S, "/video", message_type, fields)])


def test_12_bit_images_raise_until_their_bit_depth_is_given(tmp_path):
    def render_12_bits(time_s):
        level = round(bags.LEVELS_PER_S * time_s) * 16
        return bags.create_image_fields(np.full((6, 8), level, np.uint16), "mono16")

    bag = bags.write_mcap(tmp_path / "drive.mcap", bags.generate_drive(render=render_12_bits))
    with pytest.raises(UserError, match="--bit-depth, probably 12"):
        import_and_read(tmp_path / "data", bag)
    assert not list((tmp_path / "data").glob("drive*"))
    bags.assert_matches_drive(import_and_read(tmp_path / "data", bag, bit_depth=12))


@pytest.mark.parametrize("info_topic", ["/eye/camera_info", "/calibration"])
def test_each_image_uses_the_latest_calibration(tmp_path, info_topic):
    pixels = np.zeros((60, 80), np.uint8)
    pixels[:, 30:50] = 200
    records = bags.generate_drive(render=lambda _: bags.create_image_fields(pixels, "mono8"))
    for index, focal_px, model in ((100, 20, "equidistant"), (0, 40, "plumb_bob")):
        fields = {"header": {"frame_id": "eye_optical"}, "width": 80, "height": 60}
        fields |= {"k": [focal_px, 0, 39.5, 0, focal_px, 29.5, 0, 0, 1], "distortion_model": model}
        records.insert(index, Record(EPOCH_S, info_topic, "sensor_msgs/msg/CameraInfo", fields))
    (trajectory,), _ = read_drive(tmp_path, records, robot=Robot(image_px=64))
    expected = np.array([0.25, np.tan(0.5)]) / Robot().half_view[0] * 200
    assert [trajectory.view(frame)[32].mean() for frame in (0, -1)] == pytest.approx(
        expected, abs=4
    )


def test_16_bit_frames_of_a_gnm_directory_keep_their_level(tmp_path):
    import_and_read(tmp_path / "data", bags.write_mcap(tmp_path / "a.mcap", bags.generate_drive(2)))
    for path in (tmp_path / "data").glob("*/*.jpg"):
        Image.fromarray(np.full((6, 8), 0x8000, np.uint16)).save(path.with_suffix(".png"))
        path.unlink()
    assert (next(iter(open_dataset(tmp_path / "data").stream([]))).view(0) == 128).all()
