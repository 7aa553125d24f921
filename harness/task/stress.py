"""Perturbations of sensors, actuators and scenes that are applied one at a time."""

import contextlib
import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy
from PIL import Image, ImageFilter

from harness.task.episodes import Episode, derive_seed
from harness.task.routes import SPACING_RANGE_M, TaskName, find_offset_start
from scenes.common.errors import UserError, require
from scenes.obstacles.furniture import MAX_FURNITURE_COUNT, place_moved_furniture
from scenes.obstacles.obstacle_set import ObstacleSet
from scenes.obstacles.people import MAX_PERSON_COUNT, Crowd
from scenes.robot.profiles import TICK_S, TICKS_PER_STEP, Robot
from scenes.scene import Scene
from scenes.simulators.base import CameraPose, Simulator

# A phone camera held by a standing person and pitched downwards.
_PHONE_HEIGHT_M, _PHONE_TILT_DEG, _PHONE_HFOV_DEG = 1.4, -15.0, 65.0
_GAMMA = 2.2
_COLOUR_CAST = (0.8, 1.0, 1.3)  # stops per stop of each channel: dimmer light is warmer


@dataclass(frozen=True)
class StressCondition:
    label: str
    unit: str
    default_severities: tuple[float, ...]
    severity_range: tuple[float, float]
    robot_field: str | None = None  # holds the nominal severity, which is otherwise 0
    task: TaskName | None = None  # the only task to which it applies

    def get_nominal_severity(self, robot: Robot, subgoal_spacing_m: float | None = None) -> float:
        if self is CONDITIONS["subgoal_spacing"]:
            return subgoal_spacing_m or 0.0
        return float(getattr(robot, self.robot_field)) if self.robot_field else 0.0

    def to_record(self, robot: Robot, subgoal_spacing_m: float | None = None) -> dict[str, Any]:
        nominal = self.get_nominal_severity(robot, subgoal_spacing_m)
        return {"label": self.label, "unit": self.unit, "nominal": nominal}


CONDITIONS = {
    "over_rotation": StressCondition("Over-rotation", "%", (25, 50, 100), (-90, 500)),
    "wheel_slip": StressCondition("Wheel slip", "%", (10, 25, 50), (0, 50)),
    "latency": StressCondition("Latency", "s", (0.2, 0.5, 1), (0, 30)),
    "odometry_drift": StressCondition("Odometry drift", "°/m", (5, 15, 45), (0, 180)),
    "camera_height": StressCondition(
        "Camera height", "m", (0.3, 1, 1.4), (0.01, 3), "camera_height_m"
    ),
    "field_of_view": StressCondition("Field of view", "°", (60, 100, 120), (10, 150), "hfov_deg"),
    "blur": StressCondition("Blur", "px", (2, 4, 8), (0, 100)),
    "exposure": StressCondition("Exposure", "stops", (-4, -2, 2), (-10, 10)),
    "people": StressCondition("People", "per episode", (2, 5, 10), (0, MAX_PERSON_COUNT)),
    "moved_furniture": StressCondition(
        "Moved furniture", "pieces", (1, 2, 4), (0, MAX_FURNITURE_COUNT)
    ),
    "goal_camera": StressCondition(
        "Goal photo from a phone", "%", (25, 50, 100), (0, 100), task="goal"
    ),
    "subgoal_spacing": StressCondition(
        "Subgoal spacing", "m", (1, 2, 4), SPACING_RANGE_M, task="route"
    ),
    "start_offset": StressCondition(
        "Start beside the route", "m", (0.5, 1, 2), (0, 2.5), task="route"
    ),
    "route_light": StressCondition(
        "Route recorded in other light", "stops", (-4, -2, 2), (-10, 10), task="route"
    ),
    "route_camera": StressCondition(
        "Route recorded by a phone", "%", (25, 50, 100), (0, 100), task="route"
    ),
}
_OBSTACLE_FACTORIES = {"people": Crowd, "moved_furniture": place_moved_furniture}


