"""Image preprocessing, the same for training, simulation and a real camera."""

from __future__ import annotations

import io

import numpy as np
from PIL import Image

from scenes.robot.bit_depth import convert_to_rgb

_JPEG_QUALITY = 90


def resize_image(view: np.ndarray, size_px: int) -> np.ndarray:
    """Return the (H, W, 3) uint8 `view` as (size_px, size_px, 3), with antialiasing."""
    return np.asarray(Image.fromarray(view).resize((size_px, size_px), Image.Resampling.BILINEAR))


def encode_jpeg(view: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(view).save(buffer, "JPEG", quality=_JPEG_QUALITY)
    return buffer.getvalue()


def decode_image(data: bytes, min_size_px: int | None = None) -> np.ndarray:
    """Return RGB pixels. A JPEG is halved while both sides stay at least `min_size_px`."""
    image = Image.open(io.BytesIO(data), formats=["JPEG", "PNG", "WEBP"])
    if min_size_px:
        image.draft("RGB", (min_size_px, min_size_px))
    return np.asarray(convert_to_rgb(image))
