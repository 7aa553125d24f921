"""Reads images of 8 or 16 bits a sample. Pillow's own conversion saturates 16-bit grey."""

from __future__ import annotations

import numpy as np
from PIL import Image


def read_rgb_pixels(image: Image.Image) -> np.ndarray:
    """Return (H, W, 3) pixels: uint16 for a 16-bit grey `image`, else uint8."""
    if image.mode.startswith("I"):  # "I;16", or "I" before Pillow 10.3
        return np.asarray(image).astype(np.uint16)[..., None].repeat(3, 2)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def reduce_to_8_bits(pixels: np.ndarray, bit_depth: int = 16) -> np.ndarray:
    """Return uint8 pixels. Of uint16 `pixels`, the low `bit_depth` bits are significant."""
    if pixels.dtype == np.uint8:
        return pixels
    return np.minimum(pixels >> (bit_depth - 8), 255).astype(np.uint8)


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return `image` as 8-bit RGB."""
    if image.mode.startswith("I"):
        return Image.fromarray(reduce_to_8_bits(read_rgb_pixels(image)))
    return image.convert("RGB")
