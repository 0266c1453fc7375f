import tracemalloc

import numpy as np
import pytest
from scipy import stats

from insidellms_ray.statistics.paired import compute_paired_difference
from insidellms_ray.statistics.resampling import compute_bootstrap_interval, compute_sign_flip_p_value
from insidellms_ray.statistics.verdicts import Hypothesis, adjust_p_values, decide_hypotheses


def compare_flips(rise_count, fall_count, n, **options):
    """Return the difference of `n` binary scores, of which `rise_count` go to 1 and `fall_count` go to 0."""
    base = np.arange(n) >= rise_count
    return compute_paired_difference(base, base ^ (np.arange(n) < rise_count + fall_count), **options)


def decide_differences(*differences):
    return decide_hypotheses([Hypothesis(difference) for difference in differences])


def get_verdict(difference, higher_is_better=True):
    return decide_hypotheses([Hypothesis(difference, higher_is_better)])[0].verdict


@pytest.mark.parametrize(
    ("fall_count", "n", "p_value", "expected"),
    [(2, 2, 0.5, "inconclusive"), (4, 24, 0.125, "inconclusive"), (6, 6, 0.03125, "regressed")],
)
def test_few_flips_get_exact_p_value(fall_count, n, p_value, expected):
    difference = compare_flips(0, fall_count, n)
    assert difference.p_value == pytest.approx(p_value)
    assert get_verdict(difference) == expected


@pytest.mark.parametrize(
    ("higher_is_better", "expected"), [(True, "regressed"), (False, "improved"), (None, "changed")]
)
def test_verdict_on_decrease_follows_direction(higher_is_better, expected):
    assert get_verdict(compare_flips(0, 20, 100), higher_is_better) == expected


def test_no_flips_is_equivalent_only_with_enough_items():
    assert compare_flips(0, 0, 50).ci_high > 0.05
    verdicts = [get_verdict(compare_flips(0, 0, n)) for n in (1, 10, 50, 500)]
    assert verdicts == [*["inconclusive"] * 3, "equivalent"]
    assert get_verdict(compute_paired_difference([5.0, 5.0, 5.0], [5.0, 5.0, 5.0])) == "inconclusive"


def test_fractional_score_among_flips_barely_changes_interval():
    with_tie = compute_paired_difference(np.ones(120), [0, 0, 0.5, *[1] * 117])
    assert with_tie.ci_low == pytest.approx(compare_flips(0, 3, 120).ci_low, abs=0.01)


