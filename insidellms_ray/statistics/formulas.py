"""The formulas of corpus metrics. Each maps summed item statistics, on the last axis, to one value.

They are vectorised over the leading axes, so that one call evaluates every bootstrap resample. The functions of
sacrebleu and scikit-learn take one corpus at a time.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf

import numpy as np

from insidellms_ray.statistics.intervals import FloatArray, Interval


@dataclass(frozen=True)
class Formula:
    compute: Callable[[FloatArray], FloatArray]
    measure_counts: range
    """The valid numbers of per-item measures."""
    bounds: Interval = (-inf, inf)
    """The range of `compute`."""
    is_logarithm: bool = False
    """Whether `compute` returns the logarithm of the metric."""
    takes_classes: bool = False
    """Whether the measures are a gold and a predicted class. `compute` then gets three counts per class:
    all the gold counts, then the predicted counts, then the correct counts. Class 1 comes first."""


def _divide_or_zero(numerator: FloatArray, denominator: FloatArray) -> FloatArray:
    """Divide elementwise, with a result of 0 where `denominator` is 0."""
    return numerator / np.where(denominator == 0, inf, denominator)


def _compute_ratio(totals: FloatArray) -> FloatArray:
    return _divide_or_zero(totals[..., 0], totals[..., 1])


def _compute_bleu(totals: FloatArray) -> FloatArray:
    """Return BLEU (Papineni et al., 2002), with the exponential smoothing of mteval-v13a."""
    hypothesis_length, reference_length = totals[..., 0], totals[..., 1]
    matches, ngrams = np.split(totals[..., 2:], 2, axis=-1)
    smoothed_matches = np.where(matches > 0, matches, 0.5 ** np.cumsum(matches == 0, axis=-1))
    precision = _divide_or_zero(smoothed_matches, ngrams).prod(axis=-1) ** (1 / matches.shape[-1])
    brevity_penalty = np.exp(np.minimum(0, 1 - _divide_or_zero(reference_length, hypothesis_length)))
    return 100 * brevity_penalty * precision * matches.any(axis=-1)


def _compute_chrf(totals: FloatArray) -> FloatArray:
    """Return chrF with beta = 2 (Popović, 2015), over the n-gram orders that occur on both sides."""
    hypothesis, reference, matches = (totals[..., offset::3] for offset in range(3))
    order_count = np.sign(hypothesis * reference).sum(axis=-1)
    precision, recall = (
        _divide_or_zero(_divide_or_zero(matches, counts).sum(axis=-1), order_count)
        for counts in (hypothesis, reference)
    )
    return 100 * _divide_or_zero(5 * precision * recall, 4 * precision + recall)


def _compute_class_f1(totals: FloatArray) -> FloatArray:
    gold, predicted, correct = np.split(totals, 3, axis=-1)
    return _divide_or_zero(2 * correct, gold + predicted)


def _compute_macro_f1(totals: FloatArray) -> FloatArray:
    gold, predicted, _ = np.split(totals, 3, axis=-1)
    return _compute_class_f1(totals).sum(axis=-1) / np.count_nonzero(gold + predicted, axis=-1)


def _compute_micro_f1(totals: FloatArray) -> FloatArray:
    gold, _, correct = np.split(totals, 3, axis=-1)
    return correct.sum(axis=-1) / gold.sum(axis=-1)


def _compute_weighted_f1(totals: FloatArray) -> FloatArray:
    gold = np.split(totals, 3, axis=-1)[0]
    return (_compute_class_f1(totals) * gold).sum(axis=-1) / gold.sum(axis=-1)


def _compute_mcc(totals: FloatArray) -> FloatArray:
    """Return Matthews' correlation coefficient, in Gorodkin's (2004) form for any number of classes."""
    gold, predicted, correct = np.split(totals, 3, axis=-1)

    def compute_covariance(agreement: FloatArray, left: FloatArray, right: FloatArray) -> FloatArray:
        return agreement.sum(axis=-1) * left.sum(axis=-1) - (left * right).sum(axis=-1)

    variances = compute_covariance(gold, gold, gold) * compute_covariance(predicted, predicted, predicted)
    return _divide_or_zero(compute_covariance(correct, gold, predicted), np.sqrt(np.maximum(variances, 0)))


FORMULAS: Mapping[str, Formula] = {
    "ratio": Formula(_compute_ratio, range(2, 3)),
    "perplexity": Formula(lambda totals: -_compute_ratio(totals), range(1, 3), (0, inf), is_logarithm=True),
    "bleu": Formula(_compute_bleu, range(4, 100, 2), (0, 100)),
    "chrf": Formula(_compute_chrf, range(3, 100, 3), (0, 100)),
    "f1": Formula(lambda totals: _compute_class_f1(totals)[..., 0], range(2, 3), (0, 1), takes_classes=True),
    "macro_f1": Formula(_compute_macro_f1, range(2, 3), (0, 1), takes_classes=True),
    "micro_f1": Formula(_compute_micro_f1, range(2, 3), (0, 1), takes_classes=True),
    "weighted_f1": Formula(_compute_weighted_f1, range(2, 3), (0, 1), takes_classes=True),
    "mcc": Formula(_compute_mcc, range(2, 3), (-1, 1), takes_classes=True),
}
