"""Paired significance tests between agents on the same episodes, and sample size estimates."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy  # imports the slow scipy.stats only on first use

from reports import intervals
from reports.intervals import ALPHA, Interval, compute_standard_error, compute_t_critical

POWER = 0.8
TIE_GAP = 0.05  # the effect size for which to estimate the sample size when the observed gap is 0


@dataclass(frozen=True)
class PairedTestResult:
    gap: Interval  # first minus second
    p_value: float
    pair_count: int
    wins: int  # pairs in which the first is higher
    losses: int
    standard_error: float
    degrees_of_freedom: float

    def estimate_sample_size(self, alpha: float = ALPHA) -> int:
        """Return the total pair count, adding new clusters, that detects `gap` with `POWER`."""
        gap, factor = abs(self.gap.estimate) or TIE_GAP, 1.1
        while True:
            dof, total = (self.degrees_of_freedom + 1) * factor - 1, self.pair_count * factor
            t = compute_t_critical(dof, alpha) + scipy.special.ndtri(POWER)
            # The last term is the continuity correction for an exact test.
            if t * self.standard_error / math.sqrt(factor) + 1 / total <= gap:
                step = 10 ** max(int(math.log10(total)) - 1, 0)
                return math.ceil(total / step) * step
            factor *= 1.03


def run_paired_test(first: Any, second: Any, clusters: Any) -> PairedTestResult:
    """Test `first` minus `second` across `clusters` and across pairs, keeping the larger p-value.

    The first test is a cluster-robust t-test. The second guards against a few clusters agreeing by
    chance: McNemar's exact test for binary values, and otherwise the paired t-test.
    """
    gaps, codes = intervals.select_finite(np.subtract(first, second, dtype=float), clusters)
    count, wins, losses = len(gaps), int((gaps > 0).sum()), int((gaps < 0).sum())
    if count == 0:
        raise ValueError("`first` and `second` have no finite pair. A paired test needs one.")
    gap, (error, dof) = float(gaps.mean()), compute_standard_error(gaps, codes)
    error = max(error, intervals.compute_pooled_error(gaps, codes))
    if is_binary := bool(np.isin(gaps, (-1, 0, 1)).all()):
        pair_p = scipy.stats.binomtest(wins, wins + losses).pvalue if wins + losses else 1.0
        # Agresti and Min add half a win and half a loss, so that the error is never zero.
        pair_error = math.sqrt(wins + losses + 1 - (wins - losses) ** 2 / (count + 2)) / count
    else:
        pair_error = compute_standard_error(gaps, np.arange(count))[0]
        pair_p = _compute_t_p_value(gap, pair_error, count - 1)
    margin = max(compute_t_critical(dof) * error, intervals.Z_CRITICAL * pair_error)
    bound = 1.0 if is_binary else math.inf
    interval = Interval(gap, max(gap - margin, -bound), min(gap + margin, bound))
    p_value = float(max(pair_p, _compute_t_p_value(gap, error, dof))) if wins + losses else 1.0
    return PairedTestResult(interval, p_value, count, wins, losses, max(error, pair_error), dof)


def apply_holm_correction(p_values: Any) -> np.ndarray:
    """Return `p_values` adjusted to control the family-wise error rate."""
    p_values = np.asarray(p_values, float)
    order, corrected = np.argsort(p_values), np.empty(len(p_values))
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1)


def _compute_t_p_value(gap: float, error: float, degrees_of_freedom: float) -> float:
    if gap == 0 or degrees_of_freedom <= 0:
        return 1.0
    return 2 * float(scipy.special.stdtr(degrees_of_freedom, -abs(gap) / error)) if error else 0.0
