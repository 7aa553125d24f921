"""Resuming, sharding and barriers, with a job whose units write one empty file each."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from filelock import FileLock, Timeout

from harness.jobs.errors import SceneError
from harness.jobs.execution_config import ExecutionConfig
from harness.jobs.output_directory import claim_output_directory
from harness.jobs.pool import JobStage
from harness.jobs.runner import Job, run_job
from harness.jobs.sharding import UNSHARDED, Shard
from scenes.common.errors import UserError

pytestmark = pytest.mark.usefixtures("in_process_pool")
RECORD = {"format_version": 1, "settings": {"seed": 0}}
TIMEOUT_S = 60


class FileJob(Job):
    """One stage per entry of `stages`, with one unit and one scene per letter."""

    def __init__(self, directory, stages, is_barrier=False, before_unit=lambda name: None):
        self.directory, self.stages, self.is_barrier = directory, stages, is_barrier
        self.before_unit, self.written = before_unit, ""

    def prepare_record(self, pool):
        return self.directory / "job.json", RECORD

    def iterate_stages(self, pool, failed_scenes):
        for names in self.stages:
            paths = [self.directory / name for name in names]
            units = [SimpleNamespace(scene=SimpleNamespace(name=p.name), path=p) for p in paths]
            yield JobStage("Files", self.write_file, units, is_barrier=self.is_barrier)

    def write_file(self, unit):
        self.before_unit(unit.scene.name)
        unit.path.touch()
        self.written += unit.scene.name

    def finalize_output(self, pool, failed_scenes):
        return failed_scenes


def run_shard(job, shard):
    return run_job(job, ExecutionConfig(shard=Shard.parse(shard)))


def test_resuming_runs_only_missing_units(tmp_path, capsys):
    run_shard(FileJob(tmp_path, ["abc"]), None)
    (tmp_path / "b").unlink()
    for expected in ("b", ""):
        job = FileJob(tmp_path, ["abc"])
        assert run_shard(job, None) == {} and job.written == expected
        assert ("all 3 were already done" in capsys.readouterr().err) == (not expected)


def test_last_shard_finalizes_with_all_failed_scenes(tmp_path):
    def reject_scene_a(name):
        if name == "a":
            raise SceneError(name, "no floor")

    first, last = (FileJob(tmp_path, ["abcd"], before_unit=reject_scene_a) for _ in range(2))
    assert run_shard(first, "0/2") is None
    assert run_shard(last, "1/2") == {"a": "no floor"}
    assert (first.written, last.written) == ("b", "cd")


def test_barrier_takes_over_units_of_shards_that_are_not_running(tmp_path):
    job = FileJob(tmp_path, ["abc", "def"], is_barrier=True)
    assert run_shard(job, "1/3") == {} and job.written == "bcaefd"


@pytest.mark.parametrize(("other_shard_fails", "expected"), [(False, "a"), (True, "ab")])
def test_barrier_waits_for_a_running_shard(tmp_path, monkeypatch, other_shard_fails, expected):
    """Shard 1 stays in unit b until shard 0 has found its lock taken."""
    has_started, is_waiting, original_acquire = (
        threading.Event(),
        threading.Event(),
        FileLock.acquire,
    )

    def acquire_lock(lock, *arguments, **options):
        try:
            return original_acquire(lock, *arguments, **options)
        except Timeout:
            is_waiting.set()
            raise

    def block_unit(name):
        has_started.set()
        assert is_waiting.wait(TIMEOUT_S)
        if other_shard_fails:
            raise UserError("the node failed")

    def check_first_stage(name):
        assert name in "ab" or (tmp_path / "b").exists()

    monkeypatch.setattr(FileLock, "acquire", acquire_lock)
    slow = FileJob(tmp_path, ["ab"], True, block_unit)
    fast = FileJob(tmp_path, ["ab", "cd"], True, check_first_stage)
    with ThreadPoolExecutor() as executor:
        future = executor.submit(run_shard, slow, "1/2")
        assert has_started.wait(TIMEOUT_S)
        assert run_shard(fast, "0/2") == {}
    assert isinstance(future.exception(), UserError) == other_shard_fails
    assert fast.written == f"{expected}cd"


@pytest.mark.parametrize("count", [1, 3, 7, 20])
def test_shards_partition_units_and_keep_scenes_together(count):
    units = [SimpleNamespace(scene=SimpleNamespace(name=n % 6), index=n) for n in range(12)]
    for start in (0, 1):
        parts = [Shard.parse(f"{start + i} / {count}").select_units(units) for i in range(count)]
        assert sorted(unit.index for part in parts for unit in part) == list(range(12))
        assert max(len({unit.scene.name for unit in part}) for part in parts) <= -(-6 // count) + 1


@pytest.mark.parametrize("text", ["3", "4/3", "-1/3", "1/0", "a/b", "1.5/3", "", "1/9999999"])
def test_invalid_shard_is_rejected(text):
    with pytest.raises(UserError, match="I/N"):
        Shard.parse(text)


def test_only_disjoint_shards_can_claim_a_directory_concurrently(tmp_path):
    def claim_shard(shard, record=RECORD):
        return claim_output_directory(tmp_path / "job.json", record, shard)

    with claim_shard(Shard(0, 2)), claim_shard(Shard(1, 2)):
        for other in (Shard(1, 2), Shard(0, 3), Shard(5, 12), UNSHARDED):
            with pytest.raises(UserError, match="Another process"), claim_shard(other):
                pass
    with pytest.raises(UserError, match="other settings"):
        claim_shard(Shard(0, 2), {**RECORD, "settings": {"seed": 1}}).__enter__()
