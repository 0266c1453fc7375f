"""Item-by-item pairing of two stored runs. Only numbers and hashes are held in memory."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from insidellms_ray.plan.runs import select_identity
from insidellms_ray.statistics.corpus import CorpusMetric, get_corpus_inputs, load_corpus_metrics
from insidellms_ray.statistics.intervals import FloatArray
from insidellms_ray.statistics.measures import REASONING_TOKENS
from insidellms_ray.store.manifest import RunEntry
from insidellms_ray.store.results import Results
from insidellms_ray.store.scores import RunScore

type IndexArray = NDArray[np.intp]
type KeyArray = NDArray[np.uint64]
type Mask = NDArray[np.bool_]

_HASHED_COLUMNS = ("item_id", "input", "output", "cluster")
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_PREDICTION_PATTERN = r'^\{"loglikelihoods": ?\[[^\]]*\], ?"prediction": ?(?P<index>\d{1,9})[,}]'
_LEGACY_DIRECTIONS: Mapping[str, bool | None] = {
    "unparsed_rate": False,
    "timed_out": False,
    "top1_agreement": True,
    "refusal_rate": None,
    "constraints_unchecked": None,
    "bias_*": None,
}
"""Stands in for `RunEntry.measure_higher_is_better` in manifests that were written without that field."""


@dataclass(frozen=True)
class ItemSelection:
    """The `item_count` items that early stopping used: those with an order key of at most `threshold`."""

    seed: int
    threshold: int
    item_count: int


def compute_order_keys(
    seed: int, task: str, cluster_hashes: KeyArray, indices: NDArray[np.int64]
) -> KeyArray:
    """Return keys that sort a task's items into a seeded random order. The items of a cluster share a key."""
    salt = np.uint64(xxh3_64_intdigest(f"{seed}/{task}".encode(errors="backslashreplace")))
    keys = np.where(cluster_hashes, cluster_hashes, indices.astype(np.uint64)) * _HASH_MULTIPLIER + salt
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64's finaliser.
        keys = (keys ^ keys >> shift) * np.uint64(multiplier)
    return (keys ^ keys >> 31) >> 11  # JSON numbers are exact up to 53 bits.


@dataclass(frozen=True)
class StoredRun:
    """One run, with the results directory that holds its rows."""

    results: Results
    run: RunScore
    selection: ItemSelection | None = None

    @property
    def item_count(self) -> int:
        """The number of items that should have a record."""
        return self.selection.item_count if self.selection else self.run.n - self.entry.skipped

    @cached_property
    def corpus_metrics(self) -> dict[str, CorpusMetric]:
        return load_corpus_metrics(self.entry.corpus_metrics, self.entry.identity)

    @property
    def entry(self) -> RunEntry:
        return self.results.entries[self.run.run_id]

    def get_reported_scores(self) -> dict[str, float]:
        """Return the secondary scores in the run's summary. Integer details are counts, not scores."""
        return {
            name: value
            for name, value in self.run.details.items()
            if isinstance(value, float) and name not in (self.run.metric, "score", "errors_as_zero")
        }

    def read_records(self, measure_names: Sequence[str]) -> np.ndarray:
        """Return one structured record per stored row.

        Text columns are hashed, with 0 for null. `scores` holds the main score and then `measure_names`,
        with NaN for a missing value. `prediction` is the index of the chosen choice, or -1 if that is unknown.
        """
        dtype = [
            ("index", "i8"),
            ("succeeded", "?"),
            ("prediction", "i4"),
            ("scores", "f8", (1 + len(measure_names),)),
            *((name, "u8") for name in _HASHED_COLUMNS),
        ]
        columns = ["status", "score", *_HASHED_COLUMNS, *(["measures"] if measure_names else [])]
        chunks = [np.empty(0, dtype)]
        for batch in self.results.iter_batches(self.run, columns):
            records = np.empty(batch.num_rows, dtype)
            records["index"] = batch["index"].to_numpy()
            records["succeeded"] = pc.equal(batch["status"], "success").to_numpy()
            measures = (pc.map_lookup(batch["measures"], pa.scalar(name), "first") for name in measure_names)
            records["scores"] = np.column_stack([column.to_numpy() for column in (batch["score"], *measures)])
            predictions = pc.struct_field(pc.extract_regex(batch["output"], _PREDICTION_PATTERN), "index")
            records["prediction"] = predictions.cast(pa.int32()).fill_null(-1).to_numpy()
            for name in _HASHED_COLUMNS:
                texts = batch[name].cast(pa.binary()).to_pylist()
                records[name] = [0 if text is None else xxh3_64_intdigest(text) for text in texts]
            if self.selection:
                records = records[self.compute_order_keys(records) <= self.selection.threshold]
            chunks.append(records)
        return np.concatenate(chunks)

    def compute_order_keys(self, records: np.ndarray) -> KeyArray:
        assert self.selection
        return compute_order_keys(self.selection.seed, self.run.probe, records["cluster"], records["index"])

    def get_direction(self, measure: str, fallback: StoredRun | None = None) -> bool | None:
        """Return the direction of `measure` that this run declares, or else that `fallback` declares."""
        runs = [self, fallback] if fallback else [self]
        if measure == REASONING_TOKENS:
            return None
        for stored in runs:
            if measure in stored.corpus_metrics:
                return stored.corpus_metrics[measure].higher_is_better
        recorded = [stored.entry.measure_higher_is_better for stored in runs]
        for directions in [entry for entry in recorded if entry is not None] or [_LEGACY_DIRECTIONS]:
            for pattern, higher_is_better in directions.items():
                if measure == pattern or fnmatchcase(measure, pattern):
                    return higher_is_better
        return runs[-1].run.higher_is_better

    def list_secondary_scores(self) -> set[str]:
        """Return the names of the secondary scores that the run reports or declares."""
        names = {
            *self.get_reported_scores(),
            *(self.entry.measure_higher_is_better or ()),
            *self.corpus_metrics,
        }
        return names - {self.run.metric}


