import numpy as np
import pytest
from scipy.spatial.transform import RigidTransform, Rotation

from harness.datasets.bag_import.conventions import validate_pose_axes
from scenes.common.errors import UserError
from scenes.robot.profiles import Robot
from tests.support import bags
from tests.support.bags import IDENTITY


def create_frame(sequence, angles_deg, translation=(0, 0, 0)):
    rotation = Rotation.from_euler(sequence, angles_deg, degrees=True)
    return RigidTransform.from_components(translation, rotation)


# Each frame's pose in a forward-left-up frame.
OPTICAL, FRD = create_frame("ZX", [-90, -90]), create_frame("X", 180)
NED, RFU = create_frame("ZX", [90, 180]), create_frame("Z", -90)
TILTED_OPTICAL, OPENGL = create_frame("Y", 25) * OPTICAL, create_frame("ZX", [-90, 90])


def read_drive(tmp_path, frames, world, child, extra=(), turn_rad_s=0.2, drive=None, **options):
    def get_pose(time_s):
        base = bags.compute_pose(time_s, turn_rad_s).as_matrix()
        matrix = np.linalg.solve(world.as_matrix(), base @ child.as_matrix())
        return RigidTransform(matrix, normalize=False)

    records = bags.generate_drive(get_pose=get_pose, frames=frames, **drive or {})
    bag = bags.write_mcap(tmp_path / "drive.mcap", [*extra, *records])
    return bags.read_trajectories(bag, **options)[0]


@pytest.mark.parametrize("turn_rad_s", [0, 0.2])
@pytest.mark.parametrize(
    ("frames", "world", "child"),
    [
        (("odom", "camera_optical_frame"), IDENTITY, OPTICAL),
        (("start_optical", "camera_optical"), OPTICAL, OPTICAL),
        (("start_optical", "base_link"), OPTICAL, IDENTITY),
        (("world", "cam0"), OPTICAL, OPTICAL),
        (("world", "cam0"), TILTED_OPTICAL, TILTED_OPTICAL),
        (("odom", "camera_optical"), IDENTITY, TILTED_OPTICAL),
        (("odom", "camera_optical"), IDENTITY, IDENTITY),
        (("odom_ned", "base_link_frd"), NED, FRD),
        (("odom_ned", "base_link"), NED, FRD),
        (("odom_ned", "base_link"), NED, IDENTITY),
        (("odom", "base_link_frd"), NED, FRD),
        (("odom", "base_link_frd"), IDENTITY, FRD),
        (("odom", "imu"), IDENTITY, FRD),
        (("mocap", "robot"), OPENGL, IDENTITY),
    ],
)
def test_convention_is_detected(tmp_path, frames, world, child, turn_rad_s):
    trajectories = read_drive(tmp_path, frames, world, child, turn_rad_s=turn_rad_s)
    bags.assert_matches_drive(trajectories, turn_rad_s=turn_rad_s)


@pytest.mark.parametrize(
    ("frames", "world", "child", "pose_axes"),
    [
        (("odom", "lidar"), IDENTITY, RFU, "rfu"),
        (("odom", "base_link"), IDENTITY, RFU, "rfu"),
        (("odom", "lidar"), IDENTITY, create_frame("Z", 180), "bru"),
        (("world", "headset"), OPENGL, OPENGL, "rub"),
        (("mocap", "marker"), IDENTITY, create_frame("Z", 35), "travel"),
        (("odom", "base_link"), IDENTITY, FRD, "frd"),
    ],
)
def test_ambiguous_convention_raises_with_the_flag_that_settles_it(
    tmp_path, frames, world, child, pose_axes
):
    with pytest.raises(UserError, match=f"--pose-axes {pose_axes}"):
        read_drive(tmp_path, frames, world, child)
    bags.assert_matches_drive(read_drive(tmp_path, frames, world, child, pose_axes=pose_axes))


def test_left_handed_axes_are_mirrored(tmp_path):
    records = bags.generate_drive(get_pose=lambda time_s: bags.compute_pose(time_s, -0.2))
    bag = bags.write_mcap(tmp_path / "drive.mcap", records)
    bags.assert_matches_drive(bags.read_trajectories(bag, pose_axes="fru")[0])


def test_invalid_pose_axes_raise():
    with pytest.raises(UserError, match="--pose-axes is 'fbu'"):
        validate_pose_axes("fbu")


def test_reversing_base_keeps_its_direction(tmp_path):
    (trajectory,) = read_drive(tmp_path, ("odom", "base_link"), IDENTITY, create_frame("Z", 180))
    assert trajectory.motion()[:-1, 0] == pytest.approx(-0.1, abs=0.002)


def test_static_transforms_move_a_sensor_pose_to_the_base(tmp_path):
    mast, sensor = (
        create_frame("Z", 70, [0.4, 0.1, 0.5]),
        create_frame("XY", [160, 30], [0, 0.2, 0]),
    )
    links = [
        bags.create_static_transform("base_link", "mast", mast),
        bags.create_static_transform("mast", "lidar", sensor),
    ]
    trajectories = read_drive(tmp_path, ("odom", "lidar"), IDENTITY, mast * sensor, links)
    bags.assert_matches_drive(trajectories)