def test_flips_within_cluster_count_once():
    assert get_verdict(compare_flips(0, 20, 100)) == "regressed"
    clustered = compare_flips(0, 20, 100, clusters=np.arange(100) // 10)
    assert (clustered.p_value, clustered.unit_count, get_verdict(clustered)) == (0.5, 10, "inconclusive")


def test_holm_correction_counts_only_tests_that_can_reject():
    assert adjust_p_values([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])
    assert decide_differences(compare_flips(0, 6, 50), compare_flips(0, 0, 50))[0].significant
    assert not decide_differences(compare_flips(0, 6, 50), compare_flips(5, 5, 50))[0].significant


def test_result_depends_on_seed_but_not_item_order():
    base, derivative = np.random.default_rng(0).normal(size=(2, 400))
    expected, actual = (
        compute_paired_difference(base, derivative),
        compute_paired_difference(base[::-1], derivative[::-1]),
    )
    assert (actual.ci_low, actual.ci_high, actual.p_value) == pytest.approx(
        (expected.ci_low, expected.ci_high, expected.p_value)
    )
    assert compute_paired_difference(base, derivative, seed=1).p_value != expected.p_value


@pytest.mark.parametrize("n", [12, 100, 2000])
def test_resampling_by_counts_equals_scipy(n):
    rng = np.random.default_rng(n)
    values = rng.lognormal(size=n) - rng.lognormal(size=n)
    expected = stats.bootstrap((values,), np.mean, n_resamples=5000, method="percentile", rng=rng)
    actual = compute_bootstrap_interval(values, 0.95, 5000, rng)
    assert actual == pytest.approx(tuple(expected.confidence_interval), abs=0.2 * expected.standard_error)
    expected = stats.permutation_test(
        (values,), np.mean, permutation_type="samples", n_resamples=5000, rng=rng
    )
    assert compute_sign_flip_p_value(values, rng) == pytest.approx(expected.pvalue, abs=0.04)


@pytest.mark.parametrize("n", [10, 50, 500])
def test_family_wise_error_rate_is_at_most_5_percent(n, monkeypatch):
    monkeypatch.setattr("insidellms_ray.statistics.resampling._PERMUTATION_COUNT", 499)
    rng = np.random.default_rng(n)

    def simulate_false_alarm():
        accuracy = rng.random((2, n)) < 0.5
        correlated_accuracy = accuracy ^ (rng.random((2, n)) < 0.2)
        pairs = [accuracy, correlated_accuracy, rng.random((2, n)) < 0.97, rng.poisson(1.0, (2, n))]
        pairs.append((np.zeros(n), rng.exponential(size=n) - 1))
        decisions = decide_differences(
            *(compute_paired_difference(*pair, resample_count=100) for pair in pairs)
        )
        return any(decision.significant for decision in decisions)

    assert np.mean([simulate_false_alarm() for _ in range(400)]) <= 0.05


def test_many_skewed_scores_keep_family_wise_error_rate(monkeypatch):
    monkeypatch.setattr("insidellms_ray.statistics.resampling._PERMUTATION_COUNT", 499)
    rng = np.random.default_rng(0)

    def simulate_false_alarm():
        changes = rng.exponential(size=(8, 50)) - 1
        decisions = decide_differences(
            *(compute_paired_difference(np.zeros(50), row, resample_count=50) for row in changes)
        )
        return any(decision.significant for decision in decisions)

    assert np.mean([simulate_false_alarm() for _ in range(400)]) <= 0.05


@pytest.mark.parametrize("n", [50, 500])
@pytest.mark.parametrize(
    ("rise_rate", "fall_rate"), [(0.002, 0), (0.02, 0), (0.055, 0), (0.1, 0.2), (0, 0.97)]
)
def test_interval_of_flips_has_93_percent_coverage(n, rise_rate, fall_rate):
    draws = np.random.default_rng(0).multinomial(n, [rise_rate, fall_rate, 1 - rise_rate - fall_rate], 1000)
    outcomes, counts = np.unique(draws[:, :2], axis=0, return_counts=True)
    differences = [compare_flips(*outcome, n, resample_count=200) for outcome in outcomes]
    covered = [difference.ci_low <= rise_rate - fall_rate <= difference.ci_high for difference in differences]
    assert np.average(covered, weights=counts) >= 0.93


@pytest.mark.parametrize(
    ("draw_changes", "true_mean"),
    [
        (lambda rng: rng.lognormal(size=50), np.exp(0.5)),
        (lambda rng: rng.exponential(size=50) * (rng.random(50) < 0.3), 0.3),
        (lambda rng: rng.beta(0.2, 5, 50), 0.2 / 5.2),
    ],
)
def test_interval_of_skewed_changes_has_93_percent_coverage(draw_changes, true_mean, monkeypatch):
    monkeypatch.setattr("insidellms_ray.statistics.resampling._PERMUTATION_COUNT", 9)
    rng = np.random.default_rng(0)
    differences = [
        compute_paired_difference(np.zeros(50), draw_changes(rng), resample_count=200) for _ in range(1000)
    ]
    assert (
        np.mean([difference.ci_low <= true_mean <= difference.ci_high for difference in differences]) >= 0.93
    )


def test_min_detectable_change_has_80_percent_power():
    rng = np.random.default_rng(0)
    change = decide_differences(compare_flips(50, 50, 500))[0].min_detectable_change
    draws = rng.multinomial(500, [0.1 + change / 2, 0.1 - change / 2, 0.8], 300)
    verdicts = [
        get_verdict(compare_flips(rises, falls, 500, resample_count=200)) for rises, falls, _ in draws
    ]
    assert verdicts.count("improved") / len(verdicts) == pytest.approx(0.8, abs=0.08)
    assert decide_differences(compare_flips(0, 0, 5))[0].min_detectable_change is None


@pytest.mark.parametrize("is_binary", [True, False])
def test_million_pairs_need_under_200_mib(is_binary):
    base, derivative = np.random.default_rng(0).random((2, 10**6))
    if is_binary:
        base, derivative = base.round(), derivative.round()
    tracemalloc.start()
    difference = compute_paired_difference(base, derivative)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 200 * 2**20
    assert difference.ci_high - difference.ci_low == pytest.approx(
        2 * 1.96 * difference.standard_error, rel=0.06
    )


@pytest.mark.parametrize("pair", [([], []), ([1], [1, 0]), ([np.nan], [1])])
def test_invalid_scores_raise_value_error(pair):
    with pytest.raises(ValueError, match="Paired scores"):
        compute_paired_difference(*pair)
