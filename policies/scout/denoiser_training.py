"""Train the scout's denoiser on DAgger samples, with the perception network frozen."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from policies.navwam.encoder import EncoderOutput
from policies.navwam.training.objective import CanvasObjective
from policies.scout import dagger_dataset
from policies.scout.dagger_dataset import DaggerSamples
from policies.scout.mapping.spatial_memory import HEADINGS_RAD
from policies.scout.network import ScoutNetwork
from policies.scout.teacher import plan_chunk
from policies.training.learner import Learner, Loss
from policies.training.loop import TrainStep, make_accelerator
from policies.training.optimizer import make_optimizers
from policies.training.presets import Schedule
from scenes.robot.frames import wrap_angle


def train_denoiser(
    network: ScoutNetwork, samples: DaggerSamples, schedule: Schedule
) -> Iterator[dict[str, float]]:
    """Yield the loss and its terms after each step."""
    accelerator = make_accelerator(schedule.precision)
    train_step = TrainStep(accelerator, _DenoiserLearner(network), schedule)
    sampler = functools.partial(dagger_dataset.sample_batch, samples)
    yield from train_step.run_steps(sampler, range(schedule.steps))


class _HeadingLoss(nn.Module):
    """Cross-entropy with the teacher's heading, interpolated between the two nearest bins."""

    def forward(self, encoded: EncoderOutput, data: dict[str, Tensor]) -> dict[str, Tensor]:
        error_rad: Any = data["aim_rad"][:, None] - encoded.matches.new_tensor(HEADINGS_RAD)
        error_rad = abs(wrap_angle(error_rad))
        return {"aim": -((1 - error_rad / HEADINGS_RAD[1]).relu() * encoded.matches).sum(1).mean()}


class _DenoiserLearner(Learner):
    def __init__(self, network: ScoutNetwork) -> None:
        super().__init__()
        network.senses.requires_grad_(False)
        self.objective = CanvasObjective(network, _HeadingLoss())

    def forward(self, batch: DaggerSamples, generator: torch.Generator) -> Loss:
        # Where the network selects another heading than the teacher, the target is the chunk for
        # that heading, and _HeadingLoss corrects the selection. The mean of both chunks stalls.
        network: Any = self.objective.network
        with torch.no_grad():
            memories = torch.tensor(batch.memory, device=network.device)
            weights = network.front_end.score_headings(memories)[2].cpu().numpy()
        headings_rad = np.angle(weights @ np.exp(1j * HEADINGS_RAD))
        errors_rad = np.abs(wrap_angle(headings_rad - batch.aim_rad))
        for row in np.flatnonzero(errors_rad > HEADINGS_RAD[1]):
            batch.teacher[row] = plan_chunk(batch.memory[row], network.config, headings_rad[row])
        return self.objective(batch, generator)

    def optimisers(self, learning_rate: float) -> list[torch.optim.Optimizer]:
        return make_optimizers(self, learning_rate)
