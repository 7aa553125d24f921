"""python -m harness.diagnostics.backbone: a model's inference and training cost."""

import functools
import gc
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np
import psutil
import torch
from pydantic import Field

from agents.core.protocol import Observation
from agents.navwam import NavwamAgent
from agents.options import NavwamOptions
from harness.cli.command import run_command
from harness.training.supervised import resolve_schedule
from policies.navwam.config import MODELS, NavwamConfig
from policies.navwam.policy import NavwamPolicy, move_to_device
from policies.navwam.training.batches import NavwamBatch, create_empty_geometry
from policies.navwam.training.learner import NavwamLearner
from policies.registry import make_network
from policies.training.loop import TrainStep, make_accelerator
from policies.training.presets import PRESETS, ModelOptions
from scenes.cache import get_cached_arrays
from scenes.common.errors import UserError, require
from scenes.robot.profiles import Robot

_PAPER_HZ, _TARGET_HZ = 5, 10
_IMAGE_SHAPE = (Robot.image_px, Robot.image_px, 3)
_WARM_UP_ROUNDS = 2  # the optimiser's state exists only after a step


@dataclass(frozen=True)
class Flags:
    """Measure the policy's rate, and a training step's time and memory, with random weights."""

    model: Literal["navwam-2b", "navwam-tiny", "navwam-nano"] = "navwam-2b"
    sampler_steps: tuple[Annotated[int, Field(ge=1, le=1000)], ...] = ()
    """One or more counts to time. By default the model's own."""
    acceleration: tuple[Literal["none", "cuda-graphs", "compile"], ...] = ("none",)
    """One or more values of the agent's --acceleration to time."""
    training: bool = True
    """Also measure a training step."""
    micro_batch: Annotated[int, Field(ge=1, le=16_384)] | None = None
    """By default the model's own: 8 for 2B, the paper's batch on each GPU."""
    lora_rank: Annotated[int, Field(ge=1, le=1024)] | None = None
    gradient_checkpointing: bool = True
    rounds: Annotated[int, Field(ge=1, le=1000)] = 20


def report_queries(config: NavwamConfig, flags: Flags) -> Iterator[str]:
    """Yield a line for each way to run a query at batch size 1, with no views decoded.

    The reference runs the training code, which encodes the goal in every query.
    """
    network = move_to_device(make_network(config), None)
    goal_image, view = np.random.default_rng(0).integers(0, 256, (2, *_IMAGE_SHAPE), np.uint8)
    observation = Observation(view[None], goal_image, np.zeros(3), step=1)
    for steps in flags.sampler_steps or (config.sampler_steps,):
        policy = NavwamPolicy(network, steps)
        images = np.array([list(map(policy.preprocess_image, (goal_image, view)))])
        inputs = images, observation.odometry[None], [(0, observation.step)]
        query: Callable[[], Any] = functools.partial(policy.predict, *inputs, with_views=False)
        expected = query().actions[0].numpy()
        yield _time_query(f"Reference, {steps} steps", query, policy.count_flops(), flags.rounds)
        for acceleration in flags.acceleration:
            options = NavwamOptions(sampler_steps=steps, acceleration=acceleration)
            agent = NavwamAgent(options, network)
            agent.reset(0, 0)
            # The first query encodes the goal and captures graphs. It has another view, so a graph
            # that ignored its inputs would not match the reference afterwards.
            started_s = time.perf_counter()
            agent.act({0: replace(observation, views=goal_image[None], step=0)})
            first_query_s = time.perf_counter() - started_s
            query = functools.partial(agent.act, {0: observation})
            difference = np.abs(query()[0].waypoints - expected).max()
            title = f"Policy, {steps} steps, acceleration {acceleration}"
            yield (
                f"{_time_query(title, query, agent.spec.flops or 0, flags.rounds)}\n"
                f"  The first query took {first_query_s:.1f} s. Waypoints of up to "
                f"{np.abs(expected).max():.3f} are within {difference:.4f} of the reference's."
            )
            del agent, query
            gc.collect()  # frees its graphs before the next memory measurement


