"""95% confidence intervals for clustered `values`, such as episodes with scenes as `clusters`.

A single cluster gives no between-cluster variance, so its values are treated as independent.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

ALPHA = 0.05
Z_CRITICAL = float(special.ndtri(1 - ALPHA / 2))

# A rate this near 0 or 1 has too few events to estimate their clustering, and the sample may miss
# the one bad scene. An intra-cluster correlation is then assumed, which peaks at a rate of 0 or 1.
_RARE_RATE = 0.06
_RARE_CORRELATION = 0.3


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float


def compute_rate_interval(values: Any, clusters: Any) -> Interval:
    """Return Wilson's interval on the effective sample size, for `values` in [0, 1]."""
    values, codes = select_finite(values, clusters)
    if len(values) == 0:
        return Interval(math.nan, math.nan, math.nan)
    mean = min(max(float(values.mean()), 0.0), 1.0)
    size, z = _estimate_effective_size(values, codes, mean), Z_CRITICAL
    centre = (mean + z**2 / (2 * size)) / (1 + z**2 / size)
    margin = z * math.sqrt(mean * (1 - mean) / size + (z / (2 * size)) ** 2) / (1 + z**2 / size)
    shift = _compute_excess_skew(values, mean, size) * margin
    low, high = centre - margin + min(shift, 0), centre + margin + max(shift, 0)
    return Interval(mean, max(0.0, min(mean, low)), min(1.0, max(mean, high)))


def compute_mean_interval(values: Any, clusters: Any) -> Interval:
    """Return Student's interval for the mean of `values`, extended towards a long tail."""
    values, codes = select_finite(values, clusters)
    if len(values) < 2:
        return Interval(float(values[0]) if len(values) else math.nan, math.nan, math.nan)
    mean, (error, dof) = float(values.mean()), compute_standard_error(values, codes)
    t, totals = compute_t_critical(dof), np.bincount(codes, values - mean)
    # Johnson's correction. The totals of a few clusters can hide skewness that the values show.
    shift = max(map(_compute_skewness, (totals, values - mean)), key=abs) * (2 * t**2 + 1) / 6
    shift *= 2 if len(totals) > 1 else 1  # samples that miss the tail also understate skewness
    low, high = mean - (t + max(-shift, 0)) * error, mean + (t + max(shift, 0)) * error
    return Interval(mean, max(low, 0.0) if values.min() >= 0 else low, high)


def compute_median_interval(values: Any, clusters: Any) -> Interval:
    """Return Woodruff's interval: that of the fraction below the median, mapped to quantiles."""
    values, codes = select_finite(values, clusters)
    if len(values) < 2:
        return compute_mean_interval(values, codes)
    median = float(np.median(values))
    error, dof = compute_standard_error((np.sign(values - median) + 1) / 2, codes)
    min_margin = Z_CRITICAL * 0.5 / math.sqrt(len(values))
    margin = min(max(compute_t_critical(dof) * error, min_margin), 0.5)
    return Interval(median, *np.quantile(values, [0.5 - margin, 0.5 + margin]).tolist())


def compute_exposure_interval(values: Any, clusters: Any) -> Interval:
    """Return the total exposure per event, for (N, 2) `values` of exposures and event counts.

    It is Garwood's Poisson interval, widened if the clusters' counts are overdispersed. With no
    events, only the lower bound is finite.
    """
    exposures, counts = np.asarray(values, float).T
    exposure, count, codes = exposures.sum(), counts.sum(), select_finite(counts, clusters)[1]
    if not (exposure > 0 and count >= 0):
        return Interval(0.0 if count > 0 else math.nan, math.nan, math.nan)
    if not count:
        return Interval(math.inf, float(exposure / -math.log(ALPHA / 2)), math.inf)
    error = compute_standard_error(counts - exposures * count / exposure, codes)[0] * len(counts)
    dispersion = max(error**2 / count, 1.0)
    high, low = special.gammaincinv(
        count / dispersion + np.array([1, 0]), [1 - ALPHA / 2, ALPHA / 2]
    )
    scale = exposure / dispersion
    return Interval(float(exposure / count), float(scale / high), float(scale / max(low, 1e-9)))


