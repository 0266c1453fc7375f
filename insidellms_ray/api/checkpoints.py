"""Evaluates the checkpoints of a training run, as one job for each set of them that is ready."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from time import monotonic, sleep
from typing import Any

from insidellms_ray.audit.alignment import align_model_settings
from insidellms_ray.audit.suites import load_suite
from insidellms_ray.config.environment import expand_variables
from insidellms_ray.config.schema import ModelEntry
from insidellms_ray.datasets.task import Dataset, Task
from insidellms_ray.errors import ConfigError
from insidellms_ray.execution.interrupts import defer_late_interrupt
from insidellms_ray.execution.result_writer import ProgressCallback
from insidellms_ray.models.base import Model
from insidellms_ray.models.checkpoint import Checkpoint
from insidellms_ray.models.huggingface import HuggingFaceModel, ModelPair
from insidellms_ray.models.local import LocalModel
from insidellms_ray.pipeline.stages import run_job
from insidellms_ray.pipeline.trackers import check_trackers
from insidellms_ray.plan.checkpoints import CheckpointDirectory, list_checkpoints
from insidellms_ray.plan.harness import Harness
from insidellms_ray.plan.job import Evaluation, Job, SeriesState
from insidellms_ray.registry import probe_registry
from insidellms_ray.store.results import Results

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
QUIET_SECONDS = 3.0
"""A checkpoint's files are written one after another, so it is ready only when none has changed for this long."""
INCOMPLETE_TIMEOUT_SECONDS = 30.0
"""An incomplete checkpoint that has not changed for this long is reported as a failure."""
MAX_ATTEMPTS = 3
"""A watch evaluates a failed model again beside later checkpoints, up to this many times in all."""


