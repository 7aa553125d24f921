"""The losses of navwam-mini's denoiser and view decoder."""

import torch
from torch import Tensor

from policies.mini.network import MiniNetwork, integrate_poses
from policies.mini.training.batches import CanvasBatch
from policies.mini.view_loss import compute_view_loss
from policies.navwam import canvas, diffusion
from policies.navwam.network import Context, select_context_rows
from policies.navwam.training.objective import compute_denoising_loss
from policies.training.learner import Loss

_CANVAS_WEIGHT, _DECODER_WEIGHT = 0.5, 1.0
_DECODED_FRACTION = 0.5  # of the canvas batch


def compute_canvas_loss(
    network: MiniNetwork,
    batch: CanvasBatch,
    features: Tensor,
    primitives: Tensor,
    odometry: Tensor,
    generator: torch.Generator,
) -> Loss:
    """Return the loss of `batch`, whose examples are the first rows of the three tensors."""
    device, size = network.device, len(batch.images)
    data = {name: torch.tensor(x, device=device) for name, x in batch._asdict().items()}
    pixels = canvas.to_pixels(data["images"])
    thumbnails = network.create_thumbnails(pixels.flatten(0, 1)).unflatten(0, (size, -1))
    inputs = features[:size], primitives[:size], thumbnails[:, 0], odometry[:size]
    context = network.build_primitive_context(*inputs)
    futures = thumbnails[:, 1:]
    loss, parts, _ = compute_denoising_loss(network, context, data, futures, generator)
    if network.decoder is None:
        return _CANVAS_WEIGHT * loss, parts
    parts["decoder"] = _compute_decoder_loss(network, context, pixels, data, generator)
    return _CANVAS_WEIGHT * loss + _DECODER_WEIGHT * parts["decoder"], parts


def _compute_decoder_loss(
    network: MiniNetwork,
    context: Context,
    pixels: Tensor,
    data: dict[str, Tensor],
    generator: torch.Generator,
) -> Tensor:
    """Return the loss of views decoded from latents that are sampled as at inference."""
    device = network.device
    layout = canvas.Canvas(network.config, network.frame_shape)
    rows = torch.arange(max(int(_DECODED_FRACTION * len(pixels)), 1), device=device)
    futures, motion = rows % 2, data["motion"][rows]
    with torch.no_grad():
        noise = torch.randn(len(rows), *layout.generated_shape, generator=generator).to(device)
        frames = torch.zeros_like(noise)
        frames[:, canvas.ACTION] = layout.write_actions(motion)
        mask = layout.conditioning_masks[canvas.WORLD_MODEL]
        inputs = select_context_rows(context, rows), frames, mask, noise
        frames = diffusion.sample_frames(network, *inputs, [network.config.sigma_max])
    views, cameras = pixels[rows, 0], data["cameras"][rows]
    poses = integrate_poses(motion)[rows, futures - 2]
    latents = frames[:, canvas.FUTURE_VIEWS][rows, futures]
    prediction = network.decode_view(views, data["log_depths"][rows], cameras, poses, latents)
    targets = pixels[rows, futures + 1], data["future_depths_m"][rows, futures]
    return compute_view_loss(prediction, *targets, poses, cameras[:, 1:]).mean()
