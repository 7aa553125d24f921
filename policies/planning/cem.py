"""The cross-entropy method: sample plans, evaluate their costs, and refit to the elites."""

from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field
from pydantic.dataclasses import dataclass

from policies.planning.priors import Prior

# Waypoints (N, H, 3) and a noise seed for each (N,) -> costs (N,); lower is better.
CostFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]

_Count = Annotated[int, Field(ge=1, le=100_000)]


@dataclass(frozen=True)
class CemSettings:
    """The defaults are NWM's published settings, which the NavWAM paper's baselines follow."""

    candidates: _Count = 120
    elites: _Count = 5
    iterations: Annotated[int, Field(ge=1, le=1000)] = 1
    repeats: Annotated[int, Field(ge=1, le=1000)] = 3  # averaged rollouts per candidate
    horizon: Annotated[int, Field(ge=1, le=64)] = 8
    batch: _Count = 120  # the maximum number of rollouts per call of the cost, which bounds memory

    def describe(self) -> str:
        return (
            f"CEM with {self.candidates} candidates, {self.elites} elites, {self.iterations} "
            f"iteration(s), {self.repeats} repeat(s), {self.horizon} steps"
        )


PUBLISHED_SETTINGS = CemSettings()


class CemResult(NamedTuple):
    waypoints: np.ndarray  # (H, 3) from the mean of the last elites
    cost: float  # the elites' mean
    failed_count: int  # candidates whose cost was not finite
    parameters: np.ndarray  # the prior's parameters for `waypoints`


class PlanningError(RuntimeError):
    """No candidate had a finite cost."""


def optimize_plan(
    cost: CostFunction, prior: Prior, settings: CemSettings, seed: int | Sequence[int]
) -> CemResult:
    rng = np.random.default_rng(seed)
    mean, std, failed_count = np.array(prior.mean), np.array(prior.std), 0
    for _ in range(settings.iterations):
        # Common random numbers, so that sampling noise does not affect the ranking.
        noise_seeds = rng.integers(2**32, size=settings.repeats)
        samples = rng.standard_normal((settings.candidates, len(mean)))
        parameters = prior.clip_parameters(mean + std * samples)
        plans = prior.to_waypoints(parameters, settings.horizon)
        costs = _compute_mean_costs(cost, plans, noise_seeds, settings.batch)
        finite = np.flatnonzero(np.isfinite(costs))
        if not len(finite):
            raise PlanningError(f"all {len(costs)} CEM candidates had a cost that is not finite")
        failed_count += len(costs) - len(finite)
        elites = finite[np.argsort(costs[finite], kind="stable")[: settings.elites]]
        mean = parameters[elites].mean(0)
        if len(elites) > 1:
            std = parameters[elites].std(0, ddof=1)
    waypoints = prior.to_waypoints(mean[None], settings.horizon)[0]
    return CemResult(waypoints, float(costs[elites].mean()), failed_count, mean)


def _compute_mean_costs(
    cost: CostFunction, plans: np.ndarray, noise_seeds: np.ndarray, batch: int
) -> np.ndarray:
    rollouts, seeds = np.tile(plans, (len(noise_seeds), 1, 1)), noise_seeds.repeat(len(plans))
    costs = [
        np.asarray(cost(rollouts[start : start + batch], seeds[start : start + batch]), np.float64)
        for start in range(0, len(rollouts), batch)
    ]
    with np.errstate(invalid="ignore"):
        return np.concatenate(costs).reshape(len(noise_seeds), len(plans)).mean(0)
