"""The flags that choose a job's episodes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from harness.cli.flags import SimulationFlags
from harness.task.benchmark import substitute_benchmark_episodes
from harness.task.episode_import import SceneSearch, plan_imported_episodes
from harness.task.episode_plan import EpisodePlan, check_route_settings, distribute_requests
from harness.task.episodes import check_tiers
from scenes.catalog import list_scenes
from scenes.common.errors import require
from scenes.houses import benchmark_files
from scenes.robot_file import load_robot

_DEFAULT_EPISODE_COUNT, _DEFAULT_ROUTE_COUNT = 800, 300


@dataclass(frozen=True)
class EpisodeFlags(SimulationFlags):
    episodes: Annotated[int, Field(ge=1, le=10_000_000)] | None = None
    """The total for each agent, spread evenly over tiers and scenes. By default 800, 300 routes,
    or all of --episode-file."""
    tiers: tuple[str, ...] | None = None
    """Any of: ahead turn hidden far; for routes, short medium long; or an episode file's
    difficulties. By default all."""
    split: str = "val"
    houses: Annotated[int, Field(ge=1, le=1_000_000)] = benchmark_files.HOUSE_COUNT
    """How many generated houses to use."""
    random_goal_yaw: bool = False
    """Goal images face a random direction, instead of the direction of arrival."""
    episode_file: Path | None = None
    """habitat-lab's PointNav, ImageNav or InstanceImageNav .json.gz, instead of sampling."""
    skip_unusable: bool = False
    """Run an episode file even if some scenes are missing or the robot does not fit everywhere."""

    def create_plan(self) -> EpisodePlan:
        if not self.episode_file:
            return self._plan_by_sampling()
        require(not self.random_goal_yaw, "--episode-file fixes its goals. Drop --random-goal-yaw.")
        path = self.episode_file.expanduser()
        search = SceneSearch(path, self.scenes, self.hm3d_root, self.placement_overrides)
        return plan_imported_episodes(
            search, self.robot, self.episodes, self.tiers, self.skip_unusable, self.workers
        )

    def create_route_plan(self, subgoal_spacing_m: float) -> EpisodePlan:
        source, overrides = self.scenes or "houses", self.placement_overrides
        check_route_settings(source, self.episode_file, self.random_goal_yaw)
        tiers = check_tiers(self.tiers, is_route_task=True)
        scenes = list_scenes(source, self.split, self.houses, self.hm3d_root, overrides)
        count, robot = self.episodes or _DEFAULT_ROUTE_COUNT, load_robot(self.robot or "diablo")
        requests = distribute_requests(scenes, tiers, count, self.seed, False, subgoal_spacing_m)
        return EpisodePlan(robot, tiers, requests, subgoal_spacing_m=subgoal_spacing_m)

    def _plan_by_sampling(self) -> EpisodePlan:
        source, overrides = self.scenes or "houses", self.placement_overrides
        tiers = check_tiers(self.tiers)
        scenes = list_scenes(source, self.split, self.houses, self.hm3d_root, overrides)
        count, robot = self.episodes or _DEFAULT_EPISODE_COUNT, load_robot(self.robot or "diablo")
        requests = distribute_requests(scenes, tiers, count, self.seed, self.random_goal_yaw)
        plan = EpisodePlan(robot, tiers, requests, self.random_goal_yaw)
        requires_benchmark = source.lower() == benchmark_files.NAME
        # `--scenes houses --seed 1` requests new episodes in the benchmark's houses.
        if requires_benchmark or (source.lower() == "houses" and not (self.scenes and self.seed)):
            plan = substitute_benchmark_episodes(plan)
        require(
            plan.benchmark or not requires_benchmark,
            "houses-v1 has 10 episodes for each house and tier, for a robot of the Diablo's "
            "size and climb, with fixed goal views. For other episodes, use --scenes houses.",
        )
        return plan
