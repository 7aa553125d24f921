"""Batches of training environments, each with its own camera, labelled by the teacher."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from harness.task import episode_kernels as kernels
from harness.task.env_batch import EnvBatch
from harness.task.env_settings import EnvSettings, EnvTask
from harness.training.online.scene_rotation import SceneRotation
from harness.training.online.subgoals import SubgoalSequence
from harness.training.online.teacher import Labels, SearchTeacher
from policies.mini.training.replay import DEPTH_GRID, FRAME_DTYPE
from policies.scout.perception import VIEW_PX
from scenes.common.errors import UserError
from scenes.robot import frames
from scenes.robot.camera import RANGE_COLUMNS
from scenes.robot.profiles import Robot
from scenes.simulators.obstacle_ranges import compute_obstacle_ranges
from scenes.simulators.threads import get_thread_count, map_in_threads

_RENDER_PX = 2 * VIEW_PX  # a camera's image is antialiased when it is resized
_SUCCESS_RADIUS_M = 0.5  # less than the protocols', so that the policy also learns to stop
_EPISODES_PER_SCENE = 5
_GUIDED_TIERS, _GUIDED_PROBABILITY = ("hidden", "far"), 0.4
GUIDED_TIER = "guided"  # of episodes whose goal images are subgoals along the route
_HEIGHT_RATIOS, _HFOV_RATIOS, _ASPECT_RATIOS = (0.8, 1.35), (0.8, 1.2), (0.92, 1.12)
_EXPOSURE_SIGMA, _GAMMA_SIGMA = 0.2, 0.12  # of their logarithms
_BLUR_PROBABILITY, _MIN_BLURRED_PX = 0.25, 56


def randomize_camera(robot: Robot, rng: np.random.Generator) -> Robot:
    """Return `robot` with a random camera height and field of view."""
    height, hfov, aspect = (
        math.exp(rng.uniform(*np.log(ratios)))
        for ratios in (_HEIGHT_RATIOS, _HFOV_RATIOS, _ASPECT_RATIOS)
    )
    return replace(
        robot,
        camera_height_m=min(robot.camera_height_m * height, 3),
        hfov_deg=float(np.clip(robot.hfov_deg * hfov, 10, 150)),
        vfov_deg=float(np.clip(robot.vfov_deg * hfov * aspect, 10, 150)),
    )


class _Optics(NamedTuple):
    """The exposure and blur of one episode."""

    tone_curve: list[int]
    blurred_px: int

    @classmethod
    def sample(cls, rng: np.random.Generator) -> _Optics:
        gain, gamma = np.exp(rng.normal(0, (_EXPOSURE_SIGMA, _GAMMA_SIGMA)))
        curve = (255 * gain * np.linspace(0, 1, 256) ** gamma).round().clip(0, 255).astype(int)
        is_blurred = rng.random() < _BLUR_PROBABILITY
        size_px = int(rng.integers(_MIN_BLURRED_PX, VIEW_PX)) if is_blurred else VIEW_PX
        return cls(3 * curve.tolist(), size_px)

    def capture_image(self, view: np.ndarray) -> np.ndarray:
        image = Image.fromarray(view).reduce(_RENDER_PX // VIEW_PX)
        for size_px in (self.blurred_px, VIEW_PX):
            image = image.resize((size_px, size_px), Image.Resampling.BILINEAR)
        return np.asarray(image.point(self.tone_curve))


class TrainingEnvironments(EnvBatch):
    """The vector environment's core, with the privileged state that training needs."""

    def __init__(self, rotation: SceneRotation, robot: Robot, simulator: str, size: int) -> None:
        settings = EnvSettings(
            sim=simulator, robot=robot, image_px=_RENDER_PX, success_radius_m=_SUCCESS_RADIUS_M
        )
        task = EnvTask(settings)
        task.scenes = rotation.scenes
        super().__init__(task, size)
        self.robot, self._rotation = robot, rotation
        self.scene_indices, self.episode_counts = np.zeros(size, int), np.zeros(size, int)
        self._teachers: dict[int, SearchTeacher] = {}
        self._optics: dict[int, _Optics] = {}
        self._subgoals: dict[int, SubgoalSequence] = {}
        self.subgoal_offsets_m = np.zeros(size)  # the geodesic from each subgoal to its goal

    @property
    def distances_m(self) -> np.ndarray:
        return self._states["distance_m"].copy()

    @property
    def is_success(self) -> np.ndarray:
        return self._states["outcome"] == kernels.SUCCESS

    @property
    def has_collided(self) -> np.ndarray:
        return self._states["outcome"] == kernels.COLLISION

    @property
    def is_running(self) -> np.ndarray:
        return self._states["outcome"] == kernels.RUNNING

    def restart_episode(self, index: int, rng: np.random.Generator) -> tuple[str, np.ndarray]:
        """Start the next episode of environment `index`, and return its tier and goal frame."""
        needs_scene = self.episode_counts[index] % _EPISODES_PER_SCENE == 0
        while True:
            if needs_scene:
                self.scene_indices[index] = self._rotation.sample_index(rng)
            scene_index = int(self.scene_indices[index])
            try:
                self.start_episode(index, rng, None, {"scene": self._task.scenes[scene_index].name})
                break
            except UserError as error:
                self._rotation.exclude_scene(scene_index, str(error))
                needs_scene = True
        episode = self._unrendered_goals.pop(index)
        scene = self._source.pool.simulators[self._states["scene_index"][index]].scene
        search_map = self._rotation.get_search_map(scene_index, scene)
        self._teachers[index] = SearchTeacher(scene, search_map, episode)
        self._optics[index] = _Optics.sample(rng)
        self.episode_counts[index] += 1
        goal, tier = np.array(episode.goal), episode.tier
        self._subgoals.pop(index, None)
        self.subgoal_offsets_m[index] = 0
        if tier in _GUIDED_TIERS and rng.random() < _GUIDED_PROBABILITY:
            self._subgoals[index] = SubgoalSequence(self._teachers[index].routes, goal, rng)
            self._teachers[index].is_guided, tier = True, GUIDED_TIER
        return tier, self._render_frames([index], goal[None])[0][0]

    def advance_subgoals(self) -> dict[int, np.ndarray]:
        """Return the new goal image of each environment whose subgoal changes at this step."""
        images = {}
        for index, subgoals in self._subgoals.items():
            state = self._states[index]
            if subgoals.advance(state["pose"][:3]):
                simulator = self._source.pool.simulators[state["scene_index"]]
                offset_m = simulator.geodesic(subgoals.pose, state["goal"])
                self.subgoal_offsets_m[index] = min(offset_m, state["distance_m"])
                images[index] = self._render_frames([index], subgoals.pose[None])[0]["image"][0]
        return images

    def observe_steps(
        self, previous: Sequence[int | None]
    ) -> tuple[np.ndarray, np.ndarray, list[Labels]]:
        """Return every environment's frame, odometry and labels, after `previous` primitives."""
        poses, indices = self._states["pose"].copy(), range(len(self._states))
        observed, horizons_m = self._render_frames(indices, poses)
        labels = [
            self._teachers[i].label_step(poses[i], horizons_m[i], previous[i]) for i in indices
        ]
        return observed, frames.to_body(self._states["start"], poses), labels

    def _render_frames(
        self, indices: Sequence[int], poses: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return FRAME_DTYPE records, and the middle row of each depth image."""
        simulators, scene_indices = self._source.pool.simulators, self._states["scene_index"]
        views, depths_m = self._renderer.render_poses(
            simulators, scene_indices[list(indices)], poses, with_depth=True
        )
        records, stride = np.empty(len(poses), FRAME_DTYPE), _RENDER_PX // DEPTH_GRID
        records["image"] = map_in_threads(
            lambda row: self._optics[indices[row]].capture_image(views[row]),
            range(len(poses)),
            get_thread_count(),
        )
        records["depths_m"] = depths_m[:, stride // 2 :: stride, stride // 2 :: stride]
        records["ranges_m"] = compute_obstacle_ranges(depths_m, self.robot, RANGE_COLUMNS)
        records["pose"] = poses
        return records, depths_m[:, _RENDER_PX // 2].copy()
