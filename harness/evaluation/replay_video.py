"""Render a recorded episode as a video: the view, the goal, the predicted view and a map."""

import contextlib
import difflib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import imageio.v2 as imageio
import imageio_ffmpeg
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from harness.task.episodes import Episode
from reports import run_format
from scenes.cache import hash_values
from scenes.catalog import SceneRef, find_realistic_house, list_scenes
from scenes.common.atomic_io import write_atomically
from scenes.common.errors import UserError, require
from scenes.files.discovery import find_scene_files
from scenes.files.hm3d import get_hm3d_root, get_scene_name
from scenes.files.placement import NO_OVERRIDES
from scenes.houses.realistic.specification import is_house_specification
from scenes.robot.frames import to_world, wrap_angle
from scenes.robot.images import decode_image, resize_image
from scenes.robot.profiles import STEP_S, Robot
from scenes.simulators.base import CameraPose, Simulator
from scenes.simulators.factory import create_simulator, select_backend

GOAL_CAMERAS_FILE = "goal_photos.json"  # the cameras of imported episodes' goals, by episode id

_PANEL_PX, _TITLE_PX = 336, 32  # H.264 needs multiples of 16
_FRAMES_PER_S, _PLAYBACK_SPEED, _HOLD_S = 20, 2, 1.5
_MAP_SUPERSAMPLING = 2  # Pillow does not antialias lines
_DARK, _FLOOR, _PATH, _GOAL, _REFERENCE = "#1c2430", "#dde3ea", "#0072b2", "#d55e00", "#8a94a0"
_CHUNK, _CONTACT = "#009e73", "#d0021b"


def render_replays(
    run_directories: Sequence[Path],
    episode_id: str,
    output_directory: Path,
    agents: Sequence[str],
    scenes: str | None,
    hm3d_root: Path | None,
) -> None:
    """Write a video of `episode_id` for each of `agents`, or for every agent if it is empty."""
    attempts, episode_ids = [], set()
    for run in dict.fromkeys(run_directories):
        run_format.read_run_metadata(run)  # raises if it is not a run
        rows = run_format.read_traces(run, ["agent", "episode_id"])
        attempts += [(run, agent) for agent in rows["agent"][rows["episode_id"] == episode_id]]
        episode_ids.update(rows["episode_id"])
    if not attempts:
        matches = difflib.get_close_matches(episode_id, episode_ids, 1)
        hint = f"Did you mean {matches[0]}?" if matches else "Use an episode_id from episodes.csv."
        raise UserError(f"--replay is '{episode_id}', which is not a finished episode. {hint}")
    names = [agent for _, agent in attempts]
    for name in agents:
        require(name in names, f"{name} did not run {episode_id}. Use any of: {' '.join(names)}.")
    for run, agent in attempts:
        if agent in (agents or names):
            stem = re.sub(r"[^\w@]+", "-", f"{episode_id} {agent}", flags=re.ASCII).strip("-")[:150]
            # The hash distinguishes names that are equal after sanitizing.
            digest = hash_values(str(run.resolve()), episode_id, agent)[:6]
            video_path = output_directory / f"{stem}-{digest}.mp4"
            render_episode_video(run, episode_id, agent, video_path, scenes, hm3d_root)
            print(f"Replay: {video_path}")


def render_episode_video(
    run_directory: Path,
    episode_id: str,
    agent: str,
    video_path: Path,
    scenes: str | None = None,
    hm3d_root: Path | None = None,
) -> None:
    """Write one main trace to `video_path` as MP4, by rendering its poses without loading `agent`.
    `scenes` or `hm3d_root` locates scene files that have moved."""
    metadata = run_format.read_run_metadata(run_directory)
    trace = _find_trace(run_directory, episode_id, agent)
    settings, scene = metadata["settings"], _find_scene(metadata, trace["scene"], scenes, hm3d_root)
    backend = "embedded"
    with contextlib.suppress(UserError):  # the backends are tested for matching pixels
        backend = select_backend(settings["simulator"])
    cameras_path = run_directory / GOAL_CAMERAS_FILE
    cameras = json.loads(cameras_path.read_bytes()) if cameras_path.exists() else {}
    camera = CameraPose(*cameras[episode_id]) if episode_id in cameras else None
    episode = Episode(episode_id, scene.name, "", (), trace["goal"], 0, goal_photo=camera)
    video_path.parent.mkdir(parents=True, exist_ok=True)
    with create_simulator(scene.load(Robot(**settings["robot"])), backend) as simulator:
        goal, radius_m = episode.render_goal_image(simulator), settings["protocol"]["radius_m"]
        _write_video(video_path, _render_frames(simulator, trace, goal, radius_m))


