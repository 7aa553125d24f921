"""The interface between the training loop and a model family.

A family is a module, named in presets.py, with `make_learner(options, datasets, cache) -> Learner`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from policies.training.sources import Sampler, Source

Loss = tuple[Tensor, dict[str, Tensor]]  # the total, and its logged terms


class Learner(nn.Module):
    """A network with its loss and sampler. Every trainable weight must take part in every loss."""

    name: str
    view_px: int  # the side length of its input images
    together = 1  # the number of consecutive examples that must come from one source
    sampler: Sampler | None = None  # a picklable `draw`, which loader workers can run
    earlier: dict[str, Any] | None = None  # the training record of the initial checkpoint

    def prepare(self, sources: Sequence[Source]) -> dict[str, Any]:
        """Fit the model's scales to `sources` or raise, and return the job's identity settings."""
        raise NotImplementedError

    def draw(self, source: Source, size: int, rng: np.random.Generator) -> Any:
        """Return `size` examples from `source.frames`, as a named tuple of arrays."""
        if self.sampler is None:
            raise NotImplementedError
        return self.sampler(source, size, rng)

    def forward(self, batch: Any, generator: torch.Generator) -> Loss:
        """Return the loss of `batch`. All randomness comes from `generator`."""
        raise NotImplementedError

    def assess(self, batch: Any) -> tuple[dict[str, float], np.ndarray | None]:
        """Return inference errors on `batch`, and (B, n, h, w, 3) uint8 TensorBoard images."""
        raise NotImplementedError

    def optimisers(self, learning_rate: float) -> list[torch.optim.Optimizer]:
        raise NotImplementedError

    def save(self, path: Path, training: dict[str, Any]) -> None:
        raise NotImplementedError
