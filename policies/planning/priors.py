"""CEM priors: each maps a few Gaussian parameters to a plan."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from policies.datasets.waypoint_units import SPACING_M, decode_translation
from scenes.common.errors import require

# Mean and standard deviation of NWM's forward step, in its encoding. Both other deviations are 0.1.
_NWM_FORWARD = {
    "recon": (-0.1, 0.02),
    "sacson": (-0.33, 0.03),
    "scand": (-0.25, 0.04),
    "tartan_drive": (0.5, 0.07),
}


@dataclass(frozen=True)
class Prior(ABC):
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def clip_parameters(self, parameters: np.ndarray) -> np.ndarray:
        return parameters

    @abstractmethod
    def to_waypoints(self, parameters: np.ndarray, horizon: int) -> np.ndarray:
        """Return (N, H, 3) increments in metres and radians for (N, D) `parameters`."""


class LinePrior(Prior):
    """The published family: a straight line of equal steps (forward m, left m), then a turn (rad).

    Unlike in NWM's code, the simulated path is the returned one, and the turn is scaled only once.
    """

    @classmethod
    def from_dataset(cls, dataset: str) -> LinePrior:
        require(
            dataset in _NWM_FORWARD,
            f"NWM has no CEM prior for '{dataset}'. It has them for {', '.join(_NWM_FORWARD)}.",
        )
        return cls._from_encoded(*_NWM_FORWARD[dataset], SPACING_M[dataset])

    @classmethod
    def from_spacing(cls, spacing_m: float) -> LinePrior:
        """Return RECON's prior, scaled to data whose typical step is `spacing_m`."""
        return cls._from_encoded(*_NWM_FORWARD["recon"], spacing_m)

    @classmethod
    def _from_encoded(cls, forward: float, std: float, spacing_m: float) -> LinePrior:
        mean, upper = decode_translation(np.array([[forward, 0], [forward + std, 0.1]]), spacing_m)
        return cls((*mean.tolist(), 0.0), (*(upper - mean).tolist(), 0.1 * math.pi))

    def to_waypoints(self, parameters: np.ndarray, horizon: int) -> np.ndarray:
        forward_m, left_m, turn_rad = parameters.T
        steps = np.zeros((len(parameters), horizon, 3))
        steps[:, 1:, 0] = np.hypot(forward_m, left_m)[:, None]
        steps[:, 0] = np.column_stack([forward_m, left_m, np.arctan2(left_m, forward_m)])
        steps[:, -1, 2] += turn_rad
        return steps


@dataclass(frozen=True)
class ArcPrior(Prior):
    """Two differential-drive arcs, each parameterised as a fraction of the per-step limits."""

    step_m: float
    step_rad: float

    @classmethod
    def from_step_limits(cls, step_m: float, step_rad: float) -> ArcPrior:
        """Return a prior over speed and turn for the plan's first half, then for its second."""
        return cls((0.8, 0.0, 0.8, 0.0), (0.5, 0.5, 0.5, 0.3), step_m, step_rad)

    @classmethod
    def create_high_speed(cls, step_m: float, step_rad: float) -> ArcPrior:
        """Return a prior near full speed with smaller turns, so few candidates reach further."""
        return cls((1.2, 0.0, 1.2, 0.0), (0.3, 0.3, 0.3, 0.15), step_m, step_rad)

    def clip_parameters(self, parameters: np.ndarray) -> np.ndarray:
        return np.clip(parameters, [0, -1, 0, -1], 1)

    def to_waypoints(self, parameters: np.ndarray, horizon: int) -> np.ndarray:
        fractions = parameters.reshape(-1, 2, 2)[:, (2 * np.arange(horizon)) // horizon]
        turn_rad = fractions[..., 1] * self.step_rad
        chord_m = fractions[..., 0] * self.step_m * np.sinc(turn_rad / (2 * math.pi))
        forward_m, left_m = chord_m * np.cos(turn_rad / 2), chord_m * np.sin(turn_rad / 2)
        return np.stack([forward_m, left_m, turn_rad], -1)


def make_prior(name: str, step_m: float, step_rad: float) -> Prior:
    """Return the --cem-prior `name` for a model whose steps span `step_m` and `step_rad`."""
    if name in _NWM_FORWARD:
        return LinePrior.from_dataset(name)
    arcs = {"arcs": ArcPrior.from_step_limits, "brisk": ArcPrior.create_high_speed}
    require(
        name in (*arcs, "lines"),
        f"Unknown CEM prior '{name}'. Use arcs, brisk, lines, or NWM's own for "
        f"{', '.join(_NWM_FORWARD)}.",
    )
    return arcs[name](step_m, step_rad) if name in arcs else LinePrior.from_spacing(step_m)
