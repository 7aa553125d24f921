"""Read habitat-lab's PointNav, ImageNav and InstanceImageNav episode files."""

import glob
import gzip
import itertools
import json
import math
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from harness.task.episodes import Episode, Points, derive_seed
from harness.task.protocols import INSTANCE_IMAGE_NAV_RULES, POINT_NAV_RULES, TaskRules
from scenes.common.atomic_io import check_version
from scenes.common.errors import UserError, require
from scenes.files.gltf import create_damaged_file_error, translate_parse_errors
from scenes.files.hm3d import get_scene_name
from scenes.robot.frames import quaternion_to_yaw, wrap_angle
from scenes.robot.profiles import PROFILES, STEP_S, Robot
from scenes.simulators.base import CameraPose

FORMAT_VERSION = 1  # of this project's extension to habitat-lab's format
EXTENSION_KEY = "navwam"
MAX_UNPACKED_BYTES = 1_000_000_000
MAX_EPISODES = 1_000_000

_SHARD_PATTERN = "{data_path}/content/{scene}.json.gz"
_HABITAT_MAX_STEPS = 1000
_DEFAULT_TIER = "unrated"
_REARRANGEMENT_KEYS = {"ao_states", "rigid_objs", "targets"}

Json = dict[str, Any]
_IdCounts = Counter[tuple[str, str]]  # by (scene id, episode id)


@dataclass(frozen=True)
class EpisodeFile:
    robot: Robot  # the robot that the episodes were generated for
    rules: TaskRules
    episodes: dict[str, list[Episode]]  # by `scene_id`
    recorded_geodesics_m: dict[tuple[str, str], float]  # by (scene id, episode id)


class _RawEpisode(NamedTuple):
    path: Path
    name: str  # the episode id, made unique within its scene
    tier: str
    fields: Json
    info: Json
    instance: Json | None


def read_episode_file(
    path: Path, count: int | None = None, tiers: Sequence[str] | None = None
) -> EpisodeFile:
    """Return at most `count` episodes of `tiers`, taken round-robin over scenes and tiers."""
    path = path / f"{path.name}.json.gz" if path.is_dir() else path
    require(path.is_file(), f"There is no episode file at {path}. Give the split's .json.gz.")
    document = _load_document(path)
    with translate_parse_errors(path):
        pattern = document.get("content_scenes_path", _SHARD_PATTERN)
        pattern = pattern.replace("{data_path}", glob.escape(str(path.parent)))
        shards = sorted(map(Path, glob.glob(pattern.replace("{scene}", "*"))))
        extension = document.get(EXTENSION_KEY, {})
        check_version(extension.get("format_version", 1), FORMAT_VERSION, path)
        robot = Robot(**extension["robot"]) if extension else None
        rules = _parse_rules(extension.get("rules", {})) if extension else POINT_NAV_RULES

    groups: dict[tuple[str, str], list[_RawEpisode]] = {}
    file_tiers, kept_count, id_counts = set(), 0, _IdCounts()
    for source in [path, *(shard for shard in shards if shard != path)]:
        with translate_parse_errors(source):
            shard = document if source == path else _load_document(source)
            for entry in _iterate_entries(source, shard, id_counts):
                file_tiers.add(entry.tier)
                if tiers is None or entry.tier in tiers:
                    group = groups.setdefault((entry.fields["scene_id"], entry.tier), [])
                    if count is None or len(group) < count:
                        group.append(entry)
                        kept_count += 1
        require(
            count or kept_count <= MAX_EPISODES,
            f"{path} has over {MAX_EPISODES:,} episodes. Choose fewer with --episodes.",
        )
        if count and len(groups) >= count:
            break
    require(file_tiers, f"{path} holds no episodes, nor does content/ beside it. Add its shards.")
    require(
        file_tiers.issuperset(tiers or []) and groups,
        f"The tiers of {path} are: {' '.join(sorted(file_tiers))}. Give --tiers any of those.",
    )
    ordered = (entry for row in itertools.zip_longest(*groups.values()) for entry in row if entry)
    return _build_file(list(itertools.islice(ordered, count)), robot, rules)


def _parse_rules(fields: Json) -> TaskRules:
    rules = TaskRules(**fields)
    if type(rules.radius_m) not in (int, float) or not isinstance(rules.sliding, bool):
        raise ValueError(f"{EXTENSION_KEY}.rules needs a numeric radius_m and a boolean sliding")
    return rules