def _time_query(title: str, query: Callable[[], object], flops: float, rounds: int) -> str:
    seconds, size_bytes = _measure_workload(query, rounds)
    rate = f"{1 / seconds:.1f} Hz ({1000 * seconds:.0f} ms)"
    return f"{title}: {rate}, {flops / 1e9:,.2f} GFLOPs, {_format_memory(size_bytes)}"


def _format_memory(size_bytes: float) -> str:
    unit = "GB of peak GPU memory" if torch.cuda.is_available() else "GB resident"
    return f"{size_bytes / 1e9:.1f} {unit}"


def measure_training(config: NavwamConfig, flags: Flags) -> tuple[float, float, int]:
    """Return the seconds and bytes of an optimizer step on one micro-batch, and its size."""
    schedule = resolve_schedule(PRESETS[config.name].schedule, {}, 1)
    batch_size = flags.micro_batch or schedule.micro_batch or schedule.batch_size
    schedule, batch = (
        replace(schedule, batch_size=batch_size, micro_batch=batch_size),
        _create_random_batch(config, batch_size),
    )
    options = ModelOptions(
        lora_rank=flags.lora_rank, gradient_checkpointing=flags.gradient_checkpointing
    )
    learner = NavwamLearner(make_network(config), options, get_cached_arrays)
    train_step = TrainStep(make_accelerator(schedule.precision), learner, schedule)
    steps = train_step.run_steps(lambda *_: batch, range(_WARM_UP_ROUNDS + flags.rounds))
    return (*_measure_workload(lambda: next(steps), flags.rounds), batch_size)


def _measure_workload(workload: Callable[[], object], rounds: int) -> tuple[float, float]:
    """Return the median seconds of `workload`, and the peak GPU or resident memory in bytes."""
    has_gpu, durations_s = torch.cuda.is_available(), []
    if has_gpu:
        torch.cuda.reset_peak_memory_stats()
    for _ in range(_WARM_UP_ROUNDS + rounds):
        started_s = time.perf_counter()
        workload()
        if has_gpu:
            torch.cuda.synchronize()
        durations_s.append(time.perf_counter() - started_s)
    memory_bytes = (
        torch.cuda.max_memory_allocated() if has_gpu else psutil.Process().memory_info().rss
    )
    return float(np.median(durations_s[_WARM_UP_ROUNDS:])), memory_bytes


def _create_random_batch(config: NavwamConfig, batch_size: int) -> NavwamBatch:
    shape = (batch_size, 4, config.view_px, config.view_px, 3)
    images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    pose, chunk = (
        np.zeros((batch_size, 3), np.float32),
        np.zeros((batch_size, config.horizon, 3), np.float32),
    )
    text, mask, scalar = np.full(batch_size, ""), np.ones(batch_size, bool), pose[:, 0]
    labels = (chunk, chunk, mask, pose, scalar, pose, scalar)
    return NavwamBatch(images, text, pose, *labels, *create_empty_geometry(batch_size))


def main(flags: Flags) -> None:
    config, has_gpu = MODELS[flags.model], torch.cuda.is_available()
    require(
        has_gpu or flags.model != "navwam-2b",
        "navwam-2b needs a CUDA GPU, and torch finds none. Without one, try --model navwam-tiny.",
    )
    require(config.backbone != "nano" or not flags.lora_rank, "Nano takes no --lora-rank. Drop it.")
    device_name = torch.cuda.get_device_name() if has_gpu else "the CPU"
    print(f"{config.name} with random weights on {device_name}")
    try:
        for line in report_queries(config, flags):
            print(line, flush=True)
        if flags.model == "navwam-2b":
            print(f"The paper has {_PAPER_HZ} Hz and 4.8 GB. Our target is {_TARGET_HZ} Hz.")
        if flags.training:
            seconds, size_bytes, batch_size = measure_training(config, flags)
            memory = _format_memory(size_bytes)
            print(f"Training step on {batch_size} examples: {seconds:.2f} s, {memory}")
    except torch.cuda.OutOfMemoryError as error:
        raise UserError("Out of GPU memory. Lower --micro-batch, or add --lora-rank.") from error


if __name__ == "__main__":
    run_command(Flags, main)
