"""Build a plan from an episode file: locate its scenes and validate each episode in them."""

import functools
import logging
import math
import multiprocessing
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np

from harness.jobs.pool import JobStage, LocalPool
from harness.task.episode_file import read_episode_file
from harness.task.episode_plan import EpisodePlan, PlanEntry, describe_excluded
from harness.task.episodes import Episode, Points, find_nearest_goal
from scenes.cache import read_cache_limit_bytes
from scenes.catalog import SceneRef, create_scene_refs
from scenes.common.errors import UserError, require
from scenes.files.discovery import find_scene_files
from scenes.files.hm3d import get_hm3d_root, get_scene_name
from scenes.files.placement import NO_OVERRIDES, PlacementOverrides
from scenes.navmesh.navmesh import Navmesh
from scenes.robot.profiles import Robot
from scenes.robot_file import load_robot

_HABITAT_SCENES = "data/scene_datasets/"
_MAX_SNAP_HORIZONTAL_M = 0.1  # two builders' navmeshes for one robot differ by a cell or two
_MAX_SNAP_VERTICAL_M = 0.5
_MIN_GEODESIC_M = 1e-3
_MAX_SERIAL_SCENES = 2  # starting workers costs more than loading this many
_LOGGER = logging.getLogger("harness")


@dataclass(frozen=True)
class SceneSearch:
    """The locations in which to search for the scenes of an episode file."""

    episode_file: Path
    scenes: str | os.PathLike[str] | None = None
    hm3d_root: str | os.PathLike[str] | None = None
    placement_overrides: PlacementOverrides = NO_OVERRIDES

    def find_scene_paths(self, scene_ids: Iterable[str]) -> dict[str, Path | None]:
        """Return each id's file, resolved by path as in habitat-lab, and otherwise by name."""
        is_default = str(self.scenes).lower() in ("none", "hm3d")
        root = get_hm3d_root(self.hm3d_root) if is_default else Path(str(self.scenes)).expanduser()
        bases = [root]
        if is_default:
            parents = self.episode_file.absolute().parents
            habitat_roots = [parent / _HABITAT_SCENES for parent in [Path(), *parents]]
            bases = [root.parent, parents[0], Path(), *habitat_roots]
        paths_by_id = {}
        for scene_id in scene_ids:
            relative = scene_id.removeprefix("./").removeprefix(_HABITAT_SCENES)
            paths = (base / relative for base in bases if is_default or not os.path.isabs(relative))
            paths_by_id[scene_id] = next((path for path in paths if os.path.isfile(path)), None)
        if missing := [scene_id for scene_id, path in paths_by_id.items() if not path]:
            by_name: dict[str, list[Path]] = {}
            for path in find_scene_files(root):
                by_name.setdefault(get_scene_name(path), []).append(path)
            for scene_id in missing:
                id_path = PurePosixPath(scene_id)
                matches = by_name.get(get_scene_name(id_path), [])
                # HM3D's minival repeats scenes of val, so prefer the directories that the id names.
                overlaps = {path: len({*path.parts} & {*id_path.parts}) for path in matches}
                paths_by_id[scene_id] = max(matches, key=overlaps.__getitem__, default=None)
        return paths_by_id


def plan_imported_episodes(
    search: SceneSearch,
    robot_source: str | os.PathLike[str] | Robot | None,
    count: int | None,
    tiers: Sequence[str] | None,
    skip_unusable: bool,
    workers: int | None,
) -> EpisodePlan:
    """Return up to `count` episodes of `search.episode_file`, by default for the file's robot."""
    read_cache_limit_bytes()  # an invalid value must not be reported as an unusable scene
    file = read_episode_file(search.episode_file, count, tiers)
    robot = load_robot(robot_source or file.robot)
    paths_by_id = search.find_scene_paths(file.episodes)
    paths = list(dict.fromkeys(path.absolute() for path in paths_by_id.values() if path))
    missing = [scene_id for scene_id, path in paths_by_id.items() if not path]
    is_single_scene = search.scenes and Path(search.scenes).is_file()
    require(
        paths and (not missing or skip_unusable or is_single_scene),
        f"{len(missing)} of the {len(paths_by_id)} scenes of {search.episode_file} were not found: "
        f"{', '.join(missing[:10])}. Give --scenes their directory, or --hm3d-root"
        + (", or run the rest with --skip-unusable." if paths else "."),
    )
    refs = dict(zip(paths, create_scene_refs(paths, search.placement_overrides)))
    if len(refs) > _MAX_SERIAL_SCENES and workers != 1:
        with LocalPool(workers) as pool:
            units = [(ref, robot) for ref in refs.values()]
            pool.run_stage(JobStage("Scenes", _load_navmesh, units, is_complete=lambda _: False))

    scenes: dict[SceneRef, list[PlanEntry]] = {}
    excluded, used_ids, mismatch_count = {}, set(), 0
    for scene_id, episodes in file.episodes.items():
        path = paths_by_id[scene_id]
        ref = path and refs[path.absolute()]
        navmesh, name = (_load_navmesh((ref, robot)), ref.name) if ref else (None, scene_id)
        # Many episodes share one instance's view points.
        snap_goals = functools.cache(functools.partial(_snap_goals, navmesh))
        for episode in episodes:
            episode_id = f"{name}/{episode.episode_id}"
            while episode_id in used_ids:  # two scene ids can resolve to one file
                episode_id += "'"
            used_ids.add(episode_id)
            if not (ref and navmesh):
                excluded[episode_id] = "scene_unusable" if ref else "scene_missing"
                continue
            snapped, length_m = _snap_episode(episode, navmesh, snap_goals)
            if isinstance(snapped, str):
                excluded[episode_id] = snapped
                continue
            scenes.setdefault(ref, []).append(replace(snapped, episode_id=episode_id, scene=name))
            recorded_m = file.recorded_geodesics_m.get((scene_id, episode.episode_id), length_m)
            mismatch_count += abs(recorded_m - length_m) > 0.1 * length_m

    tiers = tuple(dict.fromkeys(episode.tier for entries in scenes.values() for episode in entries))
    plan = EpisodePlan(robot, tiers, scenes, excluded=excluded, rules=file.rules)
    _report_deviations(plan, file.robot, mismatch_count, skip_unusable)
    return plan


