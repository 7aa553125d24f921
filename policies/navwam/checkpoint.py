"""NavWAM checkpoints. The default of a newer configuration field matches the earlier versions."""

from pathlib import Path
from typing import Any

from policies.checkpoint import CheckpointFormat
from policies.navwam.config import NavwamConfig
from policies.navwam.network import Network
from policies.registry import make_network

_REMEDY = "Give the model.safetensors that harness.train wrote."
_FORMAT = CheckpointFormat("navwam", 3, "a NavWAM checkpoint", _REMEDY)
save_checkpoint, open_checkpoint = _FORMAT.write_checkpoint, _FORMAT.open_checkpoint


def load_checkpoint(path: Path) -> tuple[Network, dict[str, Any]]:
    """Return the network in `path`, in eval mode, and its training record."""
    with open_checkpoint(path) as (file, record):
        network = make_network(NavwamConfig.from_record(record["config"]), empty=True)
        network.load_state_dict(file.get_tensors(), assign=network.device.type == "meta")
        return network.eval(), record["training"]


def read_config(path: Path) -> NavwamConfig:
    with open_checkpoint(path) as (_, record):
        return NavwamConfig.from_record(record["config"])
