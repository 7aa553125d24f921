"""Resamples a camera's images to the policy's pinhole view, as its CameraInfo describes them."""

from __future__ import annotations

import math
import re
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from scenes.common.errors import require
from scenes.robot.images import resize_image
from scenes.robot.profiles import Robot

_RECTIFIED_TOPIC = re.compile("(?<![a-z])(rect|undist)", re.IGNORECASE)
_POLYNOMIAL_MODELS = ("", "plumb_bob", "rational_polynomial", "radtan")
_FISHEYE_MODELS = ("equidistant", "fisheye", "kannala_brandt")
_IDENTITY = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0)
# Of the trained view's width and height. A D455 covers about 0.89 of the height in 16:9 modes.
_MIN_COVERAGE = 0.8
_MIN_SIDE_COVERAGE = 0.5  # of the view on each side of the optical axis
_MIN_FOCAL_RATIO = 0.05  # focal length over image size: a pinhole of 169 degrees
_ASPECT_TOLERANCE = 0.02
_MAX_SOURCE_DENSITY = 1.5  # source pixels per view pixel that bilinear sampling may skip over


class CameraModel(NamedTuple):
    """A CameraInfo for one image topic. Pixels are those of the full calibrated resolution."""

    matrix: tuple[float, ...]  # 3x3: K, or the left block of P for rectified images
    distortion_model: str
    distortion: tuple[float, ...]
    rotation: tuple[float, ...]  # 3x3, from the camera's frame to the rectified frame
    size_px: tuple[int, int]  # width and height, or zeros if unknown
    window_px: tuple[float, float, float, float]  # the ROI's left, top, width and height
    binning: tuple[int, int]

    def get_intrinsics(self) -> tuple[float, float, float, float]:
        """Return fx, fy, cx and cy as fractions of the window's size."""
        fx, _, cx, _, fy, cy = self.matrix[:6]
        left, top, width, height = self.window_px
        return fx / width, fy / height, (cx + 0.5 - left) / width, (cy + 0.5 - top) / height

    def matches_aspect(self, width: int, height: int) -> bool:
        """Return whether an image of this size is the binned window, scaled uniformly."""
        window_width, window_height = np.divide(self.window_px[2:], self.binning)
        error = abs(width * window_height - height * window_width)
        return bool(error <= max(_ASPECT_TOLERANCE * height, 1) * window_width)


class _SamplingGrid(NamedTuple):
    source_size_px: tuple[int, int]
    indices: np.ndarray  # (4, N): the bilinear neighbours of each view pixel
    weights: np.ndarray  # (4, N, 3) uint16, which sum to 256


def read_camera_model(info: Any, image_topic: str = "") -> CameraModel | None:
    """Return the model of the images on `image_topic`, or None if `info` is uncalibrated."""
    k, p, r, d = (  # ROS 1 has capitals
        tuple(map(float, getattr(info, name, getattr(info, name.upper(), ())))) for name in "kprd"
    )
    model = getattr(info, "distortion_model", "").lower()
    if _RECTIFIED_TOPIC.search(image_topic):
        k, model, d, r = p[:3] + p[4:7] + p[8:11] if p and p[0] else k, "", (), ()
    if not k or k[0] == 0 or k == _IDENTITY:
        return None
    size_px, rotation = (info.width, info.height), r if any(r) else _IDENTITY
    return CameraModel(k, model, d, rotation, size_px, _read_window(info), _read_binning(info))


