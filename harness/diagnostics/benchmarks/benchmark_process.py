"""Time a workload in a subprocess, which may run another interpreter."""

import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness.jobs.worker_handle import SINGLE_THREAD_ENVIRONMENT
from scenes.common.rpc_client import Interpreter, WorkerError, WorkerProcess
from scenes.simulators.habitat_client import LOAD_TIMEOUT_S, QUIET_ENVIRONMENT

# One thread each is the fastest for Mesa too, once every core has a process.
_THREAD_VARIABLES = {**SINGLE_THREAD_ENVIRONMENT, "LP_NUM_THREADS": "0"}
_SERVICE = "harness.diagnostics.benchmarks.baseline.timing:TimingService"


@dataclass(frozen=True)
class ProcessConfig:
    workload: str  # module:function
    setup: Mapping[str, Any]
    working_directory: Path
    interpreter: Interpreter = field(default_factory=Interpreter)
    environment: Mapping[str, str] = field(default_factory=dict)


class BenchmarkProcess:
    def __init__(self, config: ProcessConfig) -> None:
        interpreter = replace(
            config.interpreter,
            environment={**_THREAD_VARIABLES, **QUIET_ENVIRONMENT, **config.environment},
            working_directory=config.working_directory,
            captures_output=True,
        )
        settings = {"workload": config.workload, "setup": config.setup}
        started_s = time.perf_counter()
        self._worker = WorkerProcess(
            config.workload, interpreter, _SERVICE, settings, LOAD_TIMEOUT_S
        )
        self.ready_s = time.perf_counter() - started_s

    def measure_rate(self, amount: int) -> float:
        """Return the frames, steps or paths per second at which `amount` of work is done."""
        return self._worker.call("measure_rate", amount)

    def close(self) -> None:
        with contextlib.suppress(WorkerError):
            self._worker.call("close", timeout_s=LOAD_TIMEOUT_S)
        self._worker.close()
