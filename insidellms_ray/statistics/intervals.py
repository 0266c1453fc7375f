"""Confidence intervals for one mean.

Every run imports this module, so it imports SciPy only for the Student quantile of a small sample.
"""

from math import cbrt, sqrt
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float64]
type ClusterIds = NDArray[np.int64] | None
type Interval = tuple[float, float]


def compute_mean_interval(
    values: FloatArray, clusters: ClusterIds = None, level: float = 0.95
) -> Interval | None:
    """Return the confidence interval of the mean of `values` at confidence `level`.

    Rates get Wilson's interval, and other scores a skew-corrected Student interval. Values with the same id
    in `clusters` count as one observation. Returns None if a value is not finite, or if there are too few
    observations to estimate the variance.
    """
    if len(values) == 0 or not np.isfinite(values).all():
        return None
    units = aggregate_clusters(values, clusters)
    if not is_rate(values):
        interval = compute_skew_corrected_interval(units, level)
        return interval and (max(0.0, interval[0]) if values.min() >= 0 else interval[0], interval[1])
    rate, item_count, unit_count = float(values.mean()), len(values), len(units)
    if unit_count == item_count:
        return _compute_wilson_interval(rate, item_count, compute_normal_quantile(level), level)
    if unit_count < 2:
        return None
    # Korn and Graubard (1998): the effective sample size is the one that gives the clustered variance.
    variance = float(units.var(ddof=1)) / unit_count
    has_variance = variance > 0 and 0 < rate < 1
    sample_size = min(item_count, rate * (1 - rate) / variance) if has_variance else unit_count
    return _compute_wilson_interval(rate, sample_size, compute_student_quantile(level, unit_count - 1), level)


def is_rate(values: FloatArray) -> bool:
    """Return whether all `values` lie in [0, 1] and at least half of them are exactly 0 or 1."""
    binary_count = np.count_nonzero(values == 0) + np.count_nonzero(values == 1)
    return bool(values.min() >= 0 and values.max() <= 1 and 2 * binary_count >= len(values))


def sum_by_cluster(values: FloatArray, clusters: ClusterIds) -> FloatArray:
    """Return the sum of `values` in each non-empty cluster, or `values` if `clusters` is None."""
    if clusters is None:
        return values
    return np.bincount(clusters, weights=values)[np.bincount(clusters) > 0].astype(np.float64)


def aggregate_clusters(values: FloatArray, clusters: ClusterIds) -> FloatArray:
    """Return one independent unit per cluster.

    The units have the mean of `values`, and their standard error is the cluster-robust one of `values`.
    """
    if clusters is None:
        return values
    mean = values.mean()
    residuals = sum_by_cluster(values - mean, clusters)
    return mean + residuals * len(residuals) / len(values)


def compute_standard_error(units: FloatArray) -> float | None:
    """Return the standard error of the mean of independent `units`, or None for fewer than two."""
    return float(units.std(ddof=1)) / sqrt(len(units)) if len(units) > 1 else None


def compute_skew_corrected_interval(units: FloatArray, level: float) -> Interval | None:
    """Return Student's interval, extended towards the long tail by Hall's (1992) transformation.

    Returns None for fewer than two `units`.
    """
    n = len(units)
    if n < 2:
        return None
    mean, deviation = float(units.mean()), float(units.std(ddof=1))
    if deviation == 0:
        return mean, mean
    z_scores = (units - mean) / deviation
    squares = z_scores * z_scores
    skew, kurtosis = float(np.mean(squares * z_scores)), float(np.mean(squares * squares))
    # Heavy tails make the variance estimate less certain: Satterthwaite's degrees of freedom allow for that.
    half_width = compute_student_quantile(level, min(n - 1, 2 * n / max(2.0, kurtosis - 1))) / sqrt(n)
    tail_width, abs_skew = half_width, abs(skew)
    if abs_skew > 1e-6:
        hall_width = 3 / abs_skew * (1 - cbrt(1 - abs_skew * (half_width + abs_skew / (6 * n))))
        tail_width = max(half_width, hall_width)
    lower_width, upper_width = (half_width, tail_width) if skew > 0 else (tail_width, half_width)
    return mean - lower_width * deviation, mean + upper_width * deviation


def compute_normal_quantile(level: float) -> float:
    """Return the two-sided normal critical value at confidence `level`."""
    return NormalDist().inv_cdf((1 + level) / 2)


def compute_student_quantile(level: float, degrees_of_freedom: float) -> float:
    """Return the two-sided Student critical value at confidence `level`."""
    if degrees_of_freedom >= 1000:
        # Abramowitz and Stegun 26.7.5 is accurate to 1e-5 in this range, and avoids importing SciPy.
        z = compute_normal_quantile(level)
        return z + (z**3 + z) / (4 * degrees_of_freedom)
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, (1 + level) / 2))


def _compute_wilson_interval(rate: float, n: float, z: float, level: float) -> Interval:
    """Return Wilson's interval for critical value `z`. The sample size `n` may be fractional."""

    def compute_lower_bound(p: float) -> float:
        bound = (p + z * z / (2 * n) - z * sqrt(p * (1 - p) / n + z * z / (4 * n * n))) / (1 + z * z / n)
        event_count = round(p * n, 6)
        if 0 < event_count <= min(10, n / 10):
            # Wilson's bound is too high for small counts. Brown, Cai and DasGupta (2001) replace it with a
            # one-sided Poisson bound, computed here by the Wilson-Hilferty approximation.
            cube_root = 1 - 1 / (9 * event_count) - NormalDist().inv_cdf(level) / (3 * sqrt(event_count))
            bound = min(bound, event_count * cube_root**3 / n)
        return max(0.0, bound) if event_count else 0.0

    return compute_lower_bound(rate), 1 - compute_lower_bound(1 - rate)
