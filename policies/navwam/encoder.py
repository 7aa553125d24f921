"""Nano's patch embedding for the view and the goal: shared convolutions, then correlation.

A plain patch embedding does not learn to compare two images in an hour on two cores.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from policies.navwam.config import NavwamConfig

_DESCRIPTOR_DIM = 32
_MATCH_SHARPNESS = 16.0
_VIEW, _GOAL = 0, 1


class EncoderOutput(NamedTuple):
    tokens: Tensor  # (B, T, width): the view's cells, then one for the goal
    features: Tensor  # (B, C, view_px / 8, view_px / 8) of the view alone
    matches: Tensor  # (B, goal cells, view cells + 1) log-probabilities; the last is "not in view"


class NormedConv(nn.Module):
    """Streams share the filters but not the statistics, which depend on image scale."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel: int, stride: int, streams: int = 1
    ) -> None:
        super().__init__()
        padding = (kernel - stride + 1) // 2
        self.conv = nn.Conv2d(in_channels, out_channels, kernel, stride, padding, bias=False)
        self.norms = nn.ModuleList(nn.BatchNorm2d(out_channels) for _ in range(streams))

    def forward(self, x: Tensor, stream: int = 0) -> Tensor:
        return functional.relu(self.norms[stream](self.conv(x)), inplace=True)


class CorrelationEncoder(nn.Module):
    def __init__(self, config: NavwamConfig) -> None:
        super().__init__()
        (fine, coarse), cells = config.channels, config.view_px // 4
        goal_cells = (cells // 2) ** 2
        self.token_count = (cells // 4) ** 2 + 1
        self.stem, self.fine = NormedConv(3, fine, 6, 4, 2), NormedConv(fine, fine, 3, 1, 2)
        self.down = NormedConv(fine, coarse, 3, 2, 2)
        self.coarse = NormedConv(coarse, coarse, 3, 1, 2)
        self.describe_fine = nn.Conv2d(fine, _DESCRIPTOR_DIM, 1)
        self.describe_coarse = nn.Conv2d(coarse, 4 * _DESCRIPTOR_DIM, 1)
        self.describe_whole = nn.Linear(coarse, _DESCRIPTOR_DIM)
        self.absence = nn.Linear(_DESCRIPTOR_DIM, 1)
        self.read_matches = NormedConv(2 * goal_cells, 16, 1, 1)
        self.pool_matches = NormedConv(16, coarse, 3, 2)
        self.place = nn.Parameter(0.1 * torch.randn(1, coarse, cells // 2, cells // 2))
        self.fuse = NormedConv(coarse, coarse, 3, 1)
        self.to_tokens = NormedConv(coarse, config.width, 3, 2)
        self.to_goal_token = nn.Sequential(
            nn.Linear(3 * goal_cells + 3 * coarse, 2 * config.width),
            nn.GELU(),
            nn.Linear(2 * config.width, config.width),
        )
        axis = torch.linspace(-1, 1, cells)
        moments = torch.cat([torch.cartesian_prod(axis, axis), torch.ones(cells**2, 1)], 1)
        self.moments: Tensor
        self.register_buffer("moments", moments, persistent=False)

    def _encode_image(self, image: Tensor, stream: int) -> tuple[Tensor, Tensor, Tensor]:
        fine = self.stem(image.contiguous(memory_format=torch.channels_last), stream)
        fine = fine + self.fine(fine, stream)
        coarse = self.down(fine, stream)
        coarse = coarse + self.coarse(coarse, stream)
        pooled = coarse.mean((2, 3))
        local = self.describe_fine(fine) + functional.pixel_shuffle(self.describe_coarse(coarse), 2)
        descriptors = local.flatten(2).mT + self.describe_whole(pooled)[:, None]
        return coarse, pooled, functional.normalize(descriptors, dim=2)

    def forward(self, view: Tensor, goal: Tensor) -> EncoderOutput:
        features, view_pooled, view_descriptors = self._encode_image(view, _VIEW)
        # Objects in the goal image appear smaller from the robot's pose, so downsample it by 2.
        _, goal_pooled, goal_descriptors = self._encode_image(functional.avg_pool2d(goal, 2), _GOAL)
        cosines = goal_descriptors @ view_descriptors.mT
        logits = torch.cat([cosines, 0.8 + self.absence(goal_descriptors)], 2) * _MATCH_SHARPNESS
        matches = logits.log_softmax(2)
        probabilities = matches[..., :-1].exp()

        side = view.shape[-1] // 4
        correlation = torch.cat([cosines.mT, 8 * probabilities.mT], 2).unflatten(1, (side, side))
        match_features = self.pool_matches(self.read_matches(correlation.movedim(3, 1)))
        fused = features + match_features + self.place
        tokens = self.to_tokens(fused + self.fuse(fused)).flatten(2).mT
        match_moments = (probabilities @ self.moments).flatten(1)
        summary = [match_moments, view_pooled, goal_pooled, (view_pooled - goal_pooled).abs()]
        goal_token = self.to_goal_token(torch.cat(summary, 1))[:, None]
        return EncoderOutput(torch.cat([tokens, goal_token], 1), features, matches)
