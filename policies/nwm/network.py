"""The conditional diffusion transformer. A noisy frame attends to itself, then to past frames.

Attribute names are the released checkpoints' keys. B batch, T tokens of a frame, D width.
"""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from policies.nwm.config import NwmConfig

_FREQUENCIES = 128


def _build_sequential(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def _modulate_tokens(tokens: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    normalized = functional.layer_norm(tokens, tokens.shape[-1:], eps=1e-6)
    return torch.addcmul(shift, normalized, 1 + scale)


class _ScalarEmbedding(nn.Module):
    """Maps (B,) scalars to (B, width) through a sinusoidal embedding."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(2 * _FREQUENCIES, width), nn.SiLU(), nn.Linear(width, width)
        )

    def forward(self, scalar: Tensor) -> Tensor:
        frequencies = 10_000 ** (-torch.arange(_FREQUENCIES, device=scalar.device) / _FREQUENCIES)
        phases = scalar.float()[:, None] * frequencies
        return self.mlp(torch.cat([phases.cos(), phases.sin()], 1))


class _AdaLnModulation(nn.Sequential):
    """Maps a (B, D) condition to `count` zero-initialised (B, 1, D) shifts, scales or gates."""

    def __init__(self, width: int, count: int) -> None:
        linear = nn.Linear(width, count * width)
        for parameter in linear.parameters():
            nn.init.zeros_(parameter)
        super().__init__(nn.SiLU(), linear)

    def forward(self, condition: Tensor) -> tuple[Tensor, ...]:
        return super().forward(condition)[:, None].split(condition.shape[1], 2)


class _CditBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self._heads = heads
        qkv, projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.attn = nn.ModuleDict({"qkv": qkv, "proj": projection})
        self.cttn = nn.MultiheadAttention(width, heads, add_bias_kv=True, batch_first=True)
        self.mlp = _build_sequential(
            fc1=nn.Linear(width, 4 * width), act=nn.GELU("tanh"), fc2=nn.Linear(4 * width, width)
        )
        self.adaLN_modulation = _AdaLnModulation(width, 11)

    def forward(self, tokens: Tensor, past: Tensor, condition: Tensor) -> Tensor:
        modulation = self.adaLN_modulation(condition)
        self_attention, past_modulation = modulation[:3], modulation[3:5]
        cross_attention, feed_forward = modulation[5:8], modulation[8:]
        past = _modulate_tokens(past, *past_modulation)
        for layer, (shift, scale, gate) in (
            (self._apply_self_attention, self_attention),
            (lambda query: self.cttn(query, past, past, need_weights=False)[0], cross_attention),
            (self.mlp, feed_forward),
        ):
            tokens = torch.addcmul(tokens, gate, layer(_modulate_tokens(tokens, shift, scale)))
        return tokens

    def _apply_self_attention(self, tokens: Tensor) -> Tensor:
        parts = self.attn["qkv"](tokens).unflatten(2, (3, self._heads, -1)).transpose(1, 3)
        attended = functional.scaled_dot_product_attention(*parts.unbind(2))
        return self.attn["proj"](attended.transpose(1, 2).flatten(2))


class NwmNetwork(nn.Module):
    def __init__(self, config: NwmConfig) -> None:
        super().__init__()
        self.config, width, patch = config, config.width, config.patch
        tokens, third = (config.latent_px // patch) ** 2, width // 3
        positions = 0.5 * torch.randn(1, tokens, width)
        self.pos_embed = nn.Parameter(positions.repeat(config.context + 1, 1, 1))
        self.x_embedder = _build_sequential(proj=nn.Conv2d(config.channels, width, patch, patch))
        self.t_embedder, self.time_embedder = _ScalarEmbedding(width), _ScalarEmbedding(width)
        widths = {"x_emb": third, "y_emb": third, "angle_emb": width - 2 * third}
        self.y_embedder = nn.ModuleDict({k: _ScalarEmbedding(size) for k, size in widths.items()})
        self.blocks = nn.ModuleList(_CditBlock(width, config.heads) for _ in range(config.layers))
        outputs = config.channels * (2 if config.released else 1) * patch**2
        self.final_layer = nn.ModuleDict(
            {"adaLN_modulation": _AdaLnModulation(width, 2), "linear": nn.Linear(width, outputs)}
        )
        for parameter in self.final_layer.parameters():
            nn.init.zeros_(parameter)

    def forward(
        self, noisy: Tensor, timestep: Tensor, past: Tensor, action: Tensor, time: Tensor
    ) -> Tensor:
        """Return the output for `noisy` (B, C, h, h), given `past` (B, context, C, h, h).

        `timestep` (B,) is the diffusion step. `action` (B, 3) and `time` (B,), from
        `encode_motion`, lead from the last (newest) past frame to the noisy one.
        """
        frames = torch.cat([past, noisy[:, None]], 1)
        patches = self.x_embedder(frames.flatten(0, 1)).flatten(2).mT
        patches = patches.unflatten(0, frames.shape[:2]) + self.pos_embed  # (B, context + 1, T, D)
        actions = [embed(part) for embed, part in zip(self.y_embedder.values(), action.unbind(1))]
        condition = self.t_embedder(timestep) + self.time_embedder(time) + torch.cat(actions, 1)
        tokens, context = patches[:, -1], patches[:, :-1].flatten(1, 2)
        for block in self.blocks:
            tokens = block(tokens, context, condition)
        modulation = self.final_layer["adaLN_modulation"](condition)
        cells = self.final_layer["linear"](_modulate_tokens(tokens, *modulation))
        # A token's outputs run over its rows, then its columns, then channels.
        patch, side = self.config.patch, self.config.latent_px
        cells = cells.unflatten(2, (patch**2, -1)).permute(0, 3, 2, 1).flatten(1, 2)
        return functional.fold(cells, side, patch, stride=patch)
