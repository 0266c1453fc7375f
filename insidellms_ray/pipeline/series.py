"""Keeps the results of a training run whole while its checkpoints are written and deleted."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from insidellms_ray.plan.identity import compute_digest
from insidellms_ray.plan.job import Job, SeriesState
from insidellms_ray.plan.runs import Run
from insidellms_ray.store.directory import OutputDirectory
from insidellms_ray.store.manifest import Manifest, RunEntry
from insidellms_ray.store.results import count_run
from insidellms_ray.store.values import to_json_value

log = logging.getLogger(__name__)

_PER_MODEL_KEYS = ("model", "step", "copy", "attempt")
_MODEL_SETTING_KEYS = ("engine", "engine_version", "dtype", "max_length", "base")


def add_earlier_steps(
    job: Job, runs: Sequence[Run], directory: OutputDirectory, manifest: Manifest
) -> list[Run]:
    """Return `runs` and the complete stored runs of their series' other steps, in step order.

    A stored run is added only if it has the task and the model settings of one of `runs`. It has no pending
    items, so its checkpoint need not exist any more.
    """
    if not any(run.entry.series for run in runs):
        return list(runs)
    finished_labels = job.series_state.finished_labels if job.series_state else ()
    training_id = job.series_state and job.series_state.training_id
    runs_by_task = {_get_task_key(run.entry): run for run in runs}
    settings = {_get_settings_key(run.entry) for run in runs if run.entry.series}
    current_entries = {id(run.entry) for run in runs}
    entries: dict[tuple[str, str], RunEntry] = {}
    for entry in (*manifest.earlier_runs, *manifest.runs, *(run.entry for run in runs)):
        if id(entry) not in current_entries and not (
            (entry.model in finished_labels or (entry.series and _get_settings_key(entry) in settings))
            and (not training_id or entry.training_id in (None, training_id))
            and _get_task_key(entry) in runs_by_task
            and not count_run(directory, entry).missing
        ):
            continue
        replaced = entries.get((entry.model, entry.probe))
        if replaced and entry.step and _hash_model(replaced) != _hash_model(entry):
            # Training was restarted from an earlier step, so the later stored steps are of other weights.
            entries = {
                key: other
                for key, other in entries.items()
                if other.series != entry.series
                or (other.step or 0) <= entry.step
                or other.model in finished_labels
            }
        entries[entry.model, entry.probe] = entry
    current_labels = {run.entry.model for run in runs}
    stored_runs = [
        replace(
            runs_by_task[_get_task_key(entry)],
            entry=entry,
            pending=np.zeros(entry.n, bool),
            reply_indexes={},
            earlier_attempts=(),
            regrade=None,
            retry=None,
            cached_item_count=0,
        )
        for entry in entries.values()
        if entry.model not in current_labels
    ]
    return sorted([*stored_runs, *runs], key=lambda run: -1 if run.entry.step is None else run.entry.step)


def drop_deleted_checkpoints(
    state: SeriesState, runs: Sequence[Run], failures: Mapping[str, Exception]
) -> tuple[list[Run], dict[str, Exception]]:
    """Return `runs` and all failures, without the unfinished work on checkpoints that have been deleted."""
    deleted_labels = [label for label in failures if state.is_deleted(label)]
    for label in deleted_labels:
        log.warning("%s was deleted before its evaluation finished.", label)
    return (
        [run for run in runs if run.entry.model not in deleted_labels or not run.pending.any()],
        {
            label: error
            for label, error in {**state.failures, **failures}.items()
            if label not in deleted_labels
        },
    )


def _get_task_key(entry: RunEntry) -> tuple[str, str]:
    task_identity = {key: value for key, value in entry.identity.items() if key not in _PER_MODEL_KEYS}
    return entry.probe, compute_digest(to_json_value(task_identity))


def _get_settings_key(entry: RunEntry) -> tuple[str | None, str]:
    model = entry.identity["model"]
    return entry.series, compute_digest(to_json_value([model.get(key) for key in _MODEL_SETTING_KEYS]))


def _hash_model(entry: RunEntry) -> str:
    return compute_digest(to_json_value(entry.identity["model"]))
