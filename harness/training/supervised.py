"""Supervised training: open the datasets, build their frame stores, and run or resume the loop."""

import functools
import pkgutil
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from harness.jobs.pool import get_default_worker_count
from harness.jobs.progress import show_progress
from harness.training.config import TrainingConfig
from harness.training.session import TrainingResult, TrainingSession
from policies.datasets.dataset import Dataset, describe_unreadable
from policies.datasets.formats import open_dataset
from policies.datasets.frame_store import STORE_VERSION, FrameStore, build_frame_store
from policies.navwam.checkpoint import read_config
from policies.navwam.config import MODELS
from policies.navwam.training.initialization import get_preset_name
from policies.nwm.config import NWM_MINI_NAME
from policies.training import provenance
from policies.training.distributed import count_processes, is_main_process, run_distributed
from policies.training.learner import Learner
from policies.training.loop import make_accelerator
from policies.training.presets import (
    DEFAULT_MODEL,
    MINI_FAMILY,
    PHASES,
    PRESETS,
    ModelOptions,
    Preset,
    Schedule,
)
from policies.training.sources import Source, sample_mixed_batch
from policies.training.wandb_tracker import require_wandb
from policies.weights import find_checkpoint
from scenes.cache import get_cached_arrays, get_cached_directory, hash_file, hash_values
from scenes.common.errors import require

_GPU_LOADER_WORKERS = 2  # on the CPU, the optimiser step already uses every core


def train_model(config: TrainingConfig) -> TrainingResult:
    options, processes = config.model_options, count_processes(config.processes)
    preset = PRESETS[resolve_model_name(options)]
    require(
        options.recording_robot is None or preset.family == MINI_FAMILY,
        "--robot applies only to online training and to fine-tuning navwam-mini or direct-mini. "
        "Add --online, or drop it.",
    )
    if config.wandb_project:
        require_wandb()
    datasets = [open_dataset(source) for source, _ in config.data]
    if options.phase is not None:
        config = replace(config, model_options=_apply_phase(options, datasets))
    defaults = preset.schedule
    if options.init and preset.fine_tuning_rate:
        defaults = replace(defaults, learning_rate=preset.fine_tuning_rate)
    schedule = resolve_schedule(defaults, config.schedule, processes)
    function = functools.partial(_run_training, config, preset, schedule, datasets)
    return run_distributed(function, processes)


def resolve_model_name(options: ModelOptions) -> str:
    name = options.model or DEFAULT_MODEL
    if options.model is None and options.init is not None:
        name = get_preset_name(read_config(find_checkpoint(options.init)))
    require(name != NWM_MINI_NAME, f"{name} is trained on rollouts. Add --online, and drop --data.")
    require(
        name in PRESETS or name not in MODELS,
        f"{name} learns in two stages: python -m harness.train --model scout-senses, then "
        "python -m harness.practise --senses with that directory.",
    )
    require(name in PRESETS, f"Unknown model '{name}'. Use one of: {', '.join(PRESETS)}.")
    return name


def resolve_schedule(defaults: Schedule, overrides: dict[str, Any], processes: int) -> Schedule:
    """Return `defaults` with `overrides`, and a micro-batch that suits `processes`."""
    if not torch.cuda.is_available():
        defaults = replace(defaults, precision="fp32")
    schedule = replace(defaults, **overrides)
    process_batch, remainder = divmod(schedule.batch_size, processes)
    require(
        not remainder,
        f"{processes} processes cannot share a batch of {schedule.batch_size} evenly. "
        "Change --processes or --batch-size.",
    )
    divisors = [size for size in range(1, process_batch + 1) if process_batch % size == 0]
    max_size = defaults.micro_batch or process_batch
    size = overrides.get("micro_batch") or max(n for n in divisors if n <= max_size)
    require(
        size in divisors,
        f"--micro-batch is {size}, and each process takes {process_batch} examples a step. "
        f"Use one of: {', '.join(map(str, divisors))}.",
    )
    return replace(schedule, micro_batch=size)


def _apply_phase(options: ModelOptions, datasets: Sequence[Dataset]) -> ModelOptions:
    assert options.phase is not None
    phase = PHASES[options.phase]
    title = f"Phase {options.phase} is {phase.purpose}"
    require(
        options.init or not phase.requires_checkpoint,
        f"{title}. Give --init the directory of phase {options.phase - 1}.",
    )
    require(len(datasets) <= phase.max_datasets, f"{title}. Give --data one dataset.")
    for dataset in datasets:
        require(
            dataset.manifest or not phase.requires_simulation,
            f"{title}, and {dataset.directory} is a recording. Make its data with: "
            f"python -m harness.generate --horizon {phase.horizon}",
        )
    return replace(options, horizon=options.horizon or phase.horizon)


def _run_training(
    config: TrainingConfig, preset: Preset, schedule: Schedule, datasets: Sequence[Dataset]
) -> TrainingResult:
    """Train in one process of the group, and return the result."""
    accelerator, options = make_accelerator(schedule.precision), config.model_options
    torch.manual_seed(schedule.seed)
    make_learner = pkgutil.resolve_name(f"{preset.family}:make_learner")
    learner: Learner = make_learner(options, datasets, get_cached_arrays)
    sources, held_out = [], {}
    for dataset, (_, weight) in zip(datasets, config.data):
        training, held_out_store = _open_frame_stores(dataset, learner.view_px)
        sources.append(Source(dataset, training, weight))
        if len(held_out_store):
            name = dataset.name + f" ({len(sources)})" * (dataset.name in held_out)
            held_out[name] = Source(dataset, held_out_store)

    settings = {
        **learner.prepare(sources),
        "schedule": asdict(schedule),
        "data": [(source.dataset.fingerprint, source.weight) for source in sources],
        "init": options.init and hash_file(find_checkpoint(options.init)),
    }
    stage = {**asdict(schedule), "phase": options.phase}
    training_record = provenance.add_training_stage(learner.earlier, stage, sources)
    default_name = f"{resolve_model_name(options)}-{hash_values(settings)[:8]}"
    directory = config.output_directory or Path("runs", default_name)
    workers = config.loader_workers
    if workers is None:
        workers = _GPU_LOADER_WORKERS if torch.cuda.is_available() else 0
    workers = workers if learner.sampler else 0  # `draw` would pickle the whole learner
    sampler = learner.sampler or learner.draw
    sample_batch = functools.partial(sample_mixed_batch, sources, sampler, learner.together)
    monitoring = config.wandb_project, held_out, preset.held_out
    session = TrainingSession(accelerator, learner, schedule, directory, *monitoring, workers)
    save_steps = config.save_steps or preset.save_steps
    return session.run(settings, training_record, lambda _: sample_batch, save_steps)


def _open_frame_stores(dataset: Dataset, view_px: int) -> tuple[FrameStore, FrameStore]:
    """Return the training and held-out frame stores of `dataset`."""

    def build_store(directory: Path) -> None:
        with show_progress(f"Packing {dataset.name}", len(dataset)) as advance:
            build_frame_store(dataset, directory, view_px, get_default_worker_count(), advance)

    cache_key = (dataset.fingerprint, view_px, STORE_VERSION)
    directory = get_cached_directory("frames", cache_key, build_store)
    training = FrameStore(directory)
    if unreadable := training.metadata["unreadable"]:
        report = f"In {dataset.directory}, {describe_unreadable(unreadable, len(dataset))}"
        require(len(training), f"{report}\nThere is nothing left to train on.")
        if is_main_process():
            print(f"{report}\nTraining continues without them.", file=sys.stderr)
    return training, FrameStore(directory, held_out=True)
