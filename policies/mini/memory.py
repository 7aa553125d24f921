"""The memory: the encoder's outputs for earlier views, each tagged with its odometry.

It is read by attention. Each query is a point around the robot, and attends to the pixel column
that shows that point in every stored view. A network computes the weights and the values.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from policies.mini.primitives import HEADINGS_RAD
from policies.scout.mapping.perception_output import GOAL_BINS, GOAL_COLUMNS, RINGS_M
from policies.scout.perception import (
    GeometryPrediction,
    GoalMatch,
    append_far_logit,
    estimate_ranges,
)
from scenes.robot.camera import RANGE_COLUMNS

# Each bank keeps one view in `stride` steps, in `size` slots.
_BANKS = ((1, 16), (3, 32), (11, 28))
SLOT_COUNT = sum(size for _, size in _BANKS)
SPAN_STEPS = max(stride * size for stride, size in _BANKS)

# An entry is a table of ENTRY_WIDTH columns, so that a query reads whole rows.
ENTRY_WIDTH = 4
POSE_ROW, CAMERA_ROW = 0, 1
_VIEW_BINS = GOAL_COLUMNS * len(RINGS_M)
RANGE_ROWS = slice(2, 2 + RANGE_COLUMNS)
GOAL_ROWS = slice(RANGE_ROWS.stop, RANGE_ROWS.stop + _VIEW_BINS)
OUTSIDE_ROWS = slice(GOAL_ROWS.stop, GOAL_ROWS.stop + (GOAL_BINS - _VIEW_BINS) // ENTRY_WIDTH)
ENTRY_SHAPE = (OUTSIDE_ROWS.stop, ENTRY_WIDTH)

QUERY_RANGES_M = (0.2, 0.35, 0.5, 0.7, 0.95, 1.3, 1.8, 2.4, 3.1, 4.0, 5.2, 7.0)
_HEADS, _HEAD_WIDTH, _HIDDEN_WIDTH = 3, 4, 32
_SPLIT = [_HEADS, _HEADS * _HEAD_WIDTH]  # attention logits, then values
QUERY_WIDTH = sum(_SPLIT)
_CPU_CHUNK_SIZE = 16  # examples, whose pairs then fit the processor's cache
_MAX_DEPTH_M, _MAX_OCCLUDED_M = 6.0, 0.8


class MemoryKeys(NamedTuple):
    """The stored views that each of B queries reads. Column n < 16 is the view of n steps ago."""

    entries: Tensor  # (N, *ENTRY_SHAPE), which may hold those of many episodes
    indices: Tensor  # (B, SLOT_COUNT) into `entries`
    ages: Tensor  # (B, SLOT_COUNT) in steps; negative where there is no view
    # (B,) steps since the goal changed. Older entries' GOAL_ROWS are read as 0, as if cleared.
    goal_ages: Tensor | None = None


def create_entries(
    geometry: GeometryPrediction, match: GoalMatch, odometry: Tensor, camera: Tensor
) -> Tensor:
    """Return (B, *ENTRY_SHAPE). `camera` is (B, 3): the range scale, then the half view."""
    ranges_m = estimate_ranges(geometry.range_logits) * camera[:, :1, None]
    nearest_m = -functional.max_pool1d(-ranges_m[:, 1:2], 9, 1, 4)
    probabilities = append_far_logit(geometry.prior + match.evidence).softmax(1)
    evidence, inside = (
        bins[:, None, :_VIEW_BINS].unflatten(2, (GOAL_COLUMNS, -1))
        for bins in (match.evidence / 4, probabilities)
    )
    pooled = functional.max_pool2d(evidence, 3, 1, 1), 9 * functional.avg_pool2d(inside, 3, 1, 1)
    rows = [
        torch.cat([odometry, camera[:, :1]], 1)[:, None],
        torch.cat([camera[:, 1:], match.heading], 1)[:, None],
        torch.cat([ranges_m, nearest_m], 1).mT,
        torch.cat([evidence, pooled[0], 4 * inside, pooled[1]], 1).flatten(2).mT,
        probabilities[:, _VIEW_BINS:GOAL_BINS].unflatten(1, (-1, ENTRY_WIDTH)),
    ]
    return torch.cat(rows, 1)


def mirror_entries(entries: Tensor) -> Tensor:
    """Return (B, *ENTRY_SHAPE) `entries` with left and right exchanged."""
    signs = entries.new_tensor([[1, -1, -1, 1], [1, 1, 1, -1]])
    rings = len(RINGS_M)
    inside = entries[:, GOAL_ROWS].unflatten(1, (-1, rings)).flip(1).flatten(1, 2)
    outside = entries[:, OUTSIDE_ROWS].flatten(1).unflatten(1, (-1, rings)).flip(1)
    rows = [entries[:, : RANGE_ROWS.start] * signs, entries[:, RANGE_ROWS].flip(1), inside]
    return torch.cat([*rows, outside.reshape(len(entries), -1, ENTRY_WIDTH)], 1)


def select_memory_steps(steps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ages and the slots, each (B, SLOT_COUNT), of the views remembered at `steps`."""
    ages, slots, first_slot, min_age = [], [], 0, 0
    for stride, size in _BANKS:
        counts = steps[:, None] // stride - torch.arange(size, device=steps.device)
        age = steps[:, None] - counts * stride
        ages.append(torch.where((counts >= 0) & (age >= min_age), age, -1))
        slots.append(first_slot + (counts + size) % size)
        first_slot, min_age = first_slot + size, stride * size
    return torch.cat(ages, 1), torch.cat(slots, 1)


