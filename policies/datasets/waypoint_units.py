"""NWM's action encoding, in which one waypoint unit is a dataset's typical step length."""

import numpy as np

SPACING_M = {
    "go_stanford": 0.12,
    "recon": 0.25,
    "sacson": 0.255,
    "scand": 0.38,
    "tartan_drive": 0.72,
}

# Forward -2.5 to 5 units and sideways -4 to 4 become -1 to 1, so zero motion is (-1/3, 0).
_CENTRE = np.array([1.25, 0.0])
_HALF_RANGE = np.array([3.75, 4.0])


def encode_translation(metres: np.ndarray, spacing_m: float) -> np.ndarray:
    """Return `metres` (..., 2: forward, left) in NWM's and NoMaD's encoding, unclamped."""
    return (metres / spacing_m - _CENTRE) / _HALF_RANGE


def decode_translation(encoded: np.ndarray, spacing_m: float) -> np.ndarray:
    return (encoded * _HALF_RANGE + _CENTRE) * spacing_m