@dataclass(frozen=True)
class Stress:
    key: str | None = None
    severity: float | None = None

    def _get_severity(self, key: str, nominal: float = 0.0) -> float:
        return self.severity if self.key == key and self.severity is not None else nominal

    @property
    def latency_s(self) -> float:
        return self._get_severity("latency")

    def create_wheel_model(self, robot: Robot, seed: int) -> WheelErrorModel | None:
        turn, slip = (self._get_severity(key) / 100 for key in ("over_rotation", "wheel_slip"))
        errors = turn, slip, math.radians(self._get_severity("odometry_drift"))
        return WheelErrorModel(*errors, 2 * robot.radius_m, seed) if any(errors) else None

    def create_obstacles(self, scene: Scene, episode: Episode, seed: int) -> ObstacleSet | None:
        """Return the people or furniture of `episode` in a job with `seed`, if there are any."""
        if self.key not in _OBSTACLE_FACTORIES or not self.severity:
            return None
        corners = scene.navmesh.find_path(episode.start, episode.goal)
        path = np.vstack([episode.start[:3], corners, episode.goal[:3]])
        if episode.route:
            path = episode.route.points
        seed = derive_seed(seed, episode.episode_id, "obstacles")
        return _OBSTACLE_FACTORIES[self.key](scene, path, int(self.severity), seed)

    def render_views(
        self, simulator: Simulator, poses: np.ndarray, figures: np.ndarray | None = None
    ) -> np.ndarray:
        views = self._render_poses(simulator, poses, figures)
        if sigma_px := self._get_severity("blur"):
            for view in views:
                view[:] = Image.fromarray(view).filter(ImageFilter.GaussianBlur(sigma_px))
        if stops := self._get_severity("exposure"):
            views = _build_exposure_table(stops)[views]
        return views

    def render_goal_image(
        self, simulator: Simulator, episode: Episode, obstacles: ObstacleSet | None = None
    ) -> np.ndarray:
        """Return the goal image, which is captured beforehand: blur and exposure do not apply."""
        if fraction := self._get_severity("goal_camera") / 100:
            camera = episode.goal_photo or _get_camera(simulator.robot, episode.goal)
            camera = _interpolate_phone_camera(camera, episode.goal[1], fraction)
            return simulator.render_camera(camera)
        figures = obstacles.recorded_figures if obstacles else None
        if episode.goal_photo:
            return simulator.render_camera(episode.goal_photo, figures)
        poses = np.array([episode.goal])
        return self._render_poses(simulator, poses, None if figures is None else figures[None])[0]

    def perturb_episode(self, simulator: Simulator, episode: Episode) -> Episode:
        """Return `episode` with this condition's subgoal spacing and start."""
        if route := episode.route:
            if spacing_m := self._get_severity("subgoal_spacing"):
                return replace(episode, route=replace(route, spacing_m=spacing_m))
            if offset_m := self._get_severity("start_offset"):
                start = find_offset_start(route, simulator.scene.navmesh, offset_m)
                return replace(episode, start=start)
        return episode

    def render_route_images(
        self, simulator: Simulator, poses: np.ndarray, obstacles: ObstacleSet | None = None
    ) -> np.ndarray:
        """Return the demonstration's images at `poses`: blur and exposure do not apply."""
        if fraction := self._get_severity("route_camera") / 100:
            cameras = [
                _interpolate_phone_camera(_get_camera(simulator.robot, pose), pose[1], fraction)
                for pose in poses
            ]
            return np.stack([simulator.render_camera(camera) for camera in cameras])
        figures = obstacles.recorded_figures if obstacles else None
        if figures is not None:
            figures = figures[None].repeat(len(poses), 0)
        images = self._render_poses(simulator, poses, figures)
        if stops := self._get_severity("route_light"):
            for channel, gain in enumerate(_COLOUR_CAST):
                images[..., channel] = _build_exposure_table(gain * stops)[images[..., channel]]
        return images

    def _render_poses(
        self, simulator: Simulator, poses: np.ndarray, figures: np.ndarray | None = None
    ) -> np.ndarray:
        robot = simulator.robot
        if self.key == "field_of_view" and len(poses):
            fov_deg = self._get_severity(self.key)
            cameras = (_change_field_of_view(_get_camera(robot, pose), fov_deg) for pose in poses)
            return np.stack([simulator.render_camera(camera) for camera in cameras])
        height_m = self._get_severity("camera_height", robot.camera_height_m)
        offset_m = height_m - robot.camera_height_m
        return simulator.render(poses + [0, offset_m, 0, 0] if offset_m else poses, figures)


NO_STRESS = Stress()


class WheelErrorModel:
    """Actuation errors that odometry does not measure, and odometry drift."""

    def __init__(
        self, over_rotation: float, slip: float, drift_rad_m: float, track_m: float, seed: int
    ) -> None:
        self._rng = np.random.default_rng(seed)
        self._turn_gain, self._slip, self._track_m = 1 + over_rotation, slip, track_m
        self._drift_rad_m = drift_rad_m * self._rng.choice([-1, 1])
        self._tick_count, self._tractions = 0, (1.0, 1.0)

    def sample_true_motion(self, length_m: float, turn_rad: float) -> tuple[float, float]:
        """Return the (length, turn) that one tick's commanded `length_m` and `turn_rad` cause."""
        if self._tick_count % TICKS_PER_STEP == 0:
            self._tractions = (1 - self._rng.uniform(0, 2 * self._slip, 2)).tolist()
        self._tick_count += 1
        half_m = turn_rad * self._track_m / 2
        left_m = (length_m - half_m) * self._tractions[0]
        right_m = (length_m + half_m) * self._tractions[1]
        return (left_m + right_m) / 2, self._turn_gain * (right_m - left_m) / self._track_m

    def compute_odometry_turn(self, length_m: float, turn_rad: float) -> float:
        return turn_rad + self._drift_rad_m * abs(length_m)


