"""Intervals and tests on simulated results with known parameters.

Run as a script, this prints the larger tables of docs/reports.md.
"""

import itertools

import numpy as np
import pytest
from scipy import stats

from reports.intervals import compute_mean_interval, compute_median_interval, compute_rate_interval
from reports.paired_tests import apply_holm_correction, run_paired_test

TRIAL_COUNT = 2500
UNEVEN_SIZES = np.random.default_rng(0).geometric(1 / 15, 20)  # from 1 to 88 episodes a scene


def make_clusters(scene_count, cluster_size):
    return np.repeat(np.arange(scene_count), cluster_size)


def sample_successes(rng, clusters, rate, correlation):
    """Return success flags, with each cluster's rate sampled from a beta with mean `rate`."""
    weight = 1 / max(correlation, 1e-6) - 1
    rates = rng.beta(rate * weight, (1 - rate) * weight, clusters[-1] + 1)
    return rng.random(len(clusters)) < rates[clusters]


def measure_coverage(metric, clusters, rate, correlation, trial_count=TRIAL_COUNT):
    rng, count, covered_count = np.random.default_rng(0), len(clusters), 0
    for _ in range(trial_count):
        successes = sample_successes(rng, clusters, rate, correlation)
        if metric == "success":
            interval, truth = compute_rate_interval(successes, clusters), rate
        elif metric == "spl":
            interval, truth = (
                compute_rate_interval(successes * rng.beta(8, 1, count), clusters),
                rate * 8 / 9,
            )
        elif metric == "final distance":
            final_distance_m = np.where(successes, 1, 1 + rng.gamma(2, 2, count))
            interval, truth = compute_mean_interval(final_distance_m, clusters), 1 + 4 * (1 - rate)
        else:
            by_scene = rng.normal(0, correlation**0.5, clusters[-1] + 1)[clusters]
            logs = by_scene + rng.normal(0, (1 - correlation) ** 0.5, count)
            interval, truth = compute_median_interval(np.exp(logs), clusters), 1
        covered_count += interval.low <= truth <= interval.high
    return covered_count / trial_count


def sample_agent_results(rng, clusters, skills, interaction_std):
    """Return successes with shared episode effects and an agent-by-scene interaction."""
    scene_count, count = clusters[-1] + 1, len(clusters)
    episode_effects = rng.normal(0, 0.7, scene_count)[clusters] + rng.normal(0, 1, count)
    interactions = rng.normal(0, interaction_std, (len(skills), scene_count))[:, clusters]
    return (
        np.array(skills)[:, None]
        + episode_effects
        + interactions
        + rng.logistic(size=interactions.shape)
        > 0
    )


def measure_detection_rate(clusters, skills, interaction_std, trial_count=TRIAL_COUNT):
    """Return the fraction of trials in which any pair of agents differs significantly."""
    rng, detection_count = np.random.default_rng(0), 0
    for _ in range(trial_count):
        pairs = itertools.combinations(
            sample_agent_results(rng, clusters, skills, interaction_std), 2
        )
        detection_count += (
            apply_holm_correction(
                [run_paired_test(*pair, clusters).p_value for pair in pairs]
            ).min()
            < 0.05
        )
    return detection_count / trial_count


@pytest.mark.parametrize("correlation", [0, 0.1])
@pytest.mark.parametrize("rate", [0.1, 0.5, 0.8, 0.99])
def test_success_interval_has_nominal_coverage(rate, correlation):
    covered = measure_coverage("success", make_clusters(20, 40), rate, correlation)
    assert 0.93 <= covered <= (0.97 if rate <= 0.9 else 1)


def test_coverage_holds_for_unequal_clusters():
    assert 0.93 <= measure_coverage("success", make_clusters(20, UNEVEN_SIZES), 0.9, 0.2) <= 0.97


@pytest.mark.parametrize("metric", ["spl", "final distance", "latency"])
def test_metric_intervals_have_nominal_coverage(metric):
    assert 0.93 <= measure_coverage(metric, make_clusters(20, 10), 0.7, 0.1) <= 0.97


@pytest.mark.parametrize(
    ("scene_count", "cluster_size", "count"), [(20, 40, 2), (4, 15, 2), (20, 10, 3)]
)
def test_false_positive_rate_is_controlled(scene_count, cluster_size, count):
    assert (
        measure_detection_rate(
            make_clusters(scene_count, cluster_size), [0] * count, interaction_std=1
        )
        <= 0.06
    )


def test_estimated_sample_size_reaches_target_power():
    rng, skills = np.random.default_rng(0), [0.5, 0]
    clusters = make_clusters(20_000, 10)
    first, second = sample_agent_results(rng, clusters, skills, 0.5)
    pilots = [
        run_paired_test(first[n : n + 100], second[n : n + 100], clusters[:100])
        for n in range(0, 50_000, 100)
    ]
    typical = [p for p in pilots if abs(p.gap.estimate - (first.mean() - second.mean())) < 0.01]
    sample_size = np.median([pilot.estimate_sample_size() for pilot in typical])
    assert (
        0.72
        <= measure_detection_rate(
            make_clusters(round(sample_size / 10), 10), skills, 0.5, trial_count=500
        )
        <= 0.92
    )


def test_single_cluster_matches_scipy():
    successes, baseline_successes = np.arange(24) < 19, np.arange(24) < 14
    wilson = stats.binomtest(19, 24).proportion_ci(method="wilson")
    assert compute_rate_interval(successes, [0] * 24)[1:] == pytest.approx(tuple(wilson))
    assert run_paired_test(successes, baseline_successes, [0] * 24).p_value == pytest.approx(
        stats.binomtest(5, 5).pvalue
    )


def test_holm_correction_adjusts_p_values():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


@pytest.mark.parametrize(
    "compute_interval", [compute_rate_interval, compute_mean_interval, compute_median_interval]
)
def test_intervals_handle_degenerate_samples(compute_interval):
    assert np.isnan(compute_interval([np.nan], ["a"])).all()
    for value in (0.0, 0.5, 1.0):
        result = compute_interval([value] * 4 + [np.nan], list("aabbc"))
        assert 0 <= result.low <= result.estimate == value <= result.high <= 1


if __name__ == "__main__":
    for scene_count, cluster_size in [
        (20, 40),
        (20, 10),
        (100, 8),
        (20, UNEVEN_SIZES),
        (10, 10),
        (4, 15),
    ]:
        clusters = make_clusters(scene_count, cluster_size)
        row = [f"{scene_count} scenes, {len(clusters)} episodes"]
        for metric, rates in [
            ("success", [0.1, 0.3, 0.5, 0.7, 0.9]),
            ("success", [0.95, 0.99]),
            *((metric, [0.5, 0.9]) for metric in ("spl", "final distance")),
            ("latency", [0.5]),
        ]:
            coverages = [
                measure_coverage(metric, clusters, r, c, 5000)
                for r in rates
                for c in (0, 0.05, 0.2)
            ]
            row.append(f"{metric} {min(coverages):.1%} to {max(coverages):.1%}")
        false_positive_rate = max(
            measure_detection_rate(clusters, [0] * n, t, 5000) for n in (2, 3) for t in (0, 1)
        )
        print(*row, f"false positives {false_positive_rate:.1%}", sep=" | ", flush=True)
