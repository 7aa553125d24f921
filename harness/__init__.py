"""Closed-loop evaluation of image-goal navigation. Importing this registers the environment."""

from typing import TYPE_CHECKING, Any

import gymnasium

from harness.import_path import demote_shadowing_paths, is_command_process

if TYPE_CHECKING:
    from harness.api import UserError, evaluate

__all__ = ["UserError", "evaluate"]

if is_command_process():
    demote_shadowing_paths()

gymnasium.register(
    "NavWAM/ImageNav-v0",
    entry_point="harness.task.env:ImageNavEnv",
    vector_entry_point="harness.task.vector_env:ImageNavVectorEnv",
    disable_env_checker=True,  # it rejects the torch tensors that `device` selects
)


def __getattr__(name: str) -> Any:
    """Import the Python API on first use, because it loads the simulator and pandas."""
    if name not in __all__:
        raise AttributeError(f"module 'harness' has no attribute '{name}'")
    from harness import api

    return getattr(api, name)
