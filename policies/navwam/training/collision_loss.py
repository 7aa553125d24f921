"""A training loss on predicted chunks that pass close to obstacles.

Under goal uncertainty, behaviour cloning averages the expert's modes, and the mean of the paths on
either side of an obstacle passes through it.
"""

import torch
from torch import Tensor
from torch.nn import functional

from policies.datasets.shards import CLEARANCE_FORWARD_M, CLEARANCE_LEFT_M

_MARGIN_M = 0.15
_DISCOUNT = 0.5  # later waypoints are replanned before they are executed


def integrate_positions(actions: Tensor) -> Tensor:
    """Return the (B, H + 1, 2) forward and left positions of (B, H, 3) `actions`, from 0."""
    forward, left, turn = functional.pad(actions, (0, 0, 1, 0)).unbind(2)
    yaw = turn.cumsum(1) - turn
    steps = [yaw.cos() * forward - yaw.sin() * left, yaw.sin() * forward + yaw.cos() * left]
    return torch.stack(steps, 2).cumsum(1)


def detach_arc_lengths(arcs: Tensor) -> Tensor:
    """Return (B, H, 3) `arcs` with gradients through the turns only."""
    forward, turn = arcs[..., 0].detach(), arcs[..., 2]
    return torch.stack([forward, forward * (turn / 2).clamp(-1, 1).tan(), turn], 2)


def compute_collision_loss(actions: Tensor, clearance_map_m: Tensor) -> Tensor:
    """Return the mean metres by which `actions` violate the margin, capped at current clearance."""
    x, y = integrate_positions(actions).unbind(2)
    u = _normalize_coordinate(y, *CLEARANCE_LEFT_M[[0, -1]])
    v = _normalize_coordinate(x, *CLEARANCE_FORWARD_M[[0, -1]])
    grid = torch.stack([u, v], 2)
    clearance_m = functional.grid_sample(
        clearance_map_m[:, None], grid[:, None], padding_mode="border", align_corners=True
    )[:, 0, 0]
    margin_m = clearance_m[:, :1].detach().clamp(max=_MARGIN_M)
    weights = _DISCOUNT ** torch.arange(actions.shape[1], device=actions.device)
    return ((margin_m - clearance_m[:, 1:]).relu() * weights).sum(1).mean()


def _normalize_coordinate(offset_m: Tensor, first_m: float, last_m: float) -> Tensor:
    return (offset_m - first_m) / (last_m - first_m) * 2 - 1
