"""A fake that tests the worker's protocol where habitat-sim is absent.

A frame is filled with its camera's x, except that the bottom row is 255. As in habitat-sim, a
device that does not exist aborts the process.
"""

import ctypes
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

__version__ = "0.3.3"
SimulatorConfiguration = CameraSensorSpec = AgentConfiguration = SimpleNamespace
SensorType = SimpleNamespace(COLOR=0)
metadata = SimpleNamespace(MetadataMediator=object)
Configuration = lambda config, *_: config  # noqa: E731
PathFinder = object
_ext = SimpleNamespace(habitat_sim_bindings=SimpleNamespace(__file__="bindings.so"))
_GL_STRINGS = {
    0x1F00: os.environb.get(b"FAKE_VENDOR", b"Mesa"),
    0x1F01: os.environb.get(b"FAKE_RENDERER", b"llvmpipe"),
}
_CAMERA = SimpleNamespace(projection_matrix={2: {2: 1.0}, 3: {2: 1.0}})  # depth is 0.5 / z
_last_frame = SimpleNamespace()


def read_pixels(x, y, width, height, pixel_format, pixel_type, address):
    rows = np.ctypeslib.as_array(
        ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), (height, width)
    )
    rows[:], rows[0] = 0.5 / _last_frame.x if _last_frame.x else 1, 0.5 / 255


ctypes.CDLL = lambda path: SimpleNamespace(
    glGetString=lambda name: _GL_STRINGS[name], glReadPixels=read_pixels
)


class Simulator:
    def __init__(self, config):
        if config.gpu_device_id >= int(os.environ.get("FAKE_GPU_COUNT", "0")):
            print(f"unable to find CUDA device {config.gpu_device_id}", file=sys.stderr, flush=True)
            os._exit(1)
        self.scene_node, self.renderer = SimpleNamespace(), self
        target = SimpleNamespace(read_frame_rgba=self.read_frame)
        sensor = SimpleNamespace(
            node=SimpleNamespace(), render_target=target, render_camera=_CAMERA
        )
        self._sensors = {"COLOR": SimpleNamespace(_sensor_object=sensor)}

    def get_agent(self, index):
        return self

    def draw(self, sensor, sim):
        for fault in sorted(Path(os.environ["FAKE_FAULTS"]).iterdir()):
            fault.unlink()
            time.sleep(600 if "hang" in fault.name else 0)
            os._exit(7)

    def read_frame(self, rows):
        _last_frame.x = self.scene_node.translation[0]
        rows[:], rows[0] = _last_frame.x, 255

    def close(self):
        pass


if os.environ.get("FAKE_RELEASE") == "0.3.4":
    Simulator.get_sensor = None
