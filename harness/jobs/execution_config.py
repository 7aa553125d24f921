"""Where a job's units run. These options do not affect its results."""

from dataclasses import dataclass

from harness.jobs.pool import LocalPool, WorkerPool
from harness.jobs.sharding import UNSHARDED, Shard
from scenes.common.errors import UserError
from scenes.simulators.devices import list_visible_gpus


@dataclass(frozen=True)
class ExecutionConfig:
    workers: int | None = None
    ray_address: str | None = None
    shard: Shard = UNSHARDED

    def create_pool(self, assign_gpus: bool = True) -> WorkerPool:
        if not self.ray_address:
            return LocalPool(self.workers, list_visible_gpus() if assign_gpus else ())
        try:
            from harness.jobs.ray_pool import RayPool
        except ImportError as error:
            raise UserError(f"--ray needs Ray ({error}). Run: pip install '.[ray]'") from error
        return RayPool(self.ray_address, self.workers)