def parse_sweep(
    entries: Sequence[str], robot: Robot, subgoal_spacing_m: float | None = None
) -> list[Stress]:
    """Return the non-nominal levels of `entries`: NAME, NAME=SEVERITY,SEVERITY or `all`.

    `subgoal_spacing_m` is None unless the task is `route`.
    """
    levels: list[Stress] = []
    task = "route" if subgoal_spacing_m else "goal"
    names = [name for name, condition in CONDITIONS.items() if condition.task in (None, task)]
    for entry in entries or ["all"]:
        prefix, separator, text = entry.partition("=")
        key = re.sub(r"[- ]", "_", prefix.strip().lower())
        require(
            key in CONDITIONS or (key == "all" and not separator),
            f"Unknown stress '{entry}'. Use all, or any of: {' '.join(names)}. "
            "Severities go after a name, as in blur=1,2,4.",
        )
        for name in names if key == "all" else [key]:
            condition = CONDITIONS[name]
            require(name in names, f"--stress {name} needs --task {condition.task}.")
            values = _parse_severities(name, text) if separator else condition.default_severities
            nominal = condition.get_nominal_severity(robot, subgoal_spacing_m)
            levels += [Stress(name, float(value)) for value in values if value != nominal]
    require(levels, "Every --stress severity equals the unstressed run's. Give other values.")
    return list(dict.fromkeys(levels))


def _parse_severities(key: str, text: str) -> list[float]:
    (low, high), unit = CONDITIONS[key].severity_range, CONDITIONS[key].unit
    remedy = f"Give plain numbers from {low} to {high} ({unit}), with commas between them."
    message = f"--stress {key} has the severities '{text}'. {remedy}"
    numbers = [parse_number(part, low, high, message) for part in text.rstrip(", ").split(",")]
    for number in numbers:
        require(
            key != "latency" or math.isclose(number / TICK_S, round(number / TICK_S)),
            f"--stress latency is {number:g} s. Give multiples of the {TICK_S} s simulation tick.",
        )
        require(
            key not in _OBSTACLE_FACTORIES or number.is_integer(),
            f"--stress {key} is {number:g}. Give integers.",
        )
    return numbers


def parse_number(text: str, low: float, high: float, message: str) -> float:
    """Return `text` as a number from `low` to `high`, or raise UserError with `message`."""
    with contextlib.suppress(ValueError):
        if low <= (number := float(text)) <= high:
            return number
    raise UserError(message)


@functools.lru_cache(maxsize=16)
def _build_exposure_table(stops: float) -> np.ndarray:
    """Return a lookup table that scales linear intensity by 2**`stops`, and saturates."""
    return np.rint(np.arange(256) * 2 ** (stops / _GAMMA)).clip(0, 255).astype(np.uint8)


def _get_camera(robot: Robot, pose: Sequence[float]) -> CameraPose:
    x, y, z, yaw = pose
    rotation = (0.0, math.sin(yaw / 2), 0.0, math.cos(yaw / 2))
    return CameraPose((x, y + robot.camera_height_m, z), rotation, robot.hfov_deg, robot.vfov_deg)


def _change_field_of_view(camera: CameraPose, hfov_deg: float) -> CameraPose:
    """Return `camera` with `hfov_deg` and the same sensor aspect ratio."""
    old_width, width, height = np.tan(np.radians([camera.hfov_deg, hfov_deg, camera.vfov_deg]) / 2)
    vfov_deg = 2 * math.degrees(math.atan(height * width / old_width))
    return camera._replace(hfov_deg=hfov_deg, vfov_deg=vfov_deg)


def _interpolate_phone_camera(camera: CameraPose, floor_y_m: float, fraction: float) -> CameraPose:
    x, y, z = camera.position
    y += fraction * (floor_y_m + _PHONE_HEIGHT_M - y)
    transform = scipy.spatial.transform  # loaded on first use
    tilt = transform.Rotation.from_euler("x", fraction * _PHONE_TILT_DEG, degrees=True)
    rotation = tuple((transform.Rotation.from_quat(camera.rotation) * tilt).as_quat())
    hfov_deg = camera.hfov_deg + fraction * (_PHONE_HFOV_DEG - camera.hfov_deg)
    return _change_field_of_view(camera._replace(position=(x, y, z), rotation=rotation), hfov_deg)
