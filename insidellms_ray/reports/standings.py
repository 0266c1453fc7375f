"""Compares several models on one task, item by item."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import isclose, isfinite

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from insidellms_ray.statistics.intervals import ClusterIds, FloatArray
from insidellms_ray.statistics.measures import encode_cluster_ids
from insidellms_ray.statistics.ranking import PairwiseSums, sum_pairwise_differences
from insidellms_ray.store.item_scores import ItemScores, read_item_scores
from insidellms_ray.store.manifest import RunEntry
from insidellms_ray.store.results import Results
from insidellms_ray.store.scores import RunScore


@dataclass(frozen=True)
class Cell:
    """One model's result on one task. `entries` are its run, or the members of its group."""

    results: Results
    score: RunScore
    entries: Sequence[RunEntry]

    @cached_property
    def has_value(self) -> bool:
        return self.score.value is not None and isfinite(self.score.value)


@dataclass(frozen=True)
class Standings:
    """The comparison of one task. Arrays are indexed by model, and are oriented so that higher is better."""

    estimates: FloatArray
    """Each model's (value, low, high) on the items that all scored models share. NaN where there is none."""
    wins: NDArray[np.bool_]
    """Whether model i is significantly better than model j."""
    shared_sums: PairwiseSums | None
    """The differences on the shared items. None unless the task is a rate, which can be averaged with others."""
    shared_count: int | None
    """The number of items that all scored models share, or None if they all have the same items."""
    is_tested: bool
    """False if a score is not a function of the stored item scores, as when a probe overrides `score`."""


def compare_models(cells: Mapping[int, Cell], model_count: int, level: float) -> Standings:
    """Compare `cells`, which are keyed by model index and all have a value, at confidence `level`."""
    sign = 1 if all(cell.score.higher_is_better for cell in cells.values()) else -1
    id_cache: dict[str, pa.Table] = {}
    items = {
        model: read_item_scores(cell.results.directory, cell.entries, cell.score.metric, id_cache)
        for model, cell in cells.items()
    }
    estimates = np.full((model_count, 3), np.nan)
    weights = {}
    for model, cell in cells.items():
        estimates[model] = cell.score.value, cell.score.ci_low, cell.score.ci_high
        if (weight := _find_item_weights(items[model], estimates[model, 0])) is not None:
            weights[model] = weight
    if not cells or len(weights) < len(cells):
        return Standings(
            _invert_if_lower_is_better(estimates, sign),
            np.zeros((model_count, model_count), bool),
            None,
            None,
            False,
        )

    positions = dict(zip(items, _align_items([scores.item_ids for scores in items.values()]), strict=True))
    values = np.full((model_count, 1 + max(indexes.max() for indexes in positions.values())), np.nan)
    for model, scores in items.items():
        values[model, positions[model]] = sign * weights[model] * scores.compute_values()
    clusters = _align_clusters(items, positions, values.shape[1])
    sums = shared_sums = sum_pairwise_differences(values, clusters)

    is_graded = ~np.isnan(values[list(cells)])
    is_shared = is_graded.all(axis=0)
    shared_count = None if np.array_equal(is_shared, is_graded.any(axis=0)) else int(is_shared.sum())
    if shared_count:
        for model, scores in items.items():
            selected = is_shared[positions[model]]
            estimates[model] = scores.estimate_score(level, selected)
            values[model, positions[model]] = sign * scores.compute_values(selected)
        shared_sums = sum_pairwise_differences(values, clusters)
    can_average = shared_count != 0 and _is_one_dataset(cells.values()) and all(map(_is_rate, items.values()))
    return Standings(
        _invert_if_lower_is_better(estimates, sign),
        sums.find_wins(level),
        shared_sums if can_average else None,
        shared_count,
        True,
    )


def _invert_if_lower_is_better(estimates: FloatArray, sign: int) -> FloatArray:
    """Return `estimates`, or one minus them if `sign` is negative."""
    return estimates if sign > 0 else 1 - estimates[:, [0, 2, 1]]


def _is_one_dataset(cells: Collection[Cell]) -> bool:
    """Return whether `cells` agree on the content of their items or on their source. Equal ids do not show that."""
    entries = [cell.entries[0] for cell in cells if len(cell.entries) == 1]
    contents, sources = (
        {entry.identity.get("dataset") for entry in entries},
        {entry.dataset.get("source") for entry in entries},
    )
    return len(contents) <= 1 or len(sources) <= 1


def _is_rate(items: ItemScores) -> bool:
    columns = items.columns[items.is_graded]
    if items.corpus_metric:
        return items.corpus_metric.is_rate(columns)
    return bool(columns.min() >= 0 and columns.max() <= 1)


def _find_item_weights(items: ItemScores, value: float) -> FloatArray | float | None:
    """Return the weights under which the mean of `items` is `value`: equal by item, or else equal by subset.

    Returns None if neither gives `value`.
    """
    if not items.is_graded.any():
        return None
    if items.corpus_metric:
        return 1.0
    subsets = np.repeat(np.arange(len(items.row_counts)), items.row_counts)
    graded_counts = np.bincount(subsets, items.is_graded)
    subset_weights = (graded_counts.mean() / np.maximum(1, graded_counts))[subsets]
    for weights in (1.0, subset_weights):
        if isclose((weights * items.columns[:, 0])[items.is_graded].mean(), value, abs_tol=1e-9):
            return weights
    return None


def _align_items(item_ids: Sequence[pa.ChunkedArray]) -> list[NDArray[np.int64]]:
    """Return a column number for each row of each model. The nth rows with an equal id share a column."""
    if all(ids.equals(item_ids[0]) for ids in item_ids):
        return [np.arange(len(item_ids[0]))] * len(item_ids)
    all_ids = pa.concat_arrays([chunk for ids in item_ids for chunk in ids.chunks])
    all_codes = all_ids.dictionary_encode(null_encoding="encode").indices.to_numpy().astype(np.int64)
    boundaries = np.cumsum([len(ids) for ids in item_ids])[:-1]
    keys = []
    for codes in np.split(all_codes, boundaries):
        order, occurrences = np.argsort(codes, kind="stable"), np.empty_like(codes)
        occurrences[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
        keys.append(occurrences * len(all_codes) + codes)
    return np.split(np.unique(np.concatenate(keys), return_inverse=True)[1], boundaries)


def _align_clusters(
    items: Mapping[int, ItemScores], positions: Mapping[int, NDArray[np.int64]], column_count: int
) -> ClusterIds:
    """Return the cluster id of each column. A failed row may lack the name that another model's row has."""
    names = np.full(column_count, None)
    for model, scores in items.items():
        if scores.cluster_names.null_count < len(scores.cluster_names):
            is_new = scores.cluster_names.is_valid().to_numpy() & np.equal(names[positions[model]], None)
            names[positions[model][is_new]] = scores.cluster_names.filter(is_new).to_pylist()
    return encode_cluster_ids(names.tolist())
