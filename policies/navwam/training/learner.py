"""The learner for NavWAM models of any size and any set of targets."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from policies.datasets.dataset import Dataset
from policies.navwam.canvas import to_images
from policies.navwam.checkpoint import save_checkpoint
from policies.navwam.network import Network
from policies.navwam.policy import NavwamPolicy
from policies.navwam.text import ArrayCache, TextEncoder
from policies.navwam.training import lora
from policies.navwam.training.auxiliary_losses import AuxiliaryHeads
from policies.navwam.training.batches import NavwamBatch, has_expert_labels, sample_batch
from policies.navwam.training.collision_loss import integrate_positions
from policies.navwam.training.initialization import initialize_network
from policies.navwam.training.objective import CanvasObjective
from policies.training.learner import Learner, Loss
from policies.training.optimizer import make_optimizers
from policies.training.presets import ModelOptions
from policies.training.sources import Source, fit_scales
from scenes.common.errors import require
from scenes.robot.images import resize_image

_DEFAULT_HORIZON = 4


def make_learner(options: ModelOptions, datasets: Sequence[Dataset], cache: ArrayCache) -> Learner:
    return create_learner(NavwamLearner, options, datasets, cache)


def create_learner(
    learner_class: type[NavwamLearner],
    options: ModelOptions,
    datasets: Sequence[Dataset],
    cache: ArrayCache,
) -> Learner:
    """Return a `learner_class` for the network of `options`. Raise if `datasets` do not fit it."""
    network, provenance = initialize_network(options, _get_horizon(datasets[0]) or _DEFAULT_HORIZON)
    config = network.config
    should_fit = _should_fit_scales(options)
    step_s = (options.step_s or datasets[0].step_s) if should_fit else config.step_s
    for dataset in datasets:
        require(
            not has_expert_labels(dataset, step_s, options.goal_steps)
            or _get_horizon(dataset) >= config.horizon,
            f"{dataset.directory} has chunks of {_get_horizon(dataset)} waypoints and the model "
            f"has {config.horizon}. Generate it with --horizon {config.horizon}.",
        )
    learner = learner_class(network, options, cache)
    learner.earlier = provenance
    return learner


def _get_horizon(dataset: Dataset) -> int:
    return dataset.manifest["settings"]["horizon"] if dataset.manifest else 0


def _should_fit_scales(options: ModelOptions) -> bool:
    """Return whether to fit the scales to the data. Plain fine-tuning keeps the checkpoint's."""
    return options.init is None or bool(options.phase or options.step_s)


class NavwamLearner(Learner):
    def __init__(self, network: Network, options: ModelOptions, cache: ArrayCache) -> None:
        super().__init__()
        config, self._options = network.config, options
        self.name, self.view_px = config.name, config.view_px
        self._text_encoder = TextEncoder(config, cache) if config.reads_text else None
        heads = AuxiliaryHeads(config) if config.backbone == "nano" and options.hints else None
        self.objective = CanvasObjective(network, heads)
        if not config.is_small:
            transformer: Any = network.transformer
            if options.gradient_checkpointing:
                transformer.enable_gradient_checkpointing()
            if options.lora_rank:
                lora.add_adapters(transformer, options.lora_rank)

    @property
    def network(self) -> Network:
        return self.objective.network

    def prepare(self, sources: Sequence[Source]) -> dict[str, Any]:
        options, config = self._options, self.network.config
        if _should_fit_scales(options):
            config = replace(config, **fit_scales(sources, options.step_s)._asdict())
        config = self.network.config = replace(config, d_max_m=options.d_max_m or config.d_max_m)
        for source in sources:
            directory, metadata = source.dataset.directory, source.frames.metadata
            require(
                config.goal != "text" or not metadata["without_text"],
                f"{metadata['without_text']:,} of the {metadata['trajectories']:,} trajectories "
                f"in {directory} have no goal text. Put a goal.txt in each recording's "
                "directory, generate the houses again, or drop --goal text.",
            )
        if (
            self._text_encoder is not None
        ):  # now, so that the encoder and the optimiser never share a GPU
            goals = {text for source in sources for text in source.frames.iterate_texts()}
            for text in goals if config.goal == "text" else [config.prompt]:
                self._text_encoder.embed_texts([text])
            self._text_encoder.unload_encoder()
        self.sampler = partial(sample_batch, config=config, goal_steps=options.goal_steps)
        settings = {key: getattr(options, key) for key in ("goal_steps", "lora_rank", "hints")}
        return {"config": asdict(config), **settings}

    def forward(self, batch: NavwamBatch, generator: torch.Generator) -> Loss:
        return self.objective(batch, generator, self._embed_goal_text(batch))

    def assess(self, batch: NavwamBatch) -> tuple[dict[str, float], np.ndarray | None]:
        """Return the errors, and images of frame 2, the view, the prediction and its target."""
        targets, policy = self.network.config.targets, NavwamPolicy(self.network)
        seeds = [(index,) for index in range(len(batch.images))]
        inputs = (batch.images[:, :2], batch.state, seeds, self._embed_goal_text(batch))
        errors, images = {}, None
        if "action" in targets:
            actions = policy.predict(*inputs, with_views=False).actions
            expected = integrate_positions(torch.tensor(batch.teacher))
            offsets = integrate_positions(actions) - expected
            errors["ate_m"] = offsets[:, 1:].square().sum(2).mean(1).sqrt().mean().item()
        if {"value", "views"} & set(targets):
            future = policy.predict(*inputs, actions=batch.motion)
        if "value" in targets:
            errors["value_error"] = np.abs(future.value.numpy() - batch.value).mean().item()
        if "views" in targets:
            size_px = future.views.shape[-1]
            rows = batch.images[:, [0, 1, 3]]
            resized = np.array([[resize_image(image, size_px) for image in row] for row in rows])
            images = np.insert(resized, 2, to_images(future.views[:, -1]).numpy(), 1)
            errors["view_mse"] = np.mean((images[:, 2] / 255 - images[:, 3] / 255) ** 2).item()
        return errors, images

    def optimisers(self, learning_rate: float) -> list[torch.optim.Optimizer]:
        if self.network.config.is_small:
            return make_optimizers(self, learning_rate)
        trained = [weight for weight in self.parameters() if weight.requires_grad]
        return [torch.optim.AdamW(trained, learning_rate, (0.9, 0.99), 1e-8, 0.1, fused=True)]

    def save(self, path: Path, training: dict[str, Any]) -> None:
        weights = lora.merge_adapter_weights(self.network)
        save_checkpoint(path, self.network.config, weights, training)

    def _embed_goal_text(self, batch: NavwamBatch) -> Tensor | None:
        if self._text_encoder is None:
            return None
        config = self.network.config
        texts = batch.text.tolist() if config.goal == "text" else [config.prompt] * len(batch.text)
        return self._text_encoder.embed_texts(texts)
