"""Corpus metrics: functions of summed item statistics, such as BLEU, F1 and perplexity."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import isfinite, log
from types import MappingProxyType
from typing import Any

import numpy as np

from insidellms_ray.statistics.formulas import FORMULAS
from insidellms_ray.statistics.intervals import (
    ClusterIds,
    FloatArray,
    Interval,
    aggregate_clusters,
    compute_skew_corrected_interval,
)
from insidellms_ray.statistics.paired import PairedDifference, compute_paired_difference
from insidellms_ray.statistics.resampling import resample_totals

_RELATIVE_STEP = 1e-5


@dataclass(frozen=True)
class CorpusMetric:
    """`scale` times a `formula` of the sums of `measures` over all items. docs/audits.md lists the formulas.

    The `columns` that its methods take have one row per item and one finite value per entry of `measures`.
    """

    formula: str
    measures: Sequence[str]
    higher_is_better: bool | None = True
    scale: float = 1.0

    def __post_init__(self) -> None:
        if self.formula not in FORMULAS:
            raise ValueError(f"Unknown formula {self.formula!r}. The formulas are {', '.join(FORMULAS)}.")
        if isinstance(self.measures, str) or len(self.measures) not in FORMULAS[self.formula].measure_counts:
            raise ValueError(f"The formula {self.formula!r} cannot take the measures {self.measures!r}.")
        object.__setattr__(self, "measures", tuple(self.measures))

    def compute_value(self, columns: FloatArray) -> float:
        """Return the metric. A perplexity that overflows is infinite."""
        return float(self._compute_from_totals(self._build_features(columns).sum(axis=0)))

    def compute_interval(
        self, columns: FloatArray, clusters: ClusterIds = None, level: float = 0.95
    ) -> Interval | None:
        """Return the delta method's confidence interval, or None if the variance cannot be estimated."""
        formula, features = FORMULAS[self.formula], self._build_features(columns)
        center, influences = formula.compute(features.sum(axis=0)), self._compute_influences(features)
        interval = compute_skew_corrected_interval(aggregate_clusters(influences, clusters), level)
        if interval is None or np.allclose(influences, 0, atol=1e-7):
            return None
        bounds = np.clip(center + np.array(interval), *formula.bounds)
        low, high = np.sort(self._convert_to_scale(bounds)).tolist()
        return (
            max(0.0, low) if self._convert_to_scale(center) > 0 and self.formula == "ratio" else low
        ), high

    def linearize(self, columns: FloatArray) -> FloatArray:
        """Return one value per item. Their mean is the metric, and has its variance to the first order."""
        value, influences = (
            self.compute_value(columns),
            self._compute_influences(self._build_features(columns)),
        )
        return value + influences * (value if FORMULAS[self.formula].is_logarithm else self.scale)

    def compute_item_effects(self, columns: FloatArray) -> FloatArray:
        """Return each item's effect on the metric, in arbitrary units. Unlike the metric, it cannot overflow."""
        return np.sign(self.scale) * self._compute_influences(self._build_features(columns))

    def is_rate(self, columns: FloatArray) -> bool:
        """Return whether the metric counts discrete outcomes, on the scale of an accuracy."""
        if self.formula != "ratio":
            return FORMULAS[self.formula].takes_classes and self.scale == 1
        return self.scale == 1 and bool(((columns[:, 0] >= 0) & (columns[:, 0] <= columns[:, 1])).all())

    def _build_features(self, columns: FloatArray) -> Any:
        """Return the statistics that the formula sums, as a dense or sparse array with one row per item."""
        if not FORMULAS[self.formula].takes_classes:
            return columns if columns.shape[1] > 1 else np.column_stack([columns, np.ones(len(columns))])
        from scipy.sparse import coo_array

        indices = np.where(columns == 1, 0, 1 + np.unique(columns, return_inverse=True)[1])
        class_count, (gold, predicted) = indices.max() + 1, indices.T
        values = np.concatenate([np.ones(2 * len(columns)), gold == predicted])
        feature_indices = np.concatenate([gold, class_count + predicted, 2 * class_count + gold])
        row_indices = np.tile(np.arange(len(columns)), 3)
        return coo_array((values, (row_indices, feature_indices)), (len(columns), 3 * class_count)).tocsr()

    def _compute_from_totals(self, totals: FloatArray) -> FloatArray:
        return self._convert_to_scale(FORMULAS[self.formula].compute(totals))

    def _convert_to_scale(self, values: FloatArray) -> FloatArray:
        """Convert results of the formula to the metric's scale."""
        with np.errstate(over="ignore"):
            return self.scale * (np.exp(values) if FORMULAS[self.formula].is_logarithm else values)

    def _compute_influences(self, features: Any, copy_count: int = 1) -> FloatArray:
        """Return each row's first-order effect on the formula, times the item count, with a mean of 0.

        `features` stacks `copy_count` results for the same items. The gradient is taken at their average.
        """
        compute, totals = FORMULAS[self.formula].compute, features.sum(axis=0) / copy_count
        steps, gradient = _RELATIVE_STEP * abs(features).sum(axis=0), np.zeros(len(totals))
        for index in np.flatnonzero(steps):
            shifted = np.tile(totals, (2, 1))
            shifted[:, index] += -steps[index], steps[index]
            gradient[index] = np.diff(compute(shifted))[0] / (2 * steps[index])
        # Unlike a BLAS product, this gives equal rows exactly equal values.
        influences = (features * gradient).sum(axis=1) * (features.shape[0] / copy_count)
        return influences - influences.mean()


