"""NavWAM in closed loop: it predicts a chunk at every step, of which one step is executed."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from agents.core.protocol import (
    AgentSpec,
    Decision,
    GoalEstimates,
    GoalQuery,
    Observation,
    round_waypoints,
)
from agents.fingerprint import fingerprint_agent_source, get_provenance_fields
from agents.options import NavwamOptions
from policies.navwam import canvas
from policies.navwam.checkpoint import load_checkpoint
from policies.navwam.network import EncoderPrefix, Network
from policies.navwam.policy import NavwamPolicy, estimate_distance_m, has_arrived, move_to_device
from policies.navwam.text import TextEncoder
from policies.weights import find_checkpoint, select_checkpoint
from scenes.cache import get_cached_arrays, hash_file, hash_values
from scenes.common.errors import require

_LARGE_PARAMETER_COUNT = 100_000_000
_MAX_IDLE_PREFIXES = 8  # of episodes outside the batch; one takes over 100 MB at 2B
type ObservationBatch = Mapping[int, Observation]


class NavwamAgent:
    def __init__(self, options: NavwamOptions, network: Network | None = None) -> None:
        """`network` is used instead of the checkpoint, as when timing random weights."""
        source, checkpoint_hash, provenance_fields = "This network", "", {}
        if network is None:
            path = find_checkpoint(select_checkpoint("navwam", options.checkpoint))
            (network, training), source = load_checkpoint(path), str(path)
            checkpoint_hash, provenance_fields = hash_file(path), get_provenance_fields(training)
        self.config = config = network.config
        require(
            "action" in config.targets,
            f"{source} is {config.name}, which predicts no actions. Use --agent cosmos_cem.",
        )
        self.network = move_to_device(network, options.device)
        best_of, acceleration = options.best_of or 1, options.acceleration or "none"
        # torch's FLOP counter cannot see into a graph or a compiled kernel.
        self._policy, eager_policy = (
            NavwamPolicy(network.create_inference_network(mode), options.sampler_steps, best_of)
            for mode in (acceleration, "none")
        )
        self._text_encoder = TextEncoder(config, get_cached_arrays) if config.reads_text else None
        steps = self._policy.sampler_steps
        self._code_hash = hash_values(fingerprint_agent_source(), steps, best_of, acceleration)
        parameter_count = sum(tensor.numel() for tensor in network.parameters())
        self.spec = AgentSpec(
            config.name,
            f"{checkpoint_hash}-{self._code_hash}",
            history=1 if config.goal == "image" else 2,
            history_interval_s=config.step_s,
            horizon=config.horizon,
            can_stop="value" in config.targets,
            can_estimate_goals="value" in config.targets and config.goal == "image",
            waypoint_interval_s=config.step_s,
            checkpoint_hash=checkpoint_hash,
            preprocessing=f"resized to {config.view_px} px; the goal as {config.goal}",
            sampler=f"{steps} step{'s' * (steps > 1)} from sigma {config.sigma_max:g}"
            + f", best of {best_of}" * (best_of > 1),
            parameters=parameter_count,
            flops=self._get_cached_flops("policy", eager_policy.count_flops),
            large=parameter_count > _LARGE_PARAMETER_COUNT,
            **provenance_fields,
        )
        self._seeds: dict[int, int] = {}
        self._goals: dict[int, np.ndarray] = {}
        self._prefixes: dict[int, EncoderPrefix | None] = {}  # least recently used first

    def reset(self, slot: int, seed: int) -> None:
        self._seeds[slot] = seed
        self._goals.pop(slot, None)
        self._prefixes.pop(slot, None)

    def act(self, batch: ObservationBatch) -> Mapping[int, Decision]:
        with_views = any(observation.wants_views for observation in batch.values())
        images = np.array([self._preprocess_images(slot, batch[slot]) for slot in batch])
        prefixes = self._update_prefixes(list(batch), images)
        outputs = self._run_policy(batch, images, with_views=with_views, prefixes=prefixes)
        decisions, targets = {}, self.config.targets
        for row, (slot, observation) in enumerate(batch.items()):
            actions, value, stop, views = outputs.actions[row], None, False, None
            if "value" in targets:
                value = outputs.value[row].item()
                stop = bool(has_arrived(actions, outputs.value[row], self.config))
            if observation.wants_views and "views" in targets:
                views = canvas.to_images(outputs.views[row]).numpy()
            decisions[slot] = Decision(round_waypoints(actions.numpy()), stop, value, views)
        return decisions

    def estimate_goals(self, batch: Mapping[int, GoalQuery]) -> Mapping[int, GoalEstimates]:
        """Return the distances that the value implies, with each candidate as the goal."""
        return {slot: self._estimate_distances(slot, query) for slot, query in batch.items()}

    def _estimate_distances(self, slot: int, query: GoalQuery) -> GoalEstimates:
        observation, count = query.observation, len(query.candidates)
        view = self._policy.preprocess_image(observation.views[-1])
        images = [(self._policy.preprocess_image(goal), view) for goal in query.candidates.values()]
        seeds, text = [(self._seeds[slot], observation.step)] * count, None
        if self._text_encoder:
            text = self._text_encoder.embed_texts([self._get_prompt(observation)] * count)
        odometry = np.tile(observation.odometry, (count, 1))
        outputs = self._policy.predict(np.array(images), odometry, seeds, text, with_views=False)
        distances_m = estimate_distance_m(outputs.actions, outputs.value.flatten(), self.config)
        return GoalEstimates(distances_m.numpy())

    def _preprocess_images(self, slot: int, observation: Observation) -> list[np.ndarray]:
        """Return canvas frames 2 and 3: the goal or the previous view, then the current view."""
        if self.config.goal != "image":
            return list(map(self._policy.preprocess_image, observation.views[-2:]))
        if slot not in self._goals:
            assert observation.goal_image is not None
            self._goals[slot] = self._policy.preprocess_image(observation.goal_image)
        return [self._goals[slot], self._policy.preprocess_image(observation.views[-1])]

    def _update_prefixes(self, slots: list[int], images: np.ndarray) -> list[EncoderPrefix]:
        """Return the encoder prefixes of `slots`, or an empty list for a network without them."""
        for slot in [idle for idle in self._prefixes if idle not in slots][:-_MAX_IDLE_PREFIXES]:
            del self._prefixes[slot]
        for slot, pair in zip(slots, images):
            is_cached = slot in self._prefixes
            prefix = self._prefixes.pop(slot) if is_cached else self._policy.encode_prefix(pair)
            self._prefixes[slot] = prefix
        return [prefix for slot in slots if (prefix := self._prefixes[slot])]

    def _run_policy(
        self, batch: ObservationBatch, images: np.ndarray, **predict_options: Any
    ) -> canvas.CanvasValues:
        odometry = np.stack([observation.odometry for observation in batch.values()])
        seeds, text = [(self._seeds[slot], batch[slot].step) for slot in batch], None
        if self._text_encoder:
            text = self._text_encoder.embed_texts(list(map(self._get_prompt, batch.values())))
        return self._policy.predict(images, odometry, seeds, text, **predict_options)

    def _get_cached_flops(self, component: str, count_flops: Callable[[], int]) -> int:
        """Return `count_flops()`, cached because torch takes over a second to load its counter."""
        key = (component, self.config, self._code_hash)
        arrays = get_cached_arrays("flops", key, lambda: {"flops": np.array(count_flops())})
        return arrays["flops"].item()

    def _get_prompt(self, observation: Observation) -> str:
        prompt = observation.goal_text if self.config.goal == "text" else self.config.prompt
        require(
            prompt,
            f"{self.config.name} was trained with --goal text, and this episode has no goal "
            "text. Use episodes that have one, or a checkpoint that takes a goal image.",
        )
        return str(prompt)
