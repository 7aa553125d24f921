"""Runs a simulated robot for an operator, for stop-time trials or for fault-free drives."""

import contextlib
import statistics
from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import tyro
from pydantic import Field

from agents.core.onnx_agent import read_manifest
from harness.deploy import simulated_robot
from harness.deploy.deployments import (
    Deployment,
    MeasurementSetup,
    ProcessDeployment,
    SimulatedDeployment,
)
from harness.deploy.fault_injection import FAULTS, FaultInjector, StopMeasurement
from harness.deploy.isolation import format_shell_setup, isolate_ros_environment
from harness.deploy.normal_drives import NormalDrive, run_normal_drives
from harness.deploy.onboard.emergency_stop import get_domain_id
from harness.deploy.onboard.settings import NodeSettings
from harness.deploy.ros_bridge_client import ROS_PYTHON, RosBridgeBus
from harness.deploy.simulated_bus import SimulatedBus
from harness.deploy.simulation_session import TRIALS_FILE, SimulationSession
from harness.jobs.output_directory import claim_output_directory
from harness.task.episode_plan import distribute_requests, sample_episodes
from harness.task.episodes import Episode, EpisodeSampler, check_tiers, derive_seed
from scenes.cache import hash_values
from scenes.catalog import list_scenes
from scenes.common.errors import require
from scenes.robot.profiles import Robot
from scenes.scene import Scene
from scenes.simulators.base import Simulator
from scenes.simulators.factory import create_simulator

_SceneEpisodes = list[tuple[Scene, list[Episode]]]


@dataclass(frozen=True)
class RehearsalConfig:
    """Simulate the robot's base and camera on the real ROS topics."""

    bundle: tyro.conf.Positional[Path]
    """A directory written by harness.export."""
    scenes: str = "houses"
    """houses, a scene file or a directory of them."""
    split: str = "dev"
    first_scene: Annotated[int, Field(ge=0, le=10_000)] = 0
    """The index of the first scene that is used."""
    scene_count: Annotated[int, Field(ge=1, le=10_000)] = 1
    """More than one needs --clock simulated."""
    tiers: tuple[str, ...] = ("ahead",)
    episodes: Annotated[int, Field(ge=1, le=1000)] = 3
    """In each scene."""
    seed: int = 0
    compressed: bool = False
    """Publish the colour image as JPEG, on its topic's /compressed."""
    stamped: bool = False
    """A ros2 base takes TwistStamped."""
    stop_trials: Annotated[int, Field(ge=0, le=10_000)] = 0
    """Launch the bundle, and time this many stops for each fault in each scene."""
    faults: tuple[str, ...] = ()
    """By default all that --clock supports, except snag-stall and snag-slip."""
    normal_drives: bool = False
    """Launch the bundle, drive each episode with no fault, and count the false stops."""
    max_speed: Annotated[float, Field(ge=0.01, le=2)] | None = None
    """max_speed_m_s for --stop-trials and --normal-drives. By default the robot's."""
    clock: Literal["wall", "simulated"] = "wall"
    """simulated runs --stop-trials or --normal-drives in one process, without ROS."""
    ros_python: str = ROS_PYTHON
    """The interpreter that imports rclpy."""
    out: Path | None = None
    """For the goal photos, the trial file and the measurements. By default in runs/."""


def run_rehearsal(config: RehearsalConfig) -> None:
    if config.clock == "wall":
        isolate_ros_environment()
    manifest = read_manifest(config.bundle)
    _check_config(config, manifest)
    scene_episodes = _sample_episodes(config, Robot(**manifest["robot"]))
    episodes = [episode for _, sampled in scene_episodes for episode in sampled]
    identity = {"episodes": hash_values([(e.episode_id, e.start, e.goal) for e in episodes])}
    directory = config.out or Path("runs", f"rehearsal-{identity['episodes'][:8]}")
    target, metadata = manifest["target"], {"format_version": 1, "settings": identity}
    with claim_output_directory(directory / "rehearsal.json", metadata):
        if not (config.stop_trials or config.normal_drives):
            _serve_robot(config, target, scene_episodes[0][0], episodes, directory)
            return
        with contextlib.closing(_run_measurements(config, target, scene_episodes)) as results:
            if config.stop_trials:
                _report_stops(results, config, directory / "stop_times.csv")
            else:
                _report_normal_drives(results, directory / "normal_drives.csv")


def _check_config(config: RehearsalConfig, manifest: dict[str, Any]) -> None:
    supported = _list_supported_faults(config)
    for fault in config.faults:
        require(
            fault in supported,
            f"Unknown fault '{fault}' for --clock {config.clock}. Use: {' '.join(supported)}",
        )
    if config.stop_trials:
        require(not config.normal_drives, "Give either --stop-trials or --normal-drives.")
        require(manifest["target"] == "diablo", "--stop-trials needs a bundle for --target diablo.")
    if config.stop_trials or config.normal_drives:
        require(
            not (config.compressed or config.stamped),
            "--stop-trials and --normal-drives need default topics. Omit --compressed, --stamped.",
        )
    else:
        require(
            config.clock == "wall" and config.max_speed is None,
            "--clock and --max-speed need --stop-trials or --normal-drives.",
        )
    if config.clock == "wall":
        require(config.scene_count == 1, "--scene-count above 1 needs --clock simulated.")
        require(not config.normal_drives, "--normal-drives needs --clock simulated.")
    else:
        require(not manifest.get("server"), "--clock simulated needs a bundle with an ONNX policy.")


