"""The learner of online training: the losses of every part of navwam-mini."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from policies.mini.actor import ActorOutput
from policies.mini.network import MiniNetwork
from policies.mini.training import actor_losses
from policies.mini.training.actor_losses import Critic, read_field
from policies.mini.training.batches import ActorBatch, CanvasBatch
from policies.mini.training.canvas_losses import compute_canvas_loss
from policies.navwam.checkpoint import open_checkpoint, save_checkpoint
from policies.navwam.config import MODELS, NavwamConfig
from policies.scout.pair_sampling import PerceptionBatch
from policies.scout.perception_training import PerceptionLearner, load_perception
from policies.training.learner import Learner, Loss
from policies.training.optimizer import make_optimizers
from scenes.common.errors import require
from scenes.robot.profiles import Robot

_WEIGHTS = {"imitation": 1.0, "contact": 4.0, "clearance": 1.5, "arrival": 3.0, "critic": 0.5}
_ENCODER_WEIGHT = 0.5


class OnlineBatch(NamedTuple):
    actor: ActorBatch
    canvas: CanvasBatch
    perception: PerceptionBatch | None  # None if the encoder is frozen
    ppo_weight: float
    statistics: dict[str, float]  # of the rollouts, for the log


def initialize_network(
    name: str, init: Path | None, robot: Robot
) -> tuple[MiniNetwork, dict[str, Any] | None]:
    """Return the model `name` with all weights of `init` that it shares, and their record."""
    step_m, step_rad = robot.step_limits
    camera = robot.camera_height_m, *robot.half_view
    config = replace(MODELS[name], camera=camera, step_m=step_m, step_rad=step_rad)
    if init is None:
        return MiniNetwork(config), None
    with open_checkpoint(init) as (file, record):
        source = NavwamConfig.from_record(record["config"])
        require(
            source.backbone in ("mini", "scout"),
            f"{init} is {source.name}, whose weights do not fit {name}. Give --init a checkpoint "
            "of navwam-mini, or of the scout for its encoder alone.",
        )
        prefix = "senses." if source.backbone == "scout" else ""
        network = MiniNetwork(replace(config, camera=source.camera))
        shared = {k: v for k, v in file.get_tensors().items() if k.startswith(prefix)}
        network.load_state_dict(shared, strict=False)
        return network, record["training"]


def replace_encoder(network: MiniNetwork, path: Path) -> dict[str, Any]:
    """Load the encoder of the checkpoint at `path`, and return its training record."""
    senses, config, record = load_perception(path)
    network.senses.load_state_dict(senses.state_dict())
    network.config = replace(network.config, camera=config.camera)
    return record


class OnlineLearner(Learner):
    def __init__(self, network: MiniNetwork, is_encoder_frozen: bool) -> None:
        super().__init__()
        self.name, self.view_px = network.config.name, network.config.view_px
        self.network, self.critic, self._is_encoder_frozen = network, Critic(), is_encoder_frozen
        self.perception = PerceptionLearner(network.senses, network.config)
        network.senses.requires_grad_(not is_encoder_frozen)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.network.senses.train(mode and not self._is_encoder_frozen)
        return self

    def forward(self, batch: OnlineBatch, generator: torch.Generator) -> Loss:
        (keys, steps, recent_count), device = batch.actor, self.network.device
        output: ActorOutput = self.network.actor(keys)
        parts = actor_losses.compute_imitation_losses(output, steps)
        recent, weights = slice(-recent_count, None), {**_WEIGHTS, "ppo": batch.ppo_weight}
        distances_m = read_field(steps[recent], "distance_m", device)
        estimates = self.critic(output.features[recent], distances_m)
        parts |= actor_losses.compute_ppo_losses(output.logits[recent], estimates, steps[recent])
        loss = torch.stack([weights[name] * part for name, part in parts.items()]).sum()

        primitives, odometry = (
            read_field(steps, name, device) for name in ("primitive", "odometry")
        )
        inputs = batch.canvas, output.features, primitives, odometry
        canvas_loss, canvas_parts = compute_canvas_loss(self.network, *inputs, generator)
        loss, parts = loss + canvas_loss, parts | canvas_parts
        if batch.perception:
            encoder_loss, encoder_parts = self.perception(batch.perception, generator)
            loss, parts = loss + _ENCODER_WEIGHT * encoder_loss, parts | encoder_parts
        return loss, {name: torch.tensor(x) for name, x in batch.statistics.items()} | parts

    def optimisers(self, learning_rate: float) -> list[torch.optim.Optimizer]:
        return make_optimizers(self, learning_rate)

    def save(self, path: Path, training: dict[str, Any]) -> None:
        save_checkpoint(path, self.network.config, self.network.state_dict(), training)
