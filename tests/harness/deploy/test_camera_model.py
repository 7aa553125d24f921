import numpy as np
import pytest
from scipy.optimize import newton
from scipy.spatial.transform import Rotation

from harness.deploy.onboard.camera_model import crop_to_view, read_camera_model
from harness.deploy.onboard.image_decoding import get_intrinsics
from harness.deploy.ros_bridge_client import to_namespace
from scenes.common.errors import UserError
from scenes.robot.profiles import Robot

ROBOT = Robot()
K = [150.0, 0, 163, 0, 148, 117, 0, 0, 1]


def create_info(**fields):
    return to_namespace({"k": K, "width": 320, "height": 240, **fields})


def compute_pattern(x, y):
    """Return the colour of the ray (x, y, 1). A shift of one view pixel is up to 7 levels."""
    return np.stack([np.sin(9 * x), np.sin(11 * y), np.cos(6 * (x + y))], -1) * 100 + 128


def render_image(model="plumb_bob", d=(0,) * 5, rotation=None):
    """Return the 320x240 image of the pattern, by inverting the lens model at each pixel."""
    u, v = np.meshgrid((np.arange(320) - K[2]) / K[0], (np.arange(240) - K[5]) / K[4])
    if model == "equidistant":
        radius = np.maximum(np.hypot(u, v), 1e-9)

        def compute_error(angle):
            return angle + sum(k * angle ** (2 * i + 3) for i, k in enumerate(d)) - radius.ravel()

        scale = np.tan(newton(compute_error, radius.ravel())).reshape(u.shape) / radius
        x, y = u * scale, v * scale
    else:
        (k1, k2, p1, p2, k3, k4, k5, k6), x, y = (*d, 0, 0, 0)[:8], u, v
        for _ in range(30):
            r2 = x * x + y * y
            scale = (1 + k1 * r2 + k2 * r2**2 + k3 * r2**3) / (
                1 + k4 * r2 + k5 * r2**2 + k6 * r2**3
            )
            x, y = (
                (u - 2 * p1 * x * y - p2 * (r2 + 2 * x * x)) / scale,
                (v - 2 * p2 * x * y - p1 * (r2 + 2 * y * y)) / scale,
            )
    rays = np.stack([x, y, np.ones_like(x)], -1) @ (np.eye(3) if rotation is None else rotation).T
    return compute_pattern(rays[..., 0] / rays[..., 2], rays[..., 1] / rays[..., 2]).astype(
        np.uint8
    )


def measure_error(image, info, topic="/image_raw", fit=None):
    """Return the mean difference, in levels, between the view and the ideal view."""
    centres = (np.arange(224) + 0.5) / 112 - 1
    expected = compute_pattern(*np.meshgrid(*(centres * half for half in ROBOT.half_view)))
    return np.abs(crop_to_view(image, read_camera_model(info, topic), ROBOT, fit) - expected).mean()


def test_crop_is_centred_on_principal_point():
    image = np.zeros((400, 640, 3), np.uint8)
    image[210 - 125 : 210 + 125, 300 - 168 : 300 + 168] = 255  # 80 by 64 degrees

    def create_camera_info(focal_px):  # calibrated at twice the size, as ROS 1 spells it
        k = [focal_px, 0, 599.5, 0, focal_px, 419.5]
        return read_camera_model(to_namespace({"K": k, "width": 1280, "height": 800}))

    assert crop_to_view(image, create_camera_info(400), Robot()).min() == 255
    assert crop_to_view(image, create_camera_info(410), Robot()).min() == 0
    with pytest.raises(UserError, match="sees 69 by 47 degrees"):
        crop_to_view(image, create_camera_info(925), Robot())


@pytest.mark.parametrize(
    ("width", "height", "focal_px", "centre"),
    [
        (1280, 720, 645, (640, 360)),
        (1280, 720, 660, (655, 372)),
        (1280, 800, 645, (632, 407)),
        (848, 480, 428, (424, 243)),
        (640, 480, 387, (325, 243)),
        (424, 240, 214, (212, 120)),
    ],
)
def test_d455_modes_are_accepted_and_keep_their_angles(width, height, focal_px, centre):
    (cx, cy), robot = centre, Robot()
    # A bright rectangle that spans half of the policy's view in each direction.
    half_width_px, half_height_px = (round(focal_px * half / 2) for half in robot.half_view)
    image = np.zeros((height, width, 3), np.uint8)
    image[cy - half_height_px : cy + half_height_px, cx - half_width_px : cx + half_width_px] = 255
    k = [focal_px, 0, cx - 0.5, 0, focal_px, cy - 0.5]
    view = crop_to_view(
        image, read_camera_model(to_namespace({"k": k, "width": width, "height": height})), robot
    )
    rows, columns = np.nonzero(view[..., 0] > 127)
    bounds = rows.min(), rows.max() + 1, columns.min(), columns.max() + 1
    assert bounds == pytest.approx((56, 168, 56, 168), abs=1)


