"""The distance between a predicted view's descriptors and a goal image's."""

import torch
from torch import Tensor

from policies.mini.view_head import create_cell_grid
from policies.scout.perception import GOAL_GRIDS

_TEMPERATURE = 0.1
_DISPLACEMENT_WEIGHT = 0.2


class FeatureCost:
    """Each goal patch costs the soft minimum, over the predicted cells, of a sum of two distances.

    One is between their descriptors, and the other between their positions in the image. Without
    the minimum, the cost would be flat until the predicted view almost equals the goal image.
    """

    def __init__(self, device: torch.device | str) -> None:
        axes = [(2 * torch.arange(side) + 1) / side - 1 for side in GOAL_GRIDS]
        patches = torch.cat([torch.cartesian_prod(axis, axis).flip(1) for axis in axes])
        displacements = torch.cdist(patches, create_cell_grid().flatten(1).T)
        self._position_costs = (_DISPLACEMENT_WEIGHT * displacements).to(device)

    def __call__(self, predicted: Tensor, goal: Tensor) -> Tensor:
        """Return the (N,) costs of (N, 12, 12, D) `predicted`, for (patches, D) `goal`."""
        cells = predicted.flatten(1, 2)
        distances = 1 + cells.square().sum(2)[:, None] - 2 * goal @ cells.mT
        logits = (distances + self._position_costs) / -_TEMPERATURE
        return -_TEMPERATURE * logits.logsumexp(2).mean(1)