def write_memory(memory: Tensor, entries: Tensor, steps: Tensor) -> tuple[Tensor, MemoryKeys]:
    """Return (B, SLOT_COUNT, *ENTRY_SHAPE) `memory` with the `entries` of `steps`, and its keys."""
    is_written = [
        steps[:, None] % (stride * size) == stride * torch.arange(size, device=steps.device)
        for stride, size in _BANKS
    ]
    memory = torch.where(torch.cat(is_written, 1)[..., None, None], entries[:, None], memory)
    ages, slots = select_memory_steps(steps)
    first_slots = SLOT_COUNT * torch.arange(len(steps), device=steps.device)[:, None]
    return memory, MemoryKeys(memory.flatten(0, 1), first_slots + slots, ages)


def to_relative_poses(origins: Tensor, poses: Tensor) -> Tensor:
    """Return planar `poses` in the frames of `origins`. Both are (..., 3 or more)."""
    forward_m, left_m, yaw = (poses[..., :3] - origins[..., :3]).unbind(-1)
    cos, sin = origins[..., 2].cos(), origins[..., 2].sin()
    return torch.stack([cos * forward_m + sin * left_m, cos * left_m - sin * forward_m, yaw], -1)


class MemoryAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed_pairs = nn.Linear(4 * ENTRY_WIDTH, _HIDDEN_WIDTH)
        self.unembed_pairs = nn.Linear(_HIDDEN_WIDTH, QUERY_WIDTH)
        angles = torch.tensor(HEADINGS_RAD, dtype=torch.float32)[:, None]
        ranges_m = torch.tensor(QUERY_RANGES_M)
        x, y = (angles.cos() * ranges_m).flatten(), (angles.sin() * ranges_m).flatten()
        self.queries: Tensor
        self.rings_m: Tensor
        self.register_buffer("queries", torch.stack([x, y, torch.ones_like(x)]), persistent=False)
        self.register_buffer("rings_m", torch.tensor(RINGS_M[:-1]).float(), persistent=False)

    def forward(self, keys: MemoryKeys) -> Tensor:
        """Return the (B, headings, ranges * QUERY_WIDTH) result of every query."""
        if keys.entries.is_cuda or len(keys.ages) <= _CPU_CHUNK_SIZE:
            return self._attend(keys)
        chunks = zip(*(part.split(_CPU_CHUNK_SIZE) for part in keys[1:] if part is not None))
        return torch.cat([self._attend(MemoryKeys(keys.entries, *chunk)) for chunk in chunks])

    def _attend(self, keys: MemoryKeys) -> Tensor:
        targets, features = self._describe_pairs(keys)
        # Pairs are the last axis, so that elementwise operations are vectorised.
        outputs = _apply_to_columns(self.embed_pairs, features).relu_()
        logits, values = _apply_to_columns(self.unembed_pairs, outputs).split(_SPLIT)
        weights = logits.clamp(-12, 8).exp()
        weighted = torch.cat([weights, (values.unflatten(0, (-1, _HEADS)) * weights).flatten(0, 1)])
        sums = weighted.new_zeros(QUERY_WIDTH, keys.ages.shape[0] * self.queries.shape[1])
        totals, values = sums.scatter_add(1, targets.expand_as(weighted), weighted).split(_SPLIT)
        totals = totals + 1  # a query can attend to no view
        means = (values.unflatten(0, (-1, _HEADS)) / totals).flatten(0, 1)
        results = torch.cat([totals.log() / 2, means]).T
        return results.reshape(-1, len(HEADINGS_RAD), len(QUERY_RANGES_M) * QUERY_WIDTH)

    def _describe_pairs(self, keys: MemoryKeys) -> tuple[Tensor, Tensor]:
        """Return the query index and the features of each pair whose view can show its query."""
        table, query_count = keys.entries.flatten(0, 1), self.queries.shape[1]
        examples, columns = (keys.ages >= 0).nonzero().unbind(1)
        first_rows = keys.indices[examples, columns] * ENTRY_SHAPE[0]
        origins, half_widths = table[first_rows + POSE_ROW], table[first_rows + CAMERA_ROW, :1]
        current = table[keys.indices[examples, 0] * ENTRY_SHAPE[0] + POSE_ROW]
        x, y, yaw = to_relative_poses(origins, current).unbind(1)
        depths_m = torch.stack([yaw.cos(), -yaw.sin(), x], 1) @ self.queries
        offsets = torch.stack([yaw.sin(), yaw.cos(), y], 1) / half_widths @ self.queries
        pairs = ((offsets.abs() < depths_m) & (depths_m < _MAX_DEPTH_M)).flatten().nonzero()[:, 0]

        views, depths_m = pairs // query_count, depths_m.flatten().index_select(0, pairs)
        slopes = offsets.flatten().index_select(0, pairs) / depths_m  # from 1 at the left to -1
        range_columns = ((1 - slopes) * (RANGE_COLUMNS / 2 - 1e-3)).long()
        rows = first_rows.index_select(0, views) + RANGE_ROWS.start + range_columns
        gaps_m = table.index_select(0, rows) - depths_m[:, None]
        kept = (gaps_m[:, 2] > -_MAX_OCCLUDED_M).nonzero()[:, 0]
        pairs, views, depths_m, slopes, range_columns, gaps_m = (
            part.index_select(0, kept)
            for part in (pairs, views, depths_m, slopes, range_columns, gaps_m)
        )

        ages = keys.ages[examples, columns].to(x)
        recency = [(ages == 0).to(x), (-ages / 6).exp(), ages / 100]
        per_view = torch.stack([half_widths[:, 0], origins[:, 3], *recency], 1)
        per_view = per_view.index_select(0, views)
        distances = depths_m * (1 + (slopes * per_view[:, 0]).square()).sqrt() / per_view[:, 1]
        bins = range_columns // (RANGE_COLUMNS // GOAL_COLUMNS) * len(RINGS_M)
        # Some query ranges equal a ring's edge, where rounding would differ between runtimes.
        bins = bins + torch.bucketize(distances - 1e-4, self.rings_m)
        goal = table.index_select(0, first_rows.index_select(0, views) + GOAL_ROWS.start + bins)
        if keys.goal_ages is not None:
            goal = goal * (ages <= keys.goal_ages[examples]).index_select(0, views)[:, None]
        gaps_m = gaps_m.T.contiguous()
        scalars = [gaps_m[1].clamp(max=3) / 1.5, (gaps_m[2] - gaps_m[0]).clamp(max=1)]
        scalars += [depths_m / 2 - 1, (2 - depths_m).clamp(0, 1.5), slopes.square()]
        features = [(4 * gaps_m).clamp(-1.5, 1.5), goal.T, torch.stack(scalars), per_view.T[2:]]
        first_queries = (examples * query_count).index_select(0, views)
        return first_queries + pairs % query_count, torch.cat(features)


def _apply_to_columns(layer: nn.Linear, columns: Tensor) -> Tensor:
    return torch.addmm(layer.bias[:, None], layer.weight, columns)
