"""Compare with habitat-sim and habitat-lab on the same files, poses and cores, in alternation."""

import contextlib
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.diagnostics.benchmarks.benchmark_process import BenchmarkProcess, ProcessConfig
from harness.diagnostics.benchmarks.harness_workloads import TIERS
from harness.diagnostics.benchmarks.single_sided import remove_back_faces
from harness.jobs.pool import get_default_worker_count
from harness.task.episode_export import EPISODES_FILE, export_episodes
from harness.task.episode_plan import EpisodePlan, distribute_requests
from scenes.cache import get_cache_root
from scenes.catalog import SceneRef
from scenes.common.rpc_client import Interpreter
from scenes.files.write_glb import write_glb
from scenes.interpreters import prepare_interpreter
from scenes.robot_file import load_robot
from scenes.simulators.habitat_client import WORKER_SOURCE, get_habitat_client
from scenes.simulators.habitat_environment import find_habitat_python
from scenes.simulators.habitat_worker.light_maps import disable_light_maps

_HARNESS_WORKLOADS = "harness.diagnostics.benchmarks.harness_workloads"
_RENDERER_BASELINE = "our renderer alone"
_EPISODE_COUNT, _POSE_COUNT = 96, 5001
_BASELINE_SOURCE = ("harness/diagnostics/benchmarks/baseline", WORKER_SOURCE)
_BASELINE_WORKLOADS = {
    "habitat-sim": "harness.diagnostics.benchmarks.baseline.habitat_sim_workloads",
    "habitat-lab": "harness.diagnostics.benchmarks.baseline.habitat_lab_workloads",
}


class Comparison(NamedTuple):
    unit: str
    amounts: tuple[int, int]  # small and large
    baseline: str
    one_core: bool = True
    max_baseline_amount: int = sys.maxsize  # for a slow baseline with a steady rate


COMPARISONS = {
    "render": Comparison("frames", (30, 300), "habitat-sim"),
    "geodesic": Comparison("paths", (500, 5000), "habitat-sim"),
    "step": Comparison("steps", (20, 200), "habitat-lab"),
    "async_step": Comparison("steps", (40, 400), "habitat-lab", one_core=False),
    "vector": Comparison("steps", (640, 6400), _RENDERER_BASELINE, one_core=False),
    "generate": Comparison(
        "frames", (26, 256), "habitat-lab", one_core=False, max_baseline_amount=26
    ),
}


class MeasuredRates(NamedTuple):
    amount: int
    harness_rates: list[float]
    baseline_rates: list[float]  # empty if there is no baseline


@dataclass(frozen=True)
class BaselineInterpreter:
    """habitat-sim's environment."""

    interpreter: Interpreter
    device: int
    libraries: tuple[str, ...]

    @classmethod
    def find(cls) -> BaselineInterpreter | None:
        if not find_habitat_python():
            return None
        client = get_habitat_client()
        probe = subprocess.run([client.python, "-c", "import habitat"], capture_output=True)
        libraries = ("habitat-sim",) if probe.returncode else ("habitat-sim", "habitat-lab")
        return cls(prepare_interpreter(client.python, _BASELINE_SOURCE), client.device, libraries)