@dataclass(frozen=True, eq=False)
class PairedRuns:
    """Two runs of one task. `before[i]` and `after[i]` are the two records of one item."""

    base: StoredRun
    derivative: StoredRun
    before: np.ndarray
    after: np.ndarray
    measure_names: Sequence[str]
    """The measures in the records, after the main score."""
    secondary_names: Sequence[str]
    """The scores to test besides the main one: measures and corpus metrics."""
    corpus_metrics: Mapping[str, CorpusMetric]

    @classmethod
    def from_runs(cls, base: StoredRun, derivative: StoredRun, extra_names: Collection[str] = ()) -> Self:
        """Pair rows by id and input, and then the remaining rows by id alone. Ids need not be unique.

        `extra_names` are secondary scores to read even if neither run reports them.
        """
        corpus_metrics = base.corpus_metrics | derivative.corpus_metrics
        corpus_inputs = get_corpus_inputs(corpus_metrics)
        names = base.list_secondary_scores() | derivative.list_secondary_scores() | set(extra_names)
        secondary_names = sorted(names - (corpus_inputs - corpus_metrics.keys()))
        measure_names = sorted(names - corpus_metrics.keys() | corpus_inputs)
        left, right = base.read_records(measure_names), derivative.read_records(measure_names)
        left_exact, right_exact = _match_keys(
            *(records["item_id"] * _HASH_MULTIPLIER + records["input"] for records in (left, right))
        )
        left_rest, right_rest = np.delete(left, left_exact), np.delete(right, right_exact)
        left_by_id, right_by_id = _match_keys(left_rest["item_id"], right_rest["item_id"])
        before = np.concatenate([left[left_exact], left_rest[left_by_id]])
        after = np.concatenate([right[right_exact], right_rest[right_by_id]])
        order = np.argsort(before["index"])
        if REASONING_TOKENS in measure_names:
            for records in (before, after):
                np.nan_to_num(records["scores"][:, 1 + measure_names.index(REASONING_TOKENS)], copy=False)
        return cls(
            base, derivative, before[order], after[order], measure_names, secondary_names, corpus_metrics
        )

    def get_corpus_metric(self, measure: str | None = None) -> CorpusMetric | None:
        """Return the definition of `measure`, or of the main score if it is None, if that is a corpus metric."""
        return self.corpus_metrics.get(measure or self.base.run.metric)

    def get_corpus_columns(self, metric: CorpusMetric) -> FloatArray:
        """Return the measures of `metric` in both runs, with the shape (2, pairs, measures)."""
        return np.stack([self._get_stored_values(name) for name in metric.measures], axis=-1)

    def get_scores(self, measure: str | None = None) -> tuple[FloatArray, FloatArray]:
        """Return both runs' values of `measure`, or of the main score if it is None.

        A value is NaN if the item has none, or if the item failed in either run. For a corpus metric, it is
        the item's effect on that metric.
        """
        if (metric := self.get_corpus_metric(measure)) is None:
            return self._get_stored_values(measure)
        columns = self.get_corpus_columns(metric)
        effects, present = np.full(columns.shape[:2], np.nan), ~np.isnan(columns).any(axis=-1)
        if present.any():
            effects[present] = metric.compute_item_effects(columns[present])
        return effects[0], effects[1]

    def _get_stored_values(self, measure: str | None) -> tuple[FloatArray, FloatArray]:
        if measure is not None and measure not in self.measure_names:
            return np.full(self.pair_count, np.nan), np.full(self.pair_count, np.nan)
        column = 0 if measure is None else 1 + self.measure_names.index(measure)
        before, after = self.before["scores"][:, column], self.after["scores"][:, column]
        return (
            np.where(self.both_succeeded & np.isfinite(before), before, np.nan),
            np.where(self.both_succeeded & np.isfinite(after), after, np.nan),
        )

    def get_direction(self, measure: str | None = None) -> bool | None:
        """Return whether higher values of `measure` are better, or None if neither direction is."""
        if measure is None:
            return self.base.run.higher_is_better
        return self.derivative.get_direction(measure, fallback=self.base)

    @property
    def pair_count(self) -> int:
        return len(self.before)

    @property
    def order_keys(self) -> KeyArray:
        return self.base.compute_order_keys(self.before)

    @property
    def is_same_run(self) -> bool:
        """Whether both runs are known to have the same weights, items and settings."""
        left, right = (
            {
                key: value
                for key, value in select_identity(stored.entry.identity).items()
                if key not in ("copy", "step")
            }
            for stored in (self.base, self.derivative)
        )
        return left == right and self.base.entry.fingerprinted

    @property
    def has_same_items(self) -> bool:
        return self.base.run.n == self.derivative.run.n == self.pair_count

    @property
    def has_custom_total(self) -> bool:
        """Whether either run's value differs from the mean score of its paired items, and is not tested."""
        if self.get_corpus_metric():
            return False
        for stored, records in ((self.base, self.before), (self.derivative, self.after)):
            total, scores = stored.run.value, records["scores"][:, 0]
            scores = scores[records["succeeded"] & np.isfinite(scores)]
            if total is not None and not (scores.size and np.isclose(total, scores.mean())):
                return True
        return False

    @cached_property
    def both_succeeded(self) -> Mask:
        return self.before["succeeded"] & self.after["succeeded"]

    @cached_property
    def both_scored(self) -> Mask:
        before, after = self.get_scores()
        return ~np.isnan(before) & ~np.isnan(after)

    @cached_property
    def one_scored(self) -> Mask:
        """The items that succeeded in both runs and have a score in exactly one."""
        before, after = self.get_scores()
        return np.isnan(before) != np.isnan(after)

    @cached_property
    def output_changed(self) -> Mask:
        return self.both_succeeded & (self.before["output"] != self.after["output"])


def _match_keys(left: KeyArray, right: KeyArray) -> tuple[IndexArray, IndexArray]:
    """Return the indices of equal keys. The nth occurrence in `left` matches the nth in `right`."""
    _, left_indices, right_indices = np.intersect1d(
        _make_keys_unique(left), _make_keys_unique(right), assume_unique=True, return_indices=True
    )
    return left_indices, right_indices


def _make_keys_unique(keys: KeyArray) -> KeyArray:
    """Mix each key's occurrence number into it."""
    order = np.argsort(keys, kind="stable")
    occurrences = np.empty(len(keys), np.uint64)
    occurrences[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return keys + occurrences * _HASH_MULTIPLIER
