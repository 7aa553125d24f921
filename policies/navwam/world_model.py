"""A goal-free NavWAM model trained on future views only, for use by a planner."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from policies.navwam.canvas import to_images
from policies.navwam.checkpoint import load_checkpoint
from policies.navwam.policy import NavwamPolicy, move_to_device
from scenes.common.errors import require


class NavwamWorldModel:
    history = 2  # the previous view and the current one, config.step_s apart

    def __init__(
        self, checkpoint: Path, sampler_steps: int | None = None, device: str | None = None
    ) -> None:
        network, self.training = load_checkpoint(checkpoint)
        self.config = network.config
        require(
            self.config.goal == "none",
            f"{checkpoint} is {self.config.name}, which sees the goal. A planner needs a model "
            "that does not: python -m harness.train --model world-2b (or world-nano).",
        )
        self.network = move_to_device(network, device)
        self._policy = NavwamPolicy(self.network.create_inference_network(), sampler_steps)

    def predict_views(
        self, views: np.ndarray, actions: np.ndarray, seed: Sequence[int]
    ) -> np.ndarray:
        """Return the (N, h, w, 3) view in [0, 255], or NaN, after each (N, K, 3) `actions` row.

        `views` is (2, H, W, 3). Beyond its horizon, the model is rolled out autoregressively.
        """
        horizon, images, is_finite = self.config.horizon, views[None], np.ones(len(actions), bool)
        actions = np.pad(actions, ((0, 0), (0, -actions.shape[1] % horizon), (0, 0)))
        for start in range(0, actions.shape[1], horizon):
            prediction = self._policy.predict(
                np.array(
                    [[self._policy.preprocess_image(view) for view in pair] for pair in images]
                ),
                np.zeros((len(images), 3)),
                [(*seed, start, plan) for plan in range(len(actions))],
                actions=actions[:, start : start + horizon],
            )
            images = to_images(prediction.views).numpy()
            is_finite &= prediction.views.isfinite().flatten(1).all(1).numpy()
        return np.where(is_finite[:, None, None, None], images[:, -1], np.float32("nan"))