def _list_supported_faults(config: RehearsalConfig) -> list[str]:
    return [n for n, fault in FAULTS.items() if config.clock == "wall" or not fault.needs_processes]


def _sample_episodes(config: RehearsalConfig, robot: Robot) -> _SceneEpisodes:
    end_index, tiers = config.first_scene + config.scene_count, check_tiers(config.tiers)
    refs = list_scenes(config.scenes, config.split, end_index, None)
    require(
        len(refs) >= end_index,
        f"--scenes {config.scenes} has {len(refs)} scenes. Lower --first-scene or --scene-count.",
    )
    scene_episodes = []
    for ref in refs[config.first_scene : end_index]:
        scene = ref.load(robot)
        requests = distribute_requests([ref], tiers, config.episodes, config.seed, False)[ref]
        episodes = sample_episodes(EpisodeSampler(scene, ref.name), requests)
        require(episodes, f"{ref.name} is too small for these --tiers. Use a larger scene.")
        scene_episodes.append((scene, episodes))
    return scene_episodes


@contextlib.contextmanager
def _open_scene(
    config: RehearsalConfig, scene: Scene, episode: Episode
) -> Iterator[tuple[Simulator, Any]]:
    """Yield the simulator of `scene`, and the simulated robot's bus."""
    with create_simulator(scene, "embedded") as simulator:
        # These compile on first use, which would stall the sensors in the middle of a drive.
        simulator.render_with_depth([episode.start])
        simulator.try_step(episode.start, episode.goal)
        if config.clock == "simulated":
            yield simulator, SimulatedBus()
        else:
            with contextlib.closing(RosBridgeBus("navwam_rehearsal", config.ros_python)) as bus:
                yield simulator, bus


def _serve_robot(
    config: RehearsalConfig, target: str, scene: Scene, episodes: list[Episode], directory: Path
) -> None:
    settings = NodeSettings(stamped_velocity=config.stamped)
    if config.compressed:
        settings = replace(settings, image_topic=f"{settings.image_topic}/compressed")
    with _open_scene(config, scene, episodes[0]) as (simulator, bus):
        session = SimulationSession(bus, simulator, target, settings, episodes)
        photos, trials_path = session.write_trials(directory), directory / TRIALS_FILE
        bus.spin(0)
        print(
            f"The simulated robot is {session.distance_m:.1f} m from its goal. Ctrl-C ends it. "
            "In other terminals:\n"
            f"  {format_shell_setup(get_domain_id())}\n"
            f"  ros2 launch navwam_robot navwam.launch.py goal:={photos[0].absolute()}\n"
            f"  ros2 run navwam_robot console   # or: python -m harness.trials {trials_path}",
            flush=True,
        )
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                session.robot.tick()
                bus.spin(simulated_robot.PERIOD_S / 2)


def _run_measurements(
    config: RehearsalConfig, target: str, scene_episodes: _SceneEpisodes
) -> Generator[Any]:
    """Yield each StopMeasurement, or each NormalDrive."""
    parameters = {} if config.max_speed is None else {"max_speed_m_s": config.max_speed}
    for scene, episodes in scene_episodes:
        with _open_scene(config, scene, episodes[0]) as (simulator, bus):
            session = SimulationSession(bus, simulator, target, NodeSettings(), episodes)
            session.quiet = True
            deployment: Deployment = (
                SimulatedDeployment(config.bundle, bus)
                if config.clock == "simulated"
                else ProcessDeployment(config.bundle, config.ros_python, bus)
            )
            rng = np.random.default_rng(derive_seed(config.seed, episodes[0].scene))
            setup = MeasurementSetup(deployment, session, parameters, rng)
            if config.stop_trials:
                defaults = [n for n in _list_supported_faults(config) if FAULTS[n].is_default]
                faults = list(dict.fromkeys(config.faults)) or defaults
                yield from FaultInjector(setup).measure_stops(faults, config.stop_trials)
            else:
                yield from run_normal_drives(setup)


def _report_stops(results: Iterator[StopMeasurement], config: RehearsalConfig, path: Path) -> None:
    stops: list[StopMeasurement] = []
    for stop in results:
        stops.append(stop)
        pd.DataFrame(stops).to_csv(path, index=False)
        rows = [s for s in stops if s.fault == stop.fault]
        if len(rows) == config.stop_trials * config.scene_count:
            times_s, limit_s = [s.stop_s for s in rows], FAULTS[stop.fault].limit_s
            print(
                f"{stop.fault:20}{sum(s.passed for s in rows)} of {len(rows)} within {limit_s} s; "
                f"median {statistics.median(times_s):.3f} s, worst {max(times_s):.3f} s; "
                f"{sum(s.false_stops for s in rows)} false stops",
                flush=True,
            )
    failed_count = sum(not stop.passed for stop in stops)
    require(not failed_count, f"{failed_count} stops were late, or had another cause. See {path}.")


def _report_normal_drives(results: Iterator[NormalDrive], path: Path) -> None:
    drives: list[NormalDrive] = []
    for drive in results:
        drives.append(drive)
        pd.DataFrame(drives).to_csv(path, index=False)
    counts = Counter(drive.reason.partition(":")[0] for drive in drives)
    summary = ", ".join(f"{count} {reason}" for reason, count in counts.most_common())
    false_stop_count = sum(drive.false_stop for drive in drives)
    print(f"{len(drives)} drives ({summary}); {false_stop_count} false stops")
    require(not false_stop_count, f"{false_stop_count} drives stopped without cause. See {path}.")
