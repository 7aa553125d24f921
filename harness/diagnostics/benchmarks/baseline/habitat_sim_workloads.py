"""habitat-sim's workloads, in process and through its public API. See timing.py."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import habitat_sim
import magnum
import numpy as np

from harness.diagnostics.benchmarks.baseline.timing import Workload
from scenes.simulators.habitat_worker.configuration import create_habitat_sim


@contextlib.contextmanager
def _open_simulator(setup: dict[str, Any]) -> Iterator[tuple[Any, Callable[[list[float]], None]]]:
    """Yield a simulator with one colour camera, and a function that moves it to a robot's pose."""

    def set_pose(pose: list[float]) -> None:
        x, y, z, yaw = pose
        node.translation = magnum.Vector3(x, y + camera["camera_height_m"], z)
        node.rotation = magnum.Quaternion.rotation(magnum.Rad(yaw), magnum.Vector3.y_axis())

    camera = setup["camera"]
    with create_habitat_sim(
        setup["scene"], setup["device"], camera["image_px"], camera["hfov_deg"], ["COLOR"]
    ) as sim:
        node = sim.get_agent(0).scene_node
        half_width, half_height = (
            math.tan(math.radians(camera[angle]) / 2) for angle in ("hfov_deg", "vfov_deg")
        )
        node.scaling = magnum.Vector3(1, half_height / half_width, 1)
        yield sim, set_pose


def prepare_render(setup: dict[str, Any]) -> Workload:
    """Its frames are neither converted to RGB nor kept."""

    def run_workload(count: int) -> int:
        for pose in poses[:count]:
            set_pose(pose)
            sim.get_sensor_observations()
        return count

    poses = np.load(setup["poses"]).tolist()
    with _open_simulator(setup) as (sim, set_pose):
        yield run_workload


def prepare_device_render(setup: dict[str, Any]) -> Workload:
    """Frames stay on the device, except the last, whose readback waits for all of them."""

    def run_workload(count: int) -> int:
        for pose in itertools.islice(itertools.cycle(poses), count):
            set_pose(pose)
            sensor.draw_observation()
        sensor.get_observation()
        return count

    poses = np.load(setup["poses"])[: setup["batch_size"]].tolist()
    with _open_simulator(setup) as (sim, set_pose):
        sensor = sim._sensors["COLOR"]  # release 0.3.3 has no public accessor
        yield run_workload


def prepare_geodesic(setup: dict[str, Any]) -> Workload:
    def run_workload(count: int) -> int:
        for start, end in zip(points[:count], points[1:]):
            path = habitat_sim.ShortestPath()
            path.requested_start, path.requested_end = start, end
            pathfinder.find_path(path)
        return count

    points, pathfinder = np.load(setup["poses"])[:, :3].tolist(), habitat_sim.PathFinder()
    if not pathfinder.load_nav_mesh(setup["navmesh"]):
        raise OSError(f"habitat-sim cannot read {setup['navmesh']}")
    yield run_workload
