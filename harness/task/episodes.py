"""Difficulty tiers, episodes and episode sampling."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from harness.task.pair_search import compute_initial_heading, order_pairs
from harness.task.route_sampling import RouteSampler
from harness.task.routes import DEFAULT_SPACING_M, ROUTE_TIERS, RoutePath, compute_time_limit_s
from scenes.cache import hash_values
from scenes.common.errors import require
from scenes.goal_text import describe_view
from scenes.navmesh.navmesh import Navmesh, Position, to_point
from scenes.navmesh.roadmap import compute_clearance
from scenes.robot.frames import wrap_angle
from scenes.scene import Scene
from scenes.simulators.base import CameraPose, Simulator
from scenes.simulators.view_probe import ViewProbe, ViewQuality

type Points = tuple[tuple[float, ...], ...]

_CANDIDATE_COUNT = 1500
_MIN_CLEARANCE_M = 0.1  # beyond the robot's radius
_MAX_PAIRS = 4000  # tested per episode before the scene counts as too small
_MAX_PATHS = 200  # whose views are tested per episode
_PATHS_PER_HEADING = 20  # resampling less often keeps the distribution of start headings
_TEXTURE_PROBE_COUNT = 64
_MIN_TEXTURED_FRACTION = 0.1  # of a scene's views; below it, only depth rejects a view


@dataclass(frozen=True)
class Tier:
    distance_m: tuple[float, float]
    has_line_of_sight: bool
    heading_spread_deg: float  # either side of the path
    time_limit_s: float


TIERS = {
    "ahead": Tier((2, 5), True, 45, 30),
    "turn": Tier((2, 5), True, 180, 30),
    "hidden": Tier((3, 7), False, 180, 60),
    "far": Tier((7, 15), False, 180, 150),
}


@dataclass(frozen=True)
class Episode:
    episode_id: str
    scene: str
    tier: str
    start: tuple[float, ...]  # world x, y, z, yaw
    goal: tuple[float, ...]
    time_limit_s: float
    goal_text: str | None = None
    goal_photo: CameraPose | None = None  # by default the robot's camera at `goal`
    goal_positions: Points = ()  # empty unless there are several
    route: RoutePath | None = None  # the demonstrated drive to `goal`, in the route task

    def render_goal_image(self, simulator: Simulator) -> np.ndarray:
        camera = self.goal_photo
        return simulator.render_camera(camera) if camera else simulator.render([self.goal])[0]

    def compute_distance_m(
        self, simulator: Simulator, position: Position, within_m: float = math.inf
    ) -> float:
        """Return the geodesic to the nearest goal, or infinity unless it is under `within_m`."""
        return find_nearest_goal(simulator, position, self._goal_array, within_m)[0]

    @cached_property
    def _goal_array(self) -> np.ndarray:
        return np.array(self.goal_positions or [self.goal[:3]])


def find_nearest_goal(
    mesh: Simulator | Navmesh, position: Position, goals: np.ndarray, within_m: float = math.inf
) -> tuple[float, int]:
    """Return the shortest geodesic under `within_m` and its index in `goals`, or (inf, -1)."""
    euclidean_m = np.hypot(goals[:, 0] - position[0], goals[:, 2] - position[2])
    best_m, best_index = within_m, -1
    for index in euclidean_m.argsort():
        if euclidean_m[index] >= best_m:  # no path is shorter than the straight line
            break
        if (length_m := mesh.geodesic(position, goals[index])) < best_m:
            best_m, best_index = length_m, int(index)
    return (best_m, best_index) if best_index >= 0 else (math.inf, -1)


def check_tiers(names: Sequence[str] | None, is_route_task: bool = False) -> tuple[str, ...]:
    """Return the validated tier `names` without duplicates, easiest first. None selects all."""
    tiers: Collection[str] = ROUTE_TIERS if is_route_task else TIERS
    for name in tiers if names is None else names or [""]:
        hint = " That tier is the route task's." * (name in ROUTE_TIERS)
        require(name in tiers, f"Unknown tier '{name}'.{hint} Use any of: {' '.join(tiers)}.")
    return tuple(name for name in tiers if names is None or name in names)


def derive_seed(*parts: object) -> int:
    """Return a seed that depends only on `parts`, and is the same in every process."""
    return int(hash_values(*parts), 16) >> 17


class EpisodeSampler:
    """Uses only the scene's files, so all simulators get the same episodes."""

    def __init__(self, scene: Scene, name: str) -> None:
        self._scene, self._name = scene, name

    @cached_property
    def _candidates(self) -> np.ndarray:
        floor, navmesh = self._scene.floor_mask, self._scene.navmesh
        if not floor.any():
            return np.empty((0, 3))
        points = navmesh.sample_points(np.random.default_rng(0), _CANDIDATE_COUNT, floor)
        clearances_m = [compute_clearance(navmesh.walls, to_point(point)) for point in points]
        return points[np.array(clearances_m) >= _MIN_CLEARANCE_M]

    @cached_property
    def view_probe(self) -> ViewProbe:
        return ViewProbe(self._scene)

    @cached_property
    def is_textured(self) -> bool:
        """Whether enough of the scene's views have texture for sampling to require it."""
        yaws = np.random.default_rng(0).uniform(-math.pi, math.pi, _TEXTURE_PROBE_COUNT)
        poses = [(*point, yaw) for point, yaw in zip(self._candidates, yaws)]
        qualities = np.array([self.view_probe.classify_pose(pose) for pose in poses])
        textured_count = (qualities == ViewQuality.INFORMATIVE).sum()
        testable_count = (qualities >= ViewQuality.TEXTURELESS).sum()
        return bool(textured_count > _MIN_TEXTURED_FRACTION * testable_count)

    def has_blank_goal(self, episode: Episode) -> bool:
        probe, camera = self.view_probe, episode.goal_photo
        quality = probe.classify_camera(camera) if camera else probe.classify_pose(episode.goal)
        return quality != ViewQuality.INFORMATIVE

    def sample(
        self,
        tier: str,
        seed: int,
        index: int,
        random_goal_yaw: bool = False,
        subgoal_spacing_m: float = DEFAULT_SPACING_M,
    ) -> Episode | None:
        """Return episode `index` of `tier`, or None if no path with usable views fits the tier."""
        if len(self._candidates) < 2:
            return None
        episode_id = f"{self._name}/{tier}/{index}"
        rng = np.random.default_rng(derive_seed(seed, episode_id))
        if tier in ROUTE_TIERS:
            return self._sample_route(episode_id, tier, rng, subgoal_spacing_m)
        spec = TIERS[tier]
        target_m = rng.uniform(*spec.distance_m)  # random pairs alone favour short paths
        pairs = rng.integers(len(self._candidates), size=(_MAX_PAIRS, 2))
        paths = itertools.islice(self._iterate_paths(spec, pairs, target_m), _MAX_PATHS)
        spread_rad = math.radians(spec.heading_spread_deg)
        for attempt, path in enumerate(paths):
            if attempt % _PATHS_PER_HEADING == 0:
                offset_rad = rng.uniform(-spread_rad, spread_rad)
            start_yaw = wrap_angle(compute_initial_heading(path) + offset_rad)
            goal_yaw = wrap_angle(compute_initial_heading(path[::-1].copy()) + math.pi)
            if random_goal_yaw:
                goal_yaw = rng.uniform(-math.pi, math.pi)
            start, goal = (*path[0].tolist(), start_yaw), (*path[-1].tolist(), goal_yaw)
            if self._has_usable_view(goal) and self._has_usable_view(start):
                text = describe_view(self._scene, goal)
                return Episode(episode_id, self._name, tier, start, goal, spec.time_limit_s, text)
        return None

    @cached_property
    def _route_sampler(self) -> RouteSampler:
        return RouteSampler(self._scene, self._candidates)

    def _sample_route(
        self, episode_id: str, tier: str, rng: np.random.Generator, spacing_m: float
    ) -> Episode | None:
        for poses in self._route_sampler.iterate_routes(rng, ROUTE_TIERS[tier]):
            route = RoutePath(tuple(map(tuple, poses.tolist())), spacing_m)
            start, goal = route.poses[0], route.poses[-1]
            if self._has_usable_view(goal) and self._has_usable_view(start):
                time_limit_s = compute_time_limit_s(route.length_m)
                return Episode(episode_id, self._name, tier, start, goal, time_limit_s, route=route)
        return None

    def _has_usable_view(self, pose: tuple[float, ...]) -> bool:
        quality = self.view_probe.classify_pose(pose)
        if quality == ViewQuality.TEXTURELESS:
            return not self.is_textured
        return quality == ViewQuality.INFORMATIVE

    def _iterate_paths(
        self, tier: Tier, pairs: np.ndarray, target_m: float
    ) -> Iterator[np.ndarray]:
        """Yield the paths between `pairs` that fit `tier`, lengths near `target_m` first."""
        navmesh, points = self._scene.navmesh, self._candidates
        for pair in order_pairs(navmesh.polygons, points, pairs, tier.distance_m, target_m):
            start, goal = points[pair[0]], points[pair[1]]
            if self._scene.has_line_of_sight(start, goal) == tier.has_line_of_sight:
                yield navmesh.find_path(start, goal)
