"""The scenes in a device's memory, within a size limit."""

import contextlib
import os
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import warp as wp

from scenes.common.errors import UserError
from scenes.scene import Scene
from scenes.simulators.gpu.layout import SceneAddresses, get_numpy_dtype
from scenes.simulators.gpu.scene_arrays import pack_scene

LIMIT_VARIABLE = "NAVWAM_GPU_MEMORY_GB"
_DEFAULT_MEMORY_FRACTION = 0.5  # the rest is for the policy and the frames
_ADDRESSES_DTYPE = get_numpy_dtype(SceneAddresses)


class DeviceMemoryError(UserError, MemoryError):
    """The scenes or the frames of one batch do not fit in the device's memory."""


class _ResidentScene(NamedTuple):
    buffers: list[Any]
    addresses: np.ndarray  # one `SceneAddresses`
    size_bytes: int


def read_memory_limit_bytes() -> float | None:
    """Return the limit in $NAVWAM_GPU_MEMORY_GB, or None if that variable is not set."""
    if not (text := os.environ.get(LIMIT_VARIABLE, "").strip()):
        return None
    with contextlib.suppress(ValueError):
        if (limit_gb := float(text.upper().removesuffix("GB"))) > 0:
            return limit_gb * 1e9
    raise UserError(
        f"${LIMIT_VARIABLE} is '{text}'. Give a number of gigabytes, such as 20 or 0.5."
    )


class ScenePool:
    """Uploads scenes on demand, and evicts the least recently used. Equal scenes share memory."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._resident: dict[Hashable, _ResidentScene] = {}  # least recently used first
        self._reference_counts: Counter[Hashable] = Counter()

    @property
    def size_bytes(self) -> int:
        return sum(scene.size_bytes for scene in list(self._resident.values()))

    def add_reference(self, key: Hashable) -> None:
        self._reference_counts[key] += 1

    def remove_reference(self, key: Hashable) -> None:
        self._reference_counts[key] -= 1
        if not self._reference_counts[key]:
            del self._reference_counts[key]
            self._resident.pop(key, None)

    def load_scenes(self, scenes: Mapping[Hashable, Scene]) -> dict[Hashable, np.ndarray]:
        """Make all `scenes` resident together, and return the `SceneAddresses` of each key."""
        for key, scene in scenes.items():
            resident = self._resident.pop(key, None)
            self._resident[key] = resident or self._upload_scene(scene, scenes)
        return {key: self._resident[key].addresses for key in scenes}

    def allocate_array(
        self, shape: tuple[int, ...], dtype: Any, pinned_keys: Collection[Hashable]
    ) -> Any:
        """Return an uninitialised device array. Scenes outside `pinned_keys` may be evicted."""
        while True:
            try:
                return wp.empty(shape, dtype, device=self._device)
            except RuntimeError as error:  # Warp raises no more specific type
                if not self._evict_scene(pinned_keys):
                    raise DeviceMemoryError(
                        f"{self._device} ({self._device.name}) is out of memory, with "
                        f"{self.size_bytes / 1e9:.2f} GB of scenes for this batch: {error}. Use "
                        "fewer --workers or fewer scenes at a time, stop other processes on that "
                        "GPU, or use --sim embedded."
                    ) from error

    def _evict_scene(self, pinned_keys: Collection[Hashable]) -> bool:
        """Free the least recently used scene outside `pinned_keys`. Return False if none is."""
        key = next((key for key in list(self._resident) if key not in pinned_keys), None)
        return self._resident.pop(key, None) is not None

    def _upload_scene(self, scene: Scene, pinned_keys: Collection[Hashable]) -> _ResidentScene:
        default_limit_bytes = _DEFAULT_MEMORY_FRACTION * self._device.total_memory
        limit_bytes, arrays = read_memory_limit_bytes() or default_limit_bytes, pack_scene(scene)
        size_bytes = sum(array.nbytes for array in arrays.values())
        while self.size_bytes + size_bytes > limit_bytes:
            if not self._evict_scene(pinned_keys):
                raise DeviceMemoryError(
                    f"{scene.name} needs {size_bytes / 1e9:.3g} GB on {self._device}, beside "
                    f"{self.size_bytes / 1e9:.3g} GB for {len(self._resident)} other scenes of the "
                    f"same batch, and the limit is {limit_bytes / 1e9:.3g} GB. Raise "
                    f"${LIMIT_VARIABLE}, or render fewer scenes at a time."
                )
        buffers, addresses = [], np.zeros((), _ADDRESSES_DTYPE)
        for name, array in arrays.items():
            words = array.reshape(-1).view(np.int32)
            buffers.append(self.allocate_array(words.shape, wp.int32, pinned_keys))
            if len(words):
                buffers[-1].assign(words)
                addresses[name] = buffers[-1].ptr
        addresses["line_count"] = len(arrays["lines"])
        return _ResidentScene(buffers, addresses, size_bytes)
