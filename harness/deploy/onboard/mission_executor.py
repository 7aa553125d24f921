"""Executes one drive: queries the agent at every step, and runs the controller in between."""

from __future__ import annotations

import math
import time
from concurrent.futures import Executor, Future
from typing import Any

import numpy as np

from agents.core.protocol import Agent, Decision, Observation, Route, find_waypoint_error
from harness.deploy.onboard.camera_buffer import CameraBuffer
from scenes.robot.controller import Controller
from scenes.robot.frames import PlanarPose, compose_poses, get_relative_pose, integrate_arc
from scenes.robot.profiles import STEP_S, TICK_S, Robot

ARRIVED, TIME_LIMIT = "arrived", "time limit"
_GRACE_S = 0.3  # the previous chunk continues this long during inference, then the robot stops
_GAIN = 0.1  # the fraction of the error to the odometry that each tick corrects


class MissionExecutor:
    """Inference runs on `executor`, so that the command rate does not depend on its latency."""

    def __init__(
        self,
        agent: Agent,
        executor: Executor,
        camera: CameraBuffer,
        robot: Robot,
        goal: np.ndarray | Route,
        seed: int,
        time_limit_s: float,
        now_s: float,
    ) -> None:
        self._agent, self._executor, self._camera, self._robot = agent, executor, camera, robot
        self._route = goal if isinstance(goal, Route) else None
        self._goal = goal.images[-1] if isinstance(goal, Route) else goal
        self._seed, self._time_limit_s = seed, time_limit_s
        self._start_pose, self._start_s = camera.pose, now_s
        self._query: Future[Decision] | None = None
        self._request = camera.pose, now_s, now_s  # the view's pose and time, and the query's time
        self._controller: Controller | None = None
        self._chunk_s, self._tick_count = -math.inf, 0
        self._ideal: PlanarPose = (0.0, 0.0, 0.0)
        self._velocity, self._latency_s = (0.0, 0.0), 0.0
        self.origin = self._start_pose  # of the chunk that is being driven
        self.decision: Decision | None = None
        self.end_reason: str | None = None
        self.steps: list[dict[str, Any]] = []

    @property
    def subgoal_index(self) -> int | None:
        return self.decision.subgoal_index if self.decision else None

    def compute_velocity(self, pose: PlanarPose, now_s: float) -> tuple[float, float]:
        """Return (m/s, rad/s) at `pose`. Propagate the agent's exceptions."""
        if self._query is None and self._is_query_due(now_s):
            self._submit_query(now_s)
        if self._query is not None and self._query.done():
            self._apply_decision(self._query.result(), now_s)
        if now_s - self._start_s >= self._time_limit_s:
            self.end_reason = self.end_reason or TIME_LIMIT
        elapsed_s = now_s - self._chunk_s
        if self.end_reason or not self._controller or elapsed_s > STEP_S + _GRACE_S:
            return 0.0, 0.0
        while self._tick_count * TICK_S <= elapsed_s + TICK_S / 4:
            self._step_controller(self._controller, get_relative_pose(self.origin, pose), elapsed_s)
        return self._velocity

    def to_relative_state(self, pose: PlanarPose, now_s: float) -> dict[str, Any]:
        return {"time_s": now_s - self._start_s, "pose": get_relative_pose(self._start_pose, pose)}

    def _step_controller(self, controller: Controller, pose: PlanarPose, elapsed_s: float) -> None:
        """Steer the simulator's ideal base, whose pose is filtered towards `pose`.

        The controller cancels an error in one tick, so a base with lag would otherwise oscillate.
        """
        if self._tick_count * TICK_S > elapsed_s - TICK_S:  # earlier ticks elapsed in inference
            forward_m, left_m, turn_rad = (_GAIN * e for e in get_relative_pose(self._ideal, pose))
            self._ideal = compose_poses(self._ideal, (forward_m, left_m, turn_rad))
        time_s = self._tick_count * TICK_S
        speed, turn_rate = self._velocity = controller.compute_velocity(self._ideal, time_s)
        self._ideal = compose_poses(self._ideal, integrate_arc(speed * TICK_S, turn_rate * TICK_S))
        self._tick_count += 1

    def _is_query_due(self, now_s: float) -> bool:
        """Return whether a step has elapsed since both the last query and its chunk's start."""
        return not self.steps or now_s - max(self._chunk_s, self._request[2]) >= STEP_S - TICK_S / 4

    def _submit_query(self, now_s: float) -> None:
        spec = self._agent.spec
        messages = self._camera.get_messages(max(spec.history, 1), spec.history_interval_s)
        self._request = self._camera.pose, self._camera.capture_s, now_s
        odometry = np.array(get_relative_pose(self._start_pose, self._camera.pose))
        self._query = self._executor.submit(self._query_agent, messages, odometry, len(self.steps))

    def _query_agent(self, messages: list[Any], odometry: np.ndarray, step: int) -> Decision:
        if step == 0:
            self._agent.reset(0, self._seed)
        views = np.stack([self._camera.decode_view(message) for message in messages])
        route = self._route if step == 0 else None
        observation = Observation(views, self._goal, odometry, step, route=route)
        started_s = time.perf_counter()
        decision = self._agent.act({0: observation})[0]
        self._latency_s = time.perf_counter() - started_s
        return decision

    def _apply_decision(self, decision: Decision, now_s: float) -> None:
        waypoints = np.asarray(decision.waypoints, np.float64)
        if fault := find_waypoint_error(waypoints):
            raise ValueError(f"its waypoints {fault}")
        index = decision.subgoal_index
        if self._route and index is not None and not 0 <= index < len(self._route.images):
            raise ValueError(f"its subgoal_index {index} is outside the route")
        self.origin, capture_s, query_s = self._request
        record = self.to_relative_state(self.origin, query_s)
        record.update(waypoints=waypoints.ravel().tolist(), value=decision.value)
        self.steps.append({**record, "latency_s": self._latency_s})
        # The chunk starts at its view's capture pose, so the motion since then is part of it.
        driven_s = min(now_s, self._chunk_s + STEP_S + _GRACE_S) - capture_s
        self._chunk_s = now_s - max(driven_s, 0.0)
        self._tick_count, self._ideal = 0, (0.0, 0.0, 0.0)
        self._controller = Controller(waypoints, self._robot)
        self._query, self.decision = None, decision
        if decision.stop:
            self.end_reason = ARRIVED
