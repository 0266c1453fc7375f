"""The paired difference between two sets of scores for the same items."""

from dataclasses import dataclass, field
from math import sqrt
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from insidellms_ray.statistics.intervals import (
    ClusterIds,
    FloatArray,
    Interval,
    aggregate_clusters,
    compute_normal_quantile,
    compute_skew_corrected_interval,
    compute_standard_error,
    compute_student_quantile,
    is_rate,
    sum_by_cluster,
)
from insidellms_ray.statistics.resampling import compute_bootstrap_interval, compute_sign_flip_p_value

_POWER = 0.8
_MIN_CHANGES_TO_ESTIMATE_FLIP_SIZE = 10


@dataclass(frozen=True)
class PairedDifference:
    """Derivative minus base. `ci_low` and `ci_high` are None if the sample is too small for an interval."""

    n: int
    unit_count: int
    """The number of independent observations: clusters, or items if there are no clusters."""
    base_mean: float
    derivative_mean: float
    delta: float
    ci_low: float | None
    ci_high: float | None
    standard_error: float | None
    p_value: float
    min_p_value: float
    """The p-value that would result if all the observed changes had the same sign."""
    rises: int
    falls: int
    bounded: bool
    """Whether all scores lie in [0, 1]."""
    flip_size: float
    """The largest change of one item, for scores that change in discrete steps. 0 for continuous scores."""
    skewed_units: FloatArray | None = field(repr=False, compare=False)
    """The change of each unit. None for flips across [0, 1], whose interval needs no skew correction."""

    def excludes_zero(self, level: float) -> bool:
        """Return whether 0 is outside both the reported interval and the skew-corrected one at `level`."""
        intervals = [None if self.ci_low is None or self.ci_high is None else (self.ci_low, self.ci_high)]
        if self.skewed_units is not None:
            intervals.append(compute_skew_corrected_interval(self.skewed_units, level))
        return all(interval and not interval[0] <= 0 <= interval[1] for interval in intervals)

    def compute_min_detectable_change(self, alpha: float) -> float | None:
        """Return the smallest true change that a test at `alpha` detects with 80% power.

        Returns None if no result on this many units could be significant.
        """
        if self.standard_error is None or 2.0 ** (1 - self.unit_count) > alpha:
            return None
        z = compute_normal_quantile(1 - alpha) + NormalDist().inv_cdf(_POWER)
        # A true change adds variance of its own, which dominates when few items have changed.
        change = max(z * self.standard_error, z * z * self.flip_size / self.unit_count)
        return min(change, 1.0) if self.bounded else change


def compute_paired_difference(
    base: ArrayLike,
    derivative: ArrayLike,
    clusters: ClusterIds = None,
    level: float = 0.95,
    resample_count: int = 2000,
    seed: int = 0,
) -> PairedDifference:
    """Compare the finite scores `base[i]` and `derivative[i]`. The result is independent of item order.

    The interval is the union of the percentile bootstrap interval and an analytic one. The bootstrap alone
    gives [0, 0] when no item changes, and is too narrow for rare flips and long tails.
    """
    before, after = np.asarray(base, dtype=np.float64), np.asarray(derivative, dtype=np.float64)
    if before.ndim != 1 or before.shape != after.shape or len(before) == 0:
        raise ValueError(
            f"Paired scores must be non-empty 1-D arrays of equal length: `base` has shape {before.shape} "
            f"and `derivative` has shape {after.shape}."
        )
    if not (np.isfinite(before).all() and np.isfinite(after).all()):
        raise ValueError("Paired scores must be finite: `base` or `derivative` contains NaN or infinity.")
    changes = after - before
    units, cluster_sums = aggregate_clusters(changes, clusters), sum_by_cluster(changes, clusters)
    min_score, max_score = min(before.min(), after.min()), max(before.max(), after.max())
    bounded = bool(min_score >= 0 and max_score <= 1)
    changed_count = int(np.count_nonzero(changes))
    if 2 * changed_count > len(changes) and not (is_rate(before) and is_rate(after)):
        flip_size = 0.0
    elif changed_count >= _MIN_CHANGES_TO_ESTIMATE_FLIP_SIZE:
        flip_size = float(np.abs(changes).max())
    else:
        flip_size = 1.0 if bounded else float(max_score - min_score)

    rng = np.random.default_rng(abs(seed))
    low = high = None
    bounds: tuple[float, ...] = _compute_bonett_price_interval(units, flip_size, level) if flip_size else ()
    can_be_skewed = not (bounded and flip_size == 1)  # A flip across the whole range is the longest tail.
    if can_be_skewed:
        bounds += compute_skew_corrected_interval(units, level) or ()
    if bounds:
        bounds += compute_bootstrap_interval(units, level, resample_count, rng)
        low, high = (max(-1.0, min(bounds)), min(1.0, max(bounds))) if bounded else (min(bounds), max(bounds))
    return PairedDifference(
        n=len(changes),
        unit_count=len(units),
        base_mean=float(before.mean()),
        derivative_mean=float(after.mean()),
        delta=float(changes.mean()),
        ci_low=low,
        ci_high=high,
        standard_error=compute_standard_error(units),
        p_value=compute_sign_flip_p_value(cluster_sums, rng),
        min_p_value=min(1.0, 2.0 ** (1 - int(np.count_nonzero(cluster_sums)))),
        rises=int(np.count_nonzero(changes > 0)),
        falls=int(np.count_nonzero(changes < 0)),
        bounded=bounded,
        flip_size=flip_size,
        skewed_units=units if can_be_skewed else None,
    )


def _compute_bonett_price_interval(units: FloatArray, flip_size: float, level: float) -> Interval:
    """Return Bonett and Price's (2012) interval, which adds one pseudo-observation in each direction."""
    padded = np.append(units, [-flip_size, flip_size])
    half_width = compute_student_quantile(level, len(units)) * float(padded.std()) / sqrt(len(padded))
    return float(padded.mean()) - half_width, float(padded.mean()) + half_width
