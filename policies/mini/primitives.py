"""The motion primitives that the actor scores: turns on the spot, then arcs."""

import math

import numpy as np

from scenes.robot.frames import integrate_arc, wrap_angle

HEADINGS_RAD = wrap_angle(np.arange(24) * (2 * math.pi / 24))
PIVOT_COUNT = len(HEADINGS_RAD) - 1  # one towards each heading but the current one
# The length and the turn of each arc, as fractions of a step's limits.
_ARCS = [(length, turn) for length in (1, 0.5) for turn in (0, 0.25, -0.25, 0.5, -0.5, 1, -1)]
PRIMITIVE_COUNT = PIVOT_COUNT + len(_ARCS)

# The index of each primitive's mirror image. A half turn goes right, and no left one is as long.
MIRRORED_PRIMITIVES = np.array(
    [PIVOT_COUNT - 1 - index - (index == PIVOT_COUNT // 2) for index in range(PIVOT_COUNT)]
    + [PIVOT_COUNT + _ARCS.index((length, -turn)) for length, turn in _ARCS]
)


def create_primitives(step_m: float, step_rad: float) -> np.ndarray:
    """Return (PRIMITIVE_COUNT, 3): a turn on the spot, then an arc's length and turn.

    A pivot's arc is the straight step that would follow it.
    """
    pivots = [(heading_rad, step_m, 0) for heading_rad in HEADINGS_RAD[1:]]
    return np.array(pivots + [(0, length * step_m, turn * step_rad) for length, turn in _ARCS])


def create_first_steps(step_m: float, step_rad: float) -> np.ndarray:
    """Return the (PRIMITIVE_COUNT, 3) waypoints that the primitives reach in one step."""
    primitives = create_primitives(step_m, step_rad)
    turns_rad = primitives[:PIVOT_COUNT, 0].clip(-step_rad, step_rad)
    arcs = [(0, turn_rad) for turn_rad in turns_rad] + primitives[PIVOT_COUNT:, 1:].tolist()
    return np.array([integrate_arc(*arc) for arc in arcs], np.float32)
