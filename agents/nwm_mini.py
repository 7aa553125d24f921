"""nwm-mini with CEM: execute the plan whose predicted features are closest to the goal image's."""

import functools
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

from agents.core.protocol import AgentSpec, Decision, Observation
from agents.fingerprint import fingerprint_agent_source, get_provenance_fields
from agents.options import NwmOptions
from agents.planning import PlanningAgent, ViewPredictor
from agents.workers.model import check_device
from policies.nwm.checkpoint import load_nwm_mini_checkpoint
from policies.nwm.mini_model import EncodedView, NwmMiniWorldModel
from policies.planning.cem import CostFunction
from policies.planning.feature_cost import FeatureCost
from policies.scout.perception import VIEW_PX
from scenes.cache import hash_file, hash_values
from scenes.common.errors import require
from scenes.robot.profiles import Robot

_CONTACT_WEIGHTS = {"features": 0.0, "features-contact": 1.0}
# The model is deterministic, so it needs no repeats.
_DEFAULTS = {
    "cem_candidates": 32,
    "cem_elites": 2,
    "cem_iterations": 1,
    "cem_repeats": 1,
    "cem_prior": "arcs",
    "cem_cost": "features-contact",
}


class NwmMiniAgent(PlanningAgent):
    _feature_cost_names = tuple(_CONTACT_WEIGHTS)
    _warm_start_weight = 0.6

    def __init__(self, path: Path, options: NwmOptions, robot: Robot) -> None:
        network, training = load_nwm_mini_checkpoint(path)
        config, device = network.config, check_device(options.device or "cpu")
        require(
            options.sampler_steps in (None, 1),
            f"{config.name} predicts in one pass and has no sampler. Drop --sampler-steps.",
        )
        step_m = options.waypoint_spacing or robot.max_speed_m_s * config.step_s
        step_rad = robot.max_turn_rad_s * config.step_s
        super().__init__(_DEFAULTS | options.to_dict(), step_m, step_rad, device)
        self._model = NwmMiniWorldModel(network, robot, device)
        self._feature_cost = FeatureCost(device)
        settings, checkpoint_hash = self._settings, hash_file(path)
        plan_count = settings.candidates * settings.repeats * settings.iterations
        code_hash = hash_values(fingerprint_agent_source(), self._description, step_m)
        self.spec = AgentSpec(
            f"{config.name} + CEM",
            f"{checkpoint_hash}-{code_hash}",
            history_interval_s=config.step_s,
            horizon=settings.horizon,
            waypoint_interval_s=config.step_s,
            waypoint_spacing_m=options.waypoint_spacing,
            checkpoint_hash=checkpoint_hash,
            preprocessing=f"bilinear resize to {VIEW_PX} px",
            sampler=self._description,
            parameters=sum(tensor.numel() for tensor in network.parameters()),
            flops=self._model.count_flops(plan_count, self._cost_name not in _CONTACT_WEIGHTS),
            **get_provenance_fields(training),
        )
        self._goal_descriptors: dict[int, Tensor] = {}
        self._views: dict[int, EncodedView] = {}  # of the current batch

    def reset(self, slot: int, seed: int) -> None:
        super().reset(slot, seed)
        self._goal_descriptors.pop(slot, None)

    def act(self, batch: Mapping[int, Observation]) -> Mapping[int, Decision]:
        images = [observation.views[-1] for observation in batch.values()]
        self._views = dict(zip(batch, self._model.encode_views(images)))
        return super().act(batch)

    def _create_predictor(self, observation: Observation, seed: int) -> ViewPredictor:
        # Lazy: a feature cost never calls the predictor.
        encode_view = functools.cache(lambda: self._model.encode_views([observation.views[-1]])[0])
        return lambda plans, _: self._model.predict_views(encode_view(), plans)

    def _create_cost_function(
        self, slot: int, predict_views: ViewPredictor, goal: np.ndarray
    ) -> CostFunction:
        if self._cost_name not in _CONTACT_WEIGHTS:
            return super()._create_cost_function(slot, predict_views, goal)
        model, contact_weight = self._model, _CONTACT_WEIGHTS[self._cost_name]
        if slot not in self._goal_descriptors:
            self._goal_descriptors[slot] = model.encode_goal(goal)
        view, goal_descriptors = self._views[slot], self._goal_descriptors[slot]

        def compute_costs(plans: np.ndarray, _: np.ndarray) -> np.ndarray:
            costs = self._feature_cost(model.predict_descriptors(view, plans), goal_descriptors)
            return (costs + contact_weight * model.predict_contacts(view, plans)).cpu().numpy()

        return compute_costs
