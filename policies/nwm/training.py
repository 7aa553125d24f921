"""The nwm-nano learner: given one view and a motion, predict the resulting view."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from policies.nwm import diffusion
from policies.nwm.checkpoint import NWM_FORMAT, load_nwm_checkpoint
from policies.nwm.config import NANO, NwmConfig
from policies.nwm.model import denoise_latents, encode_motion, to_signed
from policies.nwm.network import NwmNetwork
from policies.training.learner import Learner, Loss
from policies.training.optimizer import make_optimizers
from policies.training.presets import ModelOptions
from policies.training.sources import Source, fit_scales
from policies.weights import find_checkpoint
from scenes.robot.frames import to_body

_PURE_NOISE_PROBABILITY = 0.8  # the default sampler uses only the last timestep
_BACKWARD_PROBABILITY = 0.15


class NwmBatch(NamedTuple):
    images: np.ndarray  # (B, 2, h, h, 3) uint8: before and after
    motion: np.ndarray  # (B, 3) the second pose in the frame of the first
    steps: np.ndarray  # (B,) negative if the second frame is the earlier one


def make_learner(options: ModelOptions, *_: object) -> Learner:
    options.reject_other_options(NANO.name, "init", "step_s", "gradient_checkpointing", "hints")
    if not options.init:
        return NwmLearner(NwmNetwork(NANO), options)
    network, provenance = load_nwm_checkpoint(find_checkpoint(options.init))
    learner = NwmLearner(network, options)
    learner.earlier = provenance
    return learner


def sample_frame_pairs(source: Source, size: int, rng: Generator, config: NwmConfig) -> NwmBatch:
    frames, stride = source.frames, source.get_stride(config.frame_s)
    indices = rng.integers(len(frames), size=size)
    before = frames.read_rows(indices)
    # Short offsets are more informative about geometry, so they are sampled more often.
    steps = np.ceil(config.stride * rng.random(size) ** 2).astype(int)
    steps[rng.random(size) < _BACKWARD_PROBABILITY] *= -1
    offsets = (steps * stride).clip(-before["frames_before"], before["frames_left"])
    after = frames.read_rows(indices + offsets)
    images = frames.read_images(np.stack([before, after], 1))
    motion = to_body(before["pose"], after["pose"])
    # A mirrored house is as likely as any, and the expert turns left more often than right.
    mirrored = rng.random(size) < 0.5
    images[mirrored] = images[mirrored, :, :, ::-1]
    motion[mirrored] *= (1, -1, -1)
    return NwmBatch(images, motion, offsets / stride)


class NwmLearner(Learner):
    def __init__(self, network: NwmNetwork, options: ModelOptions) -> None:
        super().__init__()
        self.network, self._options = network, options
        self.name, self.view_px = network.config.name, network.config.view_px

    def prepare(self, sources: Sequence[Source]) -> dict[str, Any]:
        if self._options.init is None or self._options.step_s:
            step_s, step_m, *_ = fit_scales(sources, self._options.step_s)
            self.network.config = replace(self.network.config, frame_s=step_s, spacing_m=step_m)
        self.sampler = partial(sample_frame_pairs, config=self.network.config)
        return {"config": asdict(self.network.config)}

    def forward(self, batch: NwmBatch, generator: torch.Generator) -> Loss:
        def sample_uniform() -> Tensor:
            return torch.rand(len(batch.motion), generator=generator, device=generator.device)

        timesteps = (sample_uniform() * diffusion.TIMESTEP_COUNT).long()
        timesteps[sample_uniform() < _PURE_NOISE_PROBABILITY] = diffusion.TIMESTEP_COUNT - 1
        predicted, target = self._predict_frames(batch, timesteps, generator)
        loss = (predicted.float() - target).square().mean()
        return loss, {"views": loss.detach()}

    @torch.no_grad()
    def assess(self, batch: NwmBatch) -> tuple[dict[str, float], np.ndarray | None]:
        """Return the errors, and images of the input, predicted and ground-truth views."""
        timesteps = torch.full((len(batch.motion),), diffusion.TIMESTEP_COUNT - 1)
        predicted, _ = self._predict_frames(batch, timesteps, torch.Generator().manual_seed(0))
        views = (predicted.float().clamp(-1, 1).movedim(1, 3).cpu().numpy() + 1) * 127.5
        images = np.insert(batch.images, 1, views.round().astype(np.uint8), 1)
        copy_mse, view_mse = np.square(images[:, :2] / 255 - images[:, 2:] / 255).mean((0, 2, 3, 4))
        return {"view_mse": float(view_mse), "copy_mse": float(copy_mse)}, images

    def optimisers(self, learning_rate: float) -> list[torch.optim.Optimizer]:
        return make_optimizers(self, learning_rate)

    def save(self, path: Path, training: dict[str, Any]) -> None:
        NWM_FORMAT.write_checkpoint(path, self.network.config, self.network.state_dict(), training)

    def _predict_frames(
        self, batch: NwmBatch, timesteps: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        device = self.network.pos_embed.device
        views = to_signed(torch.from_numpy(batch.images).to(device))
        timesteps = timesteps.to(device)
        past, target, alpha = views[:, :1], views[:, 1], diffusion.get_alphas_cumprod(timesteps)
        noise = torch.randn(target.shape, generator=generator, device=generator.device).to(device)
        noisy = alpha.sqrt() * target + (1 - alpha).sqrt() * noise
        motion = encode_motion(batch.motion, batch.steps, self.network.config.spacing_m)
        return denoise_latents(self.network, noisy, timesteps, past, motion)[0], target