def _load_navmesh(unit: tuple[SceneRef, Robot]) -> Navmesh | None:
    try:
        return unit[0].load(unit[1]).navmesh
    except UserError as error:
        if not multiprocessing.parent_process():  # a worker only fills the cache
            _LOGGER.warning(error)
        return None


def _snap_episode(
    episode: Episode, navmesh: Navmesh, snap_goals: Callable[[Points], Points]
) -> tuple[Episode | str, float]:
    """Return `episode` snapped to `navmesh` with its geodesic, or an exclusion reason and 0."""
    start = _snap_position(episode.start[:3], navmesh)
    if start is None:
        return "start_off_navmesh", 0
    if episode.goal_positions:
        goals = snap_goals(episode.goal_positions)
    else:
        goals = tuple(filter(None, [_snap_position(episode.goal[:3], navmesh)]))
    if not goals:
        return "goal_off_navmesh", 0
    length_m, nearest = find_nearest_goal(navmesh, start, np.array(goals))
    if not _MIN_GEODESIC_M < length_m < math.inf:
        return "unreachable" if nearest < 0 else "starts_at_goal", 0
    # Of several goals, habitat-lab shows the first.
    goal = (*goals[nearest if episode.goal_photo else 0], episode.goal[3])
    start, goals = (*start, episode.start[3]), episode.goal_positions and goals
    return replace(episode, start=start, goal=goal, goal_positions=goals), length_m


def _snap_goals(navmesh: Navmesh | None, goals: Points) -> Points:
    """Return the nearest navmesh point to each of `goals`: habitat-lab accepts off-mesh goals.

    A geodesic includes the height of its goal above the navmesh. habitat-sim's navmesh lies up to
    0.2 m above ours, which is more than InstanceImageNav's success radius.
    """
    snapped = (navmesh.snap_point(goal) for goal in goals) if navmesh else ()
    return tuple(tuple(point.tolist()) for point in snapped if np.isfinite(point).all())


def _snap_position(position: tuple[float, ...], navmesh: Navmesh) -> tuple[float, ...] | None:
    """Return `position` snapped to `navmesh`, or None if it is beyond the snap tolerances."""
    dx, dy, dz = (snapped := navmesh.snap_point(position)) - position
    if not (math.hypot(dx, dz) <= _MAX_SNAP_HORIZONTAL_M and abs(dy) <= _MAX_SNAP_VERTICAL_M):
        return None
    return position if math.hypot(dx, dy, dz) < 0.01 else tuple(snapped.tolist())


def _report_deviations(
    plan: EpisodePlan, robot: Robot, mismatch_count: int, skip_unusable: bool
) -> None:
    """Warn or raise, before any episode runs, where `plan` deviates from the file for `robot`."""
    warnings = describe_excluded(plan.excluded)
    if (file_size := _describe_size(robot)) != (size := _describe_size(plan.robot)):
        blocked = {*plan.excluded.values()} - {"scene_missing", "scene_unusable", "starts_at_goal"}
        warnings.insert(0, f"The episodes were made for {file_size}, not {size}.")
        require(
            skip_unusable or not blocked,
            f"{' '.join(warnings)} Drop --robot, or run the rest with --skip-unusable.",
        )
    require(plan.scenes, f"No episode can be run. {' '.join(warnings)} Check --scenes and --up.")
    if mismatch_count:
        warnings.append(f"{mismatch_count} geodesics are over 10% off the file's; ours are used.")
    for warning in warnings:
        _LOGGER.warning(warning)


def _describe_size(robot: Robot) -> str:
    return (
        f"a robot of radius {robot.radius_m:g} m and height {robot.height_m:g} m that climbs "
        f"{robot.max_climb_m:g} m"
    )