def _write_video(video_path: Path, frames: Iterator[np.ndarray]) -> None:
    options: dict[str, Any] = {"format": ".mp4", "fps": _FRAMES_PER_S, "quality": 5}
    options["output_params"] = ["-f", "mp4"]  # the temporary path has another extension
    with write_atomically(video_path.absolute()) as temporary_path:
        try:
            with imageio.get_writer(temporary_path, **options) as writer:
                for frame in frames:
                    writer.append_data(frame)
            imageio_ffmpeg.count_frames_and_secs(temporary_path)  # the writer ignores exit codes
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"ffmpeg could not write {video_path}. Check permissions and free space."
            ) from error


def _find_trace(run_directory: Path, episode_id: str, agent: str) -> dict[str, Any]:
    for path in run_format.list_trace_files(run_directory):
        names = run_format.read_trace_file(path, ["agent", "episode_id"]).to_pylist()
        if (key := {"agent": agent, "episode_id": episode_id}) in names:
            return run_format.read_trace_file(path).slice(names.index(key), 1).to_pylist()[0]
    raise UserError(f"{run_directory} has no episode {episode_id} of {agent}. See episodes.csv.")


def _find_scene(
    metadata: dict[str, Any], name: str, scenes: str | None, hm3d_root: Path | None
) -> SceneRef:
    """Return the scene `name` whose content fingerprint matches the run's `metadata`."""
    fields = metadata.get("scene_sources", {}).get(name)  # format 1 has none
    recorded = [SceneRef.from_json(name, fields)] if fields else []
    if house := re.fullmatch(r"house-(\w+)-(\d+)", name):
        recorded.append(SceneRef(name, (house[1], int(house[2]))))
    files = []
    if scenes and is_house_specification(scenes):
        recorded = find_realistic_house(scenes, name) + recorded
    elif scenes and scenes.lower() not in ("houses", "hm3d"):
        files = [scene.get_path() for scene in list_scenes(scenes, "", 0)]
    elif scenes or hm3d_root or not recorded:
        files = find_scene_files(get_hm3d_root(hm3d_root))
    overrides = recorded[0].overrides if recorded else NO_OVERRIDES
    names = name, get_scene_name(Path(name))
    sources = recorded + [SceneRef(name, f, overrides) for f in files if get_scene_name(f) in names]
    candidates = [s for s in sources if not isinstance(s.source, Path) or s.source.is_file()]
    require(
        candidates,
        f"The scene {name} was not found. Give --scenes its file or directory, or --hm3d-root.",
    )
    for scene in candidates:
        if scene.get_fingerprint() == metadata["settings"]["scenes"][name]:
            return scene
    raise UserError(
        f"The scene {name} has changed since this run. Give --scenes the file that it used, or "
        "for a generated house, use the release that made the run."
    )


