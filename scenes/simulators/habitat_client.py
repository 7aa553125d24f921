"""This process's habitat-sim worker: its device, its shared memory and its replacement."""

import functools
import mmap
import os
import tempfile
import threading

from scenes.common.errors import UserError, require
from scenes.common.rpc_client import WorkerError, WorkerProcess
from scenes.interpreters import prepare_interpreter
from scenes.simulators.devices import NVIDIA_EGL_ADVICE, VISIBLE_GPUS, expects_nvidia_gpu
from scenes.simulators.habitat_environment import INSTALL_ADVICE, find_habitat_python

DEVICE_VARIABLE = "NAVWAM_HABITAT_DEVICE"
WORKER_SOURCE = "scenes/simulators/habitat_worker"
QUIET_ENVIRONMENT = {"MAGNUM_LOG": "quiet", "HABITAT_SIM_LOG": "quiet"}
LOAD_TIMEOUT_S = 900.0
_SERVICE = "scenes.simulators.habitat_worker.service:HabitatService"
_BUFFER_BYTES = 32 << 20  # one frame of 2,048 px, or 95 of 224 px


class HabitatClient:
    """Starts the worker on first use, and restarts it after a crash or timeout."""

    def __init__(self, python: str, device: int) -> None:
        self.python, self.device = python, device
        self.lock = threading.RLock()  # guards the pipe and the buffer
        self._worker: WorkerProcess | None = None
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (a container's /dev/shm is too small)
        self._file.write(bytes(_BUFFER_BYTES))  # on a full disk, a sparse file would raise SIGBUS
        self._file.flush()
        self.buffer = mmap.mmap(self._file.fileno(), _BUFFER_BYTES)
        self._description: dict[str, str] = {}

    def describe_renderer(self) -> dict[str, str]:
        """Return habitat-sim's release, its Python's version and the renderer's name."""
        with self.lock:
            if not self._description:
                # A command's main process needs only this, and must hold no GPU memory.
                self._start_worker().close()
            return self._description

    def get_worker(self) -> WorkerProcess:
        if not (self._worker and self._worker.is_running):
            self._worker = self._start_worker()
        return self._worker

    def _start_worker(self) -> WorkerProcess:
        environment = {name: os.environ.get(name, v) for name, v in QUIET_ENVIRONMENT.items()}
        interpreter = prepare_interpreter(self.python, [WORKER_SOURCE], environment)
        descriptor = self._file.fileno()
        settings = {"buffer_descriptor": descriptor}
        try:
            worker = WorkerProcess(
                "habitat-sim", interpreter, _SERVICE, settings, LOAD_TIMEOUT_S, [descriptor]
            )
        except WorkerError as error:
            raise HabitatStartError(
                f"habitat-sim does not import in {self.python} ({error}). {INSTALL_ADVICE} "
                "Or use --sim embedded."
            ) from error
        try:
            description = worker.call("create_context", self.device, timeout_s=LOAD_TIMEOUT_S)
        except WorkerError as error:
            worker.close()
            raise HabitatStartError(self._explain_context_failure(error)) from error
        if description.pop("vendor") == "NVIDIA Corporation" and self.device < 0:
            worker.close()
            raise HabitatStartError(
                f"habitat-sim was to use no NVIDIA GPU (${VISIBLE_GPUS} or ${DEVICE_VARIABLE}), "
                f"but the first EGL device is {description['renderer']}. Set "
                "__EGL_VENDOR_LIBRARY_FILENAMES to Mesa's 50_mesa.json, or use --sim embedded."
            )
        self._description = description
        return worker

    def _explain_context_failure(self, error: WorkerError) -> str:
        if self.device < 0:
            return (
                f"habitat-sim found no working OpenGL driver ({error}). Install Mesa's (Debian and "
                "Ubuntu: libegl1 libgl1-mesa-dri), or use --sim embedded."
            )
        return (
            f"habitat-sim cannot render on CUDA device {self.device} ({error}). "
            f"{NVIDIA_EGL_ADVICE}, or use --sim embedded. For Mesa's software driver, set "
            f"{DEVICE_VARIABLE}=-1."
        )


class HabitatStartError(UserError):
    """The worker cannot run on this machine, whatever the scene."""


def get_habitat_client() -> HabitatClient:
    """Return the client for the interpreter and the device that the environment selects."""
    if not (python := find_habitat_python()):
        raise HabitatStartError(
            f"habitat-sim is not installed. {INSTALL_ADVICE} Or use --sim embedded."
        )
    selection = os.environ.get(DEVICE_VARIABLE, "").strip(), os.environ.get(VISIBLE_GPUS)
    return _create_client(python, *selection, os.getpid())  # a forked child needs its own


@functools.cache
def _create_client(python: str, device: str, _visible_gpus: str | None, _pid: int) -> HabitatClient:
    require(
        device in ("", "-1") or device.isdecimal(),
        f"${DEVICE_VARIABLE} is '{device}'. Give a CUDA device index, or -1 for Mesa.",
    )
    return HabitatClient(python, int(device) if device else 0 if expects_nvidia_gpu() else -1)
