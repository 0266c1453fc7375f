"""The totals of lm-eval's tasks and groups, and their intervals."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from insidellms_ray.probe_base import BaseProbe
from insidellms_ray.statistics.corpus import CorpusMetric
from insidellms_ray.statistics.intervals import FloatArray, compute_mean_interval
from insidellms_ray.statistics.measures import Measures
from insidellms_ray.types import ProbeScore


class GroupMetric(NamedTuple):
    weight_by_size: bool
    higher_is_better: bool
    corpus_metrics: Mapping[str, CorpusMetric]
    """By the name of each member for which the metric is not a mean."""


type GroupMetrics = Mapping[str, GroupMetric]


def replace_totals(score: ProbeScore, main_key: str, totals: Mapping[str, Any]) -> ProbeScore:
    """Return `score` with `totals` as its values. An interval is kept only if it was computed for that value."""
    details = {**score.custom_metrics, **score.details}
    for key, total in totals.items():
        is_number = isinstance(total, int | float)
        value = None if is_number and not math.isfinite(total) else float(total) if is_number else total
        estimate = details.get(key)
        has_interval = (
            isinstance(value, float)
            and estimate is not None
            and math.isclose(value, estimate, rel_tol=1e-6, abs_tol=1e-9)
        )
        details[key] = value
        if not has_interval:
            details.pop(f"{key}_ci", None)
        if key == main_key:
            score = score if has_interval else replace(score, ci_low=None, ci_high=None)
            score = replace(score, value=value if is_number else None)
    return replace(score, details=details, custom_metrics={})


def list_group_metrics(group: Any, probes: Mapping[str, BaseProbe[Any]]) -> GroupMetrics:
    """Return the metrics of lm-eval's GroupConfig `group` that one of its members' `probes` has."""
    directions = {
        key: value for probe in probes.values() for key, value in probe.measure_higher_is_better.items()
    }
    metrics = {}
    for aggregate in group.aggregate_metric_list or ():
        for filter_name in aggregate.filter_list or [key.rpartition(",")[2] for key in directions]:
            if (key := f"{aggregate.metric},{filter_name}") in directions:
                corpus_metrics = {
                    name: probe.corpus_metrics[key]
                    for name, probe in probes.items()
                    if key in probe.corpus_metrics
                }
                metrics[key] = GroupMetric(
                    bool(aggregate.weight_by_size), directions[key] is not False, corpus_metrics
                )
    return metrics


def compute_group_score(metrics: GroupMetrics, members: Sequence[tuple[Any, Measures]]) -> ProbeScore:
    """Return the mean of each metric over the members that have it. A member is a RunScore and its measures."""
    details: dict[str, Any] = {"graded": sum(measures.succeeded for _, measures in members)}
    for key, metric in metrics.items():
        scored = [
            (run, measures)
            for run, measures in members
            if key in run.details or run.score_error or not measures.succeeded
        ]
        if not scored or not all(isinstance(run.details.get(key), int | float) for run, _ in scored):
            details[key] = None
            continue
        values = [run.details[key] for run, _ in scored]
        sizes = [measures.succeeded for _, measures in scored]
        details[key] = value = float(np.average(values, weights=sizes if metric.weight_by_size else None))
        columns = [
            _linearize_metric(key, metric.corpus_metrics.get(run.probe), measures) for run, measures in scored
        ]
        if all(
            len(column) and math.isclose(column.mean(), total, rel_tol=1e-6, abs_tol=1e-9)
            for column, total in zip(columns, values, strict=True)
        ):
            if not metric.weight_by_size:
                mean_size = sum(map(len, columns)) / len(columns)
                columns = [value + (column - column.mean()) * mean_size / len(column) for column in columns]
            pooled = np.concatenate(columns)
            interval = compute_mean_interval(
                pooled + (value - pooled.mean()).round(9), None, members[0][1].confidence_level
            )
            details[f"{key}_ci"] = interval and list(interval)
    main_key = next(iter(metrics))
    ci_low, ci_high = details.get(f"{main_key}_ci") or (None, None)
    return ProbeScore(details[main_key], details, ci_low=ci_low, ci_high=ci_high)


def _linearize_metric(key: str, corpus_metric: CorpusMetric | None, measures: Measures) -> FloatArray:
    """Return item values that have the mean and the variance of the metric `key`."""
    columns = np.column_stack(
        [measures.column(name) for name in (corpus_metric.measures if corpus_metric else [key])]
    )
    columns = columns[np.isfinite(columns).all(axis=1)]
    return corpus_metric.linearize(columns) if corpus_metric and len(columns) else columns[:, 0]
