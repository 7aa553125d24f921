"""The options of a bag import."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field


@dataclass(frozen=True)
class BagOptions:
    image_topic: str | None = None
    """Image or CompressedImage. By default the bag's one colour topic."""
    odometry_topic: str | None = None
    """Odometry, a pose topic or /tf. By default the one Odometry topic, else /tf, else a pose."""
    odom_frame: str = "odom"
    """With /tf: the fixed frame."""
    base_frame: str | None = None
    """The robot's frame. By default base_link or base_footprint, else the pose's own frame."""
    step: Annotated[float, Field(ge=0.02, le=10)] = 0.25
    """Seconds between frames."""
    max_speed: Annotated[float, Field(ge=0.01, le=100)] = 3.0
    """Metres a second. Odometry that moves faster has jumped, and starts a new trajectory."""
    pose_axes: str | None = None
    """Where the moving frame's x, y and z point, such as flu (forward, left, up), frd or rdf
    (optical); or travel, if the robot faces its direction of travel. By default detected."""
    clock: Literal["header", "recording"] | None = None
    """The times that pair images with poses. By default header stamps, with clocks aligned."""
    camera_info_topic: str | None = None
    """By default the one in the image topic's namespace. "" ignores the calibration."""
    image_fit: Literal["crop", "stretch"] | None = None
    """How images were produced whose aspect ratio differs from their CameraInfo's."""
    image_rotation: Literal[0, 90, 180, 270] | None = None
    """The anticlockwise degrees that make the images upright. By default from /tf, else 0."""
    bit_depth: Annotated[int, Field(ge=8, le=16)] | None = None
    """The significant bits of 16-bit images, for a sensor that fills only the low bits."""
