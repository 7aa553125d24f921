"""A navwam-mini checkpoint with the scout's trained encoder and otherwise random weights."""

import torch

from policies.mini.training.learner import initialize_network
from policies.navwam.checkpoint import save_checkpoint
from policies.weights import SCOUT_MODEL, find_checkpoint
from scenes.robot.profiles import Robot


def write_mini_checkpoint(directory, name="navwam-mini"):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network, record = initialize_network(name, find_checkpoint(SCOUT_MODEL), Robot())
    path = directory / f"{name}.safetensors"
    save_checkpoint(path, network.config, network.state_dict(), record)
    return path