def get_image_sizes(info: Any) -> list[tuple[int, int]]:
    """Return the camera's calibrated width and height, and those after its ROI and binning."""
    (_, _, width, height), (binning_x, binning_y) = _read_window(info), _read_binning(info)
    return [(info.width, info.height), (width // binning_x, height // binning_y)]


def crop_to_view(
    image: np.ndarray, camera: CameraModel | None, robot: Robot, fit: str | None = None
) -> np.ndarray:
    """Return `image` undistorted and cropped to `robot`'s field of view.

    Without a `camera` it is cropped to the view's aspect ratio. Pixels outside the image repeat
    its border, so that every pixel keeps its angle. `fit`, "crop" or "stretch", says how an image
    with another aspect ratio than `camera`'s was produced.
    """
    height, width = image.shape[:2]
    half_width, half_height = robot.half_view
    if camera:
        camera = _fit_window(camera, width, height, fit)
        grid = _create_sampling_grid(camera, width, height, robot)
        if grid:
            return _sample_image(image, grid, robot.image_px)
        fx, fy, cx, cy = camera.get_intrinsics()
    else:
        focal_px = min(width / half_width, height / half_height) / 2
        fx, fy, cx, cy = focal_px / width, focal_px / height, 0.5, 0.5
    left, right = (round(width * (cx + sign * fx * half_width)) for sign in (-1, 1))
    top, bottom = (round(height * (cy + sign * fy * half_height)) for sign in (-1, 1))
    crop = image[max(top, 0) : bottom, max(left, 0) : right]
    require(crop.size, f"A {width}x{height} image is too small to crop. Choose a larger mode.")
    padding = np.maximum([(-top, bottom - height), (-left, right - width), (0, 0)], 0)
    return resize_image(np.pad(crop, padding, mode="edge"), robot.image_px)


def _read_window(info: Any) -> tuple[int, int, int, int]:
    roi = getattr(info, "roi", None)
    if roi and roi.width and roi.height:
        return roi.x_offset, roi.y_offset, roi.width, roi.height
    return 0, 0, info.width, info.height


def _read_binning(info: Any) -> tuple[int, int]:
    return getattr(info, "binning_x", 0) or 1, getattr(info, "binning_y", 0) or 1


def _fit_window(camera: CameraModel, width: int, height: int, fit: str | None) -> CameraModel:
    """Return `camera` with the window that an image of `width` by `height` shows."""
    binned_size_px = width * camera.binning[0], height * camera.binning[1]
    if not all(camera.window_px[2:]):
        return camera._replace(window_px=(0, 0, *binned_size_px))
    if camera.size_px == (width, height) != camera.window_px[2:]:  # the driver applied no ROI
        return camera._replace(window_px=(0, 0, width, height))
    if fit == "stretch" or camera.matches_aspect(width, height):
        return camera
    left, top, window_width, window_height = camera.window_px
    require(
        fit == "crop",
        f"The image is {width}x{height} but camera_info describes {window_width}x{window_height}, "
        "another aspect ratio. Calibrate the camera in this mode or, to import a bag, give "
        "--image-fit crop or --image-fit stretch.",
    )
    scale = min(window_width / binned_size_px[0], window_height / binned_size_px[1])
    crop_width, crop_height = binned_size_px[0] * scale, binned_size_px[1] * scale
    left, top = left + (window_width - crop_width) / 2, top + (window_height - crop_height) / 2
    return camera._replace(window_px=(left, top, crop_width, crop_height))


@lru_cache(maxsize=4)
def _create_sampling_grid(
    camera: CameraModel, width: int, height: int, robot: Robot
) -> _SamplingGrid | None:
    """Validate `camera`, and return its grid, or None if a crop is within half a view pixel."""
    _validate_parameters(camera)
    _validate_coverage(camera, robot)
    half_width, half_height = robot.half_view
    centres = (np.arange(robot.image_px) + 0.5) / robot.image_px * 2 - 1
    x, y = (axis.ravel() for axis in np.meshgrid(centres * half_width, centres * half_height))
    u, v = _project_rays(camera, x, y)
    fx, fy, cx, cy = camera.get_intrinsics()
    pitch_u, pitch_v = 2 * fx * half_width / robot.image_px, 2 * fy * half_height / robot.image_px
    if np.hypot((u - fx * x - cx) / pitch_u, (v - fy * y - cy) / pitch_v).max() < 0.5:
        return None
    width = max(min(width, round(_MAX_SOURCE_DENSITY / pitch_u)), 2)
    height = max(min(height, round(_MAX_SOURCE_DENSITY / pitch_v)), 2)
    column = np.clip(u * width - 0.5, 0, width - 1.001)
    row = np.clip(v * height - 0.5, 0, height - 1.001)
    right, down = np.round(column % 1 * 16), np.round(row % 1 * 16)
    left, up = 16 - right, 16 - down
    weights = np.stack([left * up, right * up, left * down, right * down]).astype(np.uint16)
    offsets = np.array([[0], [1], [width], [width + 1]])
    indices = row.astype(int) * width + column.astype(int) + offsets
    return _SamplingGrid((width, height), indices, weights[..., None].repeat(3, 2))


def _sample_image(image: np.ndarray, grid: _SamplingGrid, size_px: int) -> np.ndarray:
    source = Image.fromarray(image).resize(grid.source_size_px, Image.Resampling.BILINEAR)
    neighbours = np.asarray(source).reshape(-1, 3).take(grid.indices, 0)
    total = (neighbours * grid.weights).sum(0, dtype=np.uint16)
    return ((total + 128) >> 8).astype(np.uint8).reshape(size_px, size_px, 3)


def _validate_parameters(camera: CameraModel) -> None:
    values = np.array([*camera.matrix, *camera.distortion, *camera.rotation])
    fx, fy, cx, cy = camera.get_intrinsics()
    require(
        (np.abs(values) < 1e9).all() and min(fx, fy) >= _MIN_FOCAL_RATIO,
        f"camera_info has an invalid focal length or coefficient: K is {camera.matrix} and D is "
        f"{camera.distortion}. Calibrate the camera again.",
    )
    require(
        0 < cx < 1 and 0 < cy < 1,
        "camera_info puts the camera's axis outside the image. Calibrate it again.",
    )
    rotation = np.reshape(camera.rotation, (3, 3))
    require(
        np.allclose(rotation @ rotation.T, np.eye(3), atol=0.01) and np.trace(rotation) > 2,
        f"camera_info's R, {camera.rotation}, is not a rotation of under 60 degrees. Calibrate "
        "the camera again.",
    )
    coefficient_count = 4 if camera.distortion_model in _FISHEYE_MODELS else 0
    coefficient_count += 8 * (camera.distortion_model in _POLYNOMIAL_MODELS)
    require(
        not any(camera.distortion[coefficient_count:]),
        f"The distortion model '{camera.distortion_model}' with {len(camera.distortion)} "
        "coefficients is unsupported. Calibrate with plumb_bob, rational_polynomial or "
        "equidistant, or use the rectified images, on a topic with 'rect' in its name.",
    )


def _validate_coverage(camera: CameraModel, robot: Robot) -> None:
    """Raise unless the image covers enough of `robot`'s view, in total and on each side."""
    tangents = np.tan(np.radians(np.arange(0, 89, 0.05)))
    extents = []  # the tangent of the widest visible angle: left, right, up and down
    for x, y in ((-1, 0), (1, 0), (0, -1), (0, 1)):
        position = _project_rays(camera, x * tangents, y * tangents)[abs(y)]
        is_visible = (np.abs(position[1:] - 0.5) <= 0.5) & (np.diff(position) * (x + y) > 1e-9)
        extents.append(tangents[np.argmin(np.append(is_visible, False))])
    sides = np.reshape(extents, (2, 2))
    coverage = sides / np.array(robot.half_view)[:, None]
    hfov_deg, vfov_deg = np.degrees(np.arctan(sides)).sum(1)
    require(
        coverage.mean(1).min() >= _MIN_COVERAGE,
        f"The camera sees {hfov_deg:.0f} by {vfov_deg:.0f} degrees, less than the policy's "
        f"{robot.hfov_deg:.0f} by {robot.vfov_deg:.0f}. Choose a wider mode, or give --robot "
        "a file with the camera's hfov_deg and vfov_deg.",
    )
    require(
        coverage.min() >= _MIN_SIDE_COVERAGE,
        f"The image covers {coverage.min():.0%} of the policy's view on one side of the camera's "
        "axis. Centre the region of interest, or calibrate the camera again.",
    )


def _project_rays(
    camera: CameraModel, x: np.ndarray, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return where the rectified frame's rays (x, y, 1) appear, as fractions of the image size."""
    x, y, z = np.reshape(camera.rotation, (3, 3)).T @ np.stack([x, y, np.ones_like(x)])
    x, y = x / np.maximum(z, 1e-3), y / np.maximum(z, 1e-3)
    # A polynomial folds back beyond its calibrated range, so rays are clamped at its maximum.
    radii = np.tan(np.linspace(0, math.radians(89.9), 2000))
    is_increasing = np.diff(radii * _compute_radial_scale(camera, radii)) > 0
    max_radius = radii[np.argmin(np.append(is_increasing, False))]
    clamp = np.minimum(max_radius / np.maximum(np.hypot(x, y), 1e-9), 1)
    x, y = x * clamp, y * clamp
    radius = np.hypot(x, y)
    scale = _compute_radial_scale(camera, radius)
    is_polynomial = camera.distortion_model in _POLYNOMIAL_MODELS
    p1, p2 = (*camera.distortion, 0, 0, 0, 0)[2:4] if is_polynomial else (0, 0)
    distorted_x = x * scale + 2 * p1 * x * y + p2 * (radius**2 + 2 * x**2)
    distorted_y = y * scale + 2 * p2 * x * y + p1 * (radius**2 + 2 * y**2)
    fx, fy, cx, cy = camera.get_intrinsics()
    skew = camera.matrix[1] / camera.window_px[2]
    return fx * distorted_x + skew * distorted_y + cx, fy * distorted_y + cy


def _compute_radial_scale(camera: CameraModel, radius: np.ndarray) -> np.ndarray:
    """Return the distorted radius over the pinhole `radius`, by OpenCV's definitions."""
    d = (*camera.distortion, *[0.0] * 8)
    if camera.distortion_model in _FISHEYE_MODELS:
        radius = np.maximum(radius, 1e-9)
        angle_rad = np.arctan(radius)
        return angle_rad / radius * np.polyval([d[3], d[2], d[1], d[0], 1], angle_rad**2)
    numerator = np.polyval([d[4], d[1], d[0], 1], radius**2)
    return numerator / np.polyval([d[7], d[6], d[5], 1], radius**2)
