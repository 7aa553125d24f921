"""Select the device on which Warp renders. The CPU is used only on request."""

import functools
import os
import re
from typing import Any

import warp as wp

from scenes.cache import get_cache_root
from scenes.common.errors import require
from scenes.simulators.devices import VISIBLE_GPUS

DEVICE_VARIABLE = "NAVWAM_WARP_DEVICE"


@functools.cache
def initialise_warp() -> None:
    wp.config.log_level = max(wp.config.log_level, wp.LOG_WARNING)  # no banner on stdout
    wp.config.kernel_cache_dir = wp.config.kernel_cache_dir or str(get_cache_root() / "warp")
    wp.init()


def select_device() -> Any:
    """Return the Warp device in $NAVWAM_WARP_DEVICE, by default CUDA device 0, or raise."""
    name = os.environ.get(DEVICE_VARIABLE, "").strip().lower() or "cuda"
    match = re.fullmatch(r"cpu|cuda(?::([0-9]+))?", name)
    require(match, f"${DEVICE_VARIABLE} is '{name}'. Give cuda, cuda:INDEX or cpu.")
    assert match
    initialise_warp()
    if name == "cpu":
        return wp.get_device("cpu")
    index, count = int(match[1] or 0), wp.get_cuda_device_count()
    require(
        index < count,
        f"embedded-gpu needs CUDA device {index}, but this process has {count} CUDA devices. Check "
        f"${VISIBLE_GPUS} and that nvidia-smi shows driver 580 or later, or use --sim embedded. To "
        f"test the GPU kernels slowly on the CPU, set {DEVICE_VARIABLE}=cpu.",
    )
    return wp.get_cuda_device(index)