def _load_document(path: Path) -> Json:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            blocks = iter(lambda: file.read(MAX_UNPACKED_BYTES // 100), b"")
            data = b"".join(itertools.islice(blocks, 101))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise create_damaged_file_error(path, error) from error
    require(len(data) <= MAX_UNPACKED_BYTES, f"{path} unpacks to over 1 GB. Split it by scene.")
    with translate_parse_errors(path):
        document = json.loads(data)
        return {"episodes": document} if isinstance(document, list) else dict(document)


def _iterate_entries(path: Path, document: Json, id_counts: _IdCounts) -> Iterator[_RawEpisode]:
    for fields in document["episodes"]:
        scene_id, name = fields["scene_id"], str(fields["episode_id"])
        if not isinstance(scene_id, str) or "\0" in scene_id:
            raise ValueError(f"episode {name} has no scene")
        id_counts[scene_id, name] += 1
        name += f"#{id_counts[scene_id, name]}" * (id_counts[scene_id, name] > 1)
        instance = None
        if "goal_object_id" in fields:
            key = f"{get_scene_name(PurePosixPath(scene_id))}_{fields['goal_object_id']}"
            instance = document["goals"][key]
        require(
            fields.get("goals") or not fields.keys() & _REARRANGEMENT_KEYS,
            f"{path} holds rearrangement episodes, which are unsupported. Use PointNav, ImageNav "
            "or InstanceImageNav episodes, or sample new ones with --scenes and no --episode-file.",
        )
        require(
            instance or fields["goals"] or "object_category" not in fields,
            f"{path} holds ObjectNav episodes, which have no goal image. Use PointNav, ImageNav "
            "or InstanceImageNav episodes.",
        )
        info = fields.get("info") or {}
        tier = str(info.get("difficulty") or _DEFAULT_TIER)
        yield _RawEpisode(path, name, tier, fields, info, instance)


def _build_file(entries: list[_RawEpisode], robot: Robot | None, rules: TaskRules) -> EpisodeFile:
    profile = "habitat-instance" if entries[0].instance else "habitat"
    rules = INSTANCE_IMAGE_NAV_RULES if entries[0].instance else rules
    result = EpisodeFile(robot or PROFILES[profile], rules, {}, {})
    view_points: dict[int, Points] = {}  # many episodes share an instance
    for entry in entries:
        scene_id, instance_id = entry.fields["scene_id"], id(entry.instance)
        try:
            with translate_parse_errors(entry.path):
                if entry.instance and instance_id not in view_points:
                    states = (view["agent_state"] for view in entry.instance["view_points"])
                    view_points[instance_id] = _parse_positions(states)
                episode = _parse_episode(entry, view_points.get(instance_id, ()))
                if recorded_m := entry.info.get("geodesic_distance"):
                    result.recorded_geodesics_m[scene_id, entry.name] = float(recorded_m)
        except UserError as error:
            raise UserError(f"Episode {entry.name}: {error}") from error
        result.episodes.setdefault(scene_id, []).append(episode)
    return result


def _parse_episode(entry: _RawEpisode, view_points: Points) -> Episode:
    """Return the episode, with the file's id and scene id until the scene is resolved."""
    fields, text, camera = entry.fields, entry.info.get("goal_text"), None
    if entry.instance:
        camera = _parse_camera(entry.instance["image_goals"][fields["goal_image_id"]])
        goals, goal_yaw = view_points, quaternion_to_yaw(camera.rotation)
        category = fields.get("object_category")
        text = text or (category and f"go to the {category.replace('_', ' ')}")
    else:
        goals, goal_yaw = _parse_positions(fields["goals"]), _get_goal_yaw(entry)
    limit_s = float(entry.info.get("time_limit_s", _HABITAT_MAX_STEPS * STEP_S))
    if not goals or not 0 < limit_s <= 86_400:
        raise ValueError(f"time_limit_s {limit_s} is not in (0, 86400]" if goals else "no goal")
    start_yaw = quaternion_to_yaw(_parse_rotation(fields["start_rotation"]))
    start, goal = (*_parse_vector(fields["start_position"]), start_yaw), (*goals[0], goal_yaw)
    text, goals = str(text) if text else None, goals if len(goals) > 1 else ()
    scene_id = fields["scene_id"]
    return Episode(entry.name, scene_id, entry.tier, start, goal, limit_s, text, camera, goals)


def _parse_camera(fields: Json) -> CameraPose:
    height_px, width_px = fields["image_dimensions"]
    half_height = math.tan(math.radians(fields["hfov"]) / 2) * height_px / width_px
    fov_deg = float(fields["hfov"]), math.degrees(2 * math.atan(half_height))
    if not all(1 <= angle <= 179 for angle in fov_deg):
        raise ValueError(f"the goal image's field of view, {fov_deg}, is not 1 to 179°")
    position, rotation = _parse_vector(fields["position"]), _parse_rotation(fields["rotation"])
    return CameraPose(position, rotation, *fov_deg)


def _get_goal_yaw(entry: _RawEpisode) -> float:
    """Default to habitat-lab's yaw for an integer id. Its yaw for a string id is not repeatable."""
    if "goal_yaw" in entry.info:
        return _parse_vector([entry.info["goal_yaw"]], 1)[0]
    episode_id = entry.fields["episode_id"]
    scene = get_scene_name(PurePosixPath(entry.fields["scene_id"]))
    seed = abs(hash(episode_id)) if isinstance(episode_id, int) else derive_seed(scene, entry.name)
    return wrap_angle(np.random.RandomState(seed % 2**32).uniform(0, 2 * math.pi))


def _parse_positions(records: Iterable[Json]) -> Points:
    return tuple(_parse_vector(record["position"]) for record in records)


def _parse_vector(values: Any, length: int = 3) -> tuple[float, ...]:
    vector = tuple(map(float, values)) if isinstance(values, list) else ()
    if len(vector) != length or not all(abs(value) < 1e9 for value in vector):
        raise ValueError(f"{str(values)[:60]} is not {length} finite numbers")
    return vector


def _parse_rotation(values: Any) -> tuple[float, ...]:
    if not abs(math.hypot(*(rotation := _parse_vector(values, 4))) - 1) < 0.1:
        raise ValueError(f"{values} is not a unit quaternion")
    return rotation