PERPLEXITY_METRICS = MappingProxyType(
    {
        "bits_per_byte": CorpusMetric("ratio", ("loglikelihood", "bytes"), False, -1 / log(2)),
        **{
            f"{unit}_perplexity": CorpusMetric("perplexity", ("loglikelihood", f"{unit}s"), False)
            for unit in ("word", "byte", "token")
        },
    }
)


def get_corpus_inputs(metrics: Mapping[str, CorpusMetric]) -> set[str]:
    """Return the names of the measures that `metrics` are computed from."""
    return {name for metric in metrics.values() for name in metric.measures}


def load_corpus_metrics(
    stored: Mapping[str, Mapping[str, Any]], identity: Mapping[str, Any] | None = None
) -> dict[str, CorpusMetric]:
    """Return the metrics in a RunEntry's `corpus_metrics`, except those with a formula of a later version.

    A perplexity run that was stored without that field is recognised by its `identity`.
    """
    if not stored and identity and identity.get("probe", {}).get("type") == "PerplexityProbe":
        return dict(PERPLEXITY_METRICS)
    return {name: CorpusMetric(**fields) for name, fields in stored.items() if fields["formula"] in FORMULAS}


def compute_corpus_difference(
    metric: CorpusMetric,
    base: FloatArray,
    derivative: FloatArray,
    clusters: ClusterIds = None,
    level: float = 0.95,
    resample_count: int = 2000,
    seed: int = 0,
) -> PairedDifference:
    """Compare `metric` on the columns `base` and `derivative`, whose rows are the same items.

    The interval is the paired percentile bootstrap of the metric itself, widened to the interval of its linear
    approximation. The p-value is that of a sign-flip test on the approximation. That test is exact, because
    swapping an item's two results does not move the point at which the gradient is taken. The fields that
    depend on a value that overflows are not finite.
    """
    formula, item_count, columns = FORMULAS[metric.formula], len(base), np.concatenate([base, derivative])
    features, is_rate = metric._build_features(columns), metric.is_rate(columns)
    sides = features[:item_count], features[item_count:]
    influences = metric._compute_influences(features, copy_count=2)
    if is_rate and np.allclose(influences, 0, atol=1e-7):
        # The gradient vanishes if all items are correct. The interval must still allow for a flip.
        influences = np.zeros(len(columns))
    base_influences, derivative_influences = np.split(influences, 2)
    linear = compute_paired_difference(
        base_influences, derivative_influences, clusters, level, resample_count, seed
    )

    before, after = (formula.compute(side.sum(axis=0)) for side in sides)
    base_value, derivative_value = (
        float(metric._convert_to_scale(before)),
        float(metric._convert_to_scale(after)),
    )
    low = high = None
    if not is_rate and np.array_equal(base, derivative):
        low = high = 0.0
    elif linear.ci_low is not None and linear.ci_high is not None:
        offsets = np.array([linear.ci_low, linear.ci_high]) - linear.delta
        rng, tail = np.random.default_rng(abs(seed)), (1 - level) / 2
        with np.errstate(invalid="ignore"):
            deltas = np.concatenate(
                [
                    metric._compute_from_totals(derivative_totals) - metric._compute_from_totals(base_totals)
                    for base_totals, derivative_totals in resample_totals(
                        sides, clusters, resample_count, rng
                    )
                ]
            )
            linear_bounds = metric._convert_to_scale(np.clip(after + offsets, *formula.bounds)) - base_value
            bounds = np.concatenate([linear_bounds, np.quantile(deltas, [tail, 1 - tail])])
        low, high = (float(bounds.min()), float(bounds.max())) if np.isfinite(bounds).all() else (None, None)
    slope = base_value if formula.is_logarithm else metric.scale
    rises, falls = (linear.rises, linear.falls) if slope >= 0 else (linear.falls, linear.rises)
    has_error = linear.standard_error is not None and isfinite(slope)
    return replace(
        linear,
        base_mean=base_value,
        derivative_mean=derivative_value,
        delta=derivative_value - base_value if before != after else 0.0,
        ci_low=low,
        ci_high=high,
        standard_error=abs(slope) * (linear.standard_error or 0.0) if has_error else None,
        rises=rises,
        falls=falls,
        bounded=is_rate,
        flip_size=0.0 if low == high == 0 else abs(slope) * linear.flip_size,
    )