def _render_frames(
    simulator: Simulator, trace: dict[str, Any], goal: np.ndarray, radius_m: float
) -> Iterator[np.ndarray]:
    poses = np.array(trace["poses"])
    times_s = np.array(trace["times_s"] or np.arange(len(poses)) * STEP_S)
    predictions = {f["step"]: f["predicted"] for f in trace["frames"] or [] if f["predicted"]}
    map_renderer, font = _MapRenderer(simulator, trace, radius_m), ImageFont.load_default(16)
    goal = resize_image(goal, _PANEL_PX)
    size = _PANEL_PX * (3 + bool(predictions)), _PANEL_PX + _TITLE_PX
    for time_s in [*np.arange(0, times_s[-1], _PLAYBACK_SPEED / _FRAMES_PER_S), times_s[-1]]:
        step = int(np.searchsorted(times_s, time_s, "right")) - 1
        pose, status = poses[step], trace["outcome"]
        if step < len(poses) - 1:
            delta = poses[step + 1] - pose
            delta[3] = wrap_angle(delta[3])
            pose = pose + delta * (time_s - times_s[step]) / (times_s[step + 1] - times_s[step])
            status = f"{trace['distances_m'][step]:.1f} m to go"
        panels = {f"view at {time_s:.1f} s": simulator.render([pose])[0]}
        if subgoals := [i for i in (trace["subgoal_indices"] or [])[: step + 1] if i is not None]:
            title = f"subgoal {subgoals[-1] + 1} of {len(trace['route'])}"
            panels[title] = simulator.render([trace["route"][subgoals[-1]]])[0]
        else:
            panels["goal image"] = goal
        if predictions:
            latest = max((key for key in predictions if key <= step), default=min(predictions))
            value = trace["values"][latest]
            title = f"predicted at {times_s[latest]:.1f} s" + (
                "" if value is None else f", value {value:.2f}"
            )
            panels[title] = decode_image(predictions[latest])
        panels[f"map: {status}"] = map_renderer.render_step(step, pose)
        frame = Image.new("RGB", size, _DARK)
        for index, (title, panel) in enumerate(panels.items()):
            left_px = index * _PANEL_PX
            frame.paste(Image.fromarray(resize_image(panel, _PANEL_PX)), (left_px, _TITLE_PX))
            ImageDraw.Draw(frame).text((left_px + 8, 6), title, "white", font)
        yield np.asarray(frame)
    yield from [np.asarray(frame)] * round(_HOLD_S * _FRAMES_PER_S)


class _MapRenderer:
    """A top-down map with -Z up the image, so that a left turn bends left."""

    def __init__(self, simulator: Simulator, trace: dict[str, Any], radius_m: float) -> None:
        self._poses, self._chunks = np.array(trace["poses"]), trace["waypoints"]
        goal, reference = np.array(trace["goal"]), np.reshape(trace["shortest_path"], (-1, 3))
        if trace["route"]:
            reference = np.array(trace["route"])[:, :3]
        navmesh, size_px = simulator.scene.navmesh, _PANEL_PX * _MAP_SUPERSAMPLING
        points = np.concatenate([self._poses[:, :3], reference, [goal[:3]]])
        self._centre = (points.min(0) + points.max(0))[::2] / 2
        self._px_per_m = size_px / (np.ptp(points[:, ::2], axis=0).max() + 2 * radius_m + 1)
        self._background = Image.new("RGB", (size_px, size_px), "white")
        canvas, bounds = ImageDraw.Draw(self._background), navmesh.polygons.bounds
        on_level = (bounds[:, 4] > points[:, 1].min() - 0.3) & (
            bounds[:, 1] < points[:, 1].max() + 0.3
        )
        for corners in navmesh.polygons.corners[simulator.scene.floor_mask & on_level]:
            canvas.polygon(self._to_pixels(corners), _FLOOR)
        canvas.line(self._to_pixels(reference), _REFERENCE, 2)
        if trace["contact_point"]:
            x_px, y_px = self._to_pixels(np.array([trace["contact_point"]]))
            for slope in (-10, 10):
                canvas.line([x_px - 10, y_px - slope, x_px + 10, y_px + slope], _CONTACT, 5)
        for circle_m, fill in ((radius_m, None), (0.08, _GOAL)):
            canvas.ellipse(self._to_pixels(goal + [[-circle_m], [circle_m]]), fill, _GOAL, 3)

    def _to_pixels(self, points: np.ndarray) -> list[float]:
        offsets = (points[:, [0, 2]] - self._centre) * self._px_per_m
        return (offsets + self._background.width / 2).ravel().tolist()

    def render_step(self, step: int, pose: np.ndarray) -> np.ndarray:
        image = self._background.copy()
        canvas = ImageDraw.Draw(image)
        canvas.line(self._to_pixels(np.array([*self._poses[: step + 1], pose])), _PATH, 5)
        chunk = np.array(self._chunks[step] if step < len(self._chunks) else [], float)
        if chunk.size % 3 == 0 and np.isfinite(chunk).all():  # format 1 also stored invalid chunks
            planned = itertools.accumulate(
                chunk.reshape(-1, 3).tolist(), to_world, initial=self._poses[step]
            )
            canvas.line(self._to_pixels(np.array(list(planned))), _CHUNK, 5)
        arrow = [(0.25, 0.0, 0.0), (-0.15, 0.15, 0.0), (-0.15, -0.15, 0.0)]
        canvas.polygon(self._to_pixels(np.array([to_world(pose, p) for p in arrow])), _DARK)
        return np.asarray(image)