class SceneBenchmark:
    """One scene's files, exported to `directory` so that both sides can open them."""

    def __init__(
        self,
        scene: SceneRef,
        robot: str,
        sim: str,
        baseline: BaselineInterpreter | None,
        directory: Path,
    ) -> None:
        self._baseline, self._directory, profile = baseline, directory, load_robot(robot)
        plan = EpisodePlan(
            profile, TIERS, distribute_requests([scene], TIERS, _EPISODE_COUNT, 0, False)
        )
        plan.describe_missing_episodes(export_episodes(plan, directory / "files"))
        loaded_scene, rng = scene.load(profile), np.random.default_rng(0)
        points = loaded_scene.navmesh.sample_points(rng, _POSE_COUNT, loaded_scene.floor_mask)
        np.save(
            directory / "poses.npy",
            np.column_stack([points, rng.uniform(-np.pi, np.pi, _POSE_COUNT)]),
        )
        disable_light_maps(directory)
        self._setup = {
            "scene": str(next((directory / "files").rglob("*.glb"))),
            "navmesh": str(loaded_scene.navmesh_path.absolute()),
            "episodes": str(directory / "files" / EPISODES_FILE),
            "poses": str(directory / "poses.npy"),
            "actions": rng.choice(3, 997, p=[0.6, 0.2, 0.2]).tolist(),
            "robot": str(Path(robot).absolute()) if Path(robot).is_file() else robot,
            "camera": asdict(profile),
            "sim": sim,
            "device": baseline and baseline.device,
        }
        self._baseline_files: dict[str, str] = {}
        if baseline and loaded_scene.habitat_path != loaded_scene.path:
            # The exported copy has doubled triangles, which would slow habitat-sim unfairly.
            files = Path(shutil.copytree(directory / "files", directory / "baseline"))
            scene_path = next(files.rglob("*.glb"))
            write_glb(remove_back_faces(loaded_scene.mesh), scene_path)
            self._baseline_files.update(scene=str(scene_path), episodes=str(files / EPISODES_FILE))

    def _create_configs(self, name: str, workers: int | None = None) -> list[ProcessConfig]:
        comparison = COMPARISONS[name]
        core_count = workers or get_default_worker_count()
        setup = {**self._setup, "one_core": comparison.one_core, "cores": core_count}
        configs = [ProcessConfig(f"{_HARNESS_WORKLOADS}:prepare_{name}", setup, self._directory)]
        if comparison.baseline == _RENDERER_BASELINE:
            workload = f"{_HARNESS_WORKLOADS}:prepare_{name}_renderer"
            configs.append(ProcessConfig(workload, setup, self._directory))
        elif self._baseline and comparison.baseline in self._baseline.libraries:
            workload = f"{_BASELINE_WORKLOADS[comparison.baseline]}:prepare_{name}"
            setup = {**setup, **self._baseline_files}
            configs.append(
                ProcessConfig(workload, setup, self._directory, self._baseline.interpreter)
            )
        return configs

    def create_device_render_configs(self, batch_size: int) -> list[ProcessConfig]:
        """Return our process's config, then any baseline's, for frames that stay on the device."""
        return [
            replace(
                config,
                workload=f"{config.workload.partition(':')[0]}:prepare_device_render",
                setup={**config.setup, "one_core": False, "batch_size": batch_size},
            )
            for config in self._create_configs("render")
        ]

    def measure_rates(
        self, name: str, amounts: Sequence[int], rounds: int, workers: int | None
    ) -> Iterator[MeasuredRates]:
        """Yield both sides' rates on the workload `name`, for each of `amounts`."""
        max_amounts = sys.maxsize, COMPARISONS[name].max_baseline_amount
        with contextlib.ExitStack() as stack:
            configs = self._create_configs(name, workers)
            processes = [
                stack.enter_context(contextlib.closing(BenchmarkProcess(config)))
                for config in configs
            ]
            for process in processes:
                process.measure_rate(
                    4 * configs[0].setup["cores"]
                )  # loads kernels, and fills caches
            for amount in amounts:
                rates: tuple[list[float], list[float]] = [], []
                for _ in range(rounds):
                    for process, max_amount, side_rates in zip(processes, max_amounts, rates):
                        side_rates.append(process.measure_rate(min(amount, max_amount)))
                yield MeasuredRates(amount, *rates)

    def measure_startup(self, rounds: int) -> dict[str, list[float]]:
        """Return the seconds from launching Python to an environment's first frame."""
        harness, *baseline = self._create_configs("step")
        cache = self._directory / "cache"
        BenchmarkProcess(harness).close()
        configs = {
            "ours": harness,
            "unprepared": replace(harness, environment={"NAVWAM_CACHE": str(cache)}),
        }
        if baseline:  # habitat-sim reads the light-map override from its working directory
            configs.update(
                tuned=baseline[0],
                stock=replace(baseline[0], working_directory=self._directory / "files"),
            )
        durations_s: dict[str, list[float]] = {name: [] for name in configs}
        for _ in range(rounds):
            shutil.rmtree(cache, ignore_errors=True)
            shutil.copytree(
                get_cache_root() / "kernels", cache / "kernels", copy_function=_create_symlink
            )
            for name, config in configs.items():
                with contextlib.closing(BenchmarkProcess(config)) as process:
                    durations_s[name].append(process.ready_s)
        return durations_s


def _create_symlink(source: str, target: str) -> None:
    Path(target).symlink_to(source)
