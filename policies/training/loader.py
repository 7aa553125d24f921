"""Micro-batches, whose examples and noise depend only on the seed, the step and their index."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

BatchSampler = Callable[[int, np.random.Generator], Any]
MicroBatch = tuple[Any, int]  # the examples, and the seed of their noise


@dataclass
class MicroBatchDataset(Dataset[MicroBatch]):
    sample_batch: BatchSampler
    size: int
    seed: int

    def __getitem__(self, key: tuple[int, int]) -> MicroBatch:
        rng = np.random.default_rng([self.seed, *key])
        return self.sample_batch(self.size, rng), int(rng.integers(2**62))

    def load_batches(self, keys: Iterable[tuple[int, int]], workers: int) -> Generator[MicroBatch]:
        """Yield the micro-batch of each (step, index) key, prefetched by `workers` processes."""
        yield from DataLoader(
            self,
            batch_size=None,
            sampler=keys,
            num_workers=workers,
            collate_fn=tuple,  # the default converts arrays to tensors
            multiprocessing_context="spawn" if workers else None,
            generator=torch.Generator(),  # leaves torch's global random state unchanged
        )
