"""The job runner: claim an output directory, run the pending units, and finalize the output."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from harness.jobs.execution_config import ExecutionConfig
from harness.jobs.output_directory import claim_output_directory, create_metadata_lock
from harness.jobs.pool import JobStage, WorkerPool
from harness.jobs.sharding import Shard, get_scene_name
from scenes.common.errors import UserError


class Job[Result](ABC):
    """A resumable workflow. Its methods run in the parent process of every shard."""

    assign_gpus = True

    def create_pool(self, execution_config: ExecutionConfig) -> WorkerPool:
        return execution_config.create_pool(self.assign_gpus)

    @abstractmethod
    def prepare_record(self, pool: WorkerPool) -> tuple[Path, dict[str, Any]]:
        """Return the path and content of the record whose `settings` identify the job."""

    @abstractmethod
    def iterate_stages(self, pool: WorkerPool, failed_scenes: dict[str, str]) -> Iterator[JobStage]:
        """Yield the stages. The runner updates `failed_scenes` after running each."""

    @abstractmethod
    def finalize_output(self, pool: WorkerPool, failed_scenes: dict[str, str]) -> Result:
        """Called under the metadata lock, once every unit is complete or in a failed scene."""

    def handle_error(self, error: UserError) -> None:  # noqa: B027
        """Clean up before `error` ends the job."""


def run_job[Result](job: Job[Result], execution_config: ExecutionConfig) -> Result | None:
    """Start or resume `job`. Return its result, or None if other shards have pending units."""
    shard, stages = execution_config.shard, []
    failed_scenes: dict[str, str] = {}
    with job.create_pool(execution_config) as pool:
        record_path, record = job.prepare_record(pool)
        directory = record_path.parent
        with claim_output_directory(record_path, record, shard):
            try:
                for stage in job.iterate_stages(pool, failed_scenes):
                    stages.append(stage)
                    if stage.is_barrier:
                        lock_prefix = directory / f".stage{len(stages)}"
                        failed_scenes |= _run_barrier_stage(pool, stage, shard, lock_prefix)
                    else:
                        units = shard.select_units(stage.units)
                        failed_scenes |= pool.run_stage(replace(stage, units=units))
                with create_metadata_lock(directory):
                    failed_scenes = shard.merge_failed_scenes(directory, failed_scenes)
                    pending = (unit for stage in stages for unit in stage.list_pending_units())
                    if all(get_scene_name(unit) in failed_scenes for unit in pending):
                        return job.finalize_output(pool, failed_scenes)
            except UserError as error:
                job.handle_error(error)
                raise
    print(f"This shard is done. The last one to end will complete {directory}")
    return None


def _run_barrier_stage(
    pool: WorkerPool, stage: JobStage, shard: Shard, lock_prefix: Path
) -> dict[str, str]:
    """Complete `stage` together with the running shards, and return the failed scenes.

    Each shard's units have a lock. A process runs its own units, then any unlocked ones, and then
    waits for the rest. So it never waits for a shard that has died or has not been scheduled.
    """
    failed_scenes: dict[str, str] = {}
    queue = [(replace(shard, index=(shard.index + n) % shard.count), 0) for n in range(shard.count)]
    for owner, timeout_s in queue:
        part = replace(stage, units=owner.select_units(stage.units))
        try:
            if part.list_pending_units():
                with FileLock(f"{lock_prefix}{owner.suffix}", timeout=timeout_s):
                    failed_scenes |= pool.run_stage(part) if part.list_pending_units() else {}
        except Timeout:
            queue.append((owner, -1))  # revisit it last, with no timeout
    return failed_scenes
