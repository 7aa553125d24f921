"""Rectified-flow denoising of the generated frames: the scaling, the loss and the sampler.

With x = x0 + sigma * noise and t = sigma / (1 + sigma), the network F sees (1 - t) x, and
D(x) = (1 - t) x - t F estimates x0. So t is 1 at pure noise, and F's target is noise - x0.
"""

import itertools
import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from policies.navwam.canvas import ACTION, GENERATED_FRAMES
from policies.navwam.config import NavwamConfig
from policies.navwam.network import Context, Network

ACTION_WEIGHT = 5.0
_CANVAS_FRAMES = 9
_LOSS_SCALE = 10.0
_LOG_NORMAL_PROBABILITY = 0.7
_RHO = 7


def denoise_frames(network: Network, context: Context, x: Tensor, sigmas: Tensor) -> Tensor:
    """Return D(`x`). `sigmas` is (B, 5); a conditioning frame has 0 and is returned unchanged."""
    times = sigmas / (1 + sigmas)
    scaled = x / _broadcast_per_frame(1 + sigmas)
    return torch.addcmul(scaled, _broadcast_per_frame(-times), network(context, scaled, times))


def sample_training_sigmas(config: NavwamConfig, count: int, generator: torch.Generator) -> Tensor:
    quantiles, mixture_samples = torch.rand(2, count, generator=generator)
    if config.noise == "paper":
        log_normal = (math.log(4) + 1.2 * torch.randn(count, generator=generator)).exp()
        is_log_normal = mixture_samples < _LOG_NORMAL_PROBABILITY
        sigmas = torch.where(is_log_normal, log_normal, 1 + 84 * quantiles)
        return sigmas * math.sqrt(_CANVAS_FRAMES)  # as Cosmos does for a video of this length
    sigmas = config.sigma_min * (config.sigma_max / config.sigma_min) ** quantiles
    return torch.where(mixture_samples < config.pure_noise_share, config.sigma_max, sigmas)


def add_noise(clean: Tensor, sigmas: Tensor, noise: Tensor) -> Tensor:
    return torch.addcmul(clean, _broadcast_per_frame(sigmas), noise)


def compute_frame_errors(estimate: Tensor, clean: Tensor, sigmas: Tensor) -> Tensor:
    """Return the (B, 5) per-frame mean of w(sigma) (D - x0)^2; zero for conditioning frames."""
    weights = torch.where(sigmas > 0, ((1 + sigmas) / sigmas) ** 2, 0)
    return weights * functional.mse_loss(estimate, clean, reduction="none").flatten(2).mean(2)


def compute_canvas_loss(errors: Tensor) -> Tensor:
    """Return the mean of `errors` over all nine frames, with the action frame weighted by five."""
    weights = torch.ones(GENERATED_FRAMES, device=errors.device)
    weights[ACTION] = ACTION_WEIGHT
    return _LOSS_SCALE * (errors * weights).sum(1).mean() / _CANVAS_FRAMES


def compute_sigma_schedule(sigma_max: float, sigma_min: float, steps: int) -> list[float]:
    return (np.linspace(sigma_max ** (1 / _RHO), sigma_min ** (1 / _RHO), steps) ** _RHO).tolist()


def sample_frames(
    network: Network,
    context: Context,
    clean: Tensor,
    conditioning_mask: Tensor,
    noise: Tensor,
    sigmas: list[float],
) -> Tensor:
    """Return the sampled frames, with one network call per entry of `sigmas`.

    A deterministic second-order multistep solver, in float64. Frames that `conditioning_mask`
    selects are copied from `clean`.
    """
    generated_mask = (~conditioning_mask).to(noise).expand(len(noise), -1)
    x = torch.where(_broadcast_per_frame(generated_mask) > 0, sigmas[0] * noise, clean).double()
    previous: tuple[Tensor, float] | None = None
    for sigma, next_sigma in itertools.pairwise(sigmas):
        estimate = denoise_frames(network, context, x.to(noise), sigma * generated_mask).double()
        ratio = next_sigma / sigma
        log_step = -math.log(ratio)
        x = ratio * x + (1 - ratio) * estimate
        if previous is not None:
            x = x + (log_step - 1 + ratio) / previous[1] * (estimate - previous[0])
        previous = estimate, log_step
    return denoise_frames(network, context, x.to(noise), sigmas[-1] * generated_mask)


def _broadcast_per_frame(values: Tensor) -> Tensor:
    return values[..., None, None, None]
