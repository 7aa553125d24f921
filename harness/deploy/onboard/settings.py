"""The ROS parameters of a bundle, and their validation."""

from __future__ import annotations

import difflib
from dataclasses import dataclass, field, fields, replace
from typing import Any, Mapping

from harness.deploy.onboard.bus import COMPRESSED, IMAGE, TWIST, TWIST_STAMPED
from harness.deploy.onboard.route_directory import MAX_IMAGE_COUNT, MAX_SPACING_M, MIN_SPACING_M
from scenes.common.errors import UserError, require
from scenes.robot.profiles import Robot

_TYPE_HINTS = {
    "str": "text in quotes",
    "bool": "true or false",
    "float": "a plain number",
    "int": "an integer",
}


def _create_field(default: float, low: float, high: float) -> Any:
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class NodeSettings:
    goal: str = ""
    time_limit_s: float = _create_field(60.0, 1, 3600)
    agents: str = ""
    device: str = ""

    route: str = ""
    record: str = ""
    route_spacing_m: float = _create_field(0.0, 0, MAX_SPACING_M)  # 0 is unset
    route_first_index: int = _create_field(0, 0, MAX_IMAGE_COUNT)
    route_last_index: int = _create_field(-1, -1, MAX_IMAGE_COUNT)
    subgoal_selection: str = "auto"

    image_topic: str = "/camera/color/image_raw"
    camera_info_topic: str = "/camera/color/camera_info"
    base_frame: str = "base_link"
    odometry_topic: str = "/odom"
    velocity_topic: str = "/cmd_vel"
    stamped_velocity: bool = False
    body_height: float = _create_field(1.0, 0, 1)
    wheel_radius_m: float = _create_field(0.094, 0.01, 1)

    max_speed_m_s: float = _create_field(0.5, 0.01, 2)  # the Diablo vendor warns of damage above 2
    max_turn_deg_s: float = _create_field(60.0, 1, 300)
    max_accel_m_s2: float = _create_field(1.0, 0.05, 5)
    max_turn_accel_deg_s2: float = _create_field(240.0, 5, 1500)
    command_timeout_s: float = _create_field(0.3, 0.1, 2)
    image_timeout_s: float = _create_field(0.35, 0.1, 2)
    link_timeout_s: float = _create_field(0.3, 0.1, 2)
    server_timeout_s: float = _create_field(0.25, 0.1, 60)
    base_lag_s: float = _create_field(0.3, 0.05, 2)
    allow_unattended: bool = False

    depth_topic: str = ""
    depth_info_topic: str = ""
    scan_topic: str = ""
    scan_forward_m: float = _create_field(0.0, -2, 2)
    scan_yaw_deg: float = _create_field(0.0, -360, 360)
    obstacle_margin_m: float = _create_field(0.3, 0.05, 2)
    obstacle_timeout_s: float = _create_field(0.35, 0.1, 2)

    @property
    def image_type(self) -> str:
        return COMPRESSED if self.image_topic.endswith("/compressed") else IMAGE

    @property
    def velocity_output(self) -> tuple[str, str]:
        return self.velocity_topic, TWIST_STAMPED if self.stamped_velocity else TWIST

    def apply_limits(self, robot: Robot) -> Robot:
        return replace(robot, max_speed_m_s=self.max_speed_m_s, max_turn_deg_s=self.max_turn_deg_s)


def read_settings(overrides: Mapping[str, Any], robot: Robot) -> NodeSettings:
    """Validate `overrides`. An unknown name is an error: it would leave a limit at its default."""
    types = {entry.name: str(entry.type) for entry in fields(NodeSettings)}
    ranges = {entry.name: entry.metadata.get("range") for entry in fields(NodeSettings)}
    values = {"max_speed_m_s": min(robot.max_speed_m_s, 2), "max_turn_deg_s": robot.max_turn_deg_s}
    # Parameter files copied from a 0.4.0 bundle have `require_operator: false`, which was the
    # default there. They still load, and only allow_unattended lifts the requirement.
    types["require_operator"] = "bool"
    for name, value in overrides.items():
        if name not in types:
            hint = "".join(f" Did you mean {n}?" for n in difflib.get_close_matches(name, types, 1))
            raise UserError(f"There is no parameter '{name}'.{hint} See config/params.yaml.")
        is_promoted = type(value) is int and types[name] == "float"
        values[name] = value = float(value) if is_promoted else value
        require(
            type(value).__name__ == types[name],
            f"The parameter {name} is {value!r}. Give {_TYPE_HINTS[types[name]]}.",
        )
        if bounds := ranges.get(name):
            low, high = bounds
            require(low <= value <= high, f"The parameter {name} is {value}. Use {low} to {high}.")
    require(
        not (values.pop("require_operator", False) and values.get("allow_unattended")),
        "The parameters require_operator and allow_unattended are both true. Remove one.",
    )
    settings = NodeSettings(**values)  # type: ignore[arg-type]
    require(
        settings.depth_info_topic or not settings.depth_topic,
        "depth_topic needs depth_info_topic, the camera_info of the depth image.",
    )
    require(
        not (settings.goal and settings.route),
        "The parameters goal and route are both set. Clear one.",
    )
    require(
        not 0 < settings.route_spacing_m < MIN_SPACING_M,
        f"The parameter route_spacing_m is {settings.route_spacing_m}. "
        f"Use {MIN_SPACING_M} to {MAX_SPACING_M}.",
    )
    return settings
