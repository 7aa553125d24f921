"""Muon for the hidden weight matrices and AdamW for the rest.

torch.optim.Muon rejects convolution weights.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.03
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_MIN_DIMENSION = 32


class Muon(torch.optim.Optimizer):
    """Steps along the orthogonalised momentum, scaled to suit AdamW's learning rates."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                momentum.lerp_(weight.grad, 1 - _MOMENTUM)
                update = orthogonalize_matrix(weight.grad.lerp(momentum, _MOMENTUM).flatten(1))
                weight.mul_(1 - group["lr"] * _WEIGHT_DECAY)
                step_size = group["lr"] * 0.2 * max(update.shape) ** 0.5
                weight.sub_(update.view_as(weight), alpha=step_size)


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with all singular values close to 1, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T.contiguous()
    a, b, c = _NEWTON_SCHULZ
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def make_optimizers(model: nn.Module, lr: float) -> list[torch.optim.Optimizer]:
    muon_weights: list[Tensor] = []
    adamw_weights: list[Tensor] = []
    for name, weight in model.named_parameters():
        if not weight.requires_grad:
            continue
        is_matrix = name.endswith("weight") and weight.ndim > 1 and "embed" not in name
        uses_muon = is_matrix and min(weight.flatten(1).shape) >= _MIN_DIMENSION
        (muon_weights if uses_muon else adamw_weights).append(weight)
    adamw = torch.optim.AdamW(adamw_weights, lr, (0.9, 0.99), weight_decay=0, fused=True)
    return [Muon(muon_weights, lr), adamw]
