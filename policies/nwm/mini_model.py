"""nwm-mini inference: the outcome of each plan, from one view."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from policies.flops import count_flops
from policies.mini.network import describe_camera, integrate_poses
from policies.navwam.canvas import to_images, to_pixels
from policies.nwm.mini_network import CONTACT_RADII_STEPS, NwmMiniNetwork, ViewState
from policies.scout.perception import VIEW_PX
from scenes.robot.images import resize_image
from scenes.robot.profiles import Robot

_CONTACT_STEPS = 3  # of a plan; at full speed, later ones are outside the contact grid


class EncodedView(NamedTuple):
    """One view. The tensors of `state` and `descriptors` have one row."""

    state: ViewState
    descriptors: Tensor
    contacts: Tensor  # (headings, radii) the probability that a straight move ends in contact


class NwmMiniWorldModel:
    """Plans are (N, H, 3) arrays of increments. One prediction covers a whole plan."""

    def __init__(self, network: NwmMiniNetwork, robot: Robot, device: str) -> None:
        self._network, self._device = network.to(device).eval(), device
        self._camera = torch.tensor([describe_camera(robot, network.config.camera)], device=device)

    @torch.inference_mode()
    def encode_views(self, images: Sequence[np.ndarray]) -> list[EncodedView]:
        """Return the encoding of each of the uint8 `images`, computed in one batch."""
        pixels = torch.cat(list(map(self._to_pixels, images)))
        state, descriptors = self._network.encode_views(
            pixels, self._camera.expand(len(images), -1)
        )
        states = map(ViewState._make, zip(*(field.split(1) for field in state)))
        contacts = self._network.predict_contact_logits(state).sigmoid()
        return list(map(EncodedView, states, descriptors.split(1), contacts))

    @torch.inference_mode()
    def encode_goal(self, goal: np.ndarray) -> Tensor:
        """Return the (patches, D) descriptors of the uint8 image `goal`."""
        return self._network.senses.encode_goal(self._to_pixels(goal)).descriptors[0]

    @torch.inference_mode()
    def predict_descriptors(self, view: EncodedView, plans: np.ndarray) -> Tensor:
        """Return the (N, 12, 12, D) descriptors of the view after each of `plans`."""
        return self._network.predict_descriptors(
            view.state, view.descriptors, self._compute_motions(plans)
        )

    @torch.inference_mode()
    def predict_views(self, view: EncodedView, plans: np.ndarray) -> np.ndarray:
        """Return the uint8 (N, h, h, 3) view after each of `plans`."""
        pixels = self._network.predict_pixels(view.state, self._compute_motions(plans)).pixels
        return to_images(pixels).cpu().numpy()

    @torch.inference_mode()
    def predict_contacts(self, view: EncodedView, plans: np.ndarray) -> Tensor:
        """Return the (N,) mean probability of contact over the first steps of `plans`."""
        # Heading 0 is repeated at a full turn, and a move of length 0 has no contact.
        grid = functional.pad(torch.cat([view.contacts, view.contacts[:1]]), (1, 0))
        x, y, _ = self._integrate_plans(plans[:, :_CONTACT_STEPS])[:, 1:].cpu().unbind(2)
        radii_m = self._network.config.step_m * np.array([0, *CONTACT_RADII_STEPS])
        columns = np.interp(torch.hypot(x, y), radii_m, np.linspace(-1, 1, len(radii_m)))
        rows = torch.atan2(y, x) % (2 * math.pi) / math.pi - 1
        points = torch.stack([torch.from_numpy(columns).float(), rows], 2).to(grid)
        samples = functional.grid_sample(grid[None, None], points[None], align_corners=True)
        return samples[0, 0].mean(1)

    def count_flops(self, plan_count: int, predicts_pixels: bool) -> int:
        """Return the FLOPs of encoding a view and predicting `plan_count` outcomes."""
        image = np.zeros((VIEW_PX, VIEW_PX, 3), np.uint8)
        predict = self.predict_views if predicts_pixels else self.predict_descriptors
        view, plans = self.encode_views([image])[0], np.zeros((1, 1, 3))
        encoding = count_flops(lambda: self.encode_views([image]))
        return encoding + plan_count * count_flops(lambda: predict(view, plans))

    def _integrate_plans(self, plans: np.ndarray) -> Tensor:
        return integrate_poses(torch.tensor(plans, dtype=torch.float32, device=self._device))

    def _compute_motions(self, plans: np.ndarray) -> Tensor:
        """Return the (N, 3) final poses of `plans`, with the yaw wrapped as in training."""
        x, y, yaw = self._integrate_plans(plans)[:, -1].unbind(1)
        return torch.stack([x, y, (yaw + math.pi) % (2 * math.pi) - math.pi], 1)

    def _to_pixels(self, image: np.ndarray) -> Tensor:
        return to_pixels(torch.tensor(resize_image(image, VIEW_PX)[None], device=self._device))
