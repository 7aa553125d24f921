"""navwam-nano's network: one transformer that denoises all five generated frames together.

Known frames attend only to each other, so they are computed once for any number of noise samples.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from policies.navwam import canvas
from policies.navwam.canvas import untile_vector
from policies.navwam.config import NavwamConfig
from policies.navwam.encoder import CorrelationEncoder, EncoderOutput
from policies.navwam.network import Context, Latents, Network

_VECTOR_FRAMES = (canvas.ACTION, canvas.FUTURE_STATE, canvas.VALUE)


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def compute_key_value(self, tokens: Tensor) -> Tensor:
        return self.key_value(self.norm(tokens))

    def forward(self, tokens: Tensor, key_value: Tensor) -> Tensor:
        parts = (self.query(self.norm(tokens)), *key_value.chunk(2, 2))
        query, key, value = (x.unflatten(2, (self.heads, -1)).transpose(1, 2) for x in parts)
        attended = functional.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.merge(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)


class NanoNetwork(Network):
    """A backbone whose latents are pixels, downsampled for the future views."""

    max_batch_size = 256
    patches_per_side = 2  # along each side of a future view

    def __init__(self, config: NavwamConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.frame_shape = (3, config.future_px, config.future_px)
        is_active = canvas.get_active_frames(config)
        patch_count = self.patches_per_side**2
        self._token_frames = [*_VECTOR_FRAMES, *[2] * patch_count, *[3] * patch_count]
        self._active_tokens = [i for i, frame in enumerate(self._token_frames) if is_active[frame]]
        self._vector_sizes = (3 * config.horizon, 3, 1)
        self._patch_px = config.future_px // self.patches_per_side
        self.front_end = self._create_encoder()
        self.embed_state = nn.Linear(4, width)
        self.known_places = nn.Parameter(0.2 * torch.randn(self.front_end.token_count + 1, width))
        # Frames become tokens and tokens become frames again by linear maps, as patches do.
        self.embed_vectors = nn.ModuleList(nn.Linear(size, width) for size in self._vector_sizes)
        self.unembed_vectors = nn.ModuleList(nn.Linear(width, size) for size in self._vector_sizes)
        self.embed_patches = nn.Linear(3 * (self._patch_px // 4) ** 2, width)
        self.unembed_patches = nn.Linear(width, 3 * self._patch_px**2)
        self.embed_time = nn.Linear(3, width)
        self.places = nn.Parameter(0.5 * torch.randn(len(self._token_frames), width))
        self.blocks = nn.ModuleList(_Block(width, config.heads) for _ in range(config.layers))
        self.norm = nn.LayerNorm(width)
        if config.goal == "text":
            self.embed_text = nn.Sequential(
                nn.LayerNorm(config.text_width), nn.Linear(config.text_width, width)
            )
        for layer in (*self.unembed_vectors, self.unembed_patches):
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)

    def _create_encoder(self) -> Any:
        return CorrelationEncoder(self.config)

    def _encode_known_frames(self, known: Tensor) -> EncoderOutput:
        return self.front_end(known[:, canvas.VIEW], known[:, canvas.GOAL])

    def _constrain_actions(self, actions: Tensor) -> Tensor:
        return actions

    def encode(self, pixels: Tensor) -> Latents:
        downsampling = self.config.view_px // self.config.future_px
        futures = functional.avg_pool2d(pixels[:, 2:].flatten(0, 1), downsampling)
        futures = futures.reshape(len(pixels), pixels.shape[1] - 2, *self.frame_shape)
        return Latents(torch.full_like(pixels[:, 0], -1), pixels[:, :2], futures)

    def decode(self, pixels: Tensor, futures: Tensor, actions: Tensor) -> Tensor:
        return futures

    def build_context(self, known: Tensor, text: Tensor | None) -> tuple[Context, EncoderOutput]:
        """Return the (B, layers, T, 2 * width) keys and values, and the encoder output."""
        encoded = self._encode_known_frames(known)
        blank = untile_vector(known[:, canvas.BLANK], 1)
        state = untile_vector(known[:, canvas.STATE], 3)
        key_values, tokens = self._attend_tokens(encoded.tokens, torch.cat([blank, state], 1), text)
        return (key_values,), encoded._replace(tokens=tokens)

    def _attend_tokens(
        self, tokens: Tensor, state: Tensor, text: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return every layer's keys and values for the known `tokens`, and the last tokens."""
        tokens = torch.cat([self.embed_state(state)[:, None], tokens], 1) + self.known_places
        if text is not None:
            mean_text = text.sum(1) / text.any(2).sum(1, keepdim=True)
            tokens = tokens + self.embed_text(mean_text)[:, None]
        key_values: list[Tensor] = []
        for index, block in enumerate(self.blocks):
            if index:
                tokens = self.blocks[index - 1](tokens, key_values[-1])
            key_values.append(block.compute_key_value(tokens))  # type: ignore[operator]
        return torch.stack(key_values, 1), tokens

    def forward(self, context: Context, frames: Tensor, times: Tensor) -> Tensor:
        all_tokens = self._embed_frames(frames, times)
        tokens = all_tokens[:, self._active_tokens]
        for block, known in zip(self.blocks, context[0].unbind(1)):
            tokens = block(tokens, torch.cat([known, block.compute_key_value(tokens)], 1))  # type: ignore[operator]
        all_tokens = torch.zeros_like(all_tokens)
        all_tokens[:, self._active_tokens] = self.norm(tokens).to(all_tokens)
        clean = self._unembed_tokens(all_tokens, frames.shape[2:])
        # The network predicts clean frames, which are converted to the equivalent velocity.
        return (frames - clean) / times.clamp(min=1e-3)[..., None, None, None]

    def _embed_frames(self, frames: Tensor, times: Tensor) -> Tensor:
        def compute_gain(repeats: float) -> Tensor:
            """Return the shrinkage factor that estimates a value from `repeats` noisy copies."""
            return ((1 - times) / ((1 - times) ** 2 + times**2 / repeats))[..., None]

        cells, tokens = math.prod(frames.shape[2:]), []
        for index, size, embed in zip(_VECTOR_FRAMES, self._vector_sizes, self.embed_vectors):
            vector = untile_vector(frames[:, index], size) * compute_gain(cells // size)[:, index]
            tokens.append(embed(vector)[:, None])
        views = functional.avg_pool2d(frames[:, canvas.FUTURE_VIEWS].flatten(0, 1), 4)
        patches = functional.unfold(views, self._patch_px // 4, stride=self._patch_px // 4).mT
        patches = patches.unflatten(0, (-1, 2)) * compute_gain(16)[:, canvas.FUTURE_VIEWS, None]
        tokens.append(self.embed_patches(patches.flatten(1, 2)))
        log_sigma = torch.logit(times, 1e-4) / 4
        time_features = torch.stack([(times == 0).to(times), log_sigma, log_sigma.cos()], 2)
        embedded = torch.cat(tokens, 1) + self.places
        return embedded + self.embed_time(time_features)[:, self._token_frames]

    def _unembed_tokens(self, tokens: Tensor, shape: tuple[int, ...]) -> Tensor:
        vectors = [unembed(tokens[:, index]) for index, unembed in enumerate(self.unembed_vectors)]
        vectors[0] = self._constrain_actions(vectors[0])
        action, state, value = (canvas.tile_vector(vector, shape)[:, None] for vector in vectors)
        patches = self.unembed_patches(tokens[:, len(_VECTOR_FRAMES) :])
        side, patch_px = self.patches_per_side, self._patch_px
        grid = patches.reshape(-1, 2, side, side, 3, patch_px, patch_px)
        views = grid.permute(0, 1, 4, 2, 5, 3, 6).reshape(-1, 2, *shape)
        return torch.cat([action, state, views, value], 1)
