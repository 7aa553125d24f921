"""Run the selected benchmarks, and format their results."""

import contextlib
import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from agents.core.onnx_agent import is_bundle
from agents.names import format_agent_label
from harness.diagnostics.benchmarks.benchmark_process import BenchmarkProcess, ProcessConfig
from harness.diagnostics.benchmarks.commands import COMMANDS, time_commands
from harness.diagnostics.benchmarks.comparison import (
    COMPARISONS,
    BaselineInterpreter,
    SceneBenchmark,
)
from harness.diagnostics.benchmarks.device_render import measure_device_rates, measure_psnr_db
from policies.weights import DEFAULTS, find_checkpoint, select_checkpoint
from scenes.catalog import list_scenes
from scenes.common.errors import require
from scenes.files.placement import PlacementOverrides
from scenes.simulators.factory import describe_backend

_SCENE_WORKLOADS = (*COMPARISONS, "startup")
_WORKLOADS = (*_SCENE_WORKLOADS, "query", *COMMANDS)
_QUERY_WORKLOAD = "harness.diagnostics.benchmarks.query_workload:prepare_query"
_QUERY_ROUND_S, _MAX_QUERY_COUNT = 1.5, 200


@dataclass(frozen=True)
class BenchmarkOptions:
    """Time this package, beside habitat-sim and habitat-lab where they do the same work."""

    work: tuple[str, ...] = _WORKLOADS
    """The workloads to time."""
    scenes: str = "houses"
    """houses (one generated house), hm3d, a scene file or a directory of them."""
    split: str = "val"
    hm3d_root: Path | None = None
    up: str | None = None
    scale: float | None = None
    robot: str = "habitat"
    sim: Literal["embedded", "embedded-gpu", "habitat"] = "embedded"
    """The simulator on this package's side."""
    habitat_python: str | None = None
    """The interpreter or environment of habitat-sim and habitat-lab, as for the other commands."""
    agent: tuple[str, ...] = tuple(DEFAULTS)
    """The agents whose queries are timed."""
    checkpoint: str | None = None
    """For navwam, or for the first of --agent without navwam. By default the shipped weights."""
    frames: Annotated[int, Field(ge=1, le=5000)] = COMPARISONS["render"].amounts[1]
    """The number of frames in a large round of render; for embedded-gpu, in a large batch."""
    rounds: Annotated[int, Field(ge=1, le=1000)] = 3
    workers: Annotated[int, Field(ge=1, le=1024)] | None = None
    """For async_step, vector and generate, on both sides. By default one per core. For render
    with embedded-gpu, the largest number of habitat-sim processes to try."""


def run_benchmarks(options: BenchmarkOptions) -> None:
    workloads = [name.lower().replace("-", "_") for name in options.work]
    for name in workloads or [""]:
        require(name in _WORKLOADS, f"Unknown --work '{name}'. Use any of: {' '.join(_WORKLOADS)}.")
    with tempfile.TemporaryDirectory(prefix="navwam-bench-") as directory:
        for line in _generate_results(options, workloads, Path(directory)):
            print(line, flush=True)


def _generate_results(
    options: BenchmarkOptions, workloads: Sequence[str], directory: Path
) -> Iterator[str]:
    yield "Medians, with the range over rounds in brackets."
    if set(workloads) & set(_SCENE_WORKLOADS):
        yield f"Ours: {options.sim} on {describe_backend(options.sim)['renderer']}"
        if baseline := BaselineInterpreter.find():
            yield "Baseline: habitat-sim {habitat-sim} on {renderer}".format_map(
                describe_backend("habitat")
            )
        if not baseline or "habitat-lab" not in baseline.libraries:
            yield "habitat-lab was not found. Give --habitat-python to time it too."
        overrides = PlacementOverrides(options.up, options.scale)
        for scene in list_scenes(options.scenes, options.split, 1, options.hm3d_root, overrides):
            with tempfile.TemporaryDirectory(dir=directory) as scene_directory:
                yield scene.name
                benchmark = SceneBenchmark(
                    scene, options.robot, options.sim, baseline, Path(scene_directory)
                )
                yield from _benchmark_scene(benchmark, options, workloads)
    if "query" in workloads:
        yield "One query on one core"
        for agent in options.agent:
            yield from _benchmark_queries(agent, options, directory)
    if set(workloads) & set(COMMANDS):
        yield "Commands, once each, at one size and at ten times it"
        for scale in (1, 10):
            for cost in time_commands(workloads, scale, directory):
                name, size, duration_s, peak_bytes = cost
                yield f"  {name}, {size}: {duration_s:.1f} s, {peak_bytes / 1e9:.2f} GB"


