"""The loss of one batch: the canvas in its three modes, plus auxiliary losses."""

from typing import Any

import torch
from torch import Tensor, nn

from policies.navwam import canvas, diffusion
from policies.navwam.canvas import POLICY, VALUE_MODE, WORLD_MODEL, Canvas, CanvasValues
from policies.navwam.config import NavwamConfig
from policies.navwam.network import Context, Network, select_context_rows
from policies.navwam.training.collision_loss import compute_collision_loss, detach_arc_lengths
from policies.training.learner import Loss

_LOSS_WEIGHTS = {"depth": 0.5, "match": 0.3, "goal": 0.7, "room": 3.0, "contact": 35.0, "aim": 1.0}
_LOGGED: dict[str, int | slice] = {
    "action": canvas.ACTION,
    "value": canvas.VALUE,
    "views": canvas.FUTURE_VIEWS,
}


def sample_modes(config: NavwamConfig, size: int, generator: torch.Generator) -> Tensor:
    """Return modes sampled at 50/25/25. Small models use each example twice: policy, then other.

    A mode with no target is replaced by the preceding mode.
    """
    modes = torch.randint(WORLD_MODEL, VALUE_MODE + 1, (size,), generator=generator)
    if config.is_small:
        modes = torch.cat([torch.full_like(modes, POLICY), modes])
    else:
        modes[torch.rand(size, generator=generator) < 0.5] = POLICY
    first = POLICY if "action" in config.targets else WORLD_MODEL
    last = WORLD_MODEL if set(config.targets) - {"action"} else POLICY
    return modes.clamp(first, VALUE_MODE if "value" in config.targets else last)


class CanvasObjective(nn.Module):
    def __init__(self, network: Network, hints: nn.Module | None) -> None:
        super().__init__()
        self.network, self.hints = network, hints

    def forward(self, batch: Any, generator: torch.Generator, text: Tensor | None = None) -> Loss:
        """Return the loss and its logged terms, for a `NavwamBatch` or a scout's DAgger samples."""
        network, config, device = self.network, self.network.config, self.network.device
        layout, size = Canvas(config, network.frame_shape), len(batch.images)
        arrays = {name: array for name, array in batch._asdict().items() if name != "text"}
        data = {name: torch.tensor(array, device=device) for name, array in arrays.items()}
        latents = network.encode(_augment_colours(data["images"], config, generator))
        known_frames = layout.write_known_frames(data["state"], latents, data.get("memory"))
        text = None if text is None else text.to(device)
        context, encoded = network.build_context(known_frames, text)

        futures = latents.futures
        loss, logged, estimate = compute_denoising_loss(network, context, data, futures, generator)
        parts = {}
        if self.hints is not None:
            parts = self.hints(encoded, data)
            if "action" in config.targets:
                actions = layout.read_generated_frames(estimate[:size]).actions
                if config.backbone == "scout":  # otherwise it learns to stop in narrow passages
                    actions = detach_arc_lengths(actions)
                parts["contact"] = compute_collision_loss(actions, data["room_m"])
        loss = loss + sum(_LOSS_WEIGHTS[name] * part for name, part in parts.items())
        return loss, {**parts, **logged}


def compute_denoising_loss(
    network: Network,
    context: Context,
    data: dict[str, Tensor],
    futures: Tensor,
    generator: torch.Generator,
) -> tuple[Tensor, dict[str, Tensor], Tensor]:
    """Return the canvas loss, its logged terms and the denoised frames, in policy mode first.

    `data` holds the labels of a `NavwamBatch`, and `futures` the latents of its future views.
    """
    config, device, size = network.config, network.device, len(futures)
    layout = Canvas(config, network.frame_shape)
    modes = sample_modes(config, size, generator)
    examples = (torch.arange(len(modes)) % size).to(device)
    is_policy = modes.to(device) == POLICY
    future = CanvasValues(data["motion"], data["future_state"], futures, data["value"])
    clean = layout.write_generated_frames(future)[examples]
    clean[is_policy, canvas.ACTION] = layout.write_actions(data["teacher"])[examples[is_policy]]
    # After a perturbation, the recorded future does not follow from the expert's chunk.
    loss_mask = torch.ones(len(modes), canvas.GENERATED_FRAMES, device=device)
    loss_mask[is_policy & ~data["followed"][examples], canvas.FUTURE_STATE :] = 0
    clean *= loss_mask[..., None, None, None]

    levels = diffusion.sample_training_sigmas(config, len(modes), generator)
    sigmas = (levels[:, None] * ~layout.conditioning_masks[modes]).to(device)
    noise = torch.randn(clean.shape, generator=generator).to(device)
    noisy = diffusion.add_noise(clean, sigmas, noise)
    context = select_context_rows(context, examples)
    estimate = diffusion.denoise_frames(network, context, noisy, sigmas)
    errors = diffusion.compute_frame_errors(estimate, clean, sigmas) * loss_mask
    means = errors.sum(0) / ((sigmas > 0) * loss_mask).sum(0).clamp(min=1)
    logged = {name: means[_LOGGED[name]].mean() for name in _LOGGED if name in config.targets}
    return diffusion.compute_canvas_loss(errors), logged, estimate


def build_colour_matrix(keys: Tensor, shuffled: Tensor, saturation: Tensor) -> Tensor:
    """Return (..., 3, 3) matrices for row pixels. Where `shuffled`, `keys` order the channels."""
    matrix = torch.where(shuffled, torch.eye(3)[keys.argsort(-1)], torch.eye(3))
    return torch.lerp(torch.full((3, 3), 1 / 3), matrix, saturation)


def _augment_colours(images: Tensor, config: NavwamConfig, generator: torch.Generator) -> Tensor:
    """Return pixels with saturation and exposure jitter, shared by an example's `images`.

    Small models also permute the channels, unless a text goal may name a colour.
    """
    size = len(images)
    saturation, exposure, shuffled = torch.rand(3, size, 1, 1, generator=generator)
    keys = torch.rand(size, 3, generator=generator)
    if config.is_small and config.goal != "text":
        probability, saturation, exposure = 0.5, 0.4 + 0.8 * saturation, 0.75 + 0.5 * exposure
    else:
        probability, saturation, exposure = 0.0, 0.8 + 0.4 * saturation, 0.8 + 0.4 * exposure
    matrix = build_colour_matrix(keys, shuffled < probability, saturation) * exposure
    with torch.autocast(images.device.type, enabled=False):
        mixed = images.reshape(size, -1, 3).float() @ matrix.to(images.device)
    return canvas.to_pixels(mixed.clamp_(0, 255).view(images.shape))
