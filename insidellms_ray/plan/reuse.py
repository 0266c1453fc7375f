"""Decides what each run takes from the store: its rows, cached replies, or nothing.

Executing a stored run again creates a new *attempt*, which has its own run id.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import count

import numpy as np
from numpy.typing import NDArray

from insidellms_ray.plan.identity import compute_digest, hash_project_sources
from insidellms_ray.plan.job import Job
from insidellms_ray.plan.runs import ResolvedModel, Run, compute_run_id
from insidellms_ray.store.attempts import copy_missing_rows, merge_attempt
from insidellms_ray.store.directory import OutputDirectory
from insidellms_ray.store.history import SUMMARY_NAME
from insidellms_ray.store.manifest import Manifest, RunEntry
from insidellms_ray.store.parts import ComputeCost, RunParts
from insidellms_ray.store.replies import ReplyCache
from insidellms_ray.store.scores import count_run
from insidellms_ray.store.values import to_json_value


def apply_stored_results(
    job: Job, runs: Sequence[Run], directory: OutputDirectory, manifest: Manifest, cleanup: ExitStack
) -> list[Run]:
    """Return `runs` with their final ids, their stored items marked, and the cached replies they may use.

    `manifest` is the one that the previous command left in `directory`.
    """
    stored_runs = _StoredRuns(job, directory, manifest)
    runs = [stored_runs.select_attempt(run) for run in runs]
    cache = ReplyCache(directory, {run.entry.run_id for run in runs})
    cleanup.callback(cache.close)

    def attach_cache(run: Run) -> Run:
        predecessor_id = stored_runs.find_predecessor(run)
        indexes = {
            model: index
            for model in (run.models if run.pending.any() else [])
            if (index := cache.build_index(stored_runs.list_cache_sources(run, model), predecessor_id))
        }
        regrade = run.regrade and attach_cache(run.regrade)
        return replace(run, reply_cache=cache, reply_indexes=indexes, regrade=regrade)

    return list(map(attach_cache, runs))


def select_regrades(runs: Sequence[Run]) -> list[Run] | None:
    """Return `runs` with each completed retry replaced by its `regrade`, or None if there is none.

    A retry runs only the failed items, and the probe may grade the others differently by now.
    """
    regrades = {run: run.regrade for run in runs if run.regrade and not run.pending.any()}
    return [regrades.get(run, run) for run in runs] if regrades else None


def merge_repeated_runs(runs: Sequence[Run], directory: OutputDirectory) -> tuple[list[Run], set[str]]:
    """Merge each finished run into an earlier attempt with the same results, if there is one.

    Returns the runs with their final ids, and the ids of those whose rows were all stored already.
    """
    merged_runs, unchanged_run_ids = [], set()
    for run in runs:
        entry, is_unchanged = run.entry, False
        if not run.pending.any():
            if run.retry:
                copy_missing_rows(directory, run.retry, run.entry, ComputeCost())
            entry, is_unchanged = merge_attempt(directory, run.entry, run.earlier_attempts)
        merged_runs.append(replace(run, entry=entry))
        if is_unchanged:
            unchanged_run_ids.add(entry.run_id)
    return merged_runs, unchanged_run_ids


def mark_skipped_items(runs: Sequence[Run], directory: OutputDirectory) -> list[Run]:
    """Return `runs` with every item that has no stored row counted as skipped by early stopping."""
    return [
        replace(run, entry=replace(run.entry, skipped=count_run(directory, run.entry).missing))
        for run in runs
    ]


class _StoredRuns:
    """The runs in an output directory, and how the previous command ended."""

    def __init__(self, job: Job, directory: OutputDirectory, manifest: Manifest) -> None:
        self._force, self._directory, self._manifest = job.force, directory, manifest
        self._stops_early = job.schedule_batches is not None
        self._run_ids = {name.removeprefix("run_id=") for name in directory.list_names("results")}
        self._latest_run_ids = {entry.run_id for entry in manifest.runs}
        self._was_interrupted = not manifest.finished and not directory.exists(SUMMARY_NAME)
        self._entries = {entry.run_id: entry for entry in (*manifest.earlier_runs, *manifest.runs)}
        self._recency = {run_id: position for position, run_id in enumerate(self._entries)}
        self._run_ids_by_labels = {
            (entry.model, entry.probe): entry.run_id for entry in self._entries.values()
        }
        self._source_digests: dict[frozenset[str], str | None] = {}
        self._run_ids_by_model = defaultdict[tuple[str, int], list[str]](list)
        for run_id, entry in self._entries.items():
            models = [entry.identity.get("model"), *entry.identity.get("judges", {}).values()]
            for digest in set(map(compute_digest, models)):
                self._run_ids_by_model[digest, entry.identity.get("copy", 0)].append(run_id)

    def select_attempt(self, run: Run) -> Run:
        """Return `run` as a continuation of its most recent attempt, or as a new attempt."""
        modules = run.probe_fingerprint.modules
        if modules not in self._source_digests:
            self._source_digests[modules] = (
                None if self._directory.in_memory else hash_project_sources(modules)
            )
        attempts: list[RunEntry] = []
        for new_attempt in _generate_attempts(
            replace(run.entry, source_digest=self._source_digests[modules])
        ):
            if new_attempt.run_id not in self._run_ids:
                break
            attempts.insert(0, new_attempt)
        if not attempts:
            return replace(run, entry=new_attempt)
        attempts.sort(key=lambda attempt: self._recency.get(attempt.run_id, -1), reverse=True)
        previous = attempts[0]
        stored_entry = self._entries.get(previous.run_id, replace(previous, source_digest=None))
        counts = RunParts(self._directory, previous.run_id).count_rows(previous.n)
        is_latest = previous.run_id in self._latest_run_ids
        is_complete = len(counts.succeeded_indexes) == previous.n or (is_latest and self._manifest.finished)
        # A model without a fingerprint may have changed since its job finished.
        is_stale = not run.trusted and is_complete and (self._manifest.finished or not is_latest)
        if is_latest and stored_entry.skipped and not self._stops_early:
            is_stale = False  # A full run resumes one that early stopping ended.
        if self._force or is_stale:
            return replace(run, entry=new_attempt, earlier_attempts=attempts if run.trusted else ())

        was_interrupted = is_latest and self._was_interrupted

        def build_attempt(entry: RunEntry, source_ids: tuple[str, ...], pending: NDArray[np.bool_]) -> Run:
            """`source_ids` are the attempts whose replies an untrusted model may use."""
            mergeable = [other for other in attempts if run.trusted or other.run_id in source_ids]
            # An interrupted command may have stored every row and not yet merged them.
            is_unmerged = pending.any() or was_interrupted
            return replace(
                run,
                entry=replace(entry, cache_source_run_ids=() if run.trusted else source_ids),
                pending=pending,
                earlier_attempts=[other for other in mergeable if other is not entry and is_unmerged],
            )

        source_ids = tuple(stored_entry.cache_source_run_ids)
        all_source_ids = (*source_ids, previous.run_id)
        succeeded = np.zeros(previous.n, bool)
        succeeded[counts.succeeded_indexes] = True
        if run.probe_fingerprint.is_builtin:
            return build_attempt(previous, source_ids, ~succeeded)
        # A user's probe can depend on anything, so its rows are kept only to resume a run of the same code.
        has_same_source = previous.source_digest and previous.source_digest == stored_entry.source_digest
        if not has_same_source or (is_complete and not was_interrupted):
            repeat = build_attempt(new_attempt, all_source_ids, run.pending)
            return replace(repeat, cached_item_count=len(counts.succeeded_indexes))
        resumed = build_attempt(previous, source_ids, ~succeeded)
        if (
            not was_interrupted
            and len(counts.succeeded_indexes) + counts.error_count == previous.n
            and succeeded.any()
        ):
            return replace(
                resumed,
                regrade=replace(build_attempt(new_attempt, all_source_ids, succeeded), retry=previous),
            )
        return resumed

    def find_predecessor(self, run: Run) -> str | None:
        """Return the id of the previous attempt of `run`, or else of the latest run with the same labels."""
        if run.earlier_attempts:
            return run.earlier_attempts[0].run_id
        return self._run_ids_by_labels.get((run.entry.model, run.entry.probe))

    def list_cache_sources(self, run: Run, model: ResolvedModel) -> tuple[str, ...]:
        """Return the ids of the runs whose replies `run` may use for `model`, oldest first."""
        if self._force:
            return ()
        if not model.trusted:
            return tuple(run.entry.cache_source_run_ids)
        # A model that is listed twice is run twice, so each copy has its own replies.
        return tuple(
            self._run_ids_by_model[compute_digest(to_json_value(model.identity)), run.entry.identity["copy"]]
        )


def _generate_attempts(entry: RunEntry) -> Iterator[RunEntry]:
    yield entry
    for attempt in count(2):
        identity = {**entry.identity, "attempt": attempt}
        yield replace(entry, run_id=compute_run_id(identity), identity=identity)
