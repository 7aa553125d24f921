"""The oracle's response to obstacles: it drives round furniture, and yields to people."""

import numpy as np

from agents.core.protocol import GroundTruth
from agents.steering import compute_arc_clearance
from scenes.navmesh.navmesh import Navmesh
from scenes.navmesh.roadmap import Roadmap
from scenes.obstacles.figures import MODEL, compute_gaps_m
from scenes.obstacles.models import PERSON_MODEL_COUNT
from scenes.obstacles.obstructed_roadmap import ObstructedRoadmap
from scenes.robot.frames import integrate_arc, to_world
from scenes.robot.profiles import Robot

_MARGIN_M, _MIN_CLEARANCE_M = 0.08, 0.02  # to people and to walls
_WAIT_TIMEOUT_STEPS, _REVERSE_STEPS = 20, 4
_ARC_FRACTIONS = (0.0, 0.25, 0.5, 0.75, 1.0)


class ObstacleAvoider:
    def __init__(self, robot: Robot) -> None:
        self._radius_m, self._step_limits = float(robot.radius_m), robot.step_limits
        self._wait_steps: dict[int, int] = {}
        self._roadmaps: dict[int, ObstructedRoadmap] = {}

    def reset(self, slot: int) -> None:
        self._roadmaps.pop(slot, None)
        self._wait_steps.pop(slot, None)

    def add_furniture(self, slot: int, roadmap: Roadmap, truth: GroundTruth) -> Roadmap:
        """Return `roadmap` with the furniture of the episode in `slot`, if it has any."""
        if truth.obstacles is None or (truth.obstacles[:, MODEL] < PERSON_MODEL_COUNT).all():
            return roadmap
        if slot not in self._roadmaps:
            self._roadmaps[slot] = ObstructedRoadmap(roadmap, truth.obstacles, self._radius_m)
        return self._roadmaps[slot]

    def get_walls(self, slot: int, navmesh: Navmesh) -> np.ndarray:
        """Return the walls of `navmesh`, and the outlines from `add_furniture`."""
        return self._roadmaps[slot].walls if slot in self._roadmaps else navmesh.walls

    def yield_to_people(self, slot: int, arcs: np.ndarray, truth: GroundTruth) -> np.ndarray:
        """Return (length, turn) `arcs` with zeros from the first that drives up to a person.

        After a long wait the robot reverses instead, because it may have cornered that person.
        """
        if truth.obstacles is None:
            return arcs
        people = truth.obstacles[truth.obstacles[:, MODEL] < PERSON_MODEL_COUNT]
        safe_arcs, pose = np.zeros_like(arcs), truth.pose
        wait_steps = self._wait_steps.pop(slot, 0)
        if _WAIT_TIMEOUT_STEPS <= wait_steps < _WAIT_TIMEOUT_STEPS + _REVERSE_STEPS:
            self._wait_steps[slot] = wait_steps + 1
            safe_arcs[0] = self._select_reverse_arc(truth, people)
            return safe_arcs
        for index, arc in enumerate(arcs):
            if not self._is_arc_safe(pose, arc, people):
                if index == 0:
                    self._wait_steps[slot] = (
                        wait_steps + 1 if wait_steps < _WAIT_TIMEOUT_STEPS else 1
                    )
                break
            safe_arcs[index], pose = arc, to_world(pose, integrate_arc(*arc))
        return safe_arcs

    def _is_arc_safe(self, pose: np.ndarray, arc: np.ndarray, people: np.ndarray) -> bool:
        poses = np.array([to_world(pose, integrate_arc(*arc * f)) for f in _ARC_FRACTIONS])
        gaps_m = (compute_gaps_m(person[None], poses, self._radius_m) for person in people)
        return all(gaps.min() >= min(gaps[0] - 1e-9, _MARGIN_M) for gaps in gaps_m)

    def _select_reverse_arc(self, truth: GroundTruth, people: np.ndarray) -> np.ndarray:
        """Return the safe reverse arc with the most clearance from walls, or zeros."""
        best_arc, best_m, navmesh = np.zeros(2), _MIN_CLEARANCE_M, truth.navmesh
        for arc in np.multiply(self._step_limits, [(-1, 0), (-1, 0.7), (-1, -0.7)]):
            clearance_m = compute_arc_clearance(navmesh.polygons, navmesh.walls, truth.pose, *arc)
            if clearance_m > best_m and self._is_arc_safe(truth.pose, arc, people):
                best_arc, best_m = arc, clearance_m
        return best_arc
