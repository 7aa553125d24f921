"""Fine-tune navwam-mini on recorded or simulated trajectories.

The encoder is frozen: recordings have no depth, so training it would corrupt its obstacle ranges.
The actor imitates the data, and keeps the initial contact and arrival estimates by distillation.
"""

import copy
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from policies.datasets.dataset import Dataset
from policies.mini.actor import ActorOutput
from policies.mini.memory import SLOT_COUNT, MemoryKeys
from policies.mini.network import MiniNetwork
from policies.mini.primitive_matching import find_nearest_primitives
from policies.mini.training.batches import CanvasBatch
from policies.mini.training.canvas_losses import compute_canvas_loss
from policies.navwam.canvas import to_pixels
from policies.navwam.text import ArrayCache
from policies.navwam.training.learner import NavwamLearner, create_learner
from policies.navwam.training.mini_batches import MAX_HISTORY, MiniBatch, sample_mini_batch
from policies.scout.perception import GoalFeatures
from policies.training.learner import Learner, Loss
from policies.training.presets import ModelOptions
from policies.training.sources import Source
from scenes.common.errors import require

_OPTIONS = ("init", "phase", "horizon", "step_s", "d_max_m", "targets", "goal", "goal_steps")
_WEIGHTS = {"imitation": 0.3, "contact": 2.0, "arrival": 1.0}
_LOGIT_SCALE = 0.4  # in the imitation loss, so that the policy samples near the data's mode


def make_learner(options: ModelOptions, datasets: Sequence[Dataset], cache: ArrayCache) -> Learner:
    name = options.model or "A mini model"
    require(
        options.init,
        f"{name} learns its encoder and its memory in simulation. Train it with --online and no "
        "--data, or fine-tune a checkpoint with --init.",
    )
    require(options.goal != "text", f"{name} takes only image goals. Drop --goal text.")
    options.reject_other_options(name, *_OPTIONS, "recording_robot")
    return create_learner(MiniLearner, options, datasets, cache)


class MiniLearner(NavwamLearner):
    def __init__(self, network: MiniNetwork, options: ModelOptions, cache: ArrayCache) -> None:
        super().__init__(network, options, cache)
        network.senses.requires_grad_(False)
        self.initial_actor = copy.deepcopy(network.actor).requires_grad_(False)

    @property
    def network(self) -> MiniNetwork:
        assert isinstance(self.objective.network, MiniNetwork)
        return self.objective.network

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.network.senses.eval()
        return self

    def prepare(self, sources: Sequence[Source]) -> dict[str, Any]:
        settings, options = super().prepare(sources), self._options
        config, robot = self.network.config, options.recording_robot
        self.network.first_steps = MiniNetwork(config).first_steps  # they depend on step_rad
        self.sampler = partial(
            sample_mini_batch, config=config, goal_steps=options.goal_steps, recording_robot=robot
        )
        return {**settings, "recording_robot": robot and asdict(robot)}

    def forward(self, batch: Any, generator: torch.Generator) -> Loss:
        network, to_tensor = self.network, partial(torch.tensor, device=self.network.device)
        keys, log_depths = self._encode_history(batch)
        primitives = find_nearest_primitives(to_tensor(batch.teacher), network.config)
        output: ActorOutput = network.actor(keys)
        initial: ActorOutput = self.initial_actor(keys)
        # The demonstrated primitive had no contact, whatever the encoder estimates.
        contacts = initial.contact_logits.sigmoid().scatter(1, primitives[:, None], 0)
        cross_entropy = functional.binary_cross_entropy_with_logits
        parts = {
            "imitation": functional.cross_entropy(_LOGIT_SCALE * output.logits, primitives),
            "contact": cross_entropy(output.contact_logits, contacts),
            "arrival": cross_entropy(output.arrival_logits, initial.arrival_logits.sigmoid()),
        }
        inputs = output.features, primitives, to_tensor(batch.state)
        canvas_batch = self._create_canvas_batch(batch, log_depths)
        loss, canvas_parts = compute_canvas_loss(network, canvas_batch, *inputs, generator)
        loss = loss + sum(_WEIGHTS[name] * part for name, part in parts.items())
        return loss, parts | canvas_parts

    def assess(self, batch: Any) -> tuple[dict[str, float], np.ndarray | None]:
        """Return the errors with an empty memory. `batch` comes from one source."""
        self.network.camera = self.network.camera.new_tensor(batch.cameras[:1])
        return super().assess(batch)

    @torch.no_grad()
    def _encode_history(self, batch: MiniBatch) -> tuple[MemoryKeys, Tensor]:
        """Return each example's memory, and the log depths of its current view."""
        network, to_tensor = self.network, partial(torch.tensor, device=self.network.device)
        mask = to_tensor(batch.history_mask)
        examples = mask.nonzero()[:, 0]
        goals = network.senses.encode_goal(to_pixels(to_tensor(batch.images[:, 0])))
        entries, log_depths = network.observe_views(
            to_pixels(to_tensor(batch.history_images)),
            GoalFeatures(*(field[examples] for field in goals)),
            to_tensor(batch.history_odometry),
            to_tensor(batch.cameras)[examples],
        )
        mask = functional.pad(mask, (0, SLOT_COUNT - MAX_HISTORY))
        indices = mask.flatten().cumsum(0).view_as(mask) - 1
        ages = torch.where(mask, torch.arange(SLOT_COUNT, device=mask.device), -1)
        return MemoryKeys(entries.float(), indices, ages), log_depths[indices[:, 0]]

    @torch.no_grad()
    def _create_canvas_batch(self, batch: MiniBatch, log_depths: Tensor) -> CanvasBatch:
        """Return the denoiser's batch. The decoder's flow target uses estimated depths."""
        network, future_log_depths = self.network, log_depths
        if network.decoder is not None:
            pixels = to_pixels(torch.tensor(batch.images[:, -1], device=network.device))
            future_log_depths = network.senses.encode_view(pixels)[1].log_depths
        # The two future views are one step apart, and share the estimate of the second.
        depths_m = future_log_depths.float().exp().cpu().numpy() * batch.cameras[:, :1, None, None]
        return CanvasBatch(
            batch.images[:, 1:],
            batch.teacher,
            batch.motion,
            batch.followed,
            batch.future_state,
            batch.value,
            log_depths.float().cpu().numpy(),
            depths_m.repeat(2, 1),
            batch.cameras,
        )
