"""The layout of frames in the memory that the worker shares with its parent."""

from __future__ import annotations

import mmap

import numpy as np

_PIXEL_BYTES = 3 + 4  # RGB, and a float32 depth


def map_frames(buffer: mmap.mmap, image_px: int) -> tuple[np.ndarray, np.ndarray]:
    """Return views (N, H, W, 3) and depths (N, H, W) in `buffer`, bottom row first."""
    shape = (len(buffer) // (_PIXEL_BYTES * image_px**2), image_px, image_px)
    depths = np.ndarray(shape, np.float32, buffer)
    return np.ndarray((*shape, 3), np.uint8, buffer, depths.nbytes), depths
