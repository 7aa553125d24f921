"""The nine-frame canvas, held as two tensors of shape (B, frames, C, h, w).

    known      0 blank   1 state          2 goal image   3 current view
    generated  4 actions 5 future state   6, 7 future views             8 value

Where the goal is not an image, frame 2 holds the previous view. A scout has its memory in frame 0.
A vector is written by repeating it through its frame, and read by averaging the repeats.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from policies.navwam.config import NavwamConfig
from policies.navwam.network import Latents

BLANK, STATE, GOAL, VIEW = range(4)  # indices into `known`
ACTION, FUTURE_STATE, VALUE = 0, 1, 4  # indices into `generated`
FUTURE_VIEWS = slice(2, 4)
_FRAME_TARGETS = ("action", "state", "views", "views", "value")
GENERATED_FRAMES = len(_FRAME_TARGETS)

POLICY, WORLD_MODEL, VALUE_MODE = range(3)
CONDITIONING_MASKS = torch.tensor([[0, 0, 0, 0, 0], [1, 0, 0, 0, 0], [1, 1, 1, 1, 0]]).bool()


class CanvasValues(NamedTuple):
    """The contents of the generated frames, in physical units."""

    actions: Tensor  # (B, H, 3) of dx m, dy m, dyaw rad
    state: Tensor  # (B, 3) odometry after the actions
    views: Tensor  # (B, 2, C, h, w) latents or pixels, after H - 1 and H actions
    value: Tensor  # (B,) in [0, 1], after the actions


def get_active_frames(config: NavwamConfig) -> list[bool]:
    """Return which generated frames `config` uses. The action frame is a target or an input."""
    return [target in ("action", *config.targets) for target in _FRAME_TARGETS]


def tile_vector(vector: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return the (B, n) `vector` repeated to fill (B, *shape)."""
    elements = math.prod(shape)  # divided with no negative number, which ONNX would round up
    return vector.repeat(1, (elements - 1) // vector.shape[1] + 1)[:, :elements].reshape(-1, *shape)


def untile_vector(frame: Tensor, size: int) -> Tensor:
    """Return the (B, size) mean of all complete repeats in `frame`."""
    elements = frame.flatten(1)
    return elements[:, : elements.shape[1] // size * size].unflatten(1, (-1, size)).mean(1)


def to_pixels(images: Tensor) -> Tensor:
    """Return uint8 (..., h, w, 3) `images` as float (..., 3, h, w) in [-1, 1]."""
    return (images.float() / 127.5 - 1).movedim(-1, -3)


def to_images(pixels: Tensor) -> Tensor:
    return ((pixels.movedim(-3, -1) + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


class Canvas:
    """Writes and reads frames for one configuration. Inactive frames are zero conditioning."""

    def __init__(self, config: NavwamConfig, frame_shape: tuple[int, int, int]) -> None:
        self._horizon, self._active_frames = config.horizon, torch.tensor(get_active_frames(config))
        self.frame_shape, self.generated_shape = frame_shape, (GENERATED_FRAMES, *frame_shape)
        self.conditioning_masks = CONDITIONING_MASKS | ~self._active_frames  # one row per mode
        self._action_scale = torch.tensor([config.step_m, config.step_m, config.step_rad])
        self._state_scale = torch.tensor([config.state_scale_m, config.state_scale_m, math.pi])

    def move_constants(self, device: torch.device) -> None:
        """Store the constants on `device`, since copying one during a query waits for the GPU."""
        self.conditioning_masks = self.conditioning_masks.to(device)
        self._action_scale = self._action_scale.to(device)
        self._state_scale = self._state_scale.to(device)

    def write_known_frames(
        self, state: Tensor, latents: Latents, memory: Tensor | None = None
    ) -> Tensor:
        shape = latents.blank.shape[1:]
        state_frame = tile_vector(state / self._state_scale.to(state), shape)
        first_frame = latents.blank if memory is None else tile_vector(memory, shape)
        return torch.stack([first_frame, state_frame, *latents.conditioning.unbind(1)], 1)

    def write_actions(self, actions: Tensor) -> Tensor:
        return tile_vector((actions / self._action_scale.to(actions)).flatten(1), self.frame_shape)

    def write_generated_frames(self, values: CanvasValues) -> Tensor:
        actions, state, views, value = values
        frames = [
            self.write_actions(actions),
            tile_vector(state / self._state_scale.to(state), self.frame_shape),
            *views.unbind(1),
            tile_vector(2 * value[:, None] - 1, self.frame_shape),
        ]
        return torch.stack(frames, 1) * self._active_frames.to(views)[:, None, None, None]

    def read_generated_frames(self, generated: Tensor) -> CanvasValues:
        actions = untile_vector(generated[:, ACTION], 3 * self._horizon).unflatten(1, (-1, 3))
        return CanvasValues(
            actions * self._action_scale.to(generated),
            untile_vector(generated[:, FUTURE_STATE], 3) * self._state_scale.to(generated),
            generated[:, FUTURE_VIEWS],
            ((untile_vector(generated[:, VALUE], 1)[:, 0] + 1) / 2).clamp(0, 1),
        )
