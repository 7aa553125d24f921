"""Ancestral DDPM sampling, with learned variances and skipped levels."""

import itertools
from collections.abc import Callable
from math import sqrt

import numpy as np
import torch
from torch import Tensor

TIMESTEP_COUNT = 1000
ALPHAS_CUMPROD = np.cumprod(1 - np.linspace(1e-4, 0.02, TIMESTEP_COUNT))  # signal variance

# (noisy, timestep) -> the clean frames, and each variance's interpolation weight from min to max.
Denoiser = Callable[[Tensor, int], "tuple[Tensor, Tensor | float]"]


def sample_ddpm(denoise: Denoiser, noise: Callable[[], Tensor], steps: int) -> Tensor:
    """Return an ancestral sample over `steps` evenly spaced timesteps. One step gives the mean."""
    timesteps = np.linspace(TIMESTEP_COUNT - 1, 0, steps).round().astype(int).tolist()
    frames = noise()
    for timestep, next_timestep in itertools.pairwise(timesteps):
        clean, weight = denoise(frames, timestep)
        alpha, next_alpha = float(ALPHAS_CUMPROD[timestep]), float(ALPHAS_CUMPROD[next_timestep])
        beta = 1 - alpha / next_alpha
        min_variance = beta * (1 - next_alpha) / (1 - alpha)
        mean = sqrt(next_alpha) * beta * clean + sqrt(1 - beta) * (1 - next_alpha) * frames
        variance = min_variance * (beta / min_variance) ** weight
        frames = mean / (1 - alpha) + variance**0.5 * noise()
    return denoise(frames, timesteps[-1])[0]


def get_alphas_cumprod(timesteps: Tensor) -> Tensor:
    """Return the (B, 1, 1, 1) cumulative alphas at (B,) `timesteps`."""
    alphas = torch.tensor(ALPHAS_CUMPROD, dtype=torch.float32, device=timesteps.device)
    return alphas[timesteps, None, None, None]
