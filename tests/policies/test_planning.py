import functools
import math

import numpy as np
import pytest

from policies.planning.cem import PUBLISHED_SETTINGS, CemSettings, PlanningError, optimize_plan
from policies.planning.costs import create_image_cost
from policies.planning.priors import ArcPrior, LinePrior, make_prior
from scenes.common.errors import UserError
from scenes.robot.frames import compose_poses, integrate_arc

ARCS = ArcPrior.from_step_limits(0.25, 0.5)


def compute_end_pose(waypoints):
    return np.array(functools.reduce(compose_poses, waypoints.tolist(), (0, 0, 0)))


def create_distance_cost(*goal):
    return lambda plans, _: np.array(
        [math.dist(compute_end_pose(waypoints)[:2], goal) for waypoints in plans]
    )


@pytest.mark.parametrize("prior", [ARCS, LinePrior.from_dataset("recon")])
@pytest.mark.parametrize("left_m", [-0.7, 0.7])
def test_plan_converges_to_cost_minimum(prior, left_m):
    settings = CemSettings(candidates=60, elites=8, iterations=5, repeats=1)
    result = optimize_plan(create_distance_cost(1.6, left_m), prior, settings, 0)
    assert math.dist(compute_end_pose(result.waypoints)[:2], (1.6, left_m)) < 0.05


def test_published_settings_batch_rollouts_with_common_noise():
    calls = []

    def record_cost_call(plans, seeds):
        calls.append((plans, seeds))
        return plans[:, 0, 1]

    result = optimize_plan(record_cost_call, LinePrior.from_dataset("recon"), PUBLISHED_SETTINGS, 0)
    assert [plans.shape for plans, _ in calls] == [(120, 8, 3)] * 3
    assert [len(set(seeds)) for _, seeds in calls] == [1] * 3
    assert len({seeds[0] for _, seeds in calls}) == 3
    assert result.waypoints[0, 1] == pytest.approx(np.sort(calls[0][0][:, 0, 1])[:5].mean())


def test_plan_depends_on_seed_but_not_batch_size():
    def plan_waypoints(seed, batch):
        def compute_noisy_cost(plans, seeds):
            return create_distance_cost(1, 1)(plans, seeds) * (1 + seeds % 7)

        return optimize_plan(
            compute_noisy_cost, ARCS, CemSettings(20, iterations=2, batch=batch), seed
        ).waypoints

    assert np.array_equal(plan_waypoints((3, 0), 7), plan_waypoints((3, 0), 120))
    assert not np.allclose(plan_waypoints((3, 0), 7), plan_waypoints((3, 1), 7))


@pytest.mark.parametrize("invalid_cost", [math.nan, -math.inf])
def test_non_finite_costs_never_become_elites(invalid_cost):
    def invalidate_left_turns(plans, _):  # the cost decreases to the left
        return np.where(plans[:, 0, 2] > 0, invalid_cost, -plans[:, 0, 2])

    result = optimize_plan(invalidate_left_turns, ARCS, CemSettings(iterations=3), 0)
    assert (
        -0.02 < result.waypoints[0, 2] <= 0
        and result.failed_count > 40
        and math.isfinite(result.cost)
    )

    def keep_one_candidate(plans, _):
        valid_plans.append(plans[3])
        return np.where(np.arange(len(plans)) == 3, 1.0, invalid_cost)

    valid_plans = []
    assert np.allclose(
        optimize_plan(keep_one_candidate, ARCS, PUBLISHED_SETTINGS, 0).waypoints, valid_plans[0]
    )
    with pytest.raises(PlanningError, match="all 120"):
        optimize_plan(
            lambda plans, _: np.full(len(plans), invalid_cost), ARCS, PUBLISHED_SETTINGS, 0
        )


def test_priors_have_published_mean_steps_and_feasible_arcs():
    steps_m = {"recon": 0.219, "scand": 0.119, "sacson": 0.003, "tartan_drive": 2.25}
    for name, step_m in steps_m.items():
        assert make_prior(name, 1, 1).mean[0] == pytest.approx(step_m, abs=5e-4)
    line = LinePrior.from_spacing(1).to_waypoints(np.array([[0.2, 0.1, 0.3]]), 8)[0]
    assert np.allclose(compute_end_pose(line), [1.6, 0.8, math.atan2(1, 2) + 0.3])
    curve = ARCS.to_waypoints(ARCS.clip_parameters(np.array([[3, -0.5, -1, 2]])), 4)[0]
    assert np.allclose(curve, [integrate_arc(0.25, -0.25)] * 2 + [integrate_arc(0, 0.5)] * 2)
    with pytest.raises(UserError, match="Use arcs, brisk, lines"):
        make_prior("go_stanford", 1, 1)


def test_nan_view_has_nan_cost():
    views = np.full((3, 4, 4, 3), 51.0)
    views[1], views[2, 0, 0] = 102, math.nan
    costs = create_image_cost("pixels")(views, np.full((8, 8, 3), 51, np.uint8))
    assert np.allclose(costs, [0, 0.04, math.nan], equal_nan=True)
