"""The demonstration expert: the oracle with perturbations, so that the data shows recoveries."""

import math
from dataclasses import dataclass

import numpy as np

from agents.core.protocol import Decision, GroundTruth
from agents.oracle import Oracle
from agents.steering import compute_arc_clearance
from scenes.robot.frames import integrate_arc
from scenes.robot.profiles import Robot

_UNPERTURBED_RADIUS_M = 0.8  # around the goal, so that the episode can finish
_MARGIN_M = 0.03
_MAX_PERTURBATION_STEPS = 4


@dataclass(frozen=True)
class PerturbedDecision(Decision):
    """A perturbation that is executed instead of `expert_waypoints`."""

    expert_waypoints: np.ndarray | None = None


class ExpertAgent(Oracle):
    # A learner cannot observe which direction is shorter, so large turns always go left.
    _max_right_turn_rad = math.radians(100)

    def __init__(self, robot: Robot, horizon: int, perturbation_rate: float) -> None:
        super().__init__(robot, horizon)
        self._perturbation_rate = perturbation_rate
        self._rngs: dict[int, np.random.Generator] = {}
        self._pending_arcs: dict[int, list[tuple[float, float]]] = {}

    def reset(self, slot: int, seed: int) -> None:
        super().reset(slot, seed)
        self._rngs[slot], self._pending_arcs[slot] = np.random.default_rng(seed), []

    def _compute_decision(self, slot: int, truth: GroundTruth) -> Decision:
        decision = super()._compute_decision(slot, truth)
        rng, pending = self._rngs[slot], self._pending_arcs[slot]
        if math.dist(truth.pose[:3], truth.goal[:3]) < _UNPERTURBED_RADIUS_M:
            return decision
        if not pending and rng.random() < self._perturbation_rate:
            # Either rotate in place, or veer at full speed as a policy does before a collision.
            is_rotation = rng.random() < 0.3
            speed, turn = (0, rng.choice([-1, 1])) if is_rotation else (1, rng.uniform(-1, 1))
            arc = (speed * self._limits[0], turn * self._limits[1])
            pending += [arc] * rng.integers(1, _MAX_PERTURBATION_STEPS + 1)
        if not pending:
            return decision
        arc, navmesh = pending.pop(), truth.navmesh
        if compute_arc_clearance(navmesh.polygons, navmesh.walls, truth.pose, *arc) < _MARGIN_M:
            return decision
        waypoints = np.array([integrate_arc(*arc)])
        return PerturbedDecision(waypoints, expert_waypoints=decision.waypoints)
