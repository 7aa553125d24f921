"""houses-v1: 20 houses x 4 tiers x 10 episodes, frozen as files."""

import functools
import operator
from dataclasses import replace

from harness.task.episode_file import read_episode_file
from harness.task.episode_plan import EpisodePlan, EpisodeRequest, PlanEntry
from harness.task.episodes import Episode
from scenes.catalog import SceneRef
from scenes.houses import benchmark_files
from scenes.robot.profiles import Robot


@functools.cache
def load_benchmark_episodes() -> tuple[Robot, dict[str, Episode]]:
    episode_file = read_episode_file(benchmark_files.get_verified_directory() / "episodes.json.gz")
    episodes = {}
    for scene_id, entries in episode_file.episodes.items():
        scene = scene_id.removesuffix(".glb")
        for episode in entries:
            episode_id = f"{scene}/{episode.episode_id}"
            episodes[episode_id] = replace(episode, episode_id=episode_id, scene=scene)
    return episode_file.robot, episodes


def substitute_benchmark_episodes(plan: EpisodePlan) -> EpisodePlan:
    """Return `plan` with each request replaced by the benchmark episode of the same id, if any."""
    benchmark_robot, episodes = load_benchmark_episodes()
    get_navmesh_size = operator.attrgetter("radius_m", "height_m", "max_climb_m")
    if get_navmesh_size(plan.robot) != get_navmesh_size(benchmark_robot) or plan.random_goal_yaw:
        return plan

    def substitute_episode(scene: SceneRef, entry: PlanEntry) -> PlanEntry:
        name = isinstance(entry, EpisodeRequest) and f"{scene.name}/{entry.tier}/{entry.index}"
        return episodes.get(name or "", entry)

    scenes = {
        scene: [substitute_episode(scene, entry) for entry in entries]
        for scene, entries in plan.scenes.items()
    }
    plan = replace(plan, scenes=scenes)
    is_benchmark = all(isinstance(entry, Episode) for _, entry in plan.iterate_entries())
    return replace(plan, benchmark=benchmark_files.NAME if is_benchmark else None)
