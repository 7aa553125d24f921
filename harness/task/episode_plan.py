"""Which episodes a job runs, and in which scenes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.task.episodes import Episode, EpisodeSampler
from harness.task.protocols import DEFAULT_RULES, TaskRules
from harness.task.routes import DEFAULT_SPACING_M
from scenes.cache import hash_values
from scenes.catalog import SceneRef
from scenes.common.errors import require
from scenes.houses import benchmark_files
from scenes.robot.profiles import Robot


@dataclass(frozen=True)
class EpisodeRequest:
    """An episode that is sampled once its scene is open."""

    tier: str
    seed: int
    index: int
    random_goal_yaw: bool = False


@dataclass(frozen=True)
class RouteRequest(EpisodeRequest):
    subgoal_spacing_m: float = DEFAULT_SPACING_M


type PlanEntry = Episode | EpisodeRequest


@dataclass(frozen=True)
class EpisodePlan:
    robot: Robot
    tiers: tuple[str, ...]
    scenes: dict[SceneRef, list[PlanEntry]]
    random_goal_yaw: bool = False
    benchmark: str | None = None  # set when every episode is one of a frozen benchmark's
    excluded: dict[str, str] = field(default_factory=dict)  # the reason, by episode id
    rules: TaskRules = DEFAULT_RULES
    subgoal_spacing_m: float | None = None  # set in the route task

    @property
    def episode_count(self) -> int:
        return sum(map(len, self.scenes.values()))

    def iterate_entries(self) -> Iterator[tuple[SceneRef, PlanEntry]]:
        return ((scene, entry) for scene, entries in self.scenes.items() for entry in entries)

    def get_settings(self) -> dict[str, Any]:
        digests = [hash_values([*map(_get_identity, entries)]) for entries in self.scenes.values()]
        route_settings = {"subgoal_spacing_m": self.subgoal_spacing_m}
        return {
            **(route_settings if self.subgoal_spacing_m else {}),
            "episodes": self.episode_count,
            "tiers": self.tiers,
            "random_goal_yaw": self.random_goal_yaw,
            "plan": hash_values(digests),
        }

    def describe_missing_episodes(self, run_counts: Mapping[Any, int]) -> list[str]:
        """Return a message per shortfall, given the episode `run_counts` per (scene, tier)."""
        require(
            any(run_counts.values()),
            f"No episode fits: the scenes are too small for the tiers {' '.join(self.tiers)}, or "
            "their views are blank. Check them with python -m harness.inspect_scene, and use "
            "larger scenes, shorter --tiers or a smaller --robot.",
        )
        planned = Counter((scene.name, entry.tier) for scene, entry in self.iterate_entries())
        subject = "no route of that length through several rooms, with room to turn around"
        subject = subject if self.subgoal_spacing_m else "no such path"
        return describe_excluded(self.excluded) + [
            f"{scene} is too small for the tier {tier}: {count} of its episodes were left out. "
            f"It has {subject}, or only paths with a blank start or goal view."
            for (scene, tier), count in (planned - Counter(run_counts)).items()
        ]


def _get_identity(entry: PlanEntry) -> list[Any]:
    if isinstance(entry, EpisodeRequest):
        return list(vars(entry).values())
    header = entry.episode_id, entry.tier, entry.start, entry.goal, entry.time_limit_s
    # Hashes of floats are the same in every process.
    return [*header, entry.goal_text, entry.goal_photo, hash(entry.goal_positions)]


def describe_excluded(excluded: Mapping[str, str]) -> list[str]:
    examples = {reason: episode_id for episode_id, reason in reversed(list(excluded.items()))}
    return [
        f"Left out as {reason}: {count} of the file's episodes, such as {examples[reason]}."
        for reason, count in Counter(excluded.values()).items()
    ]


def check_route_settings(scenes: object, episode_file: object, random_goal_yaw: bool) -> None:
    """Raise UserError for a setting that contradicts the route task."""
    require(not episode_file, "An episode file holds no routes. Drop it, or use the goal task.")
    require(not random_goal_yaw, "A route's images face along it. Drop the random goal yaw.")
    require(
        str(scenes).lower() != benchmark_files.NAME,
        f"{benchmark_files.NAME} holds no routes. For its houses, use the scenes 'houses' and the "
        f"split '{benchmark_files.SPLIT}'.",
    )


def distribute_requests(
    scenes: Sequence[SceneRef],
    tiers: Sequence[str],
    count: int,
    seed: int,
    random_goal_yaw: bool,
    subgoal_spacing_m: float | None = None,
) -> dict[SceneRef, list[PlanEntry]]:
    """Return `count` requests, assigned round-robin to `tiers` and then to `scenes`."""
    requests: dict[SceneRef, list[PlanEntry]] = {}
    for index in range(count):
        cycle, tier_index = divmod(index, len(tiers))
        episode_index, scene_index = divmod(cycle, len(scenes))
        request = EpisodeRequest(tiers[tier_index], seed, episode_index, random_goal_yaw)
        if subgoal_spacing_m:
            request = RouteRequest(**vars(request), subgoal_spacing_m=subgoal_spacing_m)
        requests.setdefault(scenes[scene_index], []).append(request)
    return requests


def sample_episodes(sampler: EpisodeSampler, entries: Sequence[PlanEntry]) -> list[Episode]:
    """Return the episodes of `entries`, omitting requests for which the scene is too small."""
    episodes = (e if isinstance(e, Episode) else sampler.sample(**vars(e)) for e in entries)
    return [episode for episode in episodes if episode]
