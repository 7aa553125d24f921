"""Distances between predicted views and the goal image."""

import contextlib
import sys
from collections.abc import Callable, Sequence

import numpy as np

from scenes.common.errors import UserError, require
from scenes.robot.images import resize_image

# Views (N, h, h, 3) from 0 to 255, and a uint8 goal image of any size -> (N,). NaN stays NaN.
ImageCost = Callable[[np.ndarray, np.ndarray], np.ndarray]

_LPIPS_MIN_PX = 64  # AlexNet's pooling gives an empty output for much smaller images


def create_image_cost(
    name: str, device: str | None = None, other_names: Sequence[str] = ()
) -> ImageCost:
    """Return the cost called `name`: `pixels`, or `lpips`, which the NWM paper uses.

    The error for an unknown `name` also lists `other_names`, the costs that the caller implements.
    """
    choices = ", ".join([*other_names, "pixels"])
    require(name in ("pixels", "lpips"), f"Unknown CEM cost '{name}'. Use {choices} or lpips.")
    return _compute_pixel_mse if name == "pixels" else _create_lpips_cost(device or "cpu")


def _compute_pixel_mse(views: np.ndarray, goal: np.ndarray) -> np.ndarray:
    errors = (views.astype(np.float32) - resize_image(goal, views.shape[1])) / 255
    return np.square(errors).mean((1, 2, 3))


def _create_lpips_cost(device: str) -> ImageCost:
    import torch

    try:
        import lpips

        with contextlib.redirect_stdout(sys.stderr):
            network = lpips.LPIPS(net="alex", verbose=False).to(device).eval()
    except (ImportError, OSError, RuntimeError) as error:
        raise UserError(
            f"LPIPS cannot be loaded ({error}). It needs `pip install lpips`, a torchvision that "
            "matches torch, and one download of AlexNet. Or use --cem-cost pixels."
        ) from error

    @torch.inference_mode()
    def compute_cost(views: np.ndarray, goal: np.ndarray) -> np.ndarray:
        images = np.concatenate([resize_image(goal, views.shape[1])[None], views], dtype=np.float32)
        pixels = torch.from_numpy(images).to(device).permute(0, 3, 1, 2) / 127.5 - 1
        if views.shape[1] < _LPIPS_MIN_PX:
            pixels = torch.nn.functional.interpolate(pixels, _LPIPS_MIN_PX, mode="bilinear")
        return network(pixels[1:], pixels[:1]).flatten().cpu().numpy()  # the goal is broadcast

    return compute_cost
