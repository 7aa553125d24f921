"""Predict a rollout's future view in world-model mode, from its true motion and controls."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness.rollout.loop import Rollout
from policies.mini import memory
from policies.mini.network import MiniNetwork
from policies.mini.primitive_matching import find_nearest_primitives
from policies.mini.view_head import FUTURE_PX
from policies.navwam.canvas import to_images, to_pixels
from policies.navwam.network import Context, Network
from policies.navwam.policy import NavwamPolicy
from policies.scout.perception import GoalFeatures
from scenes.robot.frames import to_body
from scenes.robot.images import resize_image

_SEEDS = [(0,)] * 3  # every motion gets the same noise


class ViewComparison(NamedTuple):
    """Each field is a (FUTURE_PX, FUTURE_PX, 3) uint8 image."""

    copy: np.ndarray  # of the current view
    true: np.ndarray
    predicted: np.ndarray
    mirrored: np.ndarray  # predicted for the motion with left and right exchanged
    stationary: np.ndarray  # predicted for no motion: a copy that has passed through the decoder


@torch.inference_mode()
def predict_future_view(network: Network, rollout: Rollout, step: int) -> ViewComparison:
    """Return the views one chunk after `step` of `rollout`, which must last that long."""
    policy, simulator = NavwamPolicy(network), rollout.simulator
    poses = np.array(rollout.state.poses[: step + network.config.horizon + 1])
    motion = to_body(poses[step:-1], poses[step + 1 :])
    motions = np.stack([motion, motion * (1, -1, -1), 0 * motion])
    history = poses[0 if isinstance(network, MiniNetwork) else step : step + 1]
    *inputs, true_view = simulator.render(np.vstack([history, poses[-1]]))
    assert rollout.goal_image is not None
    images = np.stack(list(map(policy.preprocess_image, [rollout.goal_image, *inputs])))
    odometry = to_body(poses[0], history)
    if isinstance(network, MiniNetwork):
        pixels = to_pixels(torch.tensor(images, device=network.device))
        context = _build_memory_context(network, pixels, odometry, motions)
        values = policy.sample(context, pixels[None, [0, -1]], _SEEDS, motions, with_views=True)
    else:
        values = policy.predict(images[None], odometry, _SEEDS, actions=motions)
    views = inputs[-1], true_view, *to_images(values.views[:, -1]).cpu().numpy()
    return ViewComparison(*(resize_image(view, FUTURE_PX) for view in views))


def _build_memory_context(
    network: MiniNetwork, pixels: Tensor, odometry: np.ndarray, motions: np.ndarray
) -> Context:
    """Return a context for each of `motions`. `pixels` holds the goal, then every view so far."""
    views, poses = pixels[1:], pixels.new_tensor(odometry)
    goal = network.senses.encode_goal(pixels[:1])
    goals = GoalFeatures(*(field.expand(len(views), *field.shape[1:]) for field in goal))
    entries, _ = network.observe_views(views, goals, poses)
    last_step = torch.tensor([len(views) - 1], device=pixels.device)
    ages, _ = memory.select_memory_steps(last_step)
    output = network.actor(memory.MemoryKeys(entries, last_step - ages.clamp(min=0), ages))
    primitives = find_nearest_primitives(pixels.new_tensor(motions), network.config)
    features, thumbnails, poses = (
        rows.expand(len(motions), *rows.shape[1:])
        for rows in (output.features, network.create_thumbnails(views[-1:]), poses[-1:])
    )
    return network.build_primitive_context(features, primitives, thumbnails, poses)
