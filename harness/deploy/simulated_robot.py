"""A simulated robot on the real ROS topics, which reproduces the real driver's failure modes."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from harness.deploy.onboard import bases
from harness.deploy.onboard import bus as topics
from harness.deploy.onboard.bus import Bus, Message
from harness.deploy.onboard.settings import NodeSettings
from scenes.robot.frames import PlanarPose, compose_poses, integrate_arc, to_world
from scenes.robot.images import encode_jpeg
from scenes.simulators.base import CameraPose, Simulator

PERIOD_S = 0.02
DEPTH, DEPTH_INFO = "/camera/depth/image_rect_raw", "/camera/depth/camera_info"
ALL_MOTORS_LOST = 2064384

_FRAME_S, _BODY_PERIOD_S = 1 / 15, 0.1
_ROWS = 240
_WIDTH_RATIO = 1.2  # wider than the policy's view, like a D455, to expose a wrong crop
_D455_HEIGHT_RATIO = 0.893  # of the policy's view, at 1280 x 720 with fy 645
_SWAY_HZ = 1.3
_NOISE_REFERENCE_PX = 224
_MIN_DEPTH_M = 0.4
_TURN_ACCEL_RAD_PER_M = 4.0  # angular acceleration limit over the linear one
_TRACK_M, _RISE_S, _CROUCH_M = 0.482, 1.5, 0.25
_CONTACT_M = 1e-4
_TRANSITIONS = {(bases.CROUCHED, True): bases.RISING, (bases.STANDING, False): bases.LOWERING}


@dataclass(frozen=True)
class HardwareModel:
    """How the simulated robot differs from an ideal one."""

    accel_m_s2: float = 2.0
    command_delay_s: float = 0.0
    time_constant_s: float = 0.0
    odometry_scale: float = 1.0
    heading_noise_rad: float = 0.0
    sway_rad: float = 0.0  # amplitude of the pitch oscillation about the axle
    camera_delay_frames: int = 0
    camera_height_ratio: float = 1.0  # the camera's vertical extent over the policy's
    pixel_noise: float = 1.0  # standard deviation, in 8-bit levels, at 224 px
    exposure_flicker: float = 0.0  # standard deviation of each frame's gain
    vignetting: float = 0.0  # brightness lost in the corners

    @classmethod
    def sample(cls, rng: np.random.Generator) -> Self:
        return cls(
            accel_m_s2=rng.uniform(0.5, 2.0),
            command_delay_s=rng.uniform(0.0, 0.2),
            time_constant_s=rng.uniform(0.0, 0.3),
            odometry_scale=rng.uniform(0.95, 1.05),
            heading_noise_rad=math.radians(rng.uniform(0.0, 0.1)),
            sway_rad=math.radians(rng.uniform(0.0, 0.5)),
            camera_delay_frames=int(rng.integers(2)),
            camera_height_ratio=float(rng.choice([1.0, _D455_HEIGHT_RATIO])),
            pixel_noise=rng.uniform(1.0, 6.0),
            exposure_flicker=rng.uniform(0.0, 0.02),
            vignetting=rng.uniform(0.0, 0.3),
        )


class SimulatedBase:
    """Subscribes to Twist; publishes Odometry, colour and depth. It has no command timeout."""

    _has_imu = False

    def __init__(
        self, bus: Bus, simulator: Simulator, settings: NodeSettings, pose: np.ndarray
    ) -> None:
        self._bus, self._simulator, self._settings = bus, simulator, settings
        self.pose, self.contacts, self._touching = np.array(pose), 0, False
        self.command, self.velocity = (0.0, 0.0), [0.0, 0.0]
        self.muted: set[str] = set()  # topics that have failed
        self.frozen: set[str] = set()  # topics that repeat their last data with fresh stamps
        self.hardware = HardwareModel()
        self.snagged = False  # by something that the camera does not see; it can still turn
        self.stuck = False  # it can neither advance nor turn
        self.slipping = False  # whether the wheels keep turning while it is blocked
        # When its last contact began, and when it last failed to advance.
        self.contact_time_s = self.blocked_time_s = -math.inf
        self._rng = np.random.default_rng(0)
        self._noise = self._rng.standard_normal(2 * simulator.robot.image_px**2 * 3, np.float32)
        self._delayed_commands: deque[tuple[float, tuple[float, float]]] = deque()
        self._camera_poses: deque[np.ndarray] = deque(maxlen=2)
        self._last_fields: dict[str, Message] = {}
        self._odometry: PlanarPose = (0.0, 0.0, 0.0)
        self._travel_m, self._crouch_m = 0.0, 0.0
        self._tick_s = bus.get_time_s()
        self._epoch_s = time.time() - bus.get_time_s()
        self._sensors: list[list[Any]] = []
        self._add_sensor(settings.image_topic, settings.image_type, self._render_colour)
        self._add_sensor(settings.camera_info_topic, topics.CAMERA_INFO, self._get_colour_info)
        self._add_sensor(DEPTH, topics.IMAGE, self._render_depth)
        self._add_sensor(DEPTH_INFO, topics.CAMERA_INFO, self._get_depth_info)
        self._connect_base()

    def tick(self) -> None:
        now_s = self._bus.get_time_s()
        self._advance_pose(min(now_s - self._tick_s, 1.0))
        self._tick_s = now_s
        for sensor in self._sensors:
            due_s, period_s, topic, publish, read = sensor
            if now_s >= due_s and topic not in self.muted and self._bus.count_subscribers(topic):
                sensor[0] = max(due_s + period_s, now_s)
                if topic not in self.frozen or topic not in self._last_fields:
                    self._last_fields[topic] = read()
                header = topics.create_header(now_s + self._epoch_s, "diablo_robot")
                publish({"header": header, **self._last_fields[topic]})

    def _add_sensor(
        self, topic: str, type_name: str, read: Callable[[], Message], period_s: float = _FRAME_S
    ) -> None:
        """Register a sensor. Like the driver's, it publishes only while it has subscribers."""
        publish = self._bus.create_publisher(topic, type_name)
        self._sensors.append([0.0, period_s, topic, publish, read])

    def _connect_base(self) -> None:
        self._bus.subscribe(*self._settings.velocity_output, self._on_command)
        topic = self._settings.odometry_topic
        self._add_sensor(topic, "nav_msgs/Odometry", self._read_odometry, PERIOD_S)

    def _on_command(self, message: Any) -> None:
        twist = getattr(message, "twist", message)
        self.command = twist.linear.x, twist.angular.z

    def _read_odometry(self) -> Message:
        return {"pose": {"pose": topics.create_pose(self._odometry)}}

    def _advance_pose(self, elapsed_s: float) -> None:
        self._update_velocity(elapsed_s)
        length_m, turn_rad = (speed * elapsed_s for speed in self.velocity)
        pose = to_world(self.pose, integrate_arc(length_m, turn_rad))
        if self.stuck:
            pose, self.blocked_time_s = self.pose, self._bus.get_time_s()
            length_m *= self.slipping
            turn_rad *= self.slipping and not self._has_imu
        elif abs(length_m) > 1e-7:
            reached = self.pose[:3] if self.snagged else self._simulator.try_step(self.pose, pose)
            touching = math.hypot(reached[0] - pose[0], reached[2] - pose[2]) > _CONTACT_M
            if touching and not self._touching:
                self.contact_time_s = self._bus.get_time_s()
                self.contacts += 1
            self._touching, pose[:3] = touching, reached
            if touching:
                self.blocked_time_s = self._bus.get_time_s()
            length_m *= self.hardware.odometry_scale * (self.slipping or not touching)
        self.pose, self._travel_m = pose, self._travel_m + length_m
        self._odometry = compose_poses(self._odometry, integrate_arc(length_m, turn_rad))

    def _update_velocity(self, elapsed_s: float) -> None:
        hardware, commands, now_s = self.hardware, self._delayed_commands, self._bus.get_time_s()
        commands.append((now_s, self._get_target_velocity()))
        while len(commands) > 1 and commands[1][0] <= now_s - hardware.command_delay_s:
            commands.popleft()
        gain = 1 - math.exp(-elapsed_s / max(hardware.time_constant_s, 1e-9))
        for axis, scale in enumerate((1.0, _TURN_ACCEL_RAD_PER_M)):
            limit = scale * hardware.accel_m_s2 * elapsed_s
            change = gain * (commands[0][1][axis] - self.velocity[axis])
            self.velocity[axis] += max(-limit, min(limit, change))

    def _get_target_velocity(self) -> tuple[float, float]:
        return self.command

    def _get_optics(self) -> tuple[int, float]:
        """Return the image width and the focal length, in pixels."""
        half_width, half_height = self._simulator.robot.half_view
        focal_px = _ROWS / 2 / half_height / self.hardware.camera_height_ratio
        return 8 * round(2 * focal_px * half_width * _WIDTH_RATIO / 8), focal_px

    def _render_colour(self) -> Message:
        (columns, focal_px), hardware = self._get_optics(), self.hardware
        self._camera_poses.append(self.pose)
        pose = self._camera_poses[0 if hardware.camera_delay_frames else -1]
        pitch_rad = hardware.sway_rad * math.sin(2 * math.pi * _SWAY_HZ * self._bus.get_time_s())
        rotation = Rotation.from_euler("YX", [pose[3], pitch_rad])
        height_m = self._simulator.robot.camera_height_m - self._crouch_m
        position = pose[:3] + rotation.apply([0, height_m, 0])
        angles = (2 * math.degrees(math.atan(size / 2 / focal_px)) for size in (columns, _ROWS))
        camera = CameraPose(tuple(position), tuple(rotation.as_quat()), *angles)
        image = Image.fromarray(self._add_sensor_noise(self._simulator.render_camera(camera)))
        image = image.resize((columns, _ROWS), Image.Resampling.BILINEAR)
        if self._settings.image_type == topics.COMPRESSED:
            return {"format": "rgb8; jpeg compressed bgr8", "data": encode_jpeg(np.asarray(image))}
        return _create_image(np.asarray(image), "rgb8")

    def _add_sensor_noise(self, view: np.ndarray) -> np.ndarray:
        hardware, squares = self.hardware, np.linspace(-1, 1, len(view), dtype=np.float32) ** 2
        gain = 1 - hardware.vignetting * (squares[:, None, None] + squares[None, :, None]) / 2
        gain *= 1 + hardware.exposure_flicker * self._rng.standard_normal()
        # A slice of stored noise, which is several times faster than sampling for each frame.
        start = self._rng.integers(len(self._noise) - view.size)
        deviation = hardware.pixel_noise * len(view) / _NOISE_REFERENCE_PX
        noise = deviation * self._noise[start : start + view.size].reshape(view.shape)
        return (view * gain + noise + 0.5).clip(0, 255).astype(np.uint8)

    def _get_colour_info(self) -> Message:
        columns, focal_px = self._get_optics()
        return _create_info(columns, _ROWS, focal_px, focal_px)

    def _render_depth(self) -> Message:
        depth_m = self._simulator.render_with_depth([self.pose])[1][0]
        return _create_image((1000 * depth_m * (depth_m > _MIN_DEPTH_M)).astype("<u2"), "16UC1")

    def _get_depth_info(self) -> Message:
        size_px, half_view = self._simulator.robot.image_px, self._simulator.robot.half_view
        return _create_info(size_px, size_px, *(size_px / 2 / half for half in half_view))


