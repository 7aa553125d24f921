"""The route that the policy node follows, and its progress across drives."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Mapping

import numpy as np

from agents.core.protocol import Agent, Route
from agents.core.route_follower import RouteFollower
from agents.core.subgoal_selection import MAX_LOOKAHEAD_M
from harness.deploy.onboard.agent_loader import LoadedAgent
from harness.deploy.onboard.camera_buffer import CameraBuffer, read_photo
from harness.deploy.onboard.route_directory import format_names, list_route_files
from harness.deploy.onboard.settings import NodeSettings
from scenes.common.errors import UserError, require
from scenes.robot.images import resize_image
from scenes.robot.profiles import Robot

_TIME_FACTOR = 3  # of the route's duration at the maximum speed


class RouteMission:
    def __init__(
        self, settings: NodeSettings, robot: Robot, agents: Mapping[str, LoadedAgent]
    ) -> None:
        """Raise UserError if the route is incomplete, or an agent cannot follow it."""
        self._settings, self._robot = settings, robot
        self._directory = Path(settings.route).expanduser()
        self._paths, recorded_spacing_m = list_route_files(
            self._directory, settings.route_first_index, settings.route_last_index
        )
        spacing_m = recorded_spacing_m or settings.route_spacing_m
        require(
            spacing_m,
            f"{self._directory} does not store the distance between its images. Set "
            "route_spacing_m: for a visualnav-transformer topomap, the speed times its --dt.",
        )
        self._spacing_m, self._is_cropped = spacing_m, recorded_spacing_m is not None
        self.agents: Mapping[str, LoadedAgent] = {
            name: LoadedAgent(_wrap_agent(agent, settings.subgoal_selection), url)
            for name, (agent, url) in agents.items()
        }
        self._images: np.ndarray | None = None
        self._start_index = 0  # into _paths, of the current or the next drive

    @property
    def is_loaded(self) -> bool:
        return self._images is not None

    def load_images(self, camera: CameraBuffer) -> None:
        """Decode and crop every image. Raise UserError with the names of the unreadable ones."""
        size_px, unreadable_names, first_error = self._robot.image_px, [], ""
        images = np.empty((len(self._paths), size_px, size_px, 3), np.uint8)
        for index, path in enumerate(self._paths):
            try:
                image = read_photo(path)
            except UserError as error:
                unreadable_names.append(path.name)
                first_error = first_error or str(error)
                continue
            is_view = self._is_cropped and image.shape[0] == image.shape[1]
            images[index] = resize_image(image, size_px) if is_view else camera.crop_goal(image)
        require(
            not unreadable_names,
            f"The route {self._directory} has unreadable images: {format_names(unreadable_names)}. "
            f"Copy it again. {first_error}",
        )
        self._images = images

    def get_remaining_route(self) -> Route:
        assert self._images is not None
        return Route(self._images[self._start_index :], self._spacing_m)

    def get_driving_time_s(self) -> float:
        """Return the time that the remaining route adds to a drive's time limit."""
        length_m = (len(self._paths) - 1 - self._start_index) * self._spacing_m
        return _TIME_FACTOR * length_m / self._settings.max_speed_m_s

    def update_progress(self, subgoal_index: int | None, has_arrived: bool) -> None:
        """Start the next drive near the last one's `subgoal_index`, or over after an arrival."""
        advance = (subgoal_index or 0) - math.ceil(MAX_LOOKAHEAD_M / self._spacing_m)
        self._start_index = 0 if has_arrived else self._start_index + max(advance, 0)

    def describe_progress(self, is_driving: bool, subgoal_index: int | None) -> str:
        name = self._paths[self._start_index + (subgoal_index or 0)].name
        return f"{'subgoal' if is_driving else 'starts at'} {name}, ends at {self._paths[-1].name}"


def _wrap_agent(agent: Agent, selection: str) -> Agent:
    require(
        selection == "auto" or not agent.spec.takes_route,
        f"{agent.spec.name} takes the whole route itself. Set subgoal_selection to auto.",
    )
    follower = agent if agent.spec.takes_route else RouteFollower(agent, selection)
    require(
        not follower.spec.privileged,
        f"{agent.spec.name} with subgoal_selection {selection} needs a simulator's ground truth.",
    )
    return follower
