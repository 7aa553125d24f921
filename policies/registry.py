"""Construct the network for a NavWAM configuration's backbone."""

import torch

from policies.extras import require_cosmos_extra
from policies.navwam.config import NavwamConfig
from policies.navwam.network import Network
from scenes.common.errors import require


def make_network(config: NavwamConfig, empty: bool = False) -> Network:
    """Return a randomly initialised network. With `empty`, Cosmos is on the meta device."""
    if config.backbone == "nano":
        from policies.navwam.nano import NanoNetwork

        return NanoNetwork(config)
    if config.backbone == "mini":
        from policies.mini.network import MiniNetwork

        return MiniNetwork(config)
    if config.backbone == "scout":
        from policies.scout.network import ScoutNetwork

        require(
            config.targets,
            "This checkpoint holds only a perception network. To train its denoiser, give it to "
            "python -m harness.practise --senses",
        )
        return ScoutNetwork(config)
    with require_cosmos_extra(config.name, "diffusers"):
        from policies.navwam.cosmos import CosmosNetwork
    with torch.device("meta" if empty else "cpu"):
        return CosmosNetwork(config)
