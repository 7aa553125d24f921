"""Compare the GPU renderer, in one process, with habitat-sim at its best process count."""

import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

import scenes
from harness.diagnostics.benchmarks.benchmark_process import BenchmarkProcess, ProcessConfig
from harness.jobs.pool import get_default_worker_count

_ROUND_S = 1.0
_PSNR_FRAME_COUNT = 32


class DeviceRates(NamedTuple):
    harness_rates: list[float]
    baseline_rates: list[float]  # empty if there is no baseline
    baseline_process_count: int


class ProcessGroup(NamedTuple):
    """Processes that render concurrently, `frame_count` frames each in a round."""

    processes: Sequence[BenchmarkProcess]
    frame_count: int

    def measure_rate(self) -> float:
        """Return the frames per second of all processes together."""
        with ThreadPoolExecutor(len(self.processes)) as executor:
            started_s = time.perf_counter()
            list(executor.map(lambda p: p.measure_rate(self.frame_count), self.processes))
            return len(self.processes) * self.frame_count / (time.perf_counter() - started_s)


def _calibrate_group(processes: Sequence[BenchmarkProcess], batch_size: int) -> ProcessGroup:
    """Return a group whose round is whole batches, and lasts at least about _ROUND_S."""
    group = ProcessGroup(processes, batch_size)
    group.measure_rate()  # loads kernels, and fills caches
    batch_count = math.ceil(_ROUND_S * group.measure_rate() / len(processes) / batch_size)
    return ProcessGroup(processes, batch_count * batch_size)


def _find_best_group(
    config: ProcessConfig, max_count: int, stack: contextlib.ExitStack
) -> ProcessGroup:
    """Return the fastest group. Its size doubles, up to `max_count`, while the rate increases."""
    processes: list[BenchmarkProcess] = []
    best_group, best_rate = ProcessGroup([], 0), 0.0
    while len(processes) < max_count:
        for _ in range(min(len(processes) or 1, max_count - len(processes))):
            processes.append(stack.enter_context(contextlib.closing(BenchmarkProcess(config))))
        group = _calibrate_group(tuple(processes), config.setup["batch_size"])
        if (rate := group.measure_rate()) <= best_rate:
            break
        best_group, best_rate = group, rate
    return best_group


def measure_device_rates(
    configs: Sequence[ProcessConfig], rounds: int, max_process_count: int | None
) -> DeviceRates:
    """Return the rates of `configs`, ours and then any baseline's, in alternating rounds."""
    harness, *baselines = configs
    max_count = max_process_count or get_default_worker_count()
    with contextlib.ExitStack() as stack:
        process = stack.enter_context(contextlib.closing(BenchmarkProcess(harness)))
        groups = [_calibrate_group([process], harness.setup["batch_size"])]
        groups += [_find_best_group(config, max_count, stack) for config in baselines]
        rates: tuple[list[float], list[float]] = [], []
        for _ in range(rounds):
            for group, side_rates in zip(groups, rates):
                side_rates.append(group.measure_rate())
    return DeviceRates(*rates, len(groups[-1].processes))


def measure_psnr_db(setup: Mapping[str, Any], reference_backend: str) -> np.ndarray:
    """Return the PSNR of each of the first frames of `setup` against `reference_backend`."""
    poses, views = np.load(setup["poses"])[:_PSNR_FRAME_COUNT], []
    for backend in (setup["sim"], reference_backend):
        with scenes.open_simulator(setup["scene"], backend, setup["robot"]) as simulator:
            views.append(simulator.render(poses).astype(np.float32))
    mean_squared_errors = np.square(views[0] - views[1]).mean((1, 2, 3))
    return 10 * np.log10(255**2 / np.maximum(mean_squared_errors, 1e-9))
