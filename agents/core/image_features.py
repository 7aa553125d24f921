"""Compare views without a network, in a way that tolerates turns and changes of exposure."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageFilter

_WIDTH_PX, _HEIGHT_PX = 40, 24
_CONTEXT_SIGMA_PX = 4
_CONTRAST_LEVELS = 12.0  # stronger edges saturate, so that a window does not outweigh a room
_MAX_SHIFT_PX = 20


def extract_features(image: np.ndarray) -> np.ndarray:
    """Return the local contrast of the (H, W, 3) uint8 `image`, as (columns, features)."""
    thumbnail = Image.fromarray(image).resize((_WIDTH_PX, _HEIGHT_PX), Image.Resampling.BOX)
    context = thumbnail.filter(ImageFilter.GaussianBlur(_CONTEXT_SIGMA_PX))
    contrast = np.asarray(thumbnail, np.float32) - np.asarray(context, np.float32)
    return np.tanh(contrast / _CONTRAST_LEVELS).transpose(1, 0, 2).reshape(_WIDTH_PX, -1)


def compute_similarities(view: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return each candidate's highest correlation with `view`, over horizontal shifts."""
    products = candidates @ view.T  # (candidates, their columns, the view's columns)
    view_energy, energies = np.square(view).sum(1), np.square(candidates).sum(2)
    correlations = []
    for shift in range(-_MAX_SHIFT_PX, _MAX_SHIFT_PX + 1):
        first, end = max(shift, 0), _WIDTH_PX + min(shift, 0)
        energy = view_energy[first:end].sum() * energies[:, first - shift : end - shift].sum(1)
        overlap = (end - first) / _WIDTH_PX  # a narrow overlap correlates by chance
        correlations.append(np.trace(products, shift, 1, 2) * np.sqrt(overlap / (energy + 1)))
    return np.max(correlations, 0)
