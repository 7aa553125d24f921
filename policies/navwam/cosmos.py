"""The paper's backbone: Cosmos Predict2's transformer over the latents of the frozen Wan VAE."""

from typing import Any

import torch
from diffusers import AutoencoderKLWan, CosmosTransformer3DModel
from torch import Tensor
from torch.nn import functional

from policies.navwam.config import NavwamConfig
from policies.navwam.cosmos_inference import FRAMES_PER_LATENT, CosmosInference
from policies.navwam.network import Context, Latents, Network

_CHANNELS = 16
_STRIDE = 8  # pixels along each side of a latent cell
_KNOWN_FRAMES = 4
_FIRST_FUTURE_INDEX = 6  # on the canvas

# Two masks follow the latent's channels. The class would append the second, all zeros, itself,
# but only through torchvision; the weights have the same shape either way.
_COMMON = {
    "in_channels": _CHANNELS + 2,
    "concat_padding_mask": False,
    "out_channels": _CHANNELS,
    "patch_size": (1, 2, 2),
    "max_size": (128, 240, 240),
    "rope_scale": (1.0, 3.0, 3.0),
    "extra_pos_embed_type": None,
}
_FIELDS = ("num_attention_heads", "attention_head_dim", "num_layers", "mlp_ratio", "adaln_lora_dim")
SIZES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {  # the transformer's and the VAE's
    "cosmos-2b": ({**_COMMON, **dict(zip(_FIELDS, (16, 128, 28, 4.0, 256)))}, {}),
    "cosmos-tiny": (
        {**_COMMON, **dict(zip(_FIELDS, (2, 16, 2, 2.0, 4)))},
        {"base_dim": 3, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1},
    ),
}


class CosmosNetwork(Network):
    max_batch_size = 8

    def __init__(self, config: NavwamConfig) -> None:
        super().__init__()
        self.config, (transformer, vae) = config, SIZES[config.backbone]
        self.frame_shape = (_CHANNELS, config.view_px // _STRIDE, config.view_px // _STRIDE)
        self.transformer = CosmosTransformer3DModel(**transformer, text_embed_dim=config.text_width)
        self.vae = AutoencoderKLWan(**vae).requires_grad_(False)
        self.statistics: Tensor  # per-channel mean and standard deviation
        statistics = [self.vae.config.latents_mean, self.vae.config.latents_std]
        self.register_buffer("statistics", torch.tensor(statistics))

    def create_inference_network(self, acceleration: str = "none") -> Network:
        return CosmosInference(self, acceleration)

    def encode(self, pixels: Tensor) -> Latents:
        """Return the latents of `pixels`. The VAE is causal, so trailing frames are omitted."""
        black = torch.full_like(pixels[:, :1], -1)
        slots = [black, pixels[:, :2]]
        if pixels.shape[1] > 2:
            slots += [black, black, pixels[:, 2:]]
        latents = self._encode_slots(torch.cat(slots, 1))
        return Latents(latents[:, 0], latents[:, 2:_KNOWN_FRAMES], latents[:, _FIRST_FUTURE_INDEX:])

    def decode(self, pixels: Tensor, futures: Tensor, actions: Tensor) -> Tensor:
        """Return the pixels of `futures`. Vector frames cannot be decoded, so they are black."""
        black = torch.full_like(pixels[:, :1], -1)
        past_latents = self._encode_slots(torch.cat([black, pixels, black, black], 1))
        latents = torch.cat([past_latents.expand(len(futures), -1, -1, -1, -1), futures], 1)
        mean, std = self.statistics[..., None, None]
        clip = self.vae.decode((latents * std + mean).transpose(1, 2).to(self.vae.dtype))
        start = FRAMES_PER_LATENT * (_FIRST_FUTURE_INDEX - 1) + 1
        return clip.sample[:, :, start::FRAMES_PER_LATENT].transpose(1, 2).float()

    @torch.no_grad()
    def _encode_slots(self, slots: Tensor) -> Tensor:
        """Return the standardised latents of a black frame followed by each image in `slots`."""
        black = torch.full_like(slots[:, :1], -1)
        clip = torch.cat([black, slots.repeat_interleave(FRAMES_PER_LATENT, 1)], 1)
        latents = self.vae.encode(clip.transpose(1, 2).to(self.vae.dtype)).latent_dist.mode()
        mean, std = self.statistics[..., None, None]
        return (latents.transpose(1, 2).float() - mean) / std

    def build_context(self, known: Tensor, text: Tensor | None) -> tuple[Context, None]:
        if text is None:  # attention has no biases, so one token of zeros acts as 512 do
            text = known.new_zeros(len(known), 1, self.config.text_width)
        return (known, text), None

    def forward(self, context: Context, frames: Tensor, times: Tensor) -> Tensor:
        (known, text), dtype = context, self.transformer.dtype
        canvas = torch.cat([known, frames], 1).transpose(1, 2).to(dtype)
        times = functional.pad(times, (_KNOWN_FRAMES, 0))[:, None, :, None, None]
        mask = (times == 0).to(dtype).expand(-1, -1, -1, *canvas.shape[3:])
        velocity = self.transformer(
            hidden_states=canvas,
            timestep=times,
            encoder_hidden_states=text.to(dtype),
            condition_mask=torch.cat([mask, torch.zeros_like(mask)], 1),
        ).sample
        return velocity.transpose(1, 2)[:, _KNOWN_FRAMES:].to(frames.dtype)
