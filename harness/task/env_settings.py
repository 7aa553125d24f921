"""The keywords of the Gymnasium environments, and the task and spaces that they specify."""

import math
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from gymnasium import spaces

from harness.task.benchmark import substitute_benchmark_episodes
from harness.task.env_routes import ENV_SELECTIONS
from harness.task.episode_import import SceneSearch, plan_imported_episodes
from harness.task.episode_plan import EpisodePlan, check_route_settings, distribute_requests
from harness.task.episodes import TIERS, Episode, check_tiers
from harness.task.protocols import make_protocol
from harness.task.routes import (
    DEFAULT_SPACING_M,
    ROUTE_TIERS,
    SPACING_RANGE_M,
    compute_time_limit_s,
)
from scenes.catalog import SceneRef, list_scenes
from scenes.common.errors import require
from scenes.files.placement import PlacementOverrides
from scenes.houses import benchmark_files
from scenes.obstacles.people import MAX_PERSON_COUNT
from scenes.robot.profiles import Robot
from scenes.robot_file import load_robot
from scenes.simulators.factory import select_backend

_BENCHMARK_EPISODES_PER_TIER = 10  # in each house


@dataclass(frozen=True)
class RewardWeights:
    """The reward is the sum of these weights, each multiplied by its term."""

    progress: float = 1.0  # per metre of decrease in geodesic distance
    success: float = 1.0
    collision: float = 0.0  # per step with a contact
    step: float = 0.0

    def __post_init__(self) -> None:
        for name, weight in vars(self).items():
            require(
                isinstance(weight, numbers.Real) and math.isfinite(weight),
                f"reward_weights['{name}'] is {weight!r}. Give a finite number.",
            )
        require(
            self.collision <= 0,
            f"reward_weights['collision'] is {self.collision}, which would reward contact. "
            f"For a penalty, give {-self.collision}.",
        )


@dataclass(frozen=True, kw_only=True)
class EnvSettings:
    """docs/environment.md describes each keyword."""

    scenes: str | os.PathLike[str] | None = None
    split: str | None = None
    houses: int = 20
    hm3d_root: str | os.PathLike[str] | None = None
    up: str | None = None
    scale: float | None = None
    episode_file: str | os.PathLike[str] | None = None
    skip_unusable: bool = False
    sim: str | None = None
    robot: str | os.PathLike[str] | Robot | Mapping[str, Any] | None = None
    image_px: int | None = None
    depth: bool = False
    device: Any = None  # a torch.device or its name
    tiers: Sequence[str] | None = None
    task: str = "goal"
    subgoal_spacing_m: float | None = None
    subgoal_selection: str | None = None
    protocol: str = "paper"
    success_radius_m: float | None = None
    sliding: bool | None = None
    random_goal_yaw: bool = False
    people: int = 0
    horizon: int = 1
    reward_weights: Mapping[str, float] = field(default_factory=dict)


class EnvTask:
    """`EnvSettings` after validation, with its scenes and episode file resolved."""

    def __init__(self, settings: EnvSettings) -> None:
        houses, horizon = settings.houses, settings.horizon
        require(min(houses, horizon) >= 1, f"houses={houses}, horizon={horizon}: use 1 or more.")
        require(
            isinstance(settings.people, numbers.Integral)
            and 0 <= settings.people <= MAX_PERSON_COUNT,
            f"people is {settings.people!r}. Give an integer from 0 to {MAX_PERSON_COUNT}.",
        )
        self.settings = settings
        self.subgoal_spacing_m, self.subgoal_selection = _check_route_keywords(settings)
        self.reward_weights = _create_from_mapping(
            RewardWeights, settings.reward_weights, "reward_weights"
        )
        self.backend = select_backend(settings.sim)
        plan = _plan_episodes(settings)
        self.scenes, self.tiers, self.robot = list(plan.scenes), plan.tiers, plan.robot
        if settings.image_px is not None:
            self.robot = replace(plan.robot, image_px=settings.image_px)
        # Empty if episodes are sampled.
        self.fixed_episodes = cast("list[tuple[SceneRef, Episode]]", [*plan.iterate_entries()])
        self.episode_ids = [episode.episode_id for _, episode in self.fixed_episodes]
        self.protocol = make_protocol(
            settings.protocol, settings.success_radius_m, settings.sliding, plan.rules
        )

    def create_observation_space(self) -> spaces.Dict:
        size = self.robot.image_px, self.robot.image_px
        image = spaces.Box(0, 255, (*size, 3), np.uint8)
        limits_s = [episode.time_limit_s for _, episode in self.fixed_episodes]
        if self.subgoal_spacing_m:
            limits_s = [compute_time_limit_s(ROUTE_TIERS["long"][1])]
        reach_m = self.robot.max_speed_m_s * max(limits_s or [TIERS["far"].time_limit_s])
        odometry = _create_symmetric_box([reach_m, reach_m, math.pi])
        space = spaces.Dict(view=image, goal=image, odometry=odometry)
        if self.settings.depth:
            space["depth"] = spaces.Box(0, np.finfo(np.float32).max, (*size, 1), np.float32)
        return space

    def create_action_space(self) -> spaces.Space[Any]:
        step_m, step_rad = self.robot.step_limits
        waypoints = _create_symmetric_box([[step_m, step_m, step_rad]] * self.settings.horizon)
        if self.protocol.agent_stops:
            return spaces.Dict(waypoints=waypoints, stop=spaces.Discrete(2))
        return waypoints


