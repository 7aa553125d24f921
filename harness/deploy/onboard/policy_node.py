"""The policy node. It only proposes commands: the watchdog decides whether the robot moves."""

from __future__ import annotations

import base64
import math
import time
from concurrent.futures import Executor
from dataclasses import asdict
from pathlib import Path
from typing import Any, Callable, Mapping

import numpy as np

from agents.core.messages import encode_spec
from agents.core.protocol import Route
from harness.deploy.onboard import bus as topics
from harness.deploy.onboard.agent_loader import LoadedAgent, ServerLink
from harness.deploy.onboard.bases import open_base
from harness.deploy.onboard.bus import Bus, Message
from harness.deploy.onboard.camera_buffer import CameraBuffer, read_photo
from harness.deploy.onboard.image_decoding import decode_colour, decode_photo
from harness.deploy.onboard.mission_executor import ARRIVED, MissionExecutor
from harness.deploy.onboard.route_mission import RouteMission
from harness.deploy.onboard.settings import NodeSettings
from harness.deploy.onboard.slip import SlipDetector
from harness.deploy.onboard.watchdog import ARMED, FAULT
from scenes.common.errors import UserError, require
from scenes.robot.frames import compose_poses, get_relative_pose
from scenes.robot.profiles import Robot

PERIOD_S = 0.05
_REPORT_PERIOD_S = 0.25
_SAFETY_TIMEOUT_S = 1.0
_TEXT_VIEW_FACING = 9


