"""Checkpoints of NWM models that harness.train wrote."""

from pathlib import Path
from typing import Any

from policies.checkpoint import CheckpointFormat
from policies.nwm.config import NwmConfig, NwmMiniConfig
from policies.nwm.mini_network import NwmMiniNetwork
from policies.nwm.network import NwmNetwork

_REMEDY = "Give harness.train's directory of nwm-mini or nwm-nano, or a released .pth.tar."
NWM_FORMAT = CheckpointFormat("nwm", 1, "an NWM checkpoint", _REMEDY)


def load_nwm_checkpoint(path: Path) -> tuple[NwmNetwork, dict[str, Any]]:
    with NWM_FORMAT.open_checkpoint(path) as (file, record):
        network = NwmNetwork(NwmConfig(**record["config"]))
        network.load_state_dict(file.get_tensors())
        return network.eval(), record["training"]


def load_nwm_mini_checkpoint(path: Path) -> tuple[NwmMiniNetwork, dict[str, Any]]:
    with NWM_FORMAT.open_checkpoint(path) as (file, record):
        network = NwmMiniNetwork(NwmMiniConfig(**record["config"]))
        network.load_state_dict(file.get_tensors())
        return network.eval(), record["training"]


def read_model_name(path: Path) -> str:
    with NWM_FORMAT.open_checkpoint(path) as (_, record):
        return str(record["config"]["name"])