def _check_route_keywords(settings: EnvSettings) -> tuple[float | None, str]:
    """Return the subgoal spacing, which is None in the goal task, and the subgoal selection."""
    spacing_m, selection = settings.subgoal_spacing_m, settings.subgoal_selection
    if settings.task != "route":
        require(settings.task == "goal", f"task is {settings.task!r}. Give 'goal' or 'route'.")
        require(
            spacing_m is None and selection is None,
            "subgoal_spacing_m and subgoal_selection need task='route'.",
        )
        return None, ""
    check_route_settings(settings.scenes, settings.episode_file, settings.random_goal_yaw)
    spacing_m, (low_m, high_m) = (
        DEFAULT_SPACING_M if spacing_m is None else spacing_m,
        SPACING_RANGE_M,
    )
    require(
        isinstance(spacing_m, numbers.Real) and low_m <= spacing_m <= high_m,
        f"subgoal_spacing_m is {spacing_m!r}. Give a number from {low_m:g} to {high_m:g}.",
    )
    require(
        selection in (None, *ENV_SELECTIONS),
        f"subgoal_selection is {selection!r}. Give {' or '.join(ENV_SELECTIONS)}.",
    )
    return float(spacing_m), selection or ENV_SELECTIONS[0]


def _plan_episodes(settings: EnvSettings) -> EpisodePlan:
    """Return the fixed episodes of each scene, or no entries where episodes are sampled."""
    source = settings.robot
    robot = _create_from_mapping(Robot, source, "robot") if isinstance(source, Mapping) else source
    overrides = PlacementOverrides(settings.up, settings.scale)
    tiers = [settings.tiers] if isinstance(settings.tiers, str) else settings.tiers
    if settings.episode_file:
        require(not settings.random_goal_yaw, "episode_file fixes its goals. Drop random_goal_yaw.")
        path = Path(settings.episode_file).expanduser()
        search = SceneSearch(path, settings.scenes, settings.hm3d_root, overrides)
        return plan_imported_episodes(search, robot, None, tiers, settings.skip_unusable, workers=1)
    is_benchmark = str(settings.scenes).lower() == benchmark_files.NAME
    split = settings.split or (benchmark_files.SPLIT if is_benchmark else "train")
    scenes = list_scenes(
        settings.scenes or "houses", split, settings.houses, settings.hm3d_root, overrides
    )
    tiers = check_tiers(tiers, settings.task == "route")
    count = is_benchmark * len(scenes) * len(tiers) * _BENCHMARK_EPISODES_PER_TIER
    entries = distribute_requests(scenes, tiers, count, 0, settings.random_goal_yaw)
    plan = EpisodePlan(
        load_robot(robot or "diablo"),
        tiers,
        entries or {scene: [] for scene in scenes},
        settings.random_goal_yaw,
    )
    if is_benchmark:
        plan = substitute_benchmark_episodes(plan)
        require(
            plan.benchmark,
            f"{benchmark_files.NAME} fixes its episodes, for the Diablo's radius_m, height_m and "
            "max_climb_m. Drop robot and random_goal_yaw, or use scenes='houses', split='val'.",
        )
    return plan


def _create_from_mapping[T](cls: type[T], values: Mapping[str, Any], keyword: str) -> T:
    names = [field.name for field in fields(cast(Any, cls))]
    require(
        isinstance(values, Mapping) and values.keys() <= set(names),
        f"{keyword} is {values!r}. Give a dict with any of the keys {', '.join(names)}.",
    )
    return cls(**values)


def _create_symmetric_box(limits: Sequence[Any]) -> spaces.Box:
    high = np.array(limits, np.float32)
    return spaces.Box(-high, high)