def _benchmark_scene(
    benchmark: SceneBenchmark, options: BenchmarkOptions, workloads: Sequence[str]
) -> Iterator[str]:
    saved_s = 0.0  # on each frame
    for name in filter(workloads.__contains__, COMPARISONS):
        comparison = COMPARISONS[name]
        amounts = (
            (-(-options.frames // 10), options.frames) if name == "render" else comparison.amounts
        )
        if name == "render" and options.sim == "embedded-gpu":
            yield from _benchmark_device_render(benchmark, options, amounts)
            continue
        for amount, rates, baseline_rates in benchmark.measure_rates(
            name, amounts, options.rounds, options.workers
        ):
            size = f"{amount:,} {'trajectories' if name == 'generate' else comparison.unit}"
            line = f"  {name}, {size}: {np.median(rates):,.0f} {comparison.unit}/s"
            if baseline_rates:
                ratio = _format_ratio(rates, baseline_rates)
                line += f"; {comparison.baseline} {np.median(baseline_rates):,.0f}: {ratio}"
                if name == "render":
                    saved_s = float(1 / np.median(baseline_rates) - 1 / np.median(rates))
            yield line
    if "startup" in workloads:
        durations_s = benchmark.measure_startup(options.rounds)
        startup_s = np.median(durations_s["ours"])
        yield f"  first frame: {startup_s:.2f} s"
        for key, label in (("stock", "as installed"), ("tuned", "without its light maps")):
            if key in durations_s:
                ratio = _format_ratio(durations_s[key], durations_s["ours"])
                yield f"    habitat-lab {label}: {np.median(durations_s[key]):.1f} s: {ratio}"
        preparation_s = max(np.median(durations_s["unprepared"]) - startup_s, 0)
        break_even = (
            f", repaid in {math.ceil(preparation_s / saved_s):,} frames" if saved_s > 0 else ""
        )
        yield f"  preparing the scene, once: {preparation_s:.1f} s{break_even}"


def _benchmark_device_render(
    benchmark: SceneBenchmark, options: BenchmarkOptions, batch_sizes: Sequence[int]
) -> Iterator[str]:
    for batch_size in batch_sizes:
        configs = benchmark.create_device_render_configs(batch_size)
        rates, baseline_rates, count = measure_device_rates(
            configs, options.rounds, options.workers
        )
        line = f"  render, batches of {batch_size:,} left on the device: "
        line += f"{np.median(rates):,.0f} frames/s"
        if baseline_rates:
            line += f"; habitat-sim at its best process count, {count}: "
            line += f"{np.median(baseline_rates):,.0f}: {_format_ratio(rates, baseline_rates)}"
        yield line
    reference = "habitat" if len(configs) > 1 else "embedded"
    psnr_db = measure_psnr_db(configs[0].setup, reference)
    yield (
        f"  PSNR against --sim {reference}, {len(psnr_db)} frames: median "
        f"{np.median(psnr_db):.1f} dB, minimum {psnr_db.min():.1f} dB"
    )


def _benchmark_queries(agent: str, options: BenchmarkOptions, directory: Path) -> Iterator[str]:
    checkpoint_agent = "navwam" if "navwam" in options.agent else options.agent[0]
    checkpoint = options.checkpoint if agent == checkpoint_agent else None
    label = format_agent_label(agent, checkpoint or DEFAULTS.get(agent, agent))
    if checkpoint and Path(checkpoint).exists():
        checkpoint = str(Path(checkpoint).absolute())
    uses_sampler = agent in ("navwam", "scout") and not is_bundle(checkpoint or directory)
    if uses_sampler:
        from policies.navwam.checkpoint import read_config  # imports torch

        # Mini's context comes from its memory, so it has no setting that equals the paper's.
        path = find_checkpoint(select_checkpoint(agent, checkpoint))
        uses_sampler = read_config(path).backbone != "mini"
    with contextlib.ExitStack() as stack:
        processes = []
        for is_full in (False, True)[: 1 + uses_sampler]:
            setup = {
                "agent": agent,
                "checkpoint": checkpoint,
                "full_canvas": is_full,
                "one_core": True,
            }
            config = ProcessConfig(_QUERY_WORKLOAD, setup, directory)
            processes.append(stack.enter_context(contextlib.closing(BenchmarkProcess(config))))
        for process in processes:
            process.measure_rate(2)  # a first query sets things up
        count = min(math.ceil(_QUERY_ROUND_S * processes[0].measure_rate(2)), _MAX_QUERY_COUNT)
        rates = np.transpose(
            [[process.measure_rate(count) for process in processes] for _ in range(options.rounds)]
        )
    times_ms = 1000 / np.median(rates, 1)
    yield f"  {label}: {times_ms[0]:.1f} ms"
    if len(rates) > 1:
        description = "five steps over the whole canvas, views decoded"
        yield f"    {description}: {times_ms[1]:.1f} ms: {_format_ratio(*rates)}"


def _format_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    ratios = np.divide(numerators, denominators)
    low, median, high = (f"{r:.{1 + (r < 2)}f}" for r in np.percentile(ratios, [0, 50, 100]))
    return f"{median}x ({low} to {high})"
