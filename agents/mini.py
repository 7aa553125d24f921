"""navwam-mini in closed loop: one network, whose state is its memory of each episode."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from agents.core.noise import sample_primitive_noise
from agents.core.protocol import Decision, GoalEstimates, GoalQuery, Observation, round_waypoints
from agents.goal_matching import GoalMatcher
from agents.navwam import NavwamAgent, ObservationBatch
from agents.options import NavwamOptions
from policies.mini import memory
from policies.mini.network import MiniNetwork
from policies.mini.primitives import PRIMITIVE_COUNT
from policies.navwam import canvas
from policies.navwam.network import Context
from policies.scout.perception import GoalFeatures
from scenes.common.errors import require
from scenes.robot.profiles import Robot

STOP_PROBABILITY = 0.6
NOISE_SCALE = 0.5  # of the Gumbel noise; without any, the policy can repeat a cycle of turns


def advance_episodes(
    network: MiniNetwork,
    views: Tensor,
    goals: GoalFeatures,
    odometry: Tensor,
    memories: Tensor,
    steps: Tensor,
    is_new_goal: Tensor,
    primitive_noise: Tensor,
) -> tuple[Tensor, Context, Tensor]:
    """Return the next memories, the denoiser's context, and whether each episode stops.

    A robot bundle's graph is a trace of this function, so it must not branch on tensor values.
    """
    rows = torch.arange(memory.ENTRY_SHAPE[0], device=memories.device)[:, None]
    is_goal_row = (rows >= memory.GOAL_ROWS.start) & (rows < memory.GOAL_ROWS.stop)
    # A new goal clears the memory's estimates of the previous one.
    memories = memories.masked_fill(is_new_goal[:, None, None, None] & is_goal_row, 0)
    memories, context, output = network.advance_memory(
        views, goals, odometry, memories, steps, NOISE_SCALE * primitive_noise
    )
    return memories, context, output.arrival_logits.sigmoid() > STOP_PROBABILITY


class MiniAgent(NavwamAgent):
    network: MiniNetwork

    def __init__(self, options: NavwamOptions, robot: Robot) -> None:
        require(
            (options.best_of or 1) == 1,
            "The actor of a mini model selects one primitive, so --best-of would change nothing. "
            "Drop it, or add --checkpoint navwam-nano.",
        )
        super().__init__(options)
        self.network.set_robot(robot)
        self.spec = replace(
            self.spec,
            can_stop=True,
            needs_odometry=True,
            can_estimate_goals=True,
            can_change_goal=True,
        )
        self._matcher = GoalMatcher(self.network.senses, robot, self.config.camera)
        self._goal_features: dict[int, GoalFeatures] = {}
        self._memories: dict[int, Tensor] = {}
        self._step_counts: dict[int, int] = {}

    def reset(self, slot: int, seed: int) -> None:
        super().reset(slot, seed)
        self._step_counts[slot] = 0
        self._memories[slot] = self.network.camera.new_zeros(memory.SLOT_COUNT, *memory.ENTRY_SHAPE)
        self._matcher.reset(slot)

    def estimate_goals(self, batch: Mapping[int, GoalQuery]) -> Mapping[int, GoalEstimates]:
        return self._matcher.estimate_goals(batch)

    @torch.inference_mode()
    def act(self, batch: ObservationBatch) -> Mapping[int, Decision]:
        slots, device = list(batch), self.network.device
        goals = [self._update_goal(slot, batch[slot]) for slot in slots]
        views = self._to_pixels([observation.views[-1] for observation in batch.values()])
        odometry = np.stack([observation.odometry for observation in batch.values()])
        steps = [self._step_counts[slot] for slot in slots]
        seeds = [(self._seeds[slot], batch[slot].step) for slot in slots]
        noise = [sample_primitive_noise(*seed, PRIMITIVE_COUNT) for seed in seeds]
        memories, context, stops = advance_episodes(
            self.network,
            views,
            GoalFeatures(*map(torch.cat, zip(*goals))),
            torch.tensor(odometry, dtype=torch.float32, device=device),
            torch.stack([self._memories[slot] for slot in slots]),
            torch.tensor(steps, device=device),
            torch.tensor([bool(batch[slot].is_new_goal) for slot in slots], device=device),
            torch.tensor(np.array(noise), device=device),
        )
        self._memories.update(zip(slots, memories))
        self._step_counts.update(zip(slots, (step + 1 for step in steps)))
        with_views = any(observation.wants_views for observation in batch.values())
        pixels = views[:, None].expand(-1, 2, -1, -1, -1)  # the decoder does not read the goal
        values = self._policy.sample(context, pixels, seeds, None, with_views)
        actions, _, futures, progress = (field.cpu() for field in values)
        has_views, has_value = (target in self.config.targets for target in ("views", "value"))
        return {
            slot: Decision(
                round_waypoints(actions[row].numpy()),
                bool(stops[row]),
                progress[row].item() if has_value else None,
                canvas.to_images(futures[row]).numpy()
                if has_views and batch[slot].wants_views
                else None,
            )
            for row, slot in enumerate(slots)
        }

    def _update_goal(self, slot: int, observation: Observation) -> GoalFeatures:
        """Return the goal's features. They are encoded at the first step and at a new goal."""
        if observation.is_new_goal or not self._step_counts[slot]:
            assert observation.goal_image is not None
            pixels = self._to_pixels([observation.goal_image])
            self._goal_features[slot] = self.network.senses.encode_goal(pixels)
        return self._goal_features[slot]

    def _to_pixels(self, images: list[np.ndarray]) -> Tensor:
        resized = np.stack(list(map(self._policy.preprocess_image, images)))
        return canvas.to_pixels(torch.tensor(resized, device=self.network.device))