def test_static_transform_to_the_camera_gives_a_sensors_axes(tmp_path):
    link = bags.create_static_transform("imu", "eye_optical", RFU.inv() * OPTICAL)
    bags.assert_matches_drive(read_drive(tmp_path, ("odom", "imu"), IDENTITY, RFU, [link]))


def test_rear_camera_raises_unless_its_topic_is_named(tmp_path):
    link = bags.create_static_transform(
        "base_link", "eye_optical", create_frame("Z", 180) * OPTICAL
    )
    arguments = tmp_path, ("odom", "base_link"), IDENTITY, IDENTITY, [link]
    with pytest.raises(UserError, match=r"faces -?180 degrees.*--image-topic"):
        read_drive(*arguments)
    (trajectory,) = read_drive(*arguments, image_topic="/eye/image")
    assert trajectory.motion()[0] == pytest.approx([-0.1, -0.0025, 0.05], abs=0.002)


@pytest.mark.parametrize("roll_deg", [90, 180, 270])
def test_images_of_a_rolled_camera_are_made_upright(tmp_path, roll_deg):
    upright = np.zeros((16, 16), np.uint8)
    upright[:8] = 200
    # A camera that rolls clockwise, as seen from behind, records an anticlockwise rotation.
    fields = bags.create_image_fields(np.rot90(upright, roll_deg // 90), "mono8")
    mount = create_frame("X", roll_deg) * OPTICAL
    link = bags.create_static_transform("base_link", "eye_optical", mount)
    arguments = tmp_path, ("odom", "base_link"), IDENTITY, IDENTITY
    drive = {"render": lambda _: fields}
    for options in ({"extra": [link]}, {"image_rotation": 360 - roll_deg}):
        (trajectory,) = read_drive(*arguments, drive=drive, **options)
        assert np.abs(trajectory.view(0)[..., 0] - upright.astype(int)).mean() < 10


@pytest.mark.parametrize(
    "pose_type",
    [
        "tf2_msgs/msg/TFMessage",
        "geometry_msgs/msg/PoseStamped",
        "geometry_msgs/msg/PoseWithCovarianceStamped",
        "geometry_msgs/msg/TransformStamped",
        "geometry_msgs/msg/Pose",
        "geometry_msgs/msg/Pose2D",
    ],
)
def test_pose_message_types_are_read(tmp_path, pose_type):
    frames, drive = ("robot1/odom", "robot1/base_link"), {"pose_type": pose_type}
    bags.assert_matches_drive(read_drive(tmp_path, frames, IDENTITY, IDENTITY, drive=drive))


def test_tf_chain_is_composed(tmp_path):
    odom = create_frame("Z", 40, [3, -2, 0])
    links, drive = (
        [bags.create_static_transform("map", "odom", odom)],
        {"pose_type": "tf2_msgs/msg/TFMessage"},
    )
    options = {"drive": drive, "odom_frame": "map", "base_frame": "base_link"}
    bags.assert_matches_drive(
        read_drive(tmp_path, ("odom", "base_link"), odom, IDENTITY, links, **options)
    )


def test_two_publishers_on_one_topic_need_the_base_frame(tmp_path):
    other = bags.generate_drive(get_pose=lambda _: IDENTITY, frames=("odom", "trailer"))
    extra = [record for record in other if record.topic == "/odom"]
    arguments = tmp_path, ("odom", "base_link"), IDENTITY, IDENTITY, extra
    with pytest.raises(UserError, match=r"mixes frames.*--base-frame"):
        read_drive(*arguments)
    bags.assert_matches_drive(read_drive(*arguments, base_frame="base_link"))


def test_images_reveal_ned_poses_with_standard_frame_names(tmp_path):
    phases = np.random.default_rng(0).uniform(0, 7, (3, 1, 1))

    def render_panorama(time_s):
        x, y = np.meshgrid(*(np.linspace(-half, half, 64) for half in Robot().half_view))
        azimuth, drop = np.arctan(x) - bags.TURN_RAD_S * time_s, y / np.hypot(x, 1)
        waves = np.sin(np.reshape([9, 14, 23], (3, 1, 1)) * azimuth + phases * (1 + drop))
        pixels = (128 + 40 * waves.sum(0)).astype(np.uint8)[8:-8]
        return bags.create_image_fields(pixels, "mono8")

    frames = "odom", "base_link"
    options = {"drive": {"render": render_panorama}, "robot": Robot(image_px=64)}
    (expected,) = read_drive(tmp_path, frames, IDENTITY, IDENTITY, **options)
    with pytest.raises(UserError, match=r"images turn opposite.*--pose-axes frd"):
        read_drive(tmp_path, frames, NED, FRD, **options)
    (trajectory,) = read_drive(tmp_path, frames, NED, FRD, pose_axes="frd", **options)
    assert np.allclose(trajectory.motion(), expected.motion())
