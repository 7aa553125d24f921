"""NWM inference: predict the future view from past views and a sequence of actions."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from policies.datasets.waypoint_units import encode_translation
from policies.flops import count_flops
from policies.nwm import diffusion
from policies.nwm.network import NwmNetwork
from scenes.robot.frames import compose_poses, wrap_angle
from scenes.robot.images import resize_image

_LATENT_SCALE = 0.18215
_TIME_FRAMES = 128
_VAE_BATCH_SIZE = 16  # the VAE's activations at 224 px are far larger than the transformer's
# The highest embedding frequency is 1 rad per unit, too low for nano to distinguish actions.
_NANO_ACTION_GAIN = 4.0

NoiseFn = Callable[[], Tensor]
Motion = tuple[Tensor, Tensor]  # the network's action and time inputs


def encode_motion(motions: np.ndarray, frames: np.ndarray, spacing_m: float) -> Motion:
    """Return the network's action and time inputs for (B, 3) `motions` over (B,) `frames`."""
    translation = encode_translation(motions[:, :2], spacing_m)
    action = np.column_stack([translation, wrap_angle(motions[:, 2])])
    return torch.tensor(action).float(), torch.tensor(frames / _TIME_FRAMES).float()


def to_signed(views: Tensor) -> Tensor:
    """Return (..., h, h, 3) `views` in [0, 255] as (..., 3, h, h) in [-1, 1]."""
    return views.movedim(-1, -3) / 127.5 - 1


def denoise_latents(
    network: NwmNetwork, noisy: Tensor, timesteps: Tensor, past: Tensor, motion: Motion
) -> tuple[Tensor, Tensor | float]:
    """Return the clean frames, and the variance weight that `sample_ddpm` takes."""
    action, time = (part.to(noisy.device) for part in motion)
    alpha = diffusion.get_alphas_cumprod(timesteps)
    if not network.config.released:
        # At high noise the input approaches the newest view, so copying it is trivial to learn.
        start = alpha.sqrt() * noisy + (1 - alpha) * past[:, -1]
        return network(start, timesteps, past, _NANO_ACTION_GAIN * action, time), 0.0
    with torch.autocast("cuda", torch.bfloat16, enabled=noisy.is_cuda):
        noise, variance_weight = network(noisy, timesteps, past, action, time).float().chunk(2, 1)
    return (noisy - (1 - alpha).sqrt() * noise) / alpha.sqrt(), (variance_weight + 1) / 2


class NwmWorldModel:
    """`vae` is a diffusers AutoencoderKL, or None where the latents are pixels."""

    def __init__(
        self, network: NwmNetwork, vae: Any, spacing_m: float, steps: int, device: str
    ) -> None:
        self.config, self._spacing_m, self._steps = network.config, spacing_m, steps
        self._network, self._device = network.to(device).eval(), device
        self._vae = vae and vae.to(device).eval()

    @torch.inference_mode()
    def encode_context(self, views: np.ndarray, seed: Any) -> Tensor:
        """Return the context latents of uint8 (context, H, W, 3) `views`, oldest first."""
        resized = np.stack([resize_image(view, self.config.view_px) for view in views])
        pixels = to_signed(torch.from_numpy(resized).to(self._device))
        frame_seeds = np.random.default_rng(seed).integers(2**32, size=len(views))
        return self._encode_pixels(pixels, self._create_noise_sampler(frame_seeds))

    @torch.inference_mode()
    def predict_views(self, past: Tensor, plans: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Return the (N, h, h, 3) view in [0, 255] after each row of (N, H, 3) `plans`."""
        noise, past = self._create_noise_sampler(seeds), past.expand(len(plans), -1, -1, -1, -1)
        for start_index in range(0, plans.shape[1], self.config.stride):
            segments = plans[:, start_index : start_index + self.config.stride]
            motions = np.array([functools.reduce(compose_poses, row) for row in segments.tolist()])
            motion = encode_motion(motions, np.full(len(plans), segments.shape[1]), self._spacing_m)
            latents = self._sample_latents(past, motion, noise, self._steps)
            pixels = self._decode_latents(latents).clamp(-1, 1)
            if start_index + self.config.stride < plans.shape[1]:
                past = torch.cat([past[:, 1:], self._encode_pixels(pixels, noise)[:, None]], 1)
        return ((pixels.movedim(1, 3) + 1) * 127.5).cpu().numpy()

    @torch.no_grad()
    def count_flops(self, rollouts: int, horizon: int) -> float:
        """Return the FLOPs of `encode_context` and `rollouts` rollouts of `horizon` steps."""
        config, noise = self.config, self._create_noise_sampler(np.zeros(1, int))
        pixels = torch.zeros(1, 3, config.view_px, config.view_px, device=self._device)
        past = noise()[:, None].expand(-1, config.context, -1, -1, -1)
        motion = encode_motion(np.zeros((1, 3)), np.ones(1), 1.0)
        encode = count_flops(lambda: self._encode_pixels(pixels, noise))
        predict = count_flops(lambda: self._sample_latents(past, motion, noise, 1)) * self._steps
        decode = count_flops(lambda: self._decode_latents(noise()))
        prediction_count = -(-horizon // config.stride)
        rollout_flops = prediction_count * (predict + decode + encode) - encode
        return float(config.context * encode + rollouts * rollout_flops)

    def _sample_latents(self, past: Tensor, motion: Motion, noise: NoiseFn, steps: int) -> Tensor:
        def denoise_timestep(noisy: Tensor, timestep: int) -> tuple[Tensor, Tensor | float]:
            timesteps = torch.full((len(noisy),), timestep, device=self._device)
            return denoise_latents(self._network, noisy, timesteps, past, motion)

        return diffusion.sample_ddpm(denoise_timestep, noise, steps)

    def _create_noise_sampler(self, seeds: np.ndarray) -> NoiseFn:
        """Return a function that samples one frame per seed. Equal `seeds` get equal noise."""
        unique_seeds, inverse = np.unique(seeds, return_inverse=True)
        rngs = [np.random.default_rng(seed) for seed in unique_seeds]
        shape = (self.config.channels, self.config.latent_px, self.config.latent_px)

        def sample_noise() -> Tensor:
            frames = np.stack([rng.standard_normal(shape, np.float32) for rng in rngs])
            return torch.from_numpy(frames).to(self._device)[inverse]

        return sample_noise

    def _encode_pixels(self, pixels: Tensor, noise: NoiseFn) -> Tensor:
        if self._vae is None:
            return pixels
        parts = [self._vae.encode(part).latent_dist for part in pixels.split(_VAE_BATCH_SIZE)]
        mean, std = (torch.cat(tensors) for tensors in zip(*((p.mean, p.std) for p in parts)))
        return (mean + std * noise()) * _LATENT_SCALE

    def _decode_latents(self, latents: Tensor) -> Tensor:
        if self._vae is None:
            return latents
        parts = (latents / _LATENT_SCALE).split(_VAE_BATCH_SIZE)
        return torch.cat([self._vae.decode(part).sample for part in parts])
