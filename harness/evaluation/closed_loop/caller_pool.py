"""The worker pool of `harness.evaluate`, which runs live agents in the caller's process."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import ModuleType

from agents.live import LiveAgentConfig
from agents.registry import AgentConfig
from harness.evaluation.closed_loop.work_units import EvaluationUnit
from harness.jobs.execution_config import ExecutionConfig
from harness.jobs.in_process_pool import InProcessPool
from harness.jobs.pool import JobStage, WorkerPool
from harness.jobs.scheduler import UnitScheduler
from harness.jobs.worker_handle import PendingUnit
from harness.rollout.guarded_agent import close_cached_agents
from harness.task.simulator_cache import get_simulator_cache
from scenes.common.errors import require


def create_in_process_pool() -> InProcessPool:
    return InProcessPool(_close_caches)


def _close_caches() -> None:
    close_cached_agents()
    get_simulator_cache().close()


class CallerPool(WorkerPool):
    """Runs the units of live agents in this process, and all others in `workers`."""

    def __init__(self, workers: WorkerPool) -> None:
        self._workers, self._local = workers, create_in_process_pool()

    def __exit__(self, *details: object) -> None:
        with self._workers:
            self._local.stop_workers()

    def execute_units(self, scheduler: UnitScheduler) -> Iterator[PendingUnit]:
        return self._workers.execute_units(scheduler)

    def stop_workers(self) -> None:
        self._local.stop_workers()
        self._workers.stop_workers()

    def run_stage(self, stage: JobStage) -> dict[str, str]:
        live = [unit for unit in stage.units if _is_live(unit)]
        named = [unit for unit in stage.units if not _is_live(unit)]
        failed_scenes = self._local.run_stage(replace(stage, units=live))
        with _hide_main_script():
            return failed_scenes | self._workers.run_stage(replace(stage, units=named))

    def map[Unit, Result](
        self, function: Callable[[Unit], Result], units: Sequence[Unit]
    ) -> list[Result]:
        local = iter(self._local.map(function, [unit for unit in units if _is_live(unit)]))
        with _hide_main_script():
            remote = iter(
                self._workers.map(function, [unit for unit in units if not _is_live(unit)])
            )
        return [next(local if _is_live(unit) else remote) for unit in units]


@dataclass(frozen=True)
class CallerExecutionConfig(ExecutionConfig):
    """The execution of `agents` from a user's program, which may have no main guard."""

    agents: Sequence[AgentConfig] = ()

    def __post_init__(self) -> None:
        for agent in filter(_is_live, self.agents):
            require(
                not self.ray_address and self.shard.count == 1,
                f"{agent.name} is a live object, which runs only in this process. Drop ray and "
                "shard, or give the agent as a name, such as package.module:Class.",
            )

    def create_pool(self, assign_gpus: bool = True) -> WorkerPool:
        workers = super().create_pool(assign_gpus)  # starts no process yet
        return create_in_process_pool() if all(map(_is_live, self.agents)) else CallerPool(workers)


def _is_live(unit: object) -> bool:
    agent = unit.conditions[0].agent_config if isinstance(unit, EvaluationUnit) else unit
    return isinstance(agent, LiveAgentConfig)


@contextlib.contextmanager
def _hide_main_script() -> Iterator[None]:
    """Hide the location of `__main__`, or each spawned worker would run the user's script."""
    main, substitute = sys.modules["__main__"], ModuleType("__main__")
    vars(substitute).update(vars(main), __spec__=None, __file__=None)
    sys.modules["__main__"] = substitute
    try:
        yield
    finally:
        sys.modules["__main__"] = main
