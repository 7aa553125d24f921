"""A robot's size, camera and speed limits."""

from __future__ import annotations

import math
from dataclasses import dataclass

from scenes.common.errors import require

TICK_S = 0.1
TICKS_PER_STEP = 5
STEP_S = TICK_S * TICKS_PER_STEP

_RANGES = {
    "radius_m": (0.01, 2),
    "height_m": (0.15, 3),
    "camera_height_m": (0.01, 3),
    "hfov_deg": (10, 150),
    "vfov_deg": (10, 150),
    "max_climb_m": (0.01, 0.5),
    "max_speed_m_s": (0.01, 5),
    "max_turn_deg_s": (1, 300),
    "image_px": (16, 2048),
}


@dataclass(frozen=True)
class Robot:
    """A differential-drive cylinder with one level, forward-facing camera on its axis."""

    name: str = "diablo"
    radius_m: float = 0.27
    height_m: float = 0.7
    camera_height_m: float = 0.65  # above the navmesh
    hfov_deg: float = 80.0
    vfov_deg: float = 64.0
    max_climb_m: float = 0.05
    max_speed_m_s: float = 0.5
    max_turn_deg_s: float = 60.0
    image_px: int = 224  # views are square, so pixels are not when the two angles differ

    def __post_init__(self) -> None:
        for field, (low, high) in _RANGES.items():
            value = getattr(self, field)
            allowed_types = (int,) if field == "image_px" else (int, float)
            require(
                type(value) in allowed_types and low <= value <= high,
                f"The robot's {field} is {value!r}. Give a plain number from {low} to {high}, "
                "in the unit that the name ends with.",
            )

    @property
    def max_turn_rad_s(self) -> float:
        return math.radians(self.max_turn_deg_s)

    @property
    def step_limits(self) -> tuple[float, float]:
        """The maximum metres and radians of one step."""
        return self.max_speed_m_s * STEP_S, self.max_turn_rad_s * STEP_S

    @property
    def half_view(self) -> tuple[float, float]:
        """Half the view's width and height, one metre in front of the camera."""
        return math.tan(math.radians(self.hfov_deg) / 2), math.tan(math.radians(self.vfov_deg) / 2)


PROFILES = {
    "diablo": Robot(),
    "habitat": Robot("habitat", 0.1, 1.5, 1.25, 90.0, 90.0, max_climb_m=0.2),
    "habitat-instance": Robot("habitat-instance", 0.17, 1.41, 1.31, 42.0, 68.6, max_climb_m=0.2),
}
