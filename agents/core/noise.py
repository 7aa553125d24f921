"""A policy's noise, sampled with NumPy so that torch and onnxruntime receive the same values."""

from __future__ import annotations

import numpy as np


def sample_primitive_noise(seed: int, step: int, primitive_count: int) -> np.ndarray:
    """Return standard Gumbel noise for the logits of the motion primitives."""
    return np.random.default_rng([seed, step, 1]).gumbel(size=primitive_count).astype(np.float32)
