"""Generate a dataset from the expert's successful, contact-free trajectories."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from agents.expert import ExpertAgent, PerturbedDecision
from harness.jobs import errors
from harness.jobs.execution_config import ExecutionConfig
from harness.jobs.in_process_pool import InProcessPool
from harness.jobs.placements import describe_placements, read_placements, record_placement
from harness.jobs.pool import JobStage, WorkerPool, check_worker_count
from harness.jobs.renderers import read_renderers, record_renderer
from harness.jobs.runner import Job
from harness.rollout.loop import Rollout, run_episodes
from harness.task.protocols import TaskProtocol
from harness.task.provenance import get_domain
from harness.task.simulator_cache import get_simulator_cache, get_task_identity, open_cached_scene
from harness.versions import get_versions
from policies.datasets import shards
from scenes.cache import hash_values
from scenes.catalog import SceneRef
from scenes.common.atomic_io import write_json
from scenes.navmesh.clearance_map import compute_clearance_map
from scenes.robot.camera import RANGE_COLUMNS
from scenes.robot.images import encode_jpeg
from scenes.robot.profiles import STEP_S, Robot
from scenes.simulators.base import Simulator
from scenes.simulators.obstacle_ranges import compute_obstacle_ranges
from scenes.simulators.threads import get_thread_count, map_in_threads

_ATTEMPTS_PER_TRAJECTORY = 20
_EXPERT_PROTOCOL = TaskProtocol("expert", agent_stops=True, contact_fails=True, radius_m=0.1)


@dataclass(frozen=True)
class GenerationConfig:
    """With the scenes, these settings determine a dataset's content."""

    simulator: str
    robot: Robot
    trajectories: int
    tiers: tuple[str, ...]
    horizon: int
    d_max_m: float
    push_rate: float
    seed: int


@dataclass(frozen=True)
class _GenerationUnit:
    config: GenerationConfig
    scene: SceneRef
    ids: range
    path: Path
    thread_count: int