class PolicyNode:
    def __init__(
        self,
        bus: Bus,
        target: str,
        settings: NodeSettings,
        robot: Robot,
        agents: Mapping[str, LoadedAgent],
        executor: Executor,
    ) -> None:
        self._bus, self._settings, self._robot = bus, settings, settings.apply_limits(robot)
        self._agents, self._executor = agents, executor
        self._base = open_base(bus, target, settings)
        specs = [loaded.agent.spec for loaded in agents.values()]
        span_s = max((spec.history - 1) * spec.history_interval_s for spec in specs)
        self._camera = CameraBuffer(bus, settings, robot, self._base, max(span_s, 0.0))
        self._goal = read_photo(Path(settings.goal).expanduser()) if settings.goal else None
        self._route = RouteMission(settings, robot, agents) if settings.route else None
        self._defaults: Message = {"agent": next(iter(agents)), "seed": 0}
        self._defaults["time_limit_s"] = float(settings.time_limit_s)
        self._mission: Message = {**self._defaults, "id": ""}
        self._safety: Message = {"state": "unknown", "reason": "the watchdog is not running"}
        self._safety_s = self._reported_s = -math.inf
        self._drive: MissionExecutor | None = None
        self._link: ServerLink | None = None
        self._drive_id = self._note = ""
        self._result: Message = {}

        self._publish_command = bus.create_publisher(topics.COMMAND, topics.TWIST_STAMPED)
        self._publish_odometry = bus.create_publisher(topics.ODOMETRY, "nav_msgs/Odometry")
        self._publish_path = bus.create_publisher(topics.PATH, "nav_msgs/Path")
        self._publish_value = bus.create_publisher(topics.VALUE, "std_msgs/Float32")
        self._publish_label = bus.create_publisher(topics.LABEL, "visualization_msgs/Marker")
        records = (topics.RELEASE, topics.STATUS, topics.RESULT, topics.AGENTS)
        self._publishers = {topic: topics.create_json_publisher(bus, topic) for topic in records}
        topics.subscribe_json(bus, topics.SAFETY, self._on_safety)
        topics.subscribe_json(bus, topics.MISSION, self._create_goal_callback(self._parse_mission))
        on_goal_image = self._create_goal_callback(decode_colour)
        bus.subscribe(topics.GOAL, topics.IMAGE, on_goal_image)
        bus.subscribe(topics.GOAL_COMPRESSED, topics.COMPRESSED, on_goal_image)
        on_goal_here = self._create_goal_callback(lambda _: self._camera.decode_newest_view())
        bus.subscribe(topics.GOAL_HERE, topics.EMPTY, on_goal_here)

    def tick(self) -> None:
        """Publish one command. Raise UserError if the route has an unreadable image."""
        is_ready = self._prepare_route()
        now_s, velocity = self._bus.get_time_s(), (0.0, 0.0)
        if now_s - self._safety_s > _SAFETY_TIMEOUT_S:
            self._safety = {"state": FAULT, "reason": "the watchdog is not running"}
        state = self._safety.get("state")
        if self._drive and not (state == ARMED and self._safety.get("drive") == self._drive_id):
            self.end_drive(self._safety.get("reason") or "disarmed", state == FAULT)
        elif state == ARMED and is_ready:
            try:
                velocity = self._compute_velocity(now_s)
            except UserError as error:
                self.end_drive(str(error), fault=True)
            except Exception as error:  # a third-party agent may raise any exception
                self.end_drive(f"agent error: {error}", fault=True)
        else:
            self._camera.reset_clock_offset()
        # The watchdog refuses to arm while the command has no fresh image stamp.
        header = topics.create_header(self._camera.capture_s if is_ready else 0.0, self._drive_id)
        self._publish_command({"header": header, "twist": topics.create_twist(*velocity)})
        if self._bus.count_subscribers(topics.ODOMETRY) and not self._base.find_fault():
            pose = {"pose": topics.create_pose(self._base.pose)}
            header, frame = topics.create_header(time.time(), "odom"), self._settings.base_frame
            self._publish_odometry({"header": header, "child_frame_id": frame, "pose": pose})
        if now_s - self._reported_s >= _REPORT_PERIOD_S:
            self._publish_status(now_s)

    def end_drive(self, reason: str, fault: bool) -> None:
        release = {"drive": self._drive_id, "reason": reason, "fault": fault}
        self._publishers[topics.RELEASE](release)
        drive, self._drive = self._drive, None
        end = drive and drive.to_relative_state(self._base.pose, self._bus.get_time_s())
        self._result = {**release, "mission": self._mission["id"]}
        self._result.update(steps=drive.steps if drive else [], end=end)
        if self._link:
            self._link.close()
        if self._route and drive:
            self._route.update_progress(drive.subgoal_index, drive.end_reason == ARRIVED)

    def _prepare_route(self) -> bool:
        """Load any route once the camera's calibration is known. Return False until then."""
        if not self._route or self._route.is_loaded:
            return True
        self._note = self._camera.find_fault() or ""
        if not self._note:
            self._route.load_images(self._camera)
        return self._route.is_loaded

    def _compute_velocity(self, now_s: float) -> tuple[float, float]:
        if self._safety["drive"] != self._drive_id:
            self._drive_id = self._safety["drive"]
            self._start_drive(now_s)
        if not self._drive:
            return 0.0, 0.0
        require(not (self._link and self._link.lost), "lost link: the server is not answering")
        if self._link and not self._link.connected:
            return 0.0, 0.0
        self._check_slip()
        velocity = self._drive.compute_velocity(self._base.pose, now_s)
        if self._drive.end_reason:
            self.end_drive(self._drive.end_reason, fault=False)
        return velocity

    def _check_slip(self) -> None:
        camera, detector = self._camera, self._slip_detector
        if detector.is_frame_due(camera.capture_s):
            view = camera.decode_newest_view()
            if fault := detector.find_fault(view, camera.pose, camera.capture_s):
                raise UserError(fault)

    def _start_drive(self, now_s: float) -> None:
        seed, limit_s = self._mission["seed"], self._mission["time_limit_s"]
        goal: np.ndarray | Route
        if self._route:
            agents, goal = self._route.agents, self._route.get_remaining_route()
            limit_s += self._route.get_driving_time_s()
        elif self._goal is not None:
            agents, goal = self._agents, self._camera.crop_goal(self._goal)
        else:
            self.end_drive("there is no goal: set one, then arm again", fault=False)
            return
        agent, url = agents[self._mission["agent"]]
        self._drive = MissionExecutor(
            agent, self._executor, self._camera, self._robot, goal, seed, limit_s, now_s
        )
        has_range_sensor = bool(self._settings.depth_topic or self._settings.scan_topic)
        self._slip_detector = SlipDetector(self._robot, has_range_sensor)
        self._link = ServerLink(agent, url, self._settings.server_timeout_s) if url else None

    def _on_safety(self, record: Message) -> None:
        self._safety, self._safety_s = record, self._bus.get_time_s()

    def _create_goal_callback(self, decode: Callable[[Any], np.ndarray]) -> Callable[[Any], None]:
        def on_goal(message: Any) -> None:
            if self._drive:
                self.end_drive("the goal changed: arm again", fault=False)
            # Cleared first, so that a rejected goal cannot leave the previous one active.
            self._goal, self._mission, self._note = None, {**self._defaults, "id": ""}, ""
            self._route = None
            try:
                self._goal = decode(message)
            except UserError as error:
                self._note = f"The goal was refused. {error}"

        return on_goal

    def _parse_mission(self, record: Message) -> np.ndarray:
        try:
            mission = {key: type(old)(record.get(key, old)) for key, old in self._defaults.items()}
            mission_id, photo = str(record["id"]), base64.b64decode(record["goal"])
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise UserError(f"A mission needs an id and a goal in base64 ({error!r}).") from error
        require(mission["agent"] in self._agents, f"Use an agent in: {' '.join(self._agents)}.")
        require(0 < mission["time_limit_s"] <= 3600, "Its time_limit_s must be in (0, 3600].")
        goal = decode_photo(photo)
        self._mission = {**mission, "id": mission_id}
        return goal

    def _publish_status(self, now_s: float) -> None:
        self._reported_s, decision = now_s, self._drive and self._drive.decision
        status = {**self._safety, "agent": self._mission["agent"], "mission": self._mission["id"]}
        status.update(goal=self._goal is not None or bool(self._route), note=self._note, route="")
        if self._route:
            subgoal_index = self._drive.subgoal_index if self._drive else None
            status["route"] = self._route.describe_progress(bool(self._drive), subgoal_index)
        self._publishers[topics.STATUS](status)
        header = topics.create_header(time.time(), self._settings.base_frame)
        text = ": ".join(filter(None, [status.get("state"), status.get("reason"), self._note]))
        style = {"scale": {"z": 0.15}, "color": dict.fromkeys("rgba", 1.0), "text": text}
        self._publish_label({"header": header, "type": _TEXT_VIEW_FACING, **style})
        poses = []
        if self._drive and decision:
            poses = [get_relative_pose(self._base.pose, self._drive.origin)]
            for increment in np.asarray(decision.waypoints).tolist():
                poses.append(compose_poses(poses[-1], increment))
            if decision.value is not None and math.isfinite(decision.value):
                self._publish_value({"data": float(decision.value)})
        path = [{"header": header, "pose": topics.create_pose(pose)} for pose in poses]
        self._publish_path({"header": header, "poses": path})
        # Repeated between drives, for a trial runner whose link was down at the end of one.
        if not self._drive and self._result and self._bus.count_subscribers(topics.RESULT):
            self._publishers[topics.RESULT](self._result)
        if not self._drive and self._bus.count_subscribers(topics.AGENTS):
            specs = {name: encode_spec(loaded.agent.spec) for name, loaded in self._agents.items()}
            self._publishers[topics.AGENTS]({"robot": asdict(self._robot), "agents": specs})
