import errno
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness.jobs.errors import SceneError, attribute_errors_to_scene
from harness.jobs.execution_config import ExecutionConfig
from harness.jobs.pool import JobStage, LocalPool
from harness.jobs.scheduler import UnitScheduler
from harness.jobs.worker_handle import PendingUnit
from scenes.common.errors import UserError
from tests.support import unit_functions


@pytest.fixture
def pool():
    with LocalPool(1) as pool:
        yield pool


def run_units(pool, function, units):
    return pool.run_stage(JobStage("Units", function, units, is_complete=lambda _: False))


def test_thread_limit_applies_to_workers_but_not_parent(pool, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert pool.map(os.getenv, ["OMP_NUM_THREADS"]) == ["1"]
    assert os.environ["OMP_NUM_THREADS"] == "5"


def test_repeated_worker_crash_reports_exit_code(pool):
    with pytest.raises(UserError, match=r"A worker died \(it exited with code 1\)"):
        run_units(pool, os._exit, [1])


def test_unit_exception_propagates_to_parent(pool):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        run_units(pool, Path.read_text, [Path("nowhere")])


def test_unit_is_retried_after_one_sigkill(pool, tmp_path):
    assert run_units(pool, unit_functions.kill_first_attempt, [tmp_path / "unit"]) == {}
    assert (tmp_path / "unit").read_text() == "finished"


def test_repeated_crash_or_timeout_raises_at_the_failing_step(pool):
    assert pool.map(unit_functions.fail_at_step_3, ["exit", "hang"]) == [
        (3, "exited with code 7", 2),
        (3, "gave no answer within 1 s", 1),
    ]


def test_primary_worker_is_reused_until_stopped():
    with LocalPool(2) as pool:
        pids = {*pool.map(unit_functions.get_pid, range(3)), *pool.map(unit_functions.get_pid, [0])}
        assert len(pids - {os.getpid()}) == 1
        pool.stop_workers()
        assert pids.isdisjoint(pool.map(unit_functions.get_pid, [0]))


def test_failed_scenes_are_reported_and_other_units_run(pool, tmp_path):
    paths = [tmp_path / name for name in ("crash", "invalid", "valid")]
    reasons = run_units(pool, unit_functions.open_scene, paths)
    assert list(reasons) == ["crash", "invalid"] and (tmp_path / "valid").exists()
    assert "exited with code 9" in reasons["crash"] and "no floor" in reasons["invalid"]


def test_full_disk_is_not_a_scene_error():
    with (
        pytest.raises(UserError, match="This machine failed") as caught,
        attribute_errors_to_scene("house"),
    ):
        raise UserError("house is damaged") from OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert not isinstance(caught.value, SceneError)


def test_scheduler_keeps_worker_in_its_scene_until_exhausted():
    units = [PendingUnit(print, SimpleNamespace(scene=scene)) for scene in "aaaabbc"]
    scheduler = UnitScheduler([], units)
    assigned = [scheduler.take_unit(worker, is_primary=False) for worker in (0, 1, 1, 0, 1, 1, 0)]
    assert "".join(pending.unit.scene for pending in assigned) == "abbacaa" and not scheduler


def test_each_gpu_has_one_primary_worker(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    with ExecutionConfig(workers=3).create_pool() as pool:
        assert pool.map(os.getenv, ["CUDA_VISIBLE_DEVICES"] * 2) == ["4", "7"]
