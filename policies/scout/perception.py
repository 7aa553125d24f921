"""The perception network: obstacle ranges and depth from a view, and the goal's position."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from policies.navwam.encoder import NormedConv
from policies.scout.mapping import perception_output
from policies.scout.mapping.perception_output import GOAL_COLUMNS, RINGS_M, PerceptionOutput
from scenes.robot.camera import RANGE_COLUMNS

VIEW_PX = 96
GOAL_GRIDS = (6, 3, 1)  # patch grids of the goal image, so that it matches at any distance
RANGE_BINS, MIN_RANGE_M, MAX_RANGE_M = 56, 0.25, 8.0  # evenly spaced in log range
_QUANTILES = (0.15, 0.5, 0.85)
_FINE, _MIDDLE, _DEEP, _COLUMN, _PAIR, _DESCRIPTOR = 32, 64, 128, 128, 96, 32
_PATCHES = sum(side**2 for side in GOAL_GRIDS)
_LOW_ROWS = 14  # of the fine map's 24; no obstacle stands in the others
_SHARPNESS = 16.0
_VIEW, _GOAL = 0, 1


class ViewFeatures(NamedTuple):
    """The features of a view that are matched with goals."""

    descriptors: Tensor  # (B, 144, D)
    cells: Tensor  # (B, C, 12, 12)
    columns: Tensor  # (B, C, 1, GOAL_COLUMNS)
    embedding: Tensor  # (B, C)


class GeometryPrediction(NamedTuple):
    """The predictions that do not depend on the goal."""

    range_logits: Tensor  # (B, RANGE_COLUMNS, RANGE_BINS)
    log_depths: Tensor  # (B, 1, 24, 24)
    prior: Tensor  # (B, GOAL_BINS) logits of where any goal would be; "far away" has 0


class GoalFeatures(NamedTuple):
    descriptors: Tensor  # (B, patches, D)
    embedding: Tensor  # (B, C)
    log_depths: Tensor  # (B, 1, 6, 6)


class GoalMatch(NamedTuple):
    evidence: Tensor  # (B, GOAL_BINS)
    matches: Tensor  # (B, patches, 145) log-probabilities; the last is "not in view"
    heading: Tensor  # (B, 2) cosine and sine of the goal's yaw


def _create_column_mixer(channels: int) -> nn.Sequential:
    return nn.Sequential(nn.GELU(), nn.Conv2d(channels, channels, (1, 3), padding=(0, 1)))


def _stack_rows(cells: Tensor) -> Tensor:
    """Reshape (B, C, rows, W) to (B, rows * C, 1, W). A row encodes distance and height."""
    return cells.permute(0, 3, 2, 1).flatten(2)[:, None].permute(0, 3, 1, 2)


class _GoalBinHead(nn.Module):
    """Predicts each bin's logit: from its column inside the view, else from pooled features."""

    def __init__(self) -> None:
        super().__init__()
        self.unembed_inside = nn.Conv2d(_PAIR, len(RINGS_M), 1)
        self.unembed_outside = nn.Linear(_PAIR, perception_output.GOAL_SECTORS * len(RINGS_M))

    def forward(self, columns: Tensor, pooled: Tensor) -> Tensor:
        inside = self.unembed_inside(functional.gelu(columns + pooled[..., None, None]))
        outside = self.unembed_outside(functional.gelu(pooled))
        return torch.cat([inside[:, :, 0].mT.flatten(1), outside], 1)


class PerceptionNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = ((3, _FINE, 6, 4), (_FINE, _MIDDLE, 3, 2), (_MIDDLE, _DEEP, 3, 2))
        self.downs = nn.ModuleList(NormedConv(*width, streams=2) for width in widths)
        self.blocks = nn.ModuleList(NormedConv(n, n, 3, 1, streams=2) for _, n, _, _ in widths)
        self.spread_whole = nn.Linear(_DEEP, _DEEP)
        self.raise_deep = nn.Conv2d(_DEEP, _MIDDLE, 1)
        self.merge = NormedConv(_MIDDLE, _MIDDLE, 3, 1, streams=2)

        self.rows = nn.Parameter(0.1 * torch.randn(1, _MIDDLE, GOAL_COLUMNS, 1))
        self.raise_middle = nn.Conv2d(_MIDDLE, _FINE, 1)
        self.unembed_depth = nn.Conv2d(_FINE, 1, 1)
        self.read_fine = nn.Conv2d(_LOW_ROWS * _FINE, _COLUMN, 1)
        self.read_middle = nn.Conv2d(GOAL_COLUMNS * _MIDDLE, _COLUMN, 1)
        self.range_blocks = nn.ModuleList(_create_column_mixer(_COLUMN) for _ in range(2))
        self.unembed_ranges = nn.Conv2d(_COLUMN, 2 * RANGE_BINS, 1)

        self.describe = nn.Conv2d(_MIDDLE, _DESCRIPTOR, 1)
        self.describe_pieces = nn.ModuleList(
            nn.Linear(width, _DESCRIPTOR) for width in (_MIDDLE, _MIDDLE + _DEEP, _PAIR)
        )
        self.view_cells = nn.Conv2d(_MIDDLE, _FINE, 1)
        self.view_columns = nn.Conv2d(_COLUMN, _PAIR, (1, 2), (1, 2))
        self.column_places = nn.Parameter(0.1 * torch.randn(1, _PAIR, 1, GOAL_COLUMNS))
        self.whole = nn.Linear(9 * _DEEP, _PAIR)
        self.unembed_goal_depth = nn.Conv2d(_MIDDLE, 1, 1)
        self.prior_whole, self.prior = nn.Linear(_PAIR, _PAIR), _GoalBinHead()

        self.absence = nn.Linear(_DESCRIPTOR, 1)
        self.read_matches = nn.Conv2d(2 * _PATCHES, _FINE, 1)
        self.goal_cells, self.goal_columns = nn.Linear(_PAIR, _FINE), nn.Linear(_PAIR, _PAIR)
        self.pool_matches = NormedConv(_FINE, _FINE, 3, 1)
        self.match_columns = nn.Conv2d(GOAL_COLUMNS // 2 * _FINE, _PAIR, 1)
        self.pair_block = _create_column_mixer(_PAIR)
        self.summarise = nn.Sequential(
            nn.Linear(5 * _PAIR + 3 * _PATCHES, 2 * _PAIR), nn.GELU(), nn.Linear(2 * _PAIR, _PAIR)
        )
        self.evidence, self.unembed_heading = _GoalBinHead(), nn.Linear(_PAIR, 2)
        axis = torch.linspace(-1, 1, GOAL_COLUMNS)
        moments = functional.pad(torch.cartesian_prod(axis, axis), (0, 1), value=1)
        self.moments: Tensor
        self.register_buffer("moments", moments, persistent=False)
        self.to(memory_format=torch.channels_last)

    def _encode_image(self, pixels: Tensor, stream: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        maps = [pixels.contiguous(memory_format=torch.channels_last)]
        for down, block in zip(self.downs, self.blocks):
            smaller = down(maps[-1], stream)
            maps.append(smaller + block(smaller, stream))
        _, fine, middle, deep = maps
        context = deep + self.spread_whole(deep.mean((2, 3)))[..., None, None]
        middle = middle + functional.interpolate(self.raise_deep(context), scale_factor=2.0)
        thirds = functional.avg_pool2d(deep, 2) if stream == _VIEW else deep
        return fine, middle + self.merge(middle, stream), deep, self.whole(thirds.flatten(1))

    def encode_view(self, pixels: Tensor) -> tuple[ViewFeatures, GeometryPrediction]:
        """Encode (B, 3, VIEW_PX, VIEW_PX) `pixels` in [-1, 1]."""
        fine, middle, _, pooled = self._encode_image(pixels, _VIEW)
        embedded = middle + self.rows
        fine = (fine + functional.interpolate(self.raise_middle(embedded), scale_factor=2.0)).relu()
        columns = self.read_fine(_stack_rows(fine[:, :, -_LOW_ROWS:]))
        coarse = self.read_middle(_stack_rows(middle))
        columns = columns + functional.interpolate(coarse, scale_factor=(1.0, 2.0))
        for block in self.range_blocks:
            columns = columns + block(columns)
        columns = functional.gelu(columns)
        ranges = self.unembed_ranges(columns)[:, :, 0].mT.reshape(-1, RANGE_COLUMNS, RANGE_BINS)
        columns = self.view_columns(columns) + self.column_places
        descriptors = functional.normalize(self.describe(middle).flatten(2).mT, dim=2)
        prior = self.prior(columns, self.prior_whole(functional.gelu(columns).mean((2, 3))))
        return (
            ViewFeatures(descriptors, self.view_cells(embedded), columns, pooled),
            GeometryPrediction(ranges, self.unembed_depth(fine), prior - 5),
        )

    def encode_goal(self, pixels: Tensor) -> GoalFeatures:
        """Encode `pixels` at half size, since the goal's content looks smaller from the robot."""
        _, middle, deep, pooled = self._encode_image(functional.avg_pool2d(pixels, 2), _GOAL)
        thirds = torch.cat([functional.avg_pool2d(middle, 2), deep], 1)
        patches = (middle.flatten(2).mT, thirds.flatten(2).mT, pooled[:, None])
        projected = [describe(patch) for describe, patch in zip(self.describe_pieces, patches)]
        descriptors = functional.normalize(torch.cat(projected, 1), dim=2)
        return GoalFeatures(descriptors, pooled, self.unembed_goal_depth(middle))

    def match_goal(self, view: ViewFeatures, goal: GoalFeatures) -> GoalMatch:
        cosines = goal.descriptors @ view.descriptors.mT
        logits = torch.cat([cosines, 0.8 + self.absence(goal.descriptors)], 2) * _SHARPNESS
        matches = logits.log_softmax(2)
        weights = matches[..., :-1].exp()
        similarity = torch.cat([cosines.mT, 8 * weights.mT], 2).unflatten(1, (GOAL_COLUMNS, -1))
        cells = self.read_matches(similarity.movedim(3, 1)) + view.cells
        cells = self.pool_matches((cells + self.goal_cells(goal.embedding)[..., None, None]).relu())
        cells = functional.avg_pool2d(cells, (2, 1))
        columns = self.match_columns(_stack_rows(cells)) + view.columns
        columns = columns + self.goal_columns(goal.embedding)[..., None, None]
        columns = columns + self.pair_block(columns)
        features = [columns.mean((2, 3)), columns.amax((2, 3)), (weights @ self.moments).flatten(1)]
        features += [view.embedding, goal.embedding, (view.embedding - goal.embedding).abs()]
        pooled = self.summarise(torch.cat(features, 1))
        return GoalMatch(self.evidence(columns, pooled), matches, self.unembed_heading(pooled))

    def forward(self, pixels: Tensor, goal: GoalFeatures) -> PerceptionOutput:
        view, geometry = self.encode_view(pixels)
        evidence = self.match_goal(view, goal).evidence
        probabilities = compute_chances(geometry.prior + evidence)
        ranges_m, depths_m = estimate_ranges(geometry.range_logits), geometry.log_depths[:, 0].exp()
        return PerceptionOutput(ranges_m, depths_m, evidence, probabilities)


def compute_chances(logits: Tensor) -> Tensor:
    """Return each goal bin's probability. The remainder is that of a goal beyond all bins."""
    return append_far_logit(logits).softmax(1)[:, :-1]


def append_far_logit(logits: Tensor) -> Tensor:
    return functional.pad(logits, (0, 1))


def to_range_bins(ranges_m: Tensor) -> Tensor:
    """Return continuous bin coordinates: 0 at MIN_RANGE_M, and RANGE_BINS at MAX_RANGE_M."""
    log_ratios = (ranges_m.clamp(MIN_RANGE_M, MAX_RANGE_M) / MIN_RANGE_M).log()
    return log_ratios * (RANGE_BINS / math.log(MAX_RANGE_M / MIN_RANGE_M))


def estimate_ranges(logits: Tensor) -> Tensor:
    """Return (B, 3, columns) range quantiles in metres from (B, columns, bins) `logits`."""
    probabilities = logits.softmax(2)[:, None]
    mass_below = probabilities.cumsum(3) - probabilities
    residuals = logits.new_tensor(_QUANTILES)[:, None, None] - mass_below
    bins = (residuals / probabilities.clamp(min=1e-9)).clamp(0, 1).sum(3)
    return MIN_RANGE_M * (bins * (math.log(MAX_RANGE_M / MIN_RANGE_M) / RANGE_BINS)).exp()