@pytest.mark.parametrize(
    ("model", "d"),
    [
        ("plumb_bob", [-0.28, 0.08, 0.01, -0.015, 0.002]),
        ("rational_polynomial", [0.5, 0.1, 0.004, -0.003, 0.01, 0.8, 0.15, 0.03]),
        ("equidistant", [0.08, -0.03, 0.01, -0.002]),
        ("equidistant", [0, 0, 0, 0]),
    ],
)
def test_distorted_image_gives_the_pinhole_view(model, d):
    image = render_image(model, d)
    assert measure_error(image, create_info(distortion_model=model, d=d)) < 1
    assert measure_error(image, create_info()) > 10


def test_rectification_rotation_applies_to_raw_images_only():
    rotation = Rotation.from_rotvec([0.02, -0.04, 0.03]).as_matrix()
    p = np.column_stack([np.reshape(K, (3, 3)), [-20, 0, 0]]).ravel()
    assert measure_error(render_image(rotation=rotation), create_info(r=rotation.ravel())) < 1
    rectified = create_info(k=np.multiply(K, 1.2), p=p, r=rotation.ravel(), d=[-0.3, 0, 0, 0, 0])
    assert measure_error(render_image(), rectified, "/left/image_rect_color") < 2


@pytest.mark.parametrize("binning", [(0, 0), (2, 2), (2, 1)])
def test_roi_and_binning_locate_the_image_in_the_calibration(binning):
    d, (x, y) = [-0.2, 0.05, 0, 0, 0], np.maximum(binning, 1)
    window = render_image(d=d)[16:216, 40:316]
    image = window.reshape(200 // y, y, 276 // x, x, 3).mean((1, 3)).round().astype(np.uint8)
    roi = {"x_offset": 40, "y_offset": 16, "width": 276, "height": 200}
    info = create_info(d=d, roi=roi, binning_x=binning[0], binning_y=binning[1])
    assert measure_error(image, info) < 2
    assert get_intrinsics(info) == pytest.approx((150 / 276, 0.74, 123.5 / 276, 101.5 / 200))


def test_other_aspect_ratio_raises_unless_its_fit_is_given():
    image = render_image()
    for fit, resized in (("crop", image[20:-20]), ("stretch", image.repeat(2, 1))):
        with pytest.raises(UserError, match=r"camera_info describes 320x240.*--image-fit"):
            measure_error(resized, create_info())
        assert measure_error(resized, create_info(), fit=fit) < 2


def test_calibration_without_a_size_takes_that_of_the_image():
    assert measure_error(render_image(), create_info(width=0, height=0)) < 2


@pytest.mark.parametrize("k", [np.zeros(9), np.eye(3).ravel()])
def test_placeholder_matrix_means_uncalibrated(k):
    assert read_camera_model(create_info(k=k)) is None


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"k": [np.nan, *K[1:]]}, "invalid focal length"),
        ({"k": [-150, *K[1:]]}, "invalid focal length"),
        ({"k": [150, 0, 400, *K[3:]]}, "axis outside"),
        ({"k": [100, 0, 20, 0, 100, *K[5:]]}, "on one side"),
        ({"r": np.arange(9)}, "not a rotation"),
        ({"distortion_model": "omni", "d": [0.1]}, "'omni' with 1 coefficients"),
        ({"d": [-0.9, 0, 0, 0, 0]}, "The camera sees"),  # folds back inside the view
    ],
)
def test_invalid_calibration_raises_with_its_cause(fields, message):
    with pytest.raises(UserError, match=message):
        measure_error(np.zeros((240, 320, 3), np.uint8), create_info(**fields))


def test_random_calibration_gives_a_view_or_raises_user_error():
    random, robot, view_count = np.random.default_rng(0), Robot(image_px=16), 0
    for _ in range(200):
        values = np.array([*K, *random.normal(0, 0.1, 8), *np.eye(3).ravel()])
        values[random.integers(26)] = random.choice([0, -1, 1e-9, 1e6, 1e300, np.nan, np.inf])
        model = str(random.choice(["rational_polynomial", "equidistant"]))
        d = values[9 : 13 if model == "equidistant" else 17]
        info = create_info(k=values[:9], d=d, r=values[17:], distortion_model=model)
        try:
            view = crop_to_view(np.full((24, 32, 3), 99, np.uint8), read_camera_model(info), robot)
        except UserError:
            continue
        assert view.shape == (16, 16, 3) and (view == 99).all()
        view_count += 1
    assert 10 < view_count < 190
