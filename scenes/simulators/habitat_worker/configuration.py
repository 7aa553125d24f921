"""Configure habitat-sim, and query its release and renderer."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import habitat_sim
import magnum

from scenes.simulators.habitat_worker.light_maps import disable_light_maps

_GL_VENDOR, _GL_RENDERER = 0x1F00, 0x1F01


@functools.cache
def load_opengl() -> Any:
    """Return the GL library that habitat-sim links: `magnum.gl` has no context in some builds."""
    return ctypes.CDLL(habitat_sim._ext.habitat_sim_bindings.__file__)


def describe_context() -> dict[str, str]:
    """Return the versions in use, and the renderer and vendor of the current GL context."""
    release = habitat_sim.__version__
    if release == "0.3.3" and hasattr(habitat_sim.Simulator, "get_sensor"):
        release = "0.3.4"  # which reports `__version__` 0.3.3, but adds `get_sensor`
    get_string = load_opengl().glGetString
    get_string.restype = ctypes.c_char_p
    return {
        "habitat-sim": release,
        "habitat-python": platform.python_version(),
        "renderer": get_string(_GL_RENDERER).decode(),
        "vendor": get_string(_GL_VENDOR).decode(),
    }


def create_habitat_sim(
    scene_path: str, device: int, image_px: int, hfov_deg: float, sensor_types: Sequence[str]
) -> Any:
    """Return a `habitat_sim.Simulator` with a camera of each type at its agent's origin.

    `device` is a CUDA ordinal, which habitat-sim matches by EGL_CUDA_DEVICE_NV, or -1 for the
    first EGL device.
    """
    config = habitat_sim.SimulatorConfiguration()
    config.scene_id, config.gpu_device_id = scene_path, device
    config.enable_physics = config.load_semantic_mesh = False
    cameras = [habitat_sim.CameraSensorSpec() for _ in sensor_types]
    for camera, sensor_type in zip(cameras, sensor_types):
        camera.uuid, camera.sensor_type = sensor_type, getattr(habitat_sim.SensorType, sensor_type)
        camera.resolution = [image_px] * 2
        camera.position, camera.hfov = magnum.Vector3(0, 0, 0), hfov_deg
    agent = habitat_sim.AgentConfiguration(sensor_specifications=cameras)
    return habitat_sim.Simulator(habitat_sim.Configuration(config, [agent], _create_metadata()))


def _create_metadata() -> Any:
    previous_directory = os.getcwd()
    with tempfile.TemporaryDirectory() as directory:
        disable_light_maps(Path(directory))
        os.chdir(directory)
        try:
            return habitat_sim.metadata.MetadataMediator()
        finally:
            os.chdir(previous_directory)
