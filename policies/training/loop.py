"""The training loop, on one process or several. Processes divide each step's micro-batches."""

import contextlib
import json
import pickle
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from safetensors import SafetensorError, safe_open
from torch import Tensor

from policies.training.learner import Learner
from policies.training.loader import BatchSampler, MicroBatch, MicroBatchDataset
from policies.training.monitor import TrainingMonitor
from policies.training.presets import Schedule
from policies.weights import MODEL_FILE
from scenes.common.atomic_io import write_atomically
from scenes.common.errors import UserError, require

_STATE_FILE = "resume.pt"
_LOG_STEPS = 100


def make_accelerator(precision: str) -> Accelerator:
    return Accelerator(
        cpu=not torch.cuda.is_available(),
        mixed_precision="bf16" if precision == "bf16" else "no",
        kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=True)],
    )


def read_saved_step(directory: Path) -> int:
    """Return the step of the checkpoint in `directory`, or 0 if it has none."""
    path = directory / MODEL_FILE
    if not path.exists():
        return 0
    try:
        with safe_open(path, "pt") as file:
            (metadata,) = file.metadata().values()  # its key is the model family's
        return int(json.loads(metadata)["training"]["steps_done"])
    except (SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{path} is damaged, or this job did not write it ({error}). Move it away and run the "
            f"command again, which restores it from {_STATE_FILE} or else starts again."
        ) from error


