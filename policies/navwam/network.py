"""The backbone interface that the canvas, the loss and the sampler use."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from policies.navwam.config import NavwamConfig
from policies.navwam.encoder import EncoderOutput
from scenes.common.errors import require

Context = tuple[Tensor, ...]  # a backbone's encoding of the known frames, batch first


class Latents(NamedTuple):
    blank: Tensor  # (B, C, h, w)
    conditioning: Tensor  # (B, 2, C, h, w): canvas frames 2 and 3
    futures: Tensor  # (B, 2, C, h, w), or (B, 0, ...) if none were encoded


class EncoderPrefix(NamedTuple):
    """The part of a causal encoder's work that is the same for every query of an episode."""

    latents: Tensor  # (1, frames, C, h, w)
    state: list[Tensor]


class Network(nn.Module):
    """An encoder of images and a denoiser of frames. Pixels are (B, n, 3, h, w) in [-1, 1]."""

    config: NavwamConfig
    frame_shape: tuple[int, int, int]  # of a generated frame
    max_batch_size: int  # of one inference call

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def create_inference_network(self, acceleration: str = "none") -> Network:
        """Return a network that shares these weights and gives the same outputs, fastest."""
        require(
            acceleration == "none",
            f"--acceleration applies to Cosmos models, and this is {self.config.name}. Drop it.",
        )
        return self

    def encode(self, pixels: Tensor) -> Latents:
        """Return the latents of frame 2's image, the view and, in training, two future views."""
        raise NotImplementedError

    def encode_prefix(self, pixels: Tensor) -> EncoderPrefix | None:
        """Return the prefix of the (1, 0 or 1, 3, h, w) goal `pixels`, or None if there is none."""
        return None

    def encode_after_prefixes(self, pixels: Tensor, prefixes: Sequence[EncoderPrefix]) -> Latents:
        """Return `encode(pixels)` for two images a row, given each row's `encode_prefix`."""
        raise NotImplementedError

    def decode(self, pixels: Tensor, futures: Tensor, actions: Tensor) -> Tensor:
        """Return the pixels of `futures`, which follow the (B, H, 3) `actions`.

        `pixels` holds the two inputs, of batch size 1 or B.
        """
        raise NotImplementedError

    def build_context(
        self, known: Tensor, text: Tensor | None
    ) -> tuple[Context, EncoderOutput | None]:
        """Return the context of `forward`, from frames 0 to 3 and (B, tokens, width) `text`."""
        raise NotImplementedError

    def forward(self, context: Context, frames: Tensor, times: Tensor) -> Tensor:
        """Return F for (B, 5, C, h, w) `frames`. `times` is (B, 5); 0 marks conditioning."""
        raise NotImplementedError


def select_context_rows(context: Context, indices: Tensor) -> Context:
    return tuple(part.index_select(0, indices.to(part.device)) for part in context)
