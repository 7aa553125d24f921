"""Load the released NWM checkpoints strictly, with torch's weights-only loader."""

import argparse
import pickle
from pathlib import Path
from typing import Any

import torch

from policies.extras import require_cosmos_extra
from policies.nwm import config
from policies.nwm.network import NwmNetwork
from scenes.common.errors import UserError, require

VAE_REPOSITORY = "stabilityai/sd-vae-ft-ema"


def load_released_checkpoint(path: Path) -> NwmNetwork:
    """Return a network of the size in `path` with its EMA weights, which upstream evaluates."""
    torch.serialization.add_safe_globals([argparse.Namespace])  # the training command's flags
    try:
        # Memory-mapped, because the optimiser's state makes the largest file 16 GB.
        state = torch.load(path, "cpu", weights_only=True, mmap=True)
        tensors = {key.replace("_orig_mod.", ""): value for key, value in state["ema"].items()}
        layers = len({key.split(".")[1] for key in tensors if key.startswith("blocks.")})
        width = tensors["pos_embed"].shape[-1]
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} holds objects other than tensors and flags, and loading them could run code. "
            'Give a released file, or save only its "ema" entry again under that key.'
        ) from error
    except (RuntimeError, EOFError, LookupError, TypeError, AttributeError, ValueError) as error:
        raise UserError(
            f"{path} is damaged or is not an NWM checkpoint ({error!r:.160}). Give a file such as "
            "cdit_xl_100000.pth.tar, not unpacked, or a harness.train output directory."
        ) from error
    sizes = [size for size in config.RELEASED if (size.layers, size.width) == (layers, width)]
    require(sizes, f"{path} has {layers} blocks of width {width}, which is no released size.")
    with torch.device("meta"):
        network = NwmNetwork(sizes[0])
    try:
        network.load_state_dict(tensors, assign=True)
    except RuntimeError as error:
        reason = str(error).splitlines()[1].strip()[:200]
        raise UserError(f"{path} does not fit {sizes[0].name}. {reason}") from error
    return network.float().eval()


@require_cosmos_extra("NWM's VAE", "diffusers")
def load_vae(checkpoint: Path) -> Any:
    """Return the VAE from a directory of its name beside `checkpoint`, else from Hugging Face."""
    directory = checkpoint.with_name(VAE_REPOSITORY.split("/")[1])
    from diffusers import AutoencoderKL

    try:
        source = directory if directory.is_dir() else VAE_REPOSITORY
        return AutoencoderKL.from_pretrained(source, use_safetensors=True)
    except (OSError, ValueError) as error:
        raise UserError(
            f"NWM needs the VAE {VAE_REPOSITORY}, which cannot be loaded "
            f"({str(error).splitlines()[0]:.160}). Download it into {directory}."
        ) from error
