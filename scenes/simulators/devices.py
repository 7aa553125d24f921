"""The NVIDIA GPUs that a process may render on."""

import os
import shutil
import subprocess
from pathlib import Path

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
NVIDIA_EGL_ADVICE = (
    "Install the driver's EGL library (Debian: libegl-nvidia0; Ubuntu: libnvidia-gl-VERSION; in a "
    "container, set NVIDIA_DRIVER_CAPABILITIES=all)"
)


def list_visible_gpus() -> list[str]:
    """Return the ids of the NVIDIA GPUs that this process may use, without loading a driver."""
    if VISIBLE_GPUS in os.environ:
        gpus = os.environ[VISIBLE_GPUS].replace(" ", "").split(",")
        return [gpu for gpu in gpus if gpu not in ("", "-1", "NoDevFiles")]  # the last is Slurm's
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    listing = subprocess.run(command, capture_output=True, text=True)
    return [] if listing.returncode else listing.stdout.split()


def expects_nvidia_gpu() -> bool:
    """Return whether rendering must use CUDA device 0. A container may lack nvidia-smi."""
    has_device_file = VISIBLE_GPUS not in os.environ and any(Path("/dev").glob("nvidia[0-9]*"))
    return has_device_file or bool(list_visible_gpus())
