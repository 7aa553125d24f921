"""The actor: filters shared by all headings read the memory, and score each motion primitive."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from policies.mini import memory
from policies.mini.memory import MemoryAttention, MemoryKeys
from policies.mini.primitives import HEADINGS_RAD, PIVOT_COUNT, PRIMITIVE_COUNT
from policies.scout.mapping.perception_output import GOAL_BINS, RINGS_M
from scenes.robot.camera import RANGE_COLUMNS

WIDTH = 96
CLEARANCE_SAMPLES = 4  # along each primitive
_DILATIONS = (1, 1, 2, 4)  # in headings
_AHEAD = [-3, -2, -1, 0, 1, 2, 3]  # the headings that an arc can sweep
_LAGS = [1, 2, 4, 8, 15]  # in steps, of the earlier poses that are inputs
_OUTPUTS = 2 + CLEARANCE_SAMPLES
_PIVOT_AVERSION, _ARC_AVERSION = 4.0, 12.0
_PIVOT_PENALTY = 1.2  # without it, an uncertain policy spends half of its steps turning on the spot
_TEMPERATURE = 0.4


class ActorOutput(NamedTuple):
    logits: Tensor  # (B, PRIMITIVE_COUNT) of the policy: the preference, less the risk of contact
    preferences: Tensor  # (B, PRIMITIVE_COUNT)
    contact_logits: Tensor  # (B, PRIMITIVE_COUNT)
    clearances: Tensor  # (B, PRIMITIVE_COUNT, CLEARANCE_SAMPLES), an auxiliary prediction
    arrival_logits: Tensor  # (B,) of being within stopping distance of the goal
    features: Tensor  # (B, 3, WIDTH): of all headings, of the headings ahead, and of the goal


class _HeadingBlock(nn.Module):
    def __init__(self, dilation: int) -> None:
        super().__init__()
        self.dilation, self.norm = dilation, nn.LayerNorm(WIDTH)
        self.window, self.overview = nn.Linear(3 * WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.merge = nn.Linear(WIDTH, WIDTH)

    def forward(self, features: Tensor) -> Tensor:
        x = self.norm(features)
        window = torch.cat([x.roll(self.dilation, 1), x, x.roll(-self.dilation, 1)], 2)
        hidden = self.window(window) + self.overview(x.max(1, keepdim=True).values)
        return features + self.merge(functional.gelu(hidden))


class Actor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = MemoryAttention()
        self.read_queries = nn.Linear(len(memory.QUERY_RANGES_M) * memory.QUERY_WIDTH, WIDTH)
        self.embed_motion = nn.Linear(3 * len(_LAGS) + 6, WIDTH)
        self.read_goal = nn.Linear(GOAL_BINS + len(RINGS_M) + 2, WIDTH)
        self.goal_headings = nn.Linear(WIDTH, 8 * len(HEADINGS_RAD))
        self.embed_goal_headings = nn.Linear(8, WIDTH)
        self.blocks = nn.Sequential(*map(_HeadingBlock, _DILATIONS), nn.LayerNorm(WIDTH))
        self.read_ahead = nn.Linear(len(_AHEAD) * WIDTH + 2 * RANGE_COLUMNS, 2 * WIDTH)
        self.ahead_block = nn.Linear(2 * WIDTH, WIDTH)
        self.unembed_pivots = nn.Linear(WIDTH, _OUTPUTS)
        self.unembed_arcs = nn.Linear(WIDTH, (PRIMITIVE_COUNT - PIVOT_COUNT) * _OUTPUTS)
        self.unembed_arrival = nn.Linear(3 * WIDTH, 1)
        is_pivot = torch.arange(PRIMITIVE_COUNT) < PIVOT_COUNT
        self.log_aversion = nn.Parameter(
            torch.where(is_pivot, _PIVOT_AVERSION, _ARC_AVERSION).log()
        )
        self.angles: Tensor
        self.is_pivot: Tensor
        self.register_buffer("is_pivot", is_pivot.float(), persistent=False)
        self.register_buffer("angles", torch.tensor(HEADINGS_RAD).float(), persistent=False)

    def forward(self, keys: MemoryKeys) -> ActorOutput:
        current = keys.entries[keys.indices[:, 0]]
        goal = functional.gelu(self.read_goal(_describe_goal(current)))
        goal_headings = self.goal_headings(goal).unflatten(1, (len(HEADINGS_RAD), -1))
        features = self.read_queries(self.attention(keys)) + self.embed_goal_headings(goal_headings)
        features = self.blocks(features + self.embed_motion(self._describe_motion(keys)))
        nearness = 1 / current[:, memory.RANGE_ROWS, :2].flatten(1) - 1
        ahead = self.read_ahead(torch.cat([features[:, _AHEAD].flatten(1), nearness / 2], 1))
        ahead = functional.gelu(self.ahead_block(functional.gelu(ahead)))

        headings = self.unembed_pivots(features)
        arcs = self.unembed_arcs(ahead).unflatten(1, (-1, _OUTPUTS)) + headings[:, :1]
        outputs = torch.cat([headings[:, 1:], arcs], 1)
        preferences, contact_logits = 2 * outputs[..., 0], 3 * outputs[..., 1] - 2
        penalties = self.log_aversion.exp() * contact_logits.detach().sigmoid()
        summary = torch.stack([features.max(1).values, ahead, goal], 1)
        arrival_logits = self.unembed_arrival(summary.flatten(1))[:, 0] - 4
        logits = (preferences - penalties - _PIVOT_PENALTY * self.is_pivot) / _TEMPERATURE
        return ActorOutput(
            logits, preferences, contact_logits, outputs[..., 2:], arrival_logits, summary
        )

    def _describe_motion(self, keys: MemoryKeys) -> Tensor:
        """Return (B, headings, n) features: the earlier poses, relative to each heading."""
        indices = torch.where(keys.ages[:, _LAGS] < 0, keys.indices[:, :1], keys.indices[:, _LAGS])
        poses = keys.entries[:, memory.POSE_ROW]
        current, angles = poses[keys.indices[:, :1]], self.angles[:, None]
        earlier = torch.cat([poses[indices], torch.zeros_like(current)], 1)  # the last is the start
        x, y, yaw = memory.to_relative_poses(current, earlier)[:, None].unbind(3)
        spans_m = x.new_tensor([*(0.15 * lag for lag in _LAGS), 6])
        along = ((x * angles.cos() + y * angles.sin()) / spans_m).tanh()
        elapsed = keys.ages.max(1).values.to(x)[:, None, None]
        shared = [(3 * (yaw[..., :-1] - angles).cos() - 3).exp(), (-elapsed / 12).exp()]
        shared += [((x.square() + y.square()).sqrt() / spans_m).tanh()[..., 1:], angles.cos()]
        shared += [angles.sin(), angles.abs() / 2, (elapsed / 100).tanh()]
        return torch.cat([along, *(part.expand(*along.shape[:2], -1) for part in shared)], 2)


def _describe_goal(entries: Tensor) -> Tensor:
    """Return the goal's probability in each bin and ring, and its heading, from one view."""
    inside = entries[:, memory.GOAL_ROWS, 2] / 4
    probabilities = torch.cat([inside, entries[:, memory.OUTSIDE_ROWS].flatten(1)], 1)
    rings = probabilities.unflatten(1, (-1, len(RINGS_M))).sum(1).cumsum(1)
    heading = entries[:, memory.CAMERA_ROW, 2:]
    return torch.cat([3 * (probabilities + 1e-6).sqrt(), 3 * rings, heading], 1)
