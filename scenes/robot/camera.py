"""Pinhole geometry shared by range labels and the networks that predict them."""

from __future__ import annotations

import numpy as np

RANGE_COLUMNS = 48


def compute_ray_slopes(count: int, half_extent: float) -> np.ndarray:
    """Return metres left (or up) per metre ahead, at the centres of `count` columns (or rows)."""
    return (1 - (2 * np.arange(count) + 1) / count) * half_extent
