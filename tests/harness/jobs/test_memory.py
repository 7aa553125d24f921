import multiprocessing
import os
from types import SimpleNamespace

import pytest

from harness.jobs import memory, pool
from harness.jobs.pool import JobStage, LocalPool
from scenes.catalog import SceneRef


@pytest.mark.parametrize(
    ("membership", "directory", "names", "prefix", "no_limit"),
    [
        ("0::/job/step", "job", ("max", "current"), "", "max"),
        ("4:memory:/job/step", "memory/job", ("limit_in_bytes", "usage_in_bytes"), "total_", 2**62),
    ],
)
def test_available_memory_respects_an_ancestor_cgroup(
    tmp_path, monkeypatch, membership, directory, names, prefix, no_limit
):
    (tmp_path / "cgroup").write_text(f"5:cpu:/\n{membership}\n")
    for path, limit in ((tmp_path / directory, 9000), (tmp_path / directory / "step", no_limit)):
        path.mkdir(parents=True)
        (path / f"memory.{names[0]}").write_text(f"{limit}\n")
        (path / f"memory.{names[1]}").write_text("5000\n")
        (path / "memory.stat").write_text(f"{prefix}active_file 20\n{prefix}inactive_file 300\n")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIPS", tmp_path / "cgroup")
    assert memory.read_available_bytes() == 4320 and pool.get_default_worker_count() == 1


def count_running_workers(local_pool, scene):
    """Return the number of worker processes after two units in `scene`."""
    units = [SimpleNamespace(scene=scene)] * 2
    local_pool.run_stage(JobStage("Units", repr, units, is_complete=lambda _: False))
    return len(multiprocessing.active_children())


def test_default_worker_count_follows_the_estimate_and_measured_use(house, tmp_path, monkeypatch):
    used_bytes, total_bytes = [0], 2 * memory.WORKER_MEMORY_BYTES
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2)
    monkeypatch.setattr(pool, "read_available_bytes", lambda: total_bytes - 2 * used_bytes[0])
    monkeypatch.setattr(pool.WorkerHandle, "measure_memory_bytes", lambda _: used_bytes[0])
    (tmp_path / "bad.glb").write_bytes(b"glTF")
    damaged_scene, other_count = (
        SceneRef("bad", tmp_path / "bad.glb"),
        len(multiprocessing.active_children()),
    )
    with LocalPool(None) as local_pool:
        assert count_running_workers(local_pool, damaged_scene) == other_count + 2
        assert count_running_workers(local_pool, SceneRef("house", house)) == other_count + 1
        total_bytes *= 2
        assert count_running_workers(local_pool, None) == other_count + 2
        used_bytes[0] = 3 * memory.WORKER_MEMORY_BYTES
        assert count_running_workers(local_pool, None) == other_count + 1


def test_private_memory_includes_a_new_allocation():
    before_bytes = memory.measure_private_bytes(os.getpid())
    allocation = b"x" * 100_000_000
    assert memory.measure_private_bytes(os.getpid()) - before_bytes > len(allocation) / 2
