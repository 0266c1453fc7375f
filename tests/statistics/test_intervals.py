import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from insidellms_ray.statistics.intervals import (
    aggregate_clusters,
    compute_mean_interval,
    compute_standard_error,
    compute_student_quantile,
)


def build_binary_scores(correct_count, n):
    return (np.arange(n) < correct_count).astype(float)


def test_interval_of_constant_rate_has_nonzero_width():
    assert compute_mean_interval(build_binary_scores(0, 10)) == pytest.approx((0, 0.2775), abs=1e-4)
    assert compute_mean_interval(build_binary_scores(10, 10)) == pytest.approx((0.7225, 1), abs=1e-4)


@pytest.mark.parametrize(("correct_count", "n", "level"), [(6, 8, 0.95), (33, 60, 0.95), (400, 1000, 0.99)])
def test_rate_interval_equals_scipy_wilson_interval(correct_count, n, level):
    expected = stats.binomtest(correct_count, n).proportion_ci(level, method="wilson")
    assert compute_mean_interval(build_binary_scores(correct_count, n), level=level) == pytest.approx(
        tuple(expected)
    )


@pytest.mark.parametrize("n", [50, 100, 500])
def test_rate_interval_has_93_percent_coverage_at_every_rate(n):
    low, high = np.array([compute_mean_interval(build_binary_scores(count, n)) for count in range(n + 1)]).T
    for rate in np.linspace(0.001, 0.999, 500):
        assert stats.binom.pmf(np.arange(n + 1), n, rate)[(low <= rate) & (rate <= high)].sum() >= 0.93


def test_interval_of_skewed_scores_has_93_percent_coverage():
    samples = np.random.default_rng(0).lognormal(size=(2000, 50))
    low, high = np.array([compute_mean_interval(sample) for sample in samples]).T
    assert np.mean((low <= np.exp(0.5)) & (np.exp(0.5) <= high)) >= 0.93


def test_clusters_widen_interval():
    values, clusters = build_binary_scores(50, 100), np.arange(100) // 10
    assert compute_standard_error(values) == pytest.approx(0.05, abs=1e-3)
    assert compute_standard_error(aggregate_clusters(values, clusters)) == pytest.approx(0.167, abs=1e-3)
    assert compute_mean_interval(values, clusters) == pytest.approx((0.2, 0.8), abs=0.01)
    assert compute_mean_interval(values, np.arange(100) * 3) == compute_mean_interval(values)


@pytest.mark.parametrize("values", [[], [3.0], [1.0, np.inf]])
def test_too_few_or_infinite_values_have_no_interval(values):
    assert compute_mean_interval(np.array(values)) is None


def test_large_sample_student_quantile_equals_scipy():
    assert compute_student_quantile(0.99, 1000) == pytest.approx(stats.t.ppf(0.995, 1000), abs=1e-5)


def test_rate_interval_does_not_import_scipy():
    code = (
        f"import sys, numpy; from {compute_mean_interval.__module__} "
        f"import {compute_mean_interval.__name__} as compute;"
        "compute(numpy.array([0., 1.])); sys.exit('scipy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