class SimulatedDiablo(SimulatedBase):
    """It starts crouched, discards a message when it lacks authority, and clamps nothing."""

    mode, authority, error = bases.CROUCHED, False, 0
    stunt_request_count = 0  # requests to jump or dance
    _has_imu = True
    _body_height, _transition_s = 0.0, 0.0

    def _connect_base(self) -> None:
        self._bus.subscribe(*bases.MOTION, self._on_command)
        self._add_sensor(*bases.MOTORS, self._read_motors, PERIOD_S)
        self._add_sensor(*bases.IMU, self._read_imu, PERIOD_S)
        self._add_sensor(*bases.BODY, self._read_body, _BODY_PERIOD_S)

    def _on_command(self, message: Any) -> None:
        if not self.authority:
            self.authority = True
        elif message.mode_mark:  # which leaves the last velocity in force
            self.stunt_request_count += message.mode.jump_mode or message.mode.split_mode
            if mode := _TRANSITIONS.get((self.mode, message.mode.stand_mode)):
                self.mode, self._transition_s = mode, self._bus.get_time_s()
        else:
            self.command = message.value.forward, message.value.left
            self._body_height = message.value.up
            if not math.isfinite(sum(self.command)):
                self.error = ALL_MOTORS_LOST

    def _get_target_velocity(self) -> tuple[float, float]:
        if self._bus.get_time_s() - self._transition_s > _RISE_S:
            final_modes = {bases.RISING: bases.STANDING, bases.LOWERING: bases.CROUCHED}
            self.mode = final_modes.get(self.mode, self.mode)
        self._crouch_m = _CROUCH_M * (1 - self._body_height * (self.mode == bases.STANDING))
        return (0.0, 0.0) if self.error else self.command

    def _read_motors(self) -> Message:
        fields: Message = {}
        for side, sign in (("left", -1), ("right", 1)):
            travel_m = self._travel_m + sign * self._odometry[2] * _TRACK_M / 2
            revolutions, angle_rad = divmod(travel_m / NodeSettings.wheel_radius_m, 2 * math.pi)
            fields[f"{side}_wheel_enc_rev"] = int(revolutions)
            fields[f"{side}_wheel_pos"] = round(float(angle_rad), 2)
        return fields

    def _read_imu(self) -> Message:
        yaw_rad = self._odometry[2] + self._rng.normal(0, self.hardware.heading_noise_rad)
        return {"orientation": topics.create_quaternion(yaw_rad + 1.0)}  # arbitrary yaw offset

    def _read_body(self) -> Message:
        control = bases.SDK if self.authority else bases.HANDSET
        return {"ctrl_mode_msg": control, "robot_mode_msg": self.mode, "error_msg": self.error}


def _create_image(pixels: np.ndarray, encoding: str) -> Message:
    height, width = pixels.shape[:2]
    shape = {"height": height, "width": width, "step": pixels[0].nbytes, "is_bigendian": 0}
    return {**shape, "encoding": encoding, "data": pixels.tobytes()}


def _create_info(width: int, height: int, fx: float, fy: float) -> Message:
    k = [fx, 0.0, (width - 1) / 2, 0.0, fy, (height - 1) / 2, 0.0, 0.0, 1.0]
    return {"width": width, "height": height, "k": k}