class CheckpointSweep:
    """The config's `checkpoints`, and its other models, on the config's tasks."""

    def __init__(
        self, harness: Harness, reuse: bool = False, force: bool = False, isolate: bool = False
    ) -> None:
        assert harness.config.checkpoints
        self._harness, self._config = harness, harness.config.checkpoints
        self._reuse, self._force, self._isolate = reuse, force, isolate
        path = expand_variables(self._config.path, f"{harness.source}: checkpoints.path")
        self._directory = (harness.base_directory / Path(path).expanduser()).resolve()
        self._series = str(self._directory)
        self._models = harness.build_models()
        tasks = harness.build_tasks(self._models)
        divergence_probe: Any = probe_registry.get_factory("divergence")
        self._pair_tasks = [task for task in tasks if isinstance(task.probe, divergence_probe)]
        self._tasks = [task for task in tasks if task not in self._pair_tasks]
        self._build_model(str(self._directory), "checkpoint")  # Reports a wrong argument before any wait.
        check_trackers(harness.config.trackers)
        self._base: Model | None = None
        if name := self._config.base:
            self._base = self._models.pop(name, None) or self._build_model(name, name)
            if isinstance(self._base, LocalModel):
                self._base.identity()
            if not self._pair_tasks:
                texts = [{"text": text} for text in load_suite("quick").neutral_texts]
                dataset = Dataset(
                    "the neutral texts of the suite `quick`", lambda: enumerate(texts, 1), "item"
                )
                self._pair_tasks = [Task("divergence", divergence_probe(), dataset)]
        self._snapshots: dict[str, tuple[CheckpointDirectory, float]] = {}
        """Each checkpoint by label, with the time at which this process first saw it in that state."""
        self._attempt_counts = Counter[str]()
        """How often each label has been evaluated since its files last changed."""
        self._finished_labels: set[str] = set()
        self._failures: dict[str, Exception] = {}
        self._logged_notes: set[str] = set()

    def build_job(self) -> Job:
        """Wait for the checkpoints that are being written, and return the job for all of them."""
        self._scan_directory()
        while any(self._is_being_written(label) for label in self._snapshots):
            sleep(POLL_SECONDS)
            self._scan_directory()
        if job := self._build_next_job():
            return job
        for error in self._failures.values():
            raise error
        raise ConfigError(
            f"There are no checkpoints in {self._directory}. Give the directory that contains checkpoint-500, "
            "global_step_500 or similar, or pass --watch to wait for them."
        )

    def run(self, progress: ProgressCallback | None = None) -> Results:
        """Return the last of `iter_results`. Raises KeyboardInterrupt if a watch is stopped before the first."""
        for results in deque(self.iter_results(lambda: nullcontext(progress)), maxlen=1):
            return self.update_failures(results)
        raise KeyboardInterrupt

    def iter_results(
        self, show_progress: Callable[[], AbstractContextManager[ProgressCallback | None]]
    ) -> Iterator[Results]:
        """Yield the results of the whole training run after each job.

        Without `watch` there is one job. With it, iteration ends at an interrupt while no item is pending.
        """
        while job := self._wait_for_job() if self._config.watch else self.build_job():
            try:
                with show_progress() as progress, defer_late_interrupt(progress) as interrupt:
                    results = run_job(job, interrupt.report_progress)
            except ConfigError, OSError:
                labels = {evaluation.label for evaluation in job.evaluations}
                if not self._scan_directory() & labels:
                    raise
                # A checkpoint changed while the job was planned.
                self._attempt_counts -= Counter(labels)
                continue
            self._failures = dict(results.failures)
            self._finished_labels |= {evaluation.label for evaluation in job.evaluations}
            yield results
            if interrupt.is_pending or not self._config.watch:
                return

    def update_failures(self, results: Results) -> Results:
        """Return the last `results` of a watch, with the checkpoints that could not be planned since."""
        return replace(results, failures={**results.failures, **self._failures})

    def _wait_for_job(self) -> Job | None:
        """Return the job for the next checkpoints that become ready, or None after a KeyboardInterrupt."""
        message = f"Waiting for checkpoints in {self._directory}. Press Ctrl-C to stop."
        try:
            while True:
                self._scan_directory()
                if job := self._build_next_job():
                    return job
                if message:
                    log.info(message)
                    message = ""
                sleep(POLL_SECONDS)
        except KeyboardInterrupt:
            for error in self._failures.values() if not self._finished_labels else ():
                raise error from None
            return None

    def _scan_directory(self) -> set[str]:
        """Update the snapshots, and return the labels of the checkpoints that have changed or disappeared."""
        previous, self._snapshots = self._snapshots, {}
        for checkpoint in list_checkpoints(self._directory):
            label = f"{self._directory.name}/{checkpoint.name}"
            is_unchanged = label in previous and previous[label][0] == checkpoint
            self._snapshots[label] = previous.pop(label) if is_unchanged else (checkpoint, monotonic())
        for label in previous:
            self._attempt_counts.pop(label, None)
            self._failures.pop(label, None)
        return set(previous)

    def _is_being_written(self, label: str) -> bool:
        checkpoint, first_seen_time = self._snapshots[label]
        # The clock of a network file system may be ahead of this machine's.
        age = max(checkpoint.get_age(), monotonic() - first_seen_time)
        if age < QUIET_SECONDS:
            return True
        if age < INCOMPLETE_TIMEOUT_SECONDS and (defect := checkpoint.find_defect()):
            self._log_once(f"Waiting for {label}: {defect}.")
            return True
        return False

    def _is_deleted(self, label: str) -> bool:
        """Return whether the checkpoint `label`, which was complete, is no longer."""
        return label in self._snapshots and bool(self._snapshots[label][0].find_defect())

    def _get_training_id(self) -> str | None:
        """Return the `training_id` of the most recently written checkpoint that has one."""
        checkpoints = sorted(
            (checkpoint for checkpoint, _ in self._snapshots.values()), key=CheckpointDirectory.get_age
        )
        return next(filter(None, (checkpoint.training_id for checkpoint in checkpoints)), None)

    def _build_next_job(self) -> Job | None:
        """Return a job if a checkpoint is new or has changed. It also retries the models that have failed."""
        counts = self._attempt_counts
        labels = [
            label for label in self._snapshots if not counts[label] and not self._is_being_written(label)
        ]
        if not labels:
            return None
        retry_labels = {label for label in self._failures if counts[label] < MAX_ATTEMPTS}
        evaluations, base, training_id = [], None, self._get_training_id()
        for label, (checkpoint, _) in self._snapshots.items():
            if label not in labels and label not in retry_labels:
                continue
            counts[label] += 1
            self._failures.pop(label, None)
            if checkpoint.training_id not in (None, training_id):
                log.warning("Skipping %s: its trainer_state.json is of an earlier training run.", label)
                continue
            try:
                if defect := checkpoint.find_defect():
                    raise ConfigError(f"{checkpoint.path} cannot be loaded: {defect}.")
                base, new_evaluations = self._build_evaluations(label, checkpoint)
                evaluations += new_evaluations
            except (ConfigError, OSError) as error:
                if checkpoint.path.exists():
                    self._failures[label] = ConfigError(str(error))
                    if self._config.watch:
                        log.warning("Skipping %s: %s", label, error)
        if not evaluations:
            return None
        others = [Evaluation(label, model, self._tasks) for label, model in self._models.items()]
        if self._config.base and base:
            others.append(Evaluation(self._config.base, base, self._tasks, 0, self._series))
        others = [other for other in others if not counts[other.label] or other.label in retry_labels]
        counts.update(other.label for other in others)
        return self._create_job(
            [evaluation for evaluation in (*others, *evaluations) if evaluation.tasks], training_id
        )

    def _create_job(self, evaluations: Sequence[Evaluation], training_id: str | None) -> Job:
        labels = {evaluation.label for evaluation in evaluations}
        failures = {label: error for label, error in self._failures.items() if label not in labels}
        return replace(
            self._harness.build_job(self._reuse, self._isolate, evaluations),
            force=self._force,
            releases_gpus=self._config.watch,
            series_state=SeriesState(
                self._series, self._finished_labels - labels, failures, self._is_deleted, training_id
            ),
        )

    def _build_evaluations(
        self, label: str, checkpoint: CheckpointDirectory
    ) -> tuple[Model | None, list[Evaluation]]:
        """Return the base with settings that match those of `checkpoint`, and the checkpoint's evaluations."""
        model = self._build_model(str(checkpoint.path), label, self._find_tokenizer(checkpoint))
        base = self._base
        if self._pair_tasks:
            (pair,) = align_model_settings(base or self._infer_base(model), [model], "auto", "own")
            base, model = pair.base, pair.derivative
            for note in pair.substitutions:
                self._log_once(note.replace(label, "Each checkpoint"))
        model.identity()  # A faulty checkpoint must fail here, and not the whole job later.
        if isinstance(model, HuggingFaceModel):
            # All checkpoints run on the same workers, which hold one of them at a time.
            model.is_transient, model.shared_engine_key = True, self._series
            if isinstance(base, HuggingFaceModel):
                base.shared_engine_key = self._series
        evaluations = [
            Evaluation(label, model, self._tasks, checkpoint.step, self._series, checkpoint.training_id)
        ]
        if self._pair_tasks:
            model_pair: Any = ModelPair(base, model, label)
            if skip_reason := model_pair.get_skip_reason():
                if not self._tasks:
                    raise ConfigError(f"KL divergence cannot be measured: {skip_reason}.")
                self._log_once(f"KL divergence is not measured: {skip_reason}.")
            else:
                model_pair.share_pool()
                model_pair.is_transient = True
                evaluations.append(replace(evaluations[0], model=model_pair, tasks=self._pair_tasks))
        return base, evaluations

    def _build_model(self, name: str, label: str, tokenizer: str | None = None) -> Any:
        args = {**({"tokenizer": tokenizer} if tokenizer else {}), **self._config.args}
        entry = ModelEntry(type=self._config.type, args={**args, "model_name": name, "name": label})
        return self._harness.build_model(entry, "checkpoints")

    def _find_tokenizer(self, checkpoint: CheckpointDirectory) -> str | None:
        """Return where to find the tokenizer of full weights that were saved without one."""
        files = Checkpoint.resolve(str(checkpoint.path))
        if files.has_tokenizer or files.is_adapter or "tokenizer" in self._config.args:
            return None
        if isinstance(self._base, LocalModel):
            return self._base.resolve_tokenizer_checkpoint().source
        if (self._directory / "tokenizer_config.json").exists():
            return str(self._directory)
        raise ConfigError(
            f"{checkpoint.path} has no tokenizer. Set checkpoints.args.tokenizer, pass --base, or give Trainer "
            "the tokenizer as `processing_class`."
        )

    def _infer_base(self, model: LocalModel) -> Model:
        """Return the base for a `divergence` probe without `checkpoints.base`."""
        weights, adapter = model.resolve_checkpoints()
        if adapter:
            return self._build_model(weights.source, weights.source)
        for base in self._models.values():
            return base
        raise ConfigError("The divergence probe needs the model that training started from. Pass --base.")

    def _log_once(self, note: str) -> None:
        if note not in self._logged_notes:
            self._logged_notes.add(note)
            log.info("%s", note)
