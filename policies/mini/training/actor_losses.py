"""The actor's losses: imitation of the teacher's costs, and clipped policy gradients (PPO)."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from policies.mini.actor import WIDTH, ActorOutput
from policies.mini.primitives import PIVOT_COUNT

ARRIVAL_M = 0.8
_TEACHER_TEMPERATURE = 0.04
_CLIP = 0.2
_MIN_ADVANTAGE_SCALE = 0.1


class Critic(nn.Module):
    """Estimates the return. It knows the goal's distance, and is used only in training."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(3 * WIDTH + 2, WIDTH), nn.GELU(), nn.Linear(WIDTH, 1, bias=False)
        )

    def forward(self, features: Tensor, distances_m: Tensor) -> Tensor:
        distances = torch.stack([distances_m.clamp(max=20) / 3, 4 / (1 + distances_m)], 1)
        return self.layers(torch.cat([features.detach().flatten(1) / 2, distances], 1))[:, 0]


def read_field(steps: np.ndarray, field: str, device: torch.device) -> Tensor:
    return torch.tensor(steps[field].copy(), device=device)


def compute_imitation_losses(output: ActorOutput, steps: np.ndarray) -> dict[str, Tensor]:
    costs, is_close, clearances_m, distances_m, offsets_m = (
        read_field(steps, field, output.logits.device).float()
        for field in ("costs", "is_close", "clearances_m", "distance_m", "subgoal_offset_m")
    )
    has_arrived = (distances_m - offsets_m).abs() < ARRIVAL_M
    targets = (-costs / _TEACHER_TEMPERATURE).softmax(1)
    cross_entropy = functional.binary_cross_entropy_with_logits
    contact = cross_entropy(output.contact_logits, is_close, reduction="none")
    log_probabilities = output.preferences.log_softmax(1)
    return {
        "imitation": functional.kl_div(log_probabilities, targets, reduction="batchmean"),
        "contact": (contact[:, :PIVOT_COUNT].mean() + 2 * contact[:, PIVOT_COUNT:].mean()) / 3,
        "clearance": functional.l1_loss(output.clearances, 4 * clearances_m),
        "arrival": cross_entropy(output.arrival_logits, has_arrived.float()),
    }


def compute_ppo_losses(logits: Tensor, estimates: Tensor, steps: np.ndarray) -> dict[str, Tensor]:
    """Return the losses of the policy's `logits` and the critic's `estimates` at recent `steps`."""
    choices, old_log_probabilities, is_on_policy, advantages, baselines = (
        read_field(steps, field, logits.device)
        for field in ("choice", "log_probability", "is_on_policy", "advantage", "baseline")
    )
    log_probabilities = logits.log_softmax(1).gather(1, choices[:, None])[:, 0]
    ratios = (log_probabilities - old_log_probabilities).clamp(max=2).exp()
    centred = advantages - advantages.mean()
    scaled = centred / centred.square().mean().sqrt().clamp(min=_MIN_ADVANTAGE_SCALE)
    objective = torch.minimum(ratios * scaled, ratios.clamp(1 - _CLIP, 1 + _CLIP) * scaled)
    return {
        "ppo": -(objective * is_on_policy).mean(),
        "critic": functional.mse_loss(estimates, baselines + advantages),
    }
