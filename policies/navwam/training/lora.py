"""Low-rank adapters for the Cosmos transformer. A checkpoint holds them merged into its weights."""

from typing import Any

import torch
from torch import Tensor, nn

from policies.extras import require_cosmos_extra

_ATTENTION_MODULES = ["to_q", "to_k", "to_v", "to_out.0"]
_TARGET_MODULES = [*_ATTENTION_MODULES, "net.0.proj", "net.2", "patch_embed.proj", "proj_out"]


def add_adapters(transformer: Any, rank: int) -> None:
    """Add adapters of `rank` to `transformer` and freeze its other weights."""
    with require_cosmos_extra("--lora-rank", "peft"):
        from peft import LoraConfig
    transformer.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=_TARGET_MODULES))


@torch.no_grad()
def merge_adapter_weights(network: nn.Module) -> dict[str, Tensor]:
    """Return the merged state dict of `network`. peft's in-place merge would round live weights."""
    weights = {name: value for name, value in network.state_dict().items() if ".lora_" not in name}
    layer: Any
    for name, layer in network.named_modules():
        if hasattr(layer, "base_layer"):
            frozen = weights.pop(f"{name}.base_layer.weight")
            weights[f"{name}.weight"] = (frozen + layer.get_delta_weight("default")).cpu()
    return weights
