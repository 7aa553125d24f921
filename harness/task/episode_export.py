"""Write episodes and their scenes as a directory that habitat-lab loads."""

import gzip
import json
import math
import shutil
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from harness.jobs.output_directory import claim_output_directory
from harness.task.episode_file import EXTENSION_KEY, FORMAT_VERSION
from harness.task.episode_plan import EpisodePlan, sample_episodes
from harness.task.episodes import Episode, EpisodeSampler
from harness.task.provenance import EXPORT_RECORD_FILE, find_provenance, get_exported_path
from harness.task.simulator_cache import get_task_identity
from scenes.cache import hash_values
from scenes.common.atomic_io import write_atomically
from scenes.common.errors import require
from scenes.files.gltf import Gltf
from scenes.landmarks import write_landmarks
from scenes.scene import Scene

EPISODES_FILE = "episodes.json.gz"


def run_episode_export(plan: EpisodePlan, output_directory: Path | None) -> str:
    """Export `plan` with its provenance record, and return a summary for the terminal."""
    identity = get_task_identity(list(plan.scenes))
    settings = {"robot": vars(plan.robot), **plan.get_settings(), **identity}
    directory = output_directory or Path("data", f"episodes-{hash_values(settings)[:8]}")
    provenance = {scene.name: find_provenance(scene).to_json() for scene in plan.scenes}
    record = {"format_version": FORMAT_VERSION, "settings": settings, "provenance": provenance}
    with claim_output_directory(directory / EXPORT_RECORD_FILE, record):
        counts = export_episodes(plan, directory)
    summary = f"Wrote {counts.total():,} episodes: {directory / EPISODES_FILE}"
    return "\n".join([*plan.describe_missing_episodes(counts), summary])


def export_episodes(plan: EpisodePlan, output_directory: Path) -> Counter[tuple[str, str]]:
    """Write `plan` to `output_directory`, and return the episode count per (scene, tier)."""
    output_directory.mkdir(parents=True, exist_ok=True)
    records, counts = [], Counter[tuple[str, str]]()
    for scene_ref, entries in plan.scenes.items():
        scene = scene_ref.load(plan.robot)
        scene_id = get_exported_path(scene_ref.name)
        _copy_scene(scene, output_directory / scene_id)
        for episode in sample_episodes(EpisodeSampler(scene, scene_ref.name), entries):
            records.append(_serialize_episode(episode, scene_id, scene))
            counts[scene_ref.name, episode.tier] += 1
    robot, rules = asdict(plan.robot), asdict(plan.rules)
    extension = {"format_version": FORMAT_VERSION, "robot": robot, "rules": rules}
    text = json.dumps({"episodes": records, EXTENSION_KEY: extension}, separators=(",", ":"))
    with write_atomically(output_directory / EPISODES_FILE) as temporary_path:
        temporary_path.write_bytes(gzip.compress(text.encode(), mtime=0))
    return counts


def _copy_scene(scene: Scene, target: Path) -> None:
    """Copy `scene` to `target` in Habitat's frame, with the navmesh used for sampling."""
    source = scene.habitat_path
    copies = {source: target, scene.navmesh_path: target.with_suffix(".navmesh")}
    for linked_path in Gltf(source).linked_files:
        copies[linked_path] = target.parent / linked_path.relative_to(source.parent)
    for original, copy in copies.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, copy)
    if scene.landmarks:
        write_landmarks(target, scene.landmarks)


def _serialize_episode(episode: Episode, scene_id: str, scene: Scene) -> dict[str, Any]:
    require(not episode.goal_photo, "Cannot export InstanceImageNav episodes. Use their own file.")
    half_yaw = episode.start[3] / 2
    return {
        "episode_id": episode.episode_id.removeprefix(f"{episode.scene}/"),
        "scene_id": scene_id,
        "start_position": episode.start[:3],
        "start_rotation": [0, math.sin(half_yaw), 0, math.cos(half_yaw)],
        "goals": [{"position": goal} for goal in episode.goal_positions or [episode.goal[:3]]],
        # habitat-lab rejects unknown keys everywhere except in `info`.
        "info": {
            "geodesic_distance": scene.navmesh.geodesic(episode.start, episode.goal),
            "difficulty": episode.tier,
            "goal_yaw": episode.goal[3],
            "goal_text": episode.goal_text,
            "time_limit_s": episode.time_limit_s,
        },
    }
