"""This package's workloads, each through its public interface. See baseline/timing.py."""

import contextlib
import io
import itertools
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import scenes
from harness.diagnostics.benchmarks.baseline.timing import Workload
from harness.task.observation_renderer import ObservationRenderer

TIERS = ("ahead", "turn", "hidden")
_VECTOR_ENV_COUNT, _VECTOR_PX = 64, 96
_VECTOR_WARM_UP_STEPS, _VECTOR_RECORDED_STEPS = 30, 50
_ENV = "NavWAM/ImageNav-v0"
_ACTIONS = np.array([[[0.25, 0, 0]], [[0, 0, np.pi / 6]], [[0, 0, -np.pi / 6]]], np.float32)


def _open_simulator(setup: dict[str, Any]) -> Any:
    return scenes.open_simulator(setup["scene"], setup["sim"], setup["robot"])


def prepare_render(setup: dict[str, Any]) -> Workload:
    poses = np.load(setup["poses"])
    with _open_simulator(setup) as sim:
        yield lambda count: len(sim.render(poses[:count]))


def prepare_device_render(setup: dict[str, Any]) -> Workload:
    """Frames stay on the device, except one value, whose readback waits for all of them."""

    def run_workload(count: int) -> int:
        for start in range(0, count, len(poses)):
            views, _ = sim.render_tensors(poses[: count - start])
        views[-1, -1, -1, -1].item()
        return count

    poses = np.load(setup["poses"])[: setup["batch_size"]]
    with _open_simulator(setup) as sim:
        yield run_workload


def prepare_geodesic(setup: dict[str, Any]) -> Workload:
    poses = np.load(setup["poses"]).tolist()
    with _open_simulator(setup) as sim:
        yield lambda count: len(list(map(sim.geodesic, poses[:count], poses[1 : count + 1])))


def _get_env_settings(setup: dict[str, Any]) -> dict[str, Any]:
    """Return settings under which contact ends no episode, as in the baseline."""
    return {"episode_file": setup["episodes"], "sim": setup["sim"], "protocol": "habitat"}


def prepare_step(setup: dict[str, Any]) -> Workload:
    def run_workload(count: int) -> int:
        for action_index in np.resize(setup["actions"], count):
            if any(env.step({"waypoints": _ACTIONS[action_index], "stop": 0})[2:4]):
                env.reset()
        return count

    with gymnasium.make(_ENV, **_get_env_settings(setup)) as env:
        env.reset(seed=0)
        yield run_workload


def prepare_async_step(setup: dict[str, Any]) -> Workload:
    def run_workload(count: int) -> int:
        for action_indices in np.resize(setup["actions"], (-(-count // cores), cores)):
            envs.step({"waypoints": _ACTIONS[action_indices], "stop": 0 * action_indices})
        return -(-count // cores) * cores

    cores, options = setup["cores"], {"context": "spawn"}
    envs = gymnasium.make_vec(
        f"harness:{_ENV}", cores, "async", options, **_get_env_settings(setup)
    )
    with contextlib.closing(envs):
        envs.reset(seed=0)
        yield run_workload


@contextlib.contextmanager
def _open_vector_env(setup: dict[str, Any]) -> Iterator[tuple[Any, Callable[[int], list[Any]]]]:
    """Yield an environment, and a function that runs `count` steps and returns their poses.

    Contact ends an episode, as by default, so the steps include resets and episode sampling.
    """

    def run_steps(count: int) -> list[np.ndarray]:
        shape = -(-count // _VECTOR_ENV_COUNT), _VECTOR_ENV_COUNT
        return [envs.step(_ACTIONS[row])[4]["pose"] for row in rng.choice(setup["actions"], shape)]

    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: setup["cores"]])
    settings = {"scenes": setup["scene"], "sim": setup["sim"], "robot": setup["robot"]}
    envs = gymnasium.make_vec(_ENV, _VECTOR_ENV_COUNT, image_px=_VECTOR_PX, tiers=TIERS, **settings)
    with contextlib.closing(envs):
        rng = np.random.default_rng(0)
        envs.reset(seed=0)
        run_steps(_VECTOR_WARM_UP_STEPS * _VECTOR_ENV_COUNT)  # until resets reach a steady rate
        yield envs, run_steps


def prepare_vector(setup: dict[str, Any]) -> Workload:
    with _open_vector_env(setup) as (_, run_steps):
        yield lambda count: sum(map(len, run_steps(count)))


def prepare_vector_renderer(setup: dict[str, Any]) -> Workload:
    """Render poses that the vector environment visits, in the same batches on the same cores."""

    def run_workload(count: int) -> int:
        batches = itertools.islice(pose_batches, -(-count // _VECTOR_ENV_COUNT))
        return sum(len(renderer.render_poses([sim], scene_indices, p)[0]) for p in batches)

    with _open_vector_env(setup) as (envs, run_steps):
        pose_batches = itertools.cycle(run_steps(_VECTOR_RECORDED_STEPS * _VECTOR_ENV_COUNT))
    renderer, scene_indices = ObservationRenderer(), np.zeros(_VECTOR_ENV_COUNT, np.int64)
    with _open_simulator({**setup, "robot": envs.robot}) as sim:
        yield run_workload


def prepare_generate(setup: dict[str, Any]) -> Workload:
    """Time the whole job: starting workers, sampling episodes, labelling and writing."""
    from harness import generate as command

    def run_workload(count: int) -> int:
        with tempfile.TemporaryDirectory(dir=".") as out, contextlib.redirect_stdout(io.StringIO()):
            options = {key: setup[key] for key in ("sim", "robot")}
            flags = {
                "scenes": setup["scene"],
                "workers": setup["cores"],
                "out": Path(out),
                **options,
            }
            command.main(command.Flags(trajectories=count, **flags))
            return json.loads(Path(out, "manifest.json").read_bytes())["frames"]

    yield run_workload
