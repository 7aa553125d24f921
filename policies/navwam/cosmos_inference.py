"""Cosmos for inference: the same weights and outputs as in training, for less arithmetic.

- The VAE is causal, so its state after the blank frames and the goal serves a whole episode.
- The modulation by time is computed for each frame, where diffusers does so for each token.
- Without text, cross-attention adds exactly zero because it has no biases, so it is skipped.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from policies.navwam.cuda_graph import CudaGraphFunction
from policies.navwam.network import Context, EncoderPrefix, Latents, Network
from scenes.common.errors import require

ACCELERATIONS = ("none", "cuda-graphs", "compile")
FRAMES_PER_LATENT = 4  # video frames in one latent frame, after the first


class CosmosInference(Network):
    """Wraps a CosmosNetwork. With an `acceleration`, each row runs alone, so shapes never vary."""

    def __init__(self, network: Any, acceleration: str) -> None:
        super().__init__()
        require(
            acceleration in ACCELERATIONS,
            f"--acceleration is '{acceleration}'. Use one of: {', '.join(ACCELERATIONS)}.",
        )
        is_cuda, self._is_accelerated = network.device.type == "cuda", acceleration != "none"
        require(
            is_cuda or acceleration != "cuda-graphs",
            "--acceleration cuda-graphs needs a GPU. Drop it, or give --device cuda.",
        )
        self.network, self.config, self.frame_shape = network, network.config, network.frame_shape
        self.max_batch_size = network.max_batch_size
        self._rotary_embeddings: dict[torch.device, tuple[Tensor, Tensor]] = {}
        # All blocks share one compiled function, so compilation takes the time of a single block.
        is_compiled = acceleration == "compile"
        self._run_block: Callable[..., Tensor] = (
            torch.compile(run_block, fullgraph=True, dynamic=False) if is_compiled else run_block
        )
        wrap: Any = CudaGraphFunction if is_cuda and self._is_accelerated else lambda call: call
        self._denoise, self._encode_suffix = wrap(self._run_transformer), wrap(self._run_encoder)

    def encode(self, pixels: Tensor) -> Latents:
        return self.network.encode(pixels)

    def decode(self, pixels: Tensor, futures: Tensor, actions: Tensor) -> Tensor:
        return self.network.decode(pixels, futures, actions)

    def encode_prefix(self, pixels: Tensor) -> EncoderPrefix:
        vae, black = self.network.vae, pixels.new_full((1, 1, *pixels.shape[2:]), -1)
        cache: list[Any] = [None] * len(list(vae.encoder.modules()))  # at most one per module
        latents = [self._encode_chunk(black[:, 0], 1, cache)]
        for image in torch.cat([black, pixels], 1).unbind(1):
            latents.append(self._encode_chunk(image, FRAMES_PER_LATENT, cache))
        return EncoderPrefix(torch.stack(latents, 1), [part for part in cache if part is not None])

    def encode_after_prefixes(self, pixels: Tensor, prefixes: Sequence[EncoderPrefix]) -> Latents:
        rows = []
        for images, (latents, state) in zip(pixels.split(1), prefixes, strict=True):
            remaining = images[:, latents.shape[1] - 2 :]  # two of the latents are of black frames
            rows.append(torch.cat([latents, self._encode_suffix(remaining, *state)], 1))
        known = torch.cat(rows)
        return Latents(known[:, 0], known[:, 2:], known[:, :0])

    def build_context(self, known: Tensor, text: Tensor | None) -> tuple[Context, None]:
        return ((known,) if text is None else (known, text)), None

    def forward(self, context: Context, frames: Tensor, times: Tensor) -> Tensor:
        if not self._is_accelerated:
            return self._denoise(frames, times, *context)
        rows = zip(*(tensor.split(1) for tensor in (frames, times, *context)))
        return torch.cat([self._denoise(*row) for row in rows])

    def _run_encoder(self, pixels: Tensor, *state: Tensor) -> Tensor:
        cache = list(state)  # the encoder replaces entries, and never writes to their tensors
        latents = [self._encode_chunk(x, FRAMES_PER_LATENT, cache) for x in pixels.unbind(1)]
        return torch.stack(latents, 1)

    def _encode_chunk(self, image: Tensor, frame_count: int, cache: list[Any]) -> Tensor:
        """Return the (B, C, h, w) latent of `frame_count` copies of `image`, and update `cache`."""
        vae, (mean, std) = self.network.vae, self.network.statistics[..., None, None]
        clip = image[:, :, None].expand(-1, -1, frame_count, -1, -1).to(self._get_dtype())
        moments = vae.quant_conv(vae.encoder(clip, feat_cache=cache, feat_idx=[0]))
        return (moments[:, : len(mean), 0].float() - mean) / std

    def _run_transformer(
        self, frames: Tensor, times: Tensor, known: Tensor, text: Tensor | None = None
    ) -> Tensor:
        transformer, dtype, known_count = (
            self.network.transformer,
            self._get_dtype(),
            known.shape[1],
        )
        canvas = torch.cat([known, frames], 1).transpose(1, 2).to(dtype)
        times = functional.pad(times, (known_count, 0))
        mask = (times == 0).to(dtype)[:, None, :, None, None].expand_as(canvas[:, :1])
        patches = transformer.patch_embed(torch.cat([canvas, mask, torch.zeros_like(mask)], 1))
        tokens = patches.flatten(2, 3)  # (B, frames, tokens of a frame, width)
        modulation, embedding = (
            values.view(*times.shape, 1, -1)
            for values in transformer.time_embed(tokens, times.flatten())
        )
        if canvas.device not in self._rotary_embeddings:
            self._rotary_embeddings[canvas.device] = transformer.rope(canvas)
        rotary, text = (
            self._rotary_embeddings[canvas.device],
            text if text is None else text.to(dtype),
        )
        for block in transformer.transformer_blocks:
            tokens = self._run_block(block, tokens, embedding, modulation, rotary, text)
        generated = (values[:, known_count:] for values in (tokens, embedding, modulation))
        output = transformer.proj_out(transformer.norm_out(*generated))
        # (B, frames, rows, columns, patch height, patch width, C) to (B, frames, C, h, w).
        cells = output.view(*output.shape[:2], *patches.shape[2:4], 2, 2, -1)
        return cells.permute(0, 1, 6, 2, 4, 3, 5).reshape(frames.shape).to(frames.dtype)

    def _get_dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype  # diffusers' `dtype` visits every module


def run_block(
    block: Any,
    tokens: Tensor,
    embedding: Tensor,
    modulation: Tensor,
    rotary: tuple[Tensor, Tensor],
    text: Tensor | None,
) -> Tensor:
    """Return `tokens` after `block`. `embedding` and `modulation` are (B, frames, 1, width)."""
    normed, gate = block.norm1(tokens, embedding, modulation)
    update = block.attn1(normed.flatten(1, 2), image_rotary_emb=rotary)
    tokens = tokens + gate * update.view_as(tokens)
    if text is not None:
        normed, gate = block.norm2(tokens, embedding, modulation)
        update = block.attn2(normed.flatten(1, 2), encoder_hidden_states=text)
        tokens = tokens + gate * update.view_as(tokens)
    normed, gate = block.norm3(tokens, embedding, modulation)
    return tokens + gate * block.ff(normed)
