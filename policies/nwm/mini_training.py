"""The nwm-mini learner, and its batches of transitions from the online replay buffer."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from policies.mini.memory import RANGE_ROWS
from policies.mini.network import MiniNetwork
from policies.mini.primitives import PIVOT_COUNT
from policies.mini.training.replay import ReplayBuffer
from policies.mini.view_head import create_cell_grid
from policies.mini.view_loss import compute_flow_loss, compute_pixel_loss
from policies.navwam.canvas import to_pixels
from policies.nwm.checkpoint import NWM_FORMAT
from policies.nwm.config import NwmMiniConfig
from policies.nwm.mini_network import NwmMiniNetwork, create_view_state
from policies.training.learner import Learner, Loss
from policies.training.optimizer import make_optimizers
from scenes.robot.frames import to_body

_MAX_PAIR_STEPS = 12
_ENCODED_FRACTION = 1 / 12  # of a batch, for the feature and pixel losses, which cost far more
_STRAIGHT_PRIMITIVES = [PIVOT_COUNT, *range(PIVOT_COUNT)]  # one for each of HEADINGS_RAD
_WEIGHTS = {"flow": 1.0, "contact": 1.0, "features": 0.5, "pixels": 0.2}


class TransitionBatch(NamedTuple):
    """Views, the encoder's estimates for them, motions, and three targets."""

    images: np.ndarray  # (B, h, w, 3) uint8
    log_depths: np.ndarray  # (B, 1, G, G)
    ranges_m: Tensor  # (B, 3, RANGE_COLUMNS)
    cameras: np.ndarray  # (B, 3)
    motions: np.ndarray  # (B, 3) a later pose of the same episode, in the view's frame
    future_images: np.ndarray  # of the first _ENCODED_FRACTION of the examples
    future_depths_m: np.ndarray  # (B, G, G)
    contacts: np.ndarray  # (B, headings, radii) whether a straight move ends in contact


def sample_transition_batch(
    replay: ReplayBuffer, size: int, rng: np.random.Generator
) -> TransitionBatch:
    """Return `size` transitions of up to _MAX_PAIR_STEPS steps."""
    ticks, envs = indices = replay.sample_indices(rng, size, _MAX_PAIR_STEPS, replay.frame_ticks)
    offsets = np.arange(1, _MAX_PAIR_STEPS + 1)
    steps, later_steps = (
        replay.get_steps(ticks, envs),
        replay.get_steps(ticks[:, None] + offsets, envs[:, None]),
    )
    max_offsets = (later_steps["episode"] == steps["episode"][:, None]).sum(1)
    future_ticks = ticks + np.minimum(rng.choice(offsets, size), max_offsets)
    poses = replay.get_frames(np.stack([ticks, future_ticks]), envs, "pose")
    keys, encoded = replay.get_memory_keys(indices), slice(math.ceil(_ENCODED_FRACTION * size))
    return TransitionBatch(
        replay.get_frames(ticks, envs, "image"),
        replay.get_log_depths(ticks, envs),
        keys.entries[keys.indices[:, 0], RANGE_ROWS, :3].mT,
        replay.cameras[envs],
        to_body(*poses).astype(np.float32),
        replay.get_frames(future_ticks[encoded], envs[encoded], "image"),
        replay.get_frames(future_ticks, envs, "depths_m"),
        steps["clearances_m"][:, _STRAIGHT_PRIMITIVES] < 0,
    )


class NwmMiniLearner(Learner):
    def __init__(self, policy: MiniNetwork) -> None:
        """Create a world model with a copy of the encoder of `policy`."""
        super().__init__()
        config = NwmMiniConfig(policy.config.camera, policy.config.step_s, policy.config.step_m)
        self.network = NwmMiniNetwork(config)
        self.network.senses.load_state_dict(policy.senses.state_dict())
        self.name, self.view_px = config.name, policy.config.view_px

    def forward(self, batch: TransitionBatch, generator: torch.Generator) -> Loss:
        network, device = self.network, self.network.embed_cells.weight.device
        images, log_depths, ranges_m, cameras, motions, future_images, future_depths_m, contacts = (
            torch.as_tensor(field, device=device) for field in batch
        )
        state = create_view_state(to_pixels(images), log_depths, ranges_m, cameras)
        _, grids = network.predict_flow(state, motions)
        logits = network.predict_contact_logits(state)
        parts = {
            "flow": compute_flow_loss(grids, future_depths_m, motions, state.half_view).mean(),
            "contact": functional.binary_cross_entropy_with_logits(logits, contacts.float()),
        }

        count, future_pixels = len(future_images), to_pixels(future_images)
        state, descriptors = network.encode_views(state.pixels[:count], cameras[:count])
        _, future_descriptors = network.encode_views(future_pixels, cameras[:count])
        grid = create_cell_grid(device).movedim(0, 2).expand(count, -1, -1, -1)
        targets = functional.grid_sample(future_descriptors, grid, "bilinear", "border", False)
        predicted = network.predict_descriptors(state, descriptors, motions[:count])
        parts["features"] = (predicted - targets.movedim(1, 3)).square().sum(3).mean()
        prediction = network.predict_pixels(state, motions[:count])
        parts["pixels"] = compute_pixel_loss(prediction, future_pixels).mean()
        return torch.stack([_WEIGHTS[name] * part for name, part in parts.items()]).sum(), parts

    def optimisers(self, learning_rate: float) -> list[torch.optim.Optimizer]:
        return make_optimizers(self, learning_rate)

    def save(self, path: Path, training: dict[str, Any]) -> None:
        NWM_FORMAT.write_checkpoint(path, self.network.config, self.network.state_dict(), training)
