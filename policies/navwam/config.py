"""The model configuration that a checkpoint stores. The defaults are navwam-nano's."""

from dataclasses import dataclass, replace
from typing import Any

TARGETS = ("action", "state", "views", "value")
COSMOS_REPOSITORY = "nvidia/Cosmos-Predict2-2B-Video2World"


@dataclass(frozen=True)
class NavwamConfig:
    name: str = "navwam-nano"
    targets: tuple[str, ...] = TARGETS  # the supervised canvas frames
    goal: str = "image"  # with "text" or "none", frame 2 holds the previous view

    # Fitted to the training data.
    horizon: int = 4
    step_s: float = 0.5
    step_m: float = 0.25  # an action is divided by this and step_rad, which puts it in [-1, 1]
    step_rad: float = 0.5236
    d_max_m: float = 10.0

    state_scale_m: float = 10.0
    view_px: int = 64  # canvas frames 0 to 3
    future_px: int = 32  # canvas frames 4 to 8

    backbone: str = "nano"  # or "mini", "scout", or a key of cosmos.SIZES
    camera: tuple[float, ...] = ()  # the height and half view in which perception estimates ranges
    base: str = ""  # the pretrained video model used for initialization
    variant: str = ""  # the checkpoint variant of `base`
    channels: tuple[int, int] = (40, 96)  # these four fields do not apply to Cosmos
    width: int = 128
    layers: int = 3
    heads: int = 4

    text_encoder: str = "google-t5/t5-small"
    text_width: int = 512
    text_tokens: int = 64
    prompt: str = ""  # Cosmos's text input when the goal is not text; empty gives zeros

    # A vector is repeated hundreds of times in its frame, so only a large sigma masks it.
    noise: str = "nano"  # or "paper"
    sigma_max: float = 2000.0
    sigma_min: float = 4.0
    pure_noise_share: float = 0.8  # of nano's training sigmas; the rest are log-uniform
    sampler_steps: int = 1

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> NavwamConfig:
        tuple_fields = {k: tuple(value) for k, value in record.items() if isinstance(value, list)}
        return cls(**{**record, **tuple_fields})

    @property
    def is_small(self) -> bool:
        return self.backbone in ("nano", "mini", "scout")

    @property
    def reads_text(self) -> bool:
        return self.goal == "text" or bool(self.prompt)


_NANO = NavwamConfig()
_COSMOS_2B = NavwamConfig(
    "navwam-2b",
    state_scale_m=100.0,
    view_px=224,
    future_px=224,
    backbone="cosmos-2b",
    base=COSMOS_REPOSITORY,
    variant="480p-16fps",
    text_encoder=COSMOS_REPOSITORY,
    text_width=1024,
    text_tokens=512,
    noise="paper",
    sigma_max=80.0,
    sampler_steps=5,
)
_COSMOS_TINY = replace(
    _COSMOS_2B,
    name="navwam-tiny",
    view_px=32,
    future_px=32,
    backbone="cosmos-tiny",
    base="",
    variant="",
    text_encoder=_NANO.text_encoder,
    text_width=_NANO.text_width,
    text_tokens=_NANO.text_tokens,
)


def _to_world_model(config: NavwamConfig) -> NavwamConfig:
    name = config.name.replace("navwam", "world")
    return replace(config, name=name, targets=("views",), goal="none")


_POLICIES = (_NANO, _COSMOS_2B, _COSMOS_TINY)
_DIRECT = replace(_NANO, name="direct", targets=("action",))
_SCOUT = NavwamConfig(
    "navwam-nano-scout", backbone="scout", view_px=12, future_px=12, width=96, layers=2
)
_SCOUTS = (
    _SCOUT,
    replace(_SCOUT, name="direct-scout", targets=("action",)),
    replace(_SCOUT, name="scout-senses", targets=()),
)
_MINI = NavwamConfig(
    "navwam-mini", backbone="mini", view_px=96, future_px=12, width=96, layers=2, sigma_min=1.0
)
_MINIS = (_MINI, replace(_MINI, name="direct-mini", targets=("action",)))
_WORLD_MODELS = map(_to_world_model, _POLICIES)
MODELS = {
    config.name: config for config in (*_MINIS, *_POLICIES, _DIRECT, *_WORLD_MODELS, *_SCOUTS)
}
