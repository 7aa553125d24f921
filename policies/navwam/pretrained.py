"""Load NVIDIA's Cosmos Predict2 weights, from the Hugging Face hub or a local copy."""

import io
import json
import pickle
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from policies.navwam.config import COSMOS_REPOSITORY, NavwamConfig
from policies.navwam.network import Network
from policies.registry import make_network
from scenes.common.errors import UserError, require

VARIANTS = {
    **{
        name: f"model-{name}.pt"
        for name in ("480p-16fps", "480p-10fps", "720p-16fps", "720p-10fps")
    },
    "diffusers": "transformer/diffusion_pytorch_model.safetensors",
}
_VAE_FILES = ("vae/config.json", "vae/diffusion_pytorch_model.safetensors")
DOWNLOAD_INSTRUCTIONS = (
    f"Cosmos's weights are gated: accept the licence at https://huggingface.co/{COSMOS_REPOSITORY} "
    "and run `hf auth login`, or give --base a directory that holds a copy of that repository."
)


def load_pretrained_network(config: NavwamConfig) -> Network:
    """Return the network with the weights of `config.variant` and of the VAE, loaded strictly."""
    require(
        config.variant in VARIANTS,
        f"Unknown variant '{config.variant}'. Use one of: {', '.join(VARIANTS)}.",
    )
    network = make_network(config, empty=True)
    names = (*_VAE_FILES, VARIANTS[config.variant])
    vae_config, vae, transformer = (_resolve_file(config.base, name) for name in names)
    _load_strict_weights(network.get_submodule("transformer"), transformer, config)
    _load_strict_weights(network.get_submodule("vae"), vae, config)
    try:
        record = json.loads(vae_config.read_bytes())
        network.statistics = torch.tensor([record["latents_mean"], record["latents_std"]])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{vae_config} is damaged ({error}). Download it again.") from error
    return network


def _resolve_file(base: str, name: str) -> Path:
    directory = Path(base).expanduser()
    if directory.is_dir():
        require(
            (directory / name).is_file(),
            f"{directory} has no {name}. Copy it from {COSMOS_REPOSITORY}, or change --variant.",
        )
        return directory / name

    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(base, name))
    except (OSError, ValueError) as error:
        raise UserError(
            f"{base} is not a directory, and the hub did not return its {name} "
            f"({type(error).__name__}). {DOWNLOAD_INSTRUCTIONS}"
        ) from error


def _load_strict_weights(module: nn.Module, path: Path, config: NavwamConfig) -> None:
    try:
        tensors = (load_file if path.suffix == ".safetensors" else _read_nvidia_checkpoint)(path)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise UserError(
            f"{path} is damaged, or holds more than weights. Download it again; a git clone "
            "needs `git lfs pull`."
        ) from error
    expected_shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    mismatched = sorted({name for name, _ in expected_shapes.items() ^ shapes.items()})
    require(
        not mismatched,
        f"{path} does not fit {config.name}: {len(mismatched)} tensors are missing, extra or of "
        f"another shape, such as {', '.join(mismatched[:3])}. Use those of {COSMOS_REPOSITORY}.",
    )
    module.load_state_dict({name: tensor.float() for name, tensor in tensors.items()}, assign=True)


def _read_nvidia_checkpoint(path: Path) -> dict[str, Tensor]:
    """Return the tensors in `path` under diffusers' names, without the EMA copies (net_ema.)."""
    from diffusers.loaders import single_file_utils

    # Transformer Engine keeps its settings in byte buffers.
    torch.serialization.add_safe_globals([io.BytesIO])
    state = torch.load(path, map_location="cpu", weights_only=True)
    weights = {name: value for name, value in state.items() if not name.startswith("net_ema.")}
    return single_file_utils.convert_cosmos_transformer_checkpoint_to_diffusers(weights)