def select_finite(values: Any, clusters: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the finite `values`, and their `clusters` as integer codes from 0."""
    values = np.asarray(values, float)
    is_finite = np.isfinite(values)
    codes = pd.factorize(np.asarray(clusters)[is_finite])[0]
    return values[is_finite], codes if codes.any() else np.arange(len(codes))


def compute_standard_error(values: np.ndarray, codes: np.ndarray) -> tuple[float, float]:
    """Return the cluster-robust standard error of the mean of `values`, and its degrees of freedom.

    Both use Bell and McCaffrey's corrections for few or unequal clusters.
    """
    if len(values) < 2:
        return 0.0, 1.0
    weights = np.bincount(codes) / len(values)
    residuals = np.bincount(codes, values - values.mean()) / len(values)
    odds = weights**2 / (1 - weights)
    dof = 1 / ((weights**2).sum() + odds.sum() ** 2 - (odds**2).sum())
    return math.sqrt((residuals**2 / (1 - weights)).sum()), float(dof)


def compute_pooled_error(values: np.ndarray, codes: np.ndarray) -> float:
    """Return the standard error from the variances of `values` within and between clusters. It
    equals the cluster-robust one for equal clusters, but is not dominated by the largest ones."""
    count, sizes = len(values), np.bincount(codes)
    if count == len(sizes):
        return compute_standard_error(values, codes)[0]
    between = float((np.bincount(codes, values - values.mean()) ** 2 / sizes).sum())
    within = (count * float(values.var()) - between) / (count - len(sizes))
    cluster_size = float((sizes**2).sum()) / count
    cluster_variance = (between - within * (len(sizes) - 1)) / (count - cluster_size)
    return math.sqrt(max(within + cluster_size * cluster_variance, 0) / count)


def compute_t_critical(degrees_of_freedom: float, alpha: float = ALPHA) -> float:
    return float(special.stdtrit(degrees_of_freedom, 1 - alpha / 2))


def _estimate_effective_size(values: np.ndarray, codes: np.ndarray, mean: float) -> float:
    """Return the equivalent number of independent trials, which is at least one per cluster."""
    count, bernoulli = len(values), max(mean * (1 - mean), 1e-12)
    cluster_size = float((np.bincount(codes) ** 2).sum()) / count
    error, dof = compute_pooled_error(values, codes), compute_standard_error(values, codes)[1]
    # Design effects, as multiples of the Bernoulli variance. Korn and Graubard's allows for few
    # clusters. Its lower bound makes it conservative, so up to one degree of freedom is added.
    t = compute_t_critical(dof + min(1, (dof - 1) / 4))
    measured = count * (error * t / Z_CRITICAL) ** 2 / bernoulli
    independent = float(values.var()) / bernoulli
    # Fractions such as SPL vary less than a Bernoulli variable, unless the sample missed extremes.
    tail = min(1 - independent, math.sqrt(cluster_size) * (1 - 2 * bernoulli) / (bernoulli * count))
    rarity = max(0.0, 1 - min(mean, 1 - mean) / _RARE_RATE) ** 2
    assumed = independent + rarity * (1 - independent + (cluster_size - 1) * _RARE_CORRELATION)
    return count / min(max(measured, assumed) + (1 - rarity) * tail, cluster_size)


def _compute_excess_skew(values: np.ndarray, mean: float, size: float) -> float:
    """Return the shift, in half-widths, for skewness beyond the Bernoulli's that Wilson assumes."""
    variance, bernoulli, z = float(values.var()), mean * (1 - mean), Z_CRITICAL
    if not 1e-12 < variance < bernoulli - 1e-12:
        return 0.0
    skewness = _compute_skewness(values - mean) * math.sqrt(len(values))
    excess = skewness - (1 - 2 * mean) / math.sqrt(bernoulli)
    shift = excess * (2 * z**2 + 1) / (6 * z) / math.sqrt(size * variance / bernoulli)
    return float(np.clip(shift, -0.5, 0.5))


def _compute_skewness(deviations: np.ndarray) -> float:
    """Return the skewness of the sum of `deviations`."""
    square_sum = float((deviations**2).sum())
    return float((deviations**3).sum()) / square_sum**1.5 if square_sum > 1e-100 else 0.0
