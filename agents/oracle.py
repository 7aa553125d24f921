"""The privileged agent that has the map: an upper bound for any policy."""

import functools
import math
from collections.abc import Mapping

import numpy as np

from agents import steering
from agents.avoidance import ObstacleAvoider
from agents.core.protocol import AgentSpec, Decision, GroundTruth, Observation
from agents.fingerprint import fingerprint_agent_source
from scenes.navmesh.roadmap import Roadmap, RouteTree
from scenes.robot.frames import integrate_arc
from scenes.robot.profiles import Robot

_build_roadmap = functools.lru_cache(1)(Roadmap)  # a worker stays in one scene for many units


class Oracle:
    """Drives a route that keeps clear of walls, turns to the goal's heading, and stops."""

    _max_right_turn_rad = math.pi  # turn the shorter way

    def __init__(self, robot: Robot, horizon: int = 4) -> None:
        self.spec = AgentSpec(
            type(self).__name__.lower(),
            fingerprint_agent_source(),
            history=0,
            horizon=horizon,
            can_stop=True,
            can_change_goal=True,
            privileged=True,
            training_domains=(),
        )
        self._limits = robot.step_limits
        self._routes: dict[int, RouteTree] = {}
        self._avoider = ObstacleAvoider(robot)

    def reset(self, slot: int, seed: int) -> None:
        self._routes.pop(slot, None)
        self._avoider.reset(slot)

    def act(self, batch: Mapping[int, Observation]) -> Mapping[int, Decision]:
        decisions = {}
        for slot, observation in batch.items():
            assert observation.truth is not None
            if observation.is_new_goal:
                self._routes.pop(slot, None)
            decisions[slot] = self._compute_decision(slot, observation.truth)
        return decisions

    def _compute_decision(self, slot: int, truth: GroundTruth) -> Decision:
        navmesh = truth.navmesh
        if slot not in self._routes:
            roadmap = self._avoider.add_furniture(slot, _build_roadmap(navmesh), truth)
            self._routes[slot] = roadmap.compute_routes(truth.goal)
        walls = self._avoider.get_walls(slot, navmesh)
        mesh, routes = navmesh.polygons, self._routes[slot]
        constraints = self._limits, self._max_right_turn_rad, self.spec.horizon
        arcs = steering.plan_arcs(mesh, walls, routes, truth.pose, truth.goal, *constraints)
        arrived = bool(np.abs(arcs[0]).max() < 1e-5)
        arcs = self._avoider.yield_to_people(slot, arcs, truth)
        return Decision(np.array([integrate_arc(*step) for step in arcs.tolist()]), stop=arrived)
