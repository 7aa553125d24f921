"""The DAgger teacher. It reads only the scout's memory, so it too must search for the goal."""

import math

import numpy as np

from policies.navwam.config import NavwamConfig
from policies.scout.mapping import spatial_memory
from policies.scout.mapping.spatial_memory import HEADINGS_RAD, OBSERVED_RAD, MemoryFeatures
from scenes.robot.frames import integrate_arc, wrap_angle

_PREFERRED_M, _MARGIN_M = 0.22, 0.03
# Cost in metres per metre of margin violation, at each of PROBE_RANGES_M.
_NARROW, _CONTACT = np.array([1.0, 1.6, 0.6, 0]), np.array([12, 12, 1.5, 0])
_CONSERVATIVE, _OCCLUDED = np.array([0.7, 0.7, 0, 0]), np.array([3.0, 4, 0.5, 0])
_TURN_COST = 0.12  # per radian
_TEMPERATURE = 0.04
_FLANKS = np.array([-4, 4])  # headings
_TIGHT_M, _OCCLUDED_MARGIN_M = 0.12, 0.12
_FULL_SPEED_RAD, _STANDSTILL_RAD, _PIVOT_RAD = map(math.radians, (20, 40, 8))


def select_heading(features: MemoryFeatures) -> float:
    """Return the heading to turn to next, in radians."""
    best_rad = _find_best_heading(features)
    flanks_rad = _find_blind_flanks(features, best_rad)
    return min(flanks_rad, key=abs) if flanks_rad and abs(best_rad) < _STANDSTILL_RAD else best_rad


def plan_chunk(
    memory: np.ndarray, config: NavwamConfig, aim_rad: float | None = None
) -> np.ndarray:
    """Return (H, 3) increments that turn to `aim_rad` (default: the best) and drive while clear."""
    features, step_m, step_rad = MemoryFeatures.from_vector(memory), config.step_m, config.step_rad
    aim_rad = _find_best_heading(features) if aim_rad is None else aim_rad
    index, flanks_rad = _to_heading_index(aim_rad), _find_blind_flanks(features, aim_rad)
    clearances_m = features.clearances_m[:, index]
    tight = np.minimum(features.clearances_m, features.occluded_m)[:2, [0, index]].min() < _TIGHT_M
    blocked = clearances_m < min(0.06, features.clearance_m - 0.01)
    clear_m = (
        np.append(0.06, spatial_memory.PROBE_RANGES_M)[blocked.argmax()] if blocked.any() else 1.0
    )
    steps, error_rad = [], aim_rad
    for _ in range(config.horizon):
        sides_rad = [wrap_angle(flank - aim_rad + error_rad) for flank in flanks_rad]
        flanks_rad = [f for f, side in zip(flanks_rad, sides_rad) if abs(side) > OBSERVED_RAD]
        if flanks_rad and abs(error_rad) < _STANDSTILL_RAD:
            side_rad = min((side for side in sides_rad if abs(side) > OBSERVED_RAD), key=abs)
            steps.append(integrate_arc(0.0, math.copysign(step_rad, side_rad)))
            error_rad -= steps[-1][2]
            continue
        speed = (_STANDSTILL_RAD - abs(error_rad)) / (_STANDSTILL_RAD - _FULL_SPEED_RAD)
        speed = float(abs(error_rad) < _PIVOT_RAD) if tight else min(max(speed, 0.0), 1.0)
        length_m = min(step_m * speed, clear_m)
        turn_rad = min(max(error_rad * (1 + 0.4 * speed), -step_rad), step_rad)
        steps.append(integrate_arc(length_m, turn_rad))
        clear_m -= length_m
        error_rad = error_rad - turn_rad if abs(turn_rad) < abs(error_rad) else 0.0
    return np.array(steps)


def _find_best_heading(features: MemoryFeatures) -> float:
    costs = _NARROW @ np.maximum(_PREFERRED_M - features.clearances_m, 0)
    costs += _CONTACT @ np.maximum(_MARGIN_M - features.clearances_m, 0)
    costs += _CONSERVATIVE @ np.maximum(_TIGHT_M - features.conservative_m, 0)
    costs += _OCCLUDED @ np.maximum(_OCCLUDED_MARGIN_M - features.occluded_m, 0)
    near, far = features.advantages_m
    scores = near + 0.25 * np.maximum(far, -1.2) - costs - _TURN_COST * np.abs(HEADINGS_RAD)
    window = (scores.argmax() + np.arange(-1, 2)) % len(scores)
    weights = np.exp((scores[window] - scores.max()) / _TEMPERATURE)
    return float(np.angle(weights @ np.exp(1j * HEADINGS_RAD[window])))


def _find_blind_flanks(features: MemoryFeatures, best_rad: float) -> list[float]:
    """Return unobserved side headings. The robot is wider than its view, so it checks them."""
    flanks = (_to_heading_index(best_rad) + _FLANKS) % len(HEADINGS_RAD)
    blind = (features.visibility[0, flanks] > 0.5) & (features.clearances_m[1, flanks] > _TIGHT_M)
    return HEADINGS_RAD[flanks[blind]].tolist()


def _to_heading_index(angle_rad: float) -> int:
    return int(np.abs(wrap_angle(HEADINGS_RAD - angle_rad)).argmin())
