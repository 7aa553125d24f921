"""Label a chunk of any origin with the motion primitive that it starts with."""

import torch
from torch import Tensor

from policies.mini.primitives import create_first_steps, create_primitives
from policies.navwam.config import NavwamConfig

_HEADING_WEIGHT = 0.01  # separates the pivots, most of which have the same first step


def find_nearest_primitives(chunks: Tensor, config: NavwamConfig) -> Tensor:
    """Return the (B,) primitives whose first steps are nearest those of (B, H, 3) `chunks`."""
    limits = config.step_m, config.step_rad
    scales = chunks.new_tensor([config.step_m, *limits])
    step_errors = (chunks[:, :1] - chunks.new_tensor(create_first_steps(*limits))) / scales
    headings = chunks.new_tensor(create_primitives(*limits))[:, ::2].sum(1)
    heading_errors = chunks[..., 2].sum(1, keepdim=True) - headings
    return torch.argmin(step_errors.square().sum(2) + _HEADING_WEIGHT * heading_errors.square(), 1)