@dataclass
class GenerationJob(Job[str]):
    config: GenerationConfig
    scenes: Sequence[SceneRef]
    name: str  # the prefix of the default directory's name
    out: Path | None

    def create_pool(self, execution_config: ExecutionConfig) -> WorkerPool:
        """Return the pool, and divide the cores that no worker would use among the units."""
        config, workers = self.config, execution_config.workers
        self._shards = list(shards.plan_shards(config.trajectories, len(self.scenes)))
        self._thread_count = 1
        if config.simulator == "embedded" and not execution_config.ray_address:
            check_worker_count(workers)
            self._thread_count = max((workers or get_thread_count()) // len(self._shards), 1)
            if len(self._shards) == 1:  # starting a worker would take longer than the unit
                return InProcessPool(get_simulator_cache().close)
        return super().create_pool(execution_config)

    def prepare_record(self, pool: WorkerPool) -> tuple[Path, dict[str, Any]]:
        config, scenes = self.config, self.scenes
        expert = ExpertAgent(config.robot, config.horizon, config.push_rate).spec.fingerprint
        task_identity = get_task_identity(scenes, config.simulator, "harness/datasets")
        settings = {**asdict(config), "step_s": STEP_S, "expert": expert, **task_identity}
        self._manifest: dict[str, Any] = {
            "format_version": shards.FORMAT_VERSION,
            "simulator": config.simulator,
            "domain": get_domain(scenes),
            "d_max": config.d_max_m,
            "complete": False,
            "versions": get_versions(config.simulator),
            "settings": settings,
        }
        self._directory = self.out or Path("data", f"{self.name}-{hash_values(settings)[:8]}")
        self._units = [
            _GenerationUnit(
                config, scenes[scene_index], ids, self._directory / name, self._thread_count
            )
            for scene_index, ids, name in self._shards
        ]
        return self._directory / shards.MANIFEST_FILE, self._manifest

    def iterate_stages(self, pool: WorkerPool, failed_scenes: dict[str, str]) -> Iterator[JobStage]:
        yield JobStage("Trajectories", _generate_shard, self._units, lambda unit: len(unit.ids))

    def finalize_output(self, pool: WorkerPool, failed_scenes: dict[str, str]) -> str:
        errors.require_usable_scene(failed_scenes, len(self.scenes))
        counts = [shards.read_shard_counts(unit.path) for unit in self._units if unit.path.exists()]
        rejected = sum((Counter(count["rejected"]) for count in counts), Counter[str]())
        manifest = self._manifest
        manifest.update({key: sum(count[key] for count in counts) for key in ("kept", "frames")})
        manifest.update(rejected=rejected.total(), rejected_by=dict(rejected))
        manifest.update(complete=True, failed_scenes=failed_scenes)
        manifest["versions"] |= read_renderers(self._directory)
        manifest["placements"] = read_placements(self._directory)
        write_json(self._directory / shards.MANIFEST_FILE, manifest)
        return (
            f"{errors.describe_failed_scenes(failed_scenes)}Kept {manifest['kept']:,} trajectories "
            f"({manifest['frames']:,} frames) and rejected {rejected.total():,}, on the "
            f"{self.config.simulator} simulator.\n"
            f"{describe_placements(manifest['placements'], self.config.robot)}"
            f"Renderer: {manifest['versions']['renderer']}\nDataset: {self._directory}"
        )


def _generate_shard(unit: _GenerationUnit) -> None:
    config, target_count = unit.config, len(unit.ids)
    with errors.attribute_errors_to_scene(unit.scene.name):
        simulator, sampler = open_cached_scene(config, unit.scene)
        _ = simulator.scene.floor_mask  # a scene with no floor fails here
    expert = ExpertAgent(config.robot, config.horizon, config.push_rate)
    start = unit.ids.start * _ATTEMPTS_PER_TRAJECTORY
    indices = iter(range(start, start + target_count * _ATTEMPTS_PER_TRAJECTORY))
    kept: list[Rollout] = []
    rejected: Counter[str] = Counter()
    while len(kept) < target_count:
        sampled = [
            sampler.sample(config.tiers[index % len(config.tiers)], config.seed, index)
            for index in itertools.islice(indices, target_count - len(kept))
        ]
        if not sampled:
            raise errors.SceneError(
                unit.scene.name,
                f"{simulator.scene.path} is too small for --tiers {' '.join(config.tiers)}: it gave"
                f" {len(kept)} of {target_count} trajectories. Change --tiers or --robot.",
            )
        episodes = [episode for episode in sampled if episode]
        for rollout in run_episodes(simulator, expert, episodes, _EXPERT_PROTOCOL, config.seed):
            if rollout.state.outcome == "success":
                kept.append(rollout)
            else:
                rejected[str(rollout.state.outcome)] += 1
    columns = map_in_threads(
        lambda pair: _build_columns(*pair, config.d_max_m),
        [*zip(kept, unit.ids)],
        unit.thread_count,
    )
    record_renderer(unit.path.parent, simulator)
    record_placement(unit.path.parent, unit.scene.name, simulator.scene)
    shards.write_shard(unit.path, columns, rejected)


def _build_columns(rollout: Rollout, trajectory_id: int, d_max_m: float) -> dict[str, Any]:
    simulator, state, decisions = rollout.simulator, rollout.state, rollout.decisions
    count = len(decisions)
    poses, geodesics_m = np.array(state.poses[:count]), np.array(state.distances_m[:count])
    views, depths_m = simulator.render_with_depth(poses)
    grid = ((np.arange(shards.DEPTH_GRID) + 0.5) * views.shape[1] / shards.DEPTH_GRID).astype(int)
    clearances_m = compute_clearance_maps(simulator, poses)
    ranges_m = compute_obstacle_ranges(depths_m, simulator.robot, RANGE_COLUMNS)
    chunks = [getattr(decision, "expert_waypoints", decision.waypoints) for decision in decisions]
    return {
        "trajectory_id": [trajectory_id] * count,
        "step": np.arange(count, dtype=np.int32),
        "time_s": np.arange(count) * STEP_S,
        "scene": [state.episode.scene] * count,
        "tier": [state.episode.tier] * count,
        "goal_text": [state.episode.goal_text] * count,
        **dict(zip(["x", "y", "z", "yaw"], poses.T)),
        "geodesic_m": geodesics_m,
        "value": shards.compute_value(geodesics_m, d_max_m),
        "image": [encode_jpeg(view) for view in views],
        "action": list(np.array(chunks, np.float32).reshape(count, -1)),
        "perturbed": [isinstance(decision, PerturbedDecision) for decision in decisions],
        "depth_mm": _to_millimetres(depths_m[:, grid[:, None], grid]),
        "room_mm": list(np.rint(clearances_m * 1000).astype(np.int16).reshape(count, -1)),
        "range_mm": _to_millimetres(ranges_m),
    }


def compute_clearance_maps(simulator: Simulator, poses: np.ndarray) -> np.ndarray:
    polygons, walls = simulator.scene.navmesh.polygons, simulator.scene.navmesh.walls
    offsets_m = shards.CLEARANCE_FORWARD_M, shards.CLEARANCE_LEFT_M
    return np.array([compute_clearance_map(polygons, walls, pose, *offsets_m) for pose in poses])


def _to_millimetres(values_m: np.ndarray) -> list[np.ndarray]:
    values_mm = np.rint(values_m * 1000).clip(0, 65535).astype(np.uint16)
    return list(values_mm.reshape(len(values_mm), -1))
