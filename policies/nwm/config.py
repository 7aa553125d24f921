"""NWM configurations: the four released sizes, nwm-nano and nwm-mini."""

from collections.abc import Sequence
from dataclasses import dataclass

NWM_MINI_NAME = "nwm-mini"


@dataclass(frozen=True)
class NwmConfig:
    name: str
    layers: int
    width: int
    heads: int
    context: int = 4  # frames
    view_px: int = 224
    latent_px: int = 28
    channels: int = 4
    patch: int = 2
    frame_s: float = 0.25
    spacing_m: float = 0.12  # one waypoint unit. The released models used 0.12 to 0.72
    stride: int = 1  # the maximum number of frames that one prediction covers when planning
    sampler_steps: int = 250
    # The released models denoise a VAE's latents, and predict noise and variance.
    # Otherwise the latents are pixels, and the prediction is the clean frame.
    released: bool = True


RELEASED = (
    NwmConfig("nwm-s", 12, 384, 6),
    NwmConfig("nwm-b", 12, 768, 12),
    NwmConfig("nwm-l", 24, 1024, 16),
    NwmConfig("nwm-xl", 28, 1152, 16),
)

NANO = NwmConfig(
    "nwm-nano",
    layers=4,
    width=96,
    heads=4,
    context=1,
    view_px=32,
    latent_px=32,
    channels=3,
    patch=4,
    frame_s=0.5,  # these two are fitted to the training data
    spacing_m=0.25,
    stride=12,
    sampler_steps=1,
    released=False,
)


@dataclass(frozen=True)
class NwmMiniConfig:
    camera: Sequence[float]  # the height and half view in which the encoder estimates ranges
    step_s: float
    step_m: float  # the training robot's limit, which is the unit of the contact grid's radii
    name: str = NWM_MINI_NAME
