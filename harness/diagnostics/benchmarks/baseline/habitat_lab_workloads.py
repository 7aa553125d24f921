"""habitat-lab's workloads, at its best settings. See timing.py."""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import os
from typing import Any

import habitat
import numpy as np
from habitat.tasks.nav.shortest_path_follower import ShortestPathFollower
from PIL import Image

from harness.diagnostics.benchmarks.baseline.timing import Workload

_ACTION_IDS = np.array([1, 2, 3])  # forward, left and right
_worker_envs: list[Any] = []


def _create_config(setup: dict[str, Any], goal_image: bool = True) -> Any:
    """Return an ImageNav config with one colour camera and no top-down map."""
    config = habitat.get_config("benchmark/nav/imagenav/imagenav_test.yaml")
    with habitat.config.read_write(config):
        lab, robot = config.habitat, setup["camera"]
        lab.dataset.data_path = setup["episodes"]
        lab.dataset.scenes_dir = os.path.dirname(setup["episodes"])
        lab.environment.max_episode_steps = 120
        lab.simulator.turn_angle, lab.simulator.default_agent_navmesh = 30, False
        lab.simulator.habitat_sim_v0.gpu_device_id = setup["device"]
        cameras = lab.simulator.agents.main_agent.sim_sensors
        del cameras["depth_sensor"], lab.task.measurements["top_down_map"]
        cameras.rgb_sensor.height = cameras.rgb_sensor.width = robot["image_px"]
        cameras.rgb_sensor.hfov = round(robot["hfov_deg"])
        cameras.rgb_sensor.position = [0, robot["camera_height_m"], 0]
        if not goal_image:
            del lab.task.lab_sensors["imagegoal_sensor"]
    return config


def prepare_step(setup: dict[str, Any]) -> Workload:
    def run_workload(count: int) -> int:
        for action_id in _ACTION_IDS[np.resize(setup["actions"], count)].tolist():
            env.step(action_id)
            if env.episode_over:
                env.reset()
        return count

    with habitat.Env(_create_config(setup)) as env:
        env.reset()
        yield run_workload


def prepare_async_step(setup: dict[str, Any]) -> Workload:
    from habitat.gym import make_gym_from_config

    def run_workload(count: int) -> int:
        for action_ids in _ACTION_IDS[
            np.resize(setup["actions"], (-(-count // cores), cores))
        ].tolist():
            envs.step(action_ids)
        return -(-count // cores) * cores

    cores = setup["cores"]
    with habitat.VectorEnv(make_gym_from_config, [(_create_config(setup),)] * cores) as envs:
        envs.reset()
        yield run_workload


def prepare_generate(setup: dict[str, Any]) -> Workload:
    """Process start-up and episode sampling are not timed."""
    cores = setup["cores"]
    pool = multiprocessing.get_context("spawn").Pool(cores, _initialize_worker, (setup,))
    with contextlib.closing(pool):
        yield lambda count: sum(pool.imap_unordered(_record_trajectory, range(count)))


def _initialize_worker(setup: dict[str, Any]) -> None:
    _worker_envs.append(habitat.Env(_create_config(setup, goal_image=False)))


def _record_trajectory(_: int) -> int:
    (env,), images = _worker_envs, []
    follower, observation = ShortestPathFollower(env.sim, 0.25, return_one_hot=False), env.reset()
    while not env.episode_over:
        images.append(io.BytesIO())
        Image.fromarray(observation["rgb"]).save(images[-1], "JPEG", quality=90)
        observation = env.step(follower.get_next_action(env.current_episode.goals[0].position))
    with open(f"trajectory-{os.getpid()}", "wb") as file:
        file.writelines(image.getvalue() for image in images)
    return len(images)
