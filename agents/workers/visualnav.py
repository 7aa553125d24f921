"""GNM, ViNT and NoMaD, built from the classes in a checkout of visualnav-transformer."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from agents.core.protocol import AgentSpec, GoalEstimates, GoalQuery, Observation
from agents.workers.checkpoint_reader import load_weights
from agents.workers.model import GNM_DOMAINS, Prediction, UpstreamModel

_FRAME_S = 0.25
_ATTENTION_KEYS = ("mha_num_attention_heads", "mha_num_attention_layers", "mha_ff_dim_factor")


class VisualNav(UpstreamModel):
    """GNM or ViNT. `config` is the checkout's training configuration."""

    _subgoal_selection = "vint"

    def __init__(
        self, checkout: str, checkpoint: str, config: dict[str, Any], **options: Any
    ) -> None:
        super().__init__(**options)
        # Upstream's README clones diffusion_policy into the checkout.
        sys.path[1:1] = [str(Path(checkout, name)) for name in ("train", "diffusion_policy")]
        self._config = config
        self._network = load_weights(self._build_network(), checkpoint).to(self.device)
        width, height = config["image_size"]
        spec = AgentSpec(
            config["model_type"],
            "",
            history=config["context_size"] + 1,
            history_interval_s=_FRAME_S,
            horizon=config["len_traj_pred"],
            waypoint_interval_s=_FRAME_S,
            can_stop=True,
            can_estimate_goals=True,
            subgoal_selection=self._subgoal_selection,
            trained_on="real robots' recordings (the GNM mixture)",
            training_domains=tuple(sorted({*GNM_DOMAINS, *config.get("datasets", ())})),
            preprocessing=f"4:3, bicubic to {width}x{height}, ImageNet normalisation",
            sampler=self._describe_sampler(),
        )
        self.set_spec(spec, self._network)

    def predict(self, batch: list[Observation], rngs: list[np.random.Generator]) -> Prediction:
        distances, paths = self._network(*self._preprocess_batch(batch))
        return paths, distances

    def estimate_goals(self, batch: Mapping[int, GoalQuery]) -> Mapping[int, GoalEstimates]:
        return {slot: self._estimate_distances(query) for slot, query in batch.items()}

    def _estimate_distances(self, query: GoalQuery) -> GoalEstimates:
        """Return each candidate's predicted distance, converted from frames to metres."""
        size = self._config["image_size"]
        goals = self.preprocess_views([[image] for image in query.candidates.values()], size)
        views = self.preprocess_views([query.observation.views], size).repeat(len(goals), 1, 1, 1)
        with torch.no_grad():
            distances = self._predict_distances(views, goals)
        # In float64, so that the conversion keeps their order and their side of a threshold.
        return GoalEstimates(distances.flatten().cpu().double().numpy() * self._spacing_m)

    def _predict_distances(self, views: torch.Tensor, goals: torch.Tensor) -> torch.Tensor:
        return self._network(views, goals)[0]

    def _preprocess_batch(self, batch: list[Observation]) -> tuple[torch.Tensor, torch.Tensor]:
        size = self._config["image_size"]
        goals = [[observation.goal_image] for observation in batch]
        views = [observation.views for observation in batch]
        return self.preprocess_views(views, size), self.preprocess_views(goals, size)

    def _get_config(self, *keys: str) -> dict[str, Any]:
        return {key: self._config[key] for key in keys}

    def _describe_sampler(self) -> str:
        return "none"

    def _build_network(self) -> torch.nn.Module:
        shared = self._get_config(
            "context_size", "len_traj_pred", "learn_angle", "obs_encoding_size"
        )
        if self._config["model_type"] == "gnm":
            from vint_train.models.gnm.gnm import GNM

            return GNM(**shared, **self._get_config("goal_encoding_size"))
        from vint_train.models.vint.vint import ViNT

        return ViNT(**shared, **self._get_config("obs_encoder", "late_fusion", *_ATTENTION_KEYS))


class Nomad(VisualNav):
    _subgoal_selection = "nomad"

    def predict(self, batch: list[Observation], rngs: list[np.random.Generator]) -> Prediction:
        def sample_noise() -> torch.Tensor:
            shape = (self._config["len_traj_pred"], 2)
            samples = np.stack([rng.standard_normal(shape, np.float32) for rng in rngs])
            return torch.from_numpy(samples).to(self.device)

        context = self._encode_images(*self._preprocess_batch(batch))
        alpha_bars = _compute_alpha_bars(self._config["num_diffusion_iters"])
        sample = sample_noise()
        for level in reversed(range(len(alpha_bars) - 1)):
            timestep = torch.full((len(batch),), level, device=self.device)
            epsilon = self._network(
                "noise_pred_net", sample=sample, timestep=timestep, global_cond=context
            )
            previous, current = alpha_bars[level : level + 2]
            beta = 1 - current / previous
            clean = ((sample - (1 - current) ** 0.5 * epsilon) / current**0.5).clamp(-1, 1)
            mean = previous**0.5 * beta * clean + (1 - beta) ** 0.5 * (1 - previous) * sample
            std = (beta * (1 - previous) / (1 - current)) ** 0.5
            sample = mean / (1 - current) + std * sample_noise()
        low, high = (sample.new_tensor(self._config["action_stats"][key]) for key in ("min", "max"))
        paths = (low + (sample + 1) / 2 * (high - low)).cumsum(1)
        return paths, self._network("dist_pred_net", obsgoal_cond=context)

    def _predict_distances(self, views: torch.Tensor, goals: torch.Tensor) -> torch.Tensor:
        return self._network("dist_pred_net", obsgoal_cond=self._encode_images(views, goals))

    def _encode_images(self, views: torch.Tensor, goals: torch.Tensor) -> torch.Tensor:
        goal_mask = torch.zeros(len(goals), dtype=torch.long, device=self.device)  # 1 would explore
        return self._network(
            "vision_encoder", obs_img=views, goal_img=goals, input_goal_mask=goal_mask
        )

    def _describe_sampler(self) -> str:
        return f"DDPM, {self._config['num_diffusion_iters']} steps, cosine schedule, one sample"

    def _build_network(self) -> torch.nn.Module:
        from diffusion_policy.model.diffusion.conditional_unet1d import ConditionalUnet1D
        from vint_train.models.nomad.nomad import DenseNetwork, NoMaD
        from vint_train.models.nomad.nomad_vint import NoMaD_ViNT, replace_bn_with_gn

        width = self._config["encoding_size"]
        encoder_config = self._get_config("context_size", *_ATTENTION_KEYS)
        encoder = NoMaD_ViNT(obs_encoding_size=width, **encoder_config)
        unet = self._get_config("down_dims", "cond_predict_scale")
        denoiser = ConditionalUnet1D(input_dim=2, global_cond_dim=width, **unet)
        return NoMaD(replace_bn_with_gn(encoder), denoiser, DenseNetwork(width))


def _compute_alpha_bars(level_count: int) -> list[float]:
    """Return 1, then the cosine schedule's signal variance fraction at each noise level."""
    curve = np.cos((np.linspace(0, 1, level_count + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
    return [1.0, *np.maximum(curve[1:] / curve[:-1], 0.001).cumprod().tolist()]
