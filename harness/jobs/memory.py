"""The memory that is available to workers, and the memory that each needs."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from harness.jobs.errors import SceneError, attribute_errors_to_scene
from scenes.catalog import SceneRef
from scenes.memory import estimate_scene_bytes

WORKER_MEMORY_BYTES = 1_000_000_000  # Python, the kernels, a small agent and a generated house
_SAMPLED_SCENE_COUNT = 3
_CGROUP_ROOT, _CGROUP_MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For cgroup v2 and v1: the limit's file, the usage's file and the prefix of keys in memory.stat.
_CGROUP_NAMES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def read_available_bytes() -> int:
    """Return the available memory, within the cgroup limits that containers and Slurm set."""
    return min([psutil.virtual_memory().available, *_read_cgroup_headrooms()])


def _read_cgroup_headrooms() -> Iterator[int]:
    """Yield the bytes left under the limit of this process's cgroup, and of each ancestor."""
    memberships = _CGROUP_MEMBERSHIPS.read_text() if _CGROUP_MEMBERSHIPS.exists() else ""
    for line in memberships.splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_NAMES:
            continue
        limit_name, usage_name, prefix = _CGROUP_NAMES[controller]
        relative_path = Path(group.lstrip("/"))
        for ancestor in (relative_path, *relative_path.parents):
            directory = _CGROUP_ROOT / controller / ancestor
            with contextlib.suppress(OSError, KeyError, ValueError):  # absent, or a limit of "max"
                limit_bytes = int((directory / limit_name).read_text())
                words = (directory / "memory.stat").read_text().split()
                stats = dict(zip(words[::2], map(int, words[1::2])))
                reclaimable = sum(stats[f"{prefix}{k}_file"] for k in ("active", "inactive"))
                yield limit_bytes - int((directory / usage_name).read_text()) + reclaimable


def measure_private_bytes(pid: int) -> int:
    """Return the unshared resident memory of process `pid` and its descendants."""
    total_bytes = 0
    with contextlib.suppress(psutil.Error):  # a process has exited
        process = psutil.Process(pid)
        for member in (process, *process.children(recursive=True)):
            memory = member.memory_info()
            total_bytes += memory.rss - getattr(memory, "shared", 0)
    return total_bytes


def select_largest_scenes(units: Iterable[object]) -> list[SceneRef]:
    """Return the few scenes of `units` with the largest files. Generated houses are left out."""
    sizes = {}
    for scene in (getattr(unit, "scene", None) for unit in units):
        if isinstance(scene, SceneRef) and isinstance(scene.source, Path) and scene not in sizes:
            with contextlib.suppress(OSError):  # its units report the error
                sizes[scene] = scene.source.stat().st_size
    return sorted(sizes, key=sizes.__getitem__, reverse=True)[:_SAMPLED_SCENE_COUNT]


def estimate_worker_bytes(scene: SceneRef) -> int:
    """Return the memory of a worker in `scene`. It reads the scene, so call it in a worker."""
    with contextlib.suppress(SceneError), attribute_errors_to_scene(scene.name):
        return WORKER_MEMORY_BYTES + estimate_scene_bytes(scene.get_path(), scene.overrides.config)
    return WORKER_MEMORY_BYTES  # the scene's units report its error
