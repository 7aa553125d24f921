"""nwm-mini's network: from a view and a motion, predict the next view's features and pixels.

It has navwam-mini's frozen encoder and the architecture of its view decoder. It never reads a goal.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from policies.mini.primitives import HEADINGS_RAD
from policies.mini.view_head import (
    CONTEXT_WIDTH,
    FUTURE_PX,
    ViewHead,
    ViewPrediction,
    create_zero_linear,
    sample_features,
)
from policies.nwm.config import NwmMiniConfig
from policies.scout.mapping.perception_output import GOAL_COLUMNS
from policies.scout.perception import PerceptionNetwork, estimate_ranges
from scenes.robot.camera import RANGE_COLUMNS

CONTACT_RADII_STEPS = (0.5, 1.0, 1.9, 3.25)  # the lengths of the moves in the contact grid
_FEATURE_WIDTH, _CONTACT_WIDTH = 32, 192


class ViewState(NamedTuple):
    """The encoder's outputs for B views."""

    pixels: Tensor  # (B, 3, 96, 96) in [-1, 1]
    log_depths: Tensor  # (B, 1, 24, 24) in metres
    ranges_m: Tensor  # (B, 3, RANGE_COLUMNS)
    half_view: Tensor  # (B, 2)


def create_view_state(
    pixels: Tensor, log_depths: Tensor, ranges_m: Tensor, cameras: Tensor
) -> ViewState:
    """Return the state of views whose `log_depths` are in the reference camera's units."""
    return ViewState(
        pixels, log_depths + cameras[:, :1, None, None].log(), ranges_m, cameras[:, 1:]
    )


class NwmMiniNetwork(nn.Module):
    def __init__(self, config: NwmMiniConfig) -> None:
        super().__init__()
        self.config, self.senses = config, PerceptionNetwork().requires_grad_(False).eval()
        self.view_head = ViewHead(condition_width=1)
        descriptor_width = self.senses.describe.out_channels
        self.embed_cells = nn.Linear(descriptor_width + 3, _FEATURE_WIDTH)
        self.embed_context = nn.Linear(CONTEXT_WIDTH, _FEATURE_WIDTH)
        self.unembed_cells = create_zero_linear(_FEATURE_WIDTH, descriptor_width + 1)
        self.read_ranges = nn.Sequential(
            nn.Linear(3 * RANGE_COLUMNS + 2, _CONTACT_WIDTH),
            nn.GELU(),
            nn.Linear(_CONTACT_WIDTH, _CONTACT_WIDTH),
            nn.GELU(),
        )
        grid_size = len(HEADINGS_RAD) * len(CONTACT_RADII_STEPS)
        self.unembed_contacts = nn.Linear(_CONTACT_WIDTH, grid_size)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.senses.eval()
        return self

    def encode_views(self, pixels: Tensor, cameras: Tensor) -> tuple[ViewState, Tensor]:
        """Return the state and the (B, D, 12, 12) descriptors of (B, 3, 96, 96) `pixels`.

        `cameras` has rows of `describe_camera`.
        """
        features, geometry = self.senses.encode_view(pixels)
        ranges_m = estimate_ranges(geometry.range_logits) * cameras[:, :1, None]
        state = create_view_state(pixels, geometry.log_depths, ranges_m, cameras)
        return state, features.descriptors.mT.unflatten(2, (GOAL_COLUMNS, -1))

    def predict_flow(self, state: ViewState, motions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the context and source grids of (N, 3) `motions`. `state` has 1 or N rows."""
        half_view, condition = state.half_view.expand(len(motions), -1), motions[:, :1] * 0
        inputs = state.pixels, state.log_depths, motions, half_view, condition
        return self.view_head.predict_flow(*inputs)[1:]

    def predict_descriptors(self, state: ViewState, descriptors: Tensor, motions: Tensor) -> Tensor:
        """Return the (N, 12, 12, D) expected descriptors on `create_cell_grid` after `motions`."""
        context, grids = self.predict_flow(state, motions)
        samples = sample_features(descriptors.expand(len(motions), -1, -1, -1), grids[:, -1])
        hidden = self.embed_cells(samples) + self.embed_context(context)[:, None, None]
        outputs = self.unembed_cells(hidden.relu())
        return torch.addcmul(outputs[..., 1:] / 4, samples[..., :-3], outputs[..., :1].sigmoid())

    def predict_pixels(self, state: ViewState, motions: Tensor) -> ViewPrediction:
        """Return the views after (N, 3) `motions`. `state` has 1 or N rows."""
        pixels, log_depths, _, half_view = (x.expand(len(motions), *x.shape[1:]) for x in state)
        blank = pixels.new_zeros(1, 3, FUTURE_PX, FUTURE_PX)
        return self.view_head(pixels, log_depths, motions, half_view, motions[:, :1] * 0, blank)

    def predict_contact_logits(self, state: ViewState) -> Tensor:
        """Return the (B, headings, radii) logits that a straight move ends in contact."""
        nearness = (state.ranges_m.flatten(1) / self.config.step_m / 4).log().clamp(max=1)
        hidden = self.read_ranges(torch.cat([nearness, 4 * state.half_view - 3], 1))
        return self.unembed_contacts(hidden).unflatten(1, (len(HEADINGS_RAD), -1))