class TrainStep:
    """Runs optimiser steps, with gradient accumulation over micro-batches."""

    def __init__(self, accelerator: Accelerator, learner: Learner, schedule: Schedule) -> None:
        self._accelerator, self._learner, self._schedule = accelerator, learner, schedule
        self._model = accelerator.prepare(learner.train())
        self.optimizers = learner.optimisers(schedule.learning_rate)
        self._micro_batch_size = schedule.micro_batch or schedule.batch_size
        indices = range(schedule.batch_size // self._micro_batch_size)
        self._indices = indices[accelerator.process_index :: accelerator.num_processes]

    def run_steps(
        self, sample_batch: BatchSampler, steps: range, workers: int = 0
    ) -> Iterator[dict[str, float]]:
        """Yield the result of `step` for each of `steps`. Workers need a picklable sampler."""
        dataset = MicroBatchDataset(sample_batch, self._micro_batch_size, self._schedule.seed)
        keys = ((step, index) for step in steps for index in self._indices)
        with contextlib.closing(dataset.load_batches(keys, workers)) as micro_batches:
            for step in steps:
                yield self.step(step, micro_batches)

    def step(self, step: int, micro_batches: Iterator[MicroBatch]) -> dict[str, float]:
        """Update the weights once, and return this process's mean loss and logged terms."""
        accelerator, count = self._accelerator, len(self._indices)
        means: Counter[str] = Counter()
        self._learner.zero_grad()
        for index in range(count):
            batch, seed = next(micro_batches)
            is_last = index == count - 1
            with contextlib.nullcontext() if is_last else accelerator.no_sync(self._model):
                loss, parts = self._model(batch, torch.Generator().manual_seed(seed))
                accelerator.backward(loss / count)
            means.update({k: part.item() / count for k, part in {"loss": loss, **parts}.items()})
        # The gradient is shared, so all processes stop together.
        require(
            accelerator.clip_grad_norm_(self._learner.parameters(), 1.0).isfinite(),
            f"The loss is not finite at step {step}. Lower --learning-rate.",
        )
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = self._schedule.get_learning_rate(step)
            optimizer.step()
        return dict(means)


class Trainer:
    """Runs or resumes training in `directory`, and stores `provenance` in each checkpoint.

    A checkpoint is never replaced by one of fewer steps, even if the resume state is lost.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        learner: Learner,
        schedule: Schedule,
        directory: Path,
        provenance: dict[str, Any],
    ) -> None:
        self._accelerator, self._learner, self._schedule = accelerator, learner, schedule
        self._directory, self._provenance = directory, provenance
        self._train_step = TrainStep(accelerator, learner, schedule)
        self.step, self.saved_step = 0, read_saved_step(directory)
        self.log: list[dict[str, float]] = []
        if (directory / _STATE_FILE).exists():
            self._restore_state(directory / _STATE_FILE)

    def train(
        self, sample_batch: BatchSampler, monitor: TrainingMonitor, save_steps: int, workers: int
    ) -> Iterator[int]:
        """Yield the number of completed steps after each one. Only the main process writes."""
        steps, is_main = self._schedule.steps, self._accelerator.is_main_process
        if is_main and self.step == 0:
            self._evaluate_held_out(monitor)
        if is_main and self.saved_step < self.step:  # the checkpoint was deleted
            self._save_checkpoint()
        losses = self._train_step.run_steps(sample_batch, range(self.step, steps), workers)
        sums: Counter[str] = Counter()
        first_step, start_time = self.step, time.monotonic()
        while self.step < steps:
            try:
                sums.update(next(losses))
            except torch.cuda.OutOfMemoryError as error:
                raise UserError(
                    "The GPU's memory ran out. Lower --micro-batch, which keeps the batch the "
                    "same, or add --lora-rank. Either needs a new --out."
                ) from error
            self.step += 1
            should_save = self.step % save_steps == 0 or self.step == steps
            if should_save or self.step % _LOG_STEPS == 0:
                totals = torch.tensor(list(sums.values()), device=self._accelerator.device)
                totals = self._accelerator.reduce(totals, "mean") / (self.step - first_step)
                means = dict(zip(sums, totals.tolist()))
                seconds = time.monotonic() - start_time
                self.log.append({"step": self.step, "seconds": seconds, **means})
                if is_main:
                    monitor.write_log(self.log, self._schedule.get_learning_rate(self.step - 1))
                    if should_save:
                        self._evaluate_held_out(monitor)
                        self._save_state()
                sums, first_step, start_time = Counter(), self.step, time.monotonic()
            yield self.step

    def _evaluate_held_out(self, monitor: TrainingMonitor) -> None:
        with self._accelerator.autocast():
            monitor.evaluate_held_out(self._learner.eval(), self.step)
        self._learner.train()

    def _get_mutable_state(self) -> dict[str, Tensor]:
        """Return the state dict without frozen weights, which initialization restores."""
        frozen = {k for k, weight in self._learner.named_parameters() if not weight.requires_grad}
        return {k: value for k, value in self._learner.state_dict().items() if k not in frozen}

    def _save_checkpoint(self) -> None:
        seconds = sum(entry["seconds"] for entry in self.log)
        record = {**self._provenance, "steps_done": self.step, "seconds": round(seconds)}
        self._learner.save(self._directory / MODEL_FILE, record)
        self.saved_step = self.step

    def _save_state(self) -> None:
        """Save the checkpoint and resume state, after the logs so that a finished job has all."""
        if self.step > self.saved_step:
            self._save_checkpoint()
        state = {
            "log": self.log,
            "weights": self._get_mutable_state(),
            "optimisers": [optimizer.state_dict() for optimizer in self._train_step.optimizers],
        }
        with write_atomically(self._directory / _STATE_FILE) as path, path.open("wb") as file:
            torch.save(state, file)

    def _restore_state(self, path: Path) -> None:
        try:
            # Memory-mapped for GPU training, or every process would hold a copy in host memory.
            state = torch.load(path, "cpu", weights_only=True, mmap=torch.cuda.is_available())
            for name, tensor in self._get_mutable_state().items():
                tensor.copy_(state["weights"][name])
            for optimizer, saved in zip(self._train_step.optimizers, state["optimisers"]):
                optimizer.load_state_dict(saved)
            self.log, self.step = state["log"], state["log"][-1]["step"]
        except (RuntimeError, OSError, EOFError, LookupError, pickle.UnpicklingError) as error:
            raise UserError(
                f"{path} is damaged. Delete it to start again, or continue from the weights with "
                f"--init {self._directory} and a new --out."
            ) from error
