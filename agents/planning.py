"""The base class of the CEM planners. Each subclass supplies a world model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from agents.core.protocol import AgentError, Decision, Observation
from policies.planning import cem, costs, priors

FULL_SIZE_DEFAULTS = {"cem_prior": "lines", "cem_cost": "lpips"}  # the published recipe
# Plans (N, H, 3) and their noise seeds (N,) -> the view after each, from 0 to 255 or NaN.
ViewPredictor = Callable[[np.ndarray, np.ndarray], np.ndarray]


class PlanningAgent(ABC):
    _feature_cost_names: tuple[str, ...] = ()  # implemented by `_create_cost_function`
    _warm_start_weight = 0.0  # of the previous plan's parameters in the mean of the next prior

    def __init__(self, values: dict[str, Any], step_m: float, step_rad: float, device: str) -> None:
        """`values` are PlannerOptions fields. `step_m` and `step_rad` scale the prior."""
        cem_values = {key[4:]: value for key, value in values.items() if key.startswith("cem_")}
        prior_name, cost_name = cem_values.pop("prior").lower(), cem_values.pop("cost").lower()
        self._settings = replace(cem.PUBLISHED_SETTINGS, **cem_values)
        self._prior = priors.make_prior(prior_name, step_m, step_rad)
        self._cost_name = cost_name
        if cost_name not in self._feature_cost_names:
            self._image_cost = costs.create_image_cost(cost_name, device, self._feature_cost_names)
        self._description = f"{self._settings.describe()}, {prior_name}, {cost_name} cost"
        self._seeds: dict[int, int] = {}
        self._previous_parameters: dict[int, np.ndarray] = {}

    @abstractmethod
    def _create_predictor(self, observation: Observation, seed: int) -> ViewPredictor: ...

    def _create_cost_function(
        self, slot: int, predict_views: ViewPredictor, goal: np.ndarray
    ) -> cem.CostFunction:
        """Return the cost of plans: the distance from their final views to the image `goal`."""
        return lambda plans, seeds: self._image_cost(predict_views(plans, seeds), goal)

    def reset(self, slot: int, seed: int) -> None:
        self._seeds[slot], self._previous_parameters[slot] = seed, np.array(self._prior.mean)

    def act(self, batch: Mapping[int, Observation]) -> Mapping[int, Decision]:
        return {slot: self._compute_decision(slot, batch[slot]) for slot in batch}

    def _compute_decision(self, slot: int, observation: Observation) -> Decision:
        seed, mean = self._seeds[slot], np.array(self._prior.mean)
        if observation.goal_image is None:
            raise AgentError("a planner needs a goal image")
        predict_views = self._create_predictor(observation, seed)
        compute_costs = self._create_cost_function(slot, predict_views, observation.goal_image)
        mean += self._warm_start_weight * (self._previous_parameters[slot] - mean)
        prior, plan_seed = replace(self._prior, mean=tuple(mean)), (seed, observation.step)
        try:
            plan = cem.optimize_plan(compute_costs, prior, self._settings, plan_seed)
        except cem.PlanningError as error:
            raise AgentError(str(error)) from error
        self._previous_parameters[slot] = plan.parameters
        if not observation.wants_views:
            return Decision(plan.waypoints)
        views = np.nan_to_num(predict_views(plan.waypoints[None], np.array([seed])))
        return Decision(plan.waypoints, predicted_views=views.round().astype(np.uint8))
