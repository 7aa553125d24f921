"""Measure the latency, FLOPs and peak memory of one agent query at batch size 1."""

import contextlib
import statistics
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil

from agents.core.protocol import Agent, Observation

_MAX_TIMED_QUERIES = 9
_TIMING_BUDGET_S = 3.0  # a slow planner is timed once
_SAMPLE_INTERVAL_S = 0.002


def measure_inference_cost(
    agent: Agent, observation: Observation, is_local: bool
) -> dict[str, Any]:
    """Return the cost columns for `observation`. Memory is measurable only if `is_local`."""

    def time_query() -> float:
        agent.reset(0, 0)
        start_s = time.perf_counter()
        agent.act({0: observation})
        return time.perf_counter() - start_s

    peak_bytes, memory = _measure_peak_rss_bytes(time_query), "process"  # also the warm-up
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        devices = range(torch.cuda.device_count())
        peak_bytes, memory = sum(map(torch.cuda.max_memory_allocated, devices)), "gpu"
    durations_s = [time_query()]
    while len(durations_s) < _MAX_TIMED_QUERIES and sum(durations_s) < _TIMING_BUDGET_S:
        durations_s.append(time_query())
    flops = agent.spec.flops
    if torch and flops is None:
        from policies.flops import count_flops

        flops = count_flops(time_query) or None  # 0 if inference runs in another process
    cost = {"latency_ms": statistics.median(durations_s) * 1000, "flops": flops}
    return {**cost, "peak_memory_mb": peak_bytes / 1e6, "memory": memory} if is_local else cost


def _measure_peak_rss_bytes(function: Callable[[], object]) -> int:
    """Return the peak RSS during `function`, including child processes, which run some models."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    peak_bytes, finished = 0, threading.Event()

    def sample_rss() -> None:
        nonlocal peak_bytes
        is_last_sample = False
        while not is_last_sample:
            is_last_sample = finished.wait(_SAMPLE_INTERVAL_S)
            with contextlib.suppress(psutil.Error):
                peak_bytes = max(
                    peak_bytes, sum(process.memory_info().rss for process in processes)
                )

    sampler = threading.Thread(target=sample_rss)
    sampler.start()
    try:
        function()
    finally:
        finished.set()
        sampler.join()
    return peak_bytes
