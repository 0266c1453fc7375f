"""Expands a job into runs, and computes the identity of each."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from inspect import iscoroutinefunction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from insidellms_ray.datasets.task import Task
from insidellms_ray.diagnostics.redaction import find_secrets, mask_secrets, redact_secrets
from insidellms_ray.errors import ConfigError
from insidellms_ray.models.adapted import AdaptedModel, needs_adapting
from insidellms_ray.models.base import EngineModel, Model
from insidellms_ray.plan.identity import (
    SCALAR_TYPES,
    Fingerprint,
    compute_digest,
    fingerprint_model,
    fingerprint_probe,
    get_attributes,
)
from insidellms_ray.plan.items import ItemSpool
from insidellms_ray.plan.job import Job
from insidellms_ray.repeats import check_repeats
from insidellms_ray.store.manifest import RunEntry
from insidellms_ray.store.replies import ReplyCache, ReplyIndex

REVISION = 1
"""Increment it with any change to the pipeline that changes rows, so that older rows are not reused."""


@dataclass(frozen=True, eq=False)
class ResolvedModel:
    """A model that is known to exist, behind the engine contract, with its identity."""

    model: EngineModel
    original: Model
    """The object that the job holds. It differs from `model` if it needed an adapter."""
    identity: Mapping[str, Any]
    trusted: bool
    """Whether its stored replies are assumed to be what it would return now."""
    has_user_code: bool


@dataclass(frozen=True, eq=False)
class Run:
    """One model × probe × dataset. The fields after `trusted` are set once the store has been read."""

    entry: RunEntry
    task: Task
    items: ItemSpool
    model: ResolvedModel
    judges: Mapping[str, ResolvedModel]
    """The models among the probe's attributes."""
    probe_fingerprint: Fingerprint
    pending: NDArray[np.bool_]
    """True at the index of each item that has no successful row yet."""
    trusted: bool
    """Whether every model that the run calls is trusted."""
    reply_cache: ReplyCache = None  # type: ignore[assignment]
    reply_indexes: Mapping[ResolvedModel, ReplyIndex] = field(default_factory=dict)
    earlier_attempts: Sequence[RunEntry] = ()
    """The stored attempts that this one is merged into if their rows are identical, most recent first."""
    regrade: Run | None = None
    """For a retry of failed items by a user's probe: a new attempt whose pending items are all the others."""
    retry: RunEntry | None = None
    """For such a regrade: the attempt that has the rows of the retried items."""
    cached_item_count: int = 0
    """The number of pending items that succeeded in the previous attempt, whose replies are cached."""

    @property
    def models(self) -> list[ResolvedModel]:
        return [self.model, *self.judges.values()]

    @property
    def has_user_code(self) -> bool:
        return self.probe_fingerprint.has_user_code or any(model.has_user_code for model in self.models)


def identify_runs(job: Job, cleanup: ExitStack) -> list[Run]:
    """Return the job's runs, after every check that needs neither a loaded model nor the store."""
    pairs = [(evaluation, task) for evaluation in job.evaluations for task in evaluation.tasks]
    for (label, name), count in Counter((evaluation.label, task.name) for evaluation, task in pairs).items():
        if count > 1:
            raise ConfigError(f"{label} / {name} is listed twice. Give each entry its own `name`.")
    tasks = {id(task): task for _, task in pairs}
    for task in tasks.values():
        _check_probe(task, job)
    spools = {key: _spool_items(task, cleanup) for key, task in tasks.items()}
    fingerprints = {key: fingerprint_probe(task.probe, task.run_kwargs) for key, task in tasks.items()}
    resolved_models: dict[int, ResolvedModel] = {}

    def resolve_model(model: Model) -> ResolvedModel:
        if id(model) not in resolved_models:
            resolved_models[id(model)] = _resolve_model(model, job.reuse)
        return resolved_models[id(model)]

    runs, copy_counts = [], Counter[str]()
    for evaluation, task in pairs:
        model, items, fingerprint = resolve_model(evaluation.model), spools[id(task)], fingerprints[id(task)]
        check_repeats(task.name, task.probe, {**model.model.generation, **task.generation, **task.run_kwargs})
        for method_name in task.probe.scoring_methods if fingerprint.is_builtin_class else ():
            if method_name not in model.model.scoring_methods:
                raise ConfigError(
                    f"{task.name} needs log-likelihoods, and the model {evaluation.label!r} does not support "
                    f"`{method_name}`. Use a generation task, or load the weights as a huggingface or vllm model."
                )
        judges = {name: resolve_model(judge) for name, judge in _find_judges(task)}
        identity: dict[str, Any] = {
            "revision": REVISION,
            "model": model.identity,
            "judges": {name: judge.identity for name, judge in judges.items()},
            "probe": fingerprint.to_identity(),
            "dataset": items.digest,
            "generation": mask_secrets({**model.model.generation, **task.generation}),
            "seed": job.seed,
        }
        if task.probe.scores_raw_text and fingerprint.is_builtin and not items.has_messages:
            identity["uses_chat_template"] = bool(
                identity["generation"].get("chat_template") or task.run_kwargs.get("chat_template")
            )
        if evaluation.step is not None:
            identity["step"] = evaluation.step
        # The same run under a second label is run again, so that its rows have that label.
        digest = compute_run_id(identity)
        identity["copy"] = copy_counts[digest]
        copy_counts[digest] += 1
        entry = RunEntry(
            run_id=compute_run_id(identity),
            model=evaluation.label,
            probe=task.name,
            n=items.count,
            group=task.group,
            step=evaluation.step,
            series=evaluation.series,
            training_id=evaluation.training_id,
            metric=task.probe.metric,
            higher_is_better=task.probe.higher_is_better,
            measure_higher_is_better=dict(task.probe.measure_higher_is_better),
            corpus_metrics={name: vars(metric) for name, metric in task.probe.corpus_metrics.items()},
            fingerprinted=not fingerprint.holds_unfingerprinted_model
            and all(resolved.model.fingerprinted for resolved in (model, *judges.values())),
            identity=identity,
            dataset=mask_secrets({"source": task.dataset.source, **task.dataset.info}),
        )
        pending, trusted = np.ones(entry.n, bool), entry.fingerprinted or job.reuse
        runs.append(Run(entry, task, items, model, judges, fingerprint, pending, trusted))
    return runs


def select_identity(identity: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the part of a run's `identity` that can affect its rows: all but a chat template that it does not use."""
    if identity.get("uses_chat_template", True):
        return identity
    return {**identity, "model": {**identity["model"], "chat_template": None}}


def compute_run_id(identity: Mapping[str, Any]) -> str:
    return compute_digest(select_identity(identity))


def collect_secrets(job: Job, runs: Sequence[Run]) -> tuple[str, ...]:
    """Return the secrets in the job's config and in its models, for redaction from error messages."""
    secrets = set(find_secrets(job.config))
    for resolved in {model for run in runs for model in run.models}:
        secrets.update(resolved.model.get_secrets())
        if resolved.original is not resolved.model:
            secrets.update(find_secrets(get_attributes(resolved.original)))
    return tuple(secrets)


def _check_probe(task: Task, job: Job) -> None:
    _reject_async_methods(task.probe, "run", "run_batch", "evaluate_single")
    try:
        task.probe.check_setup()
    except Exception as error:
        message = str(error) if isinstance(error, ConfigError) else f"{task.name} cannot run here: {error!r}"
        raise ConfigError(redact_secrets(message, find_secrets(job.config))) from None


def _spool_items(task: Task, cleanup: ExitStack) -> ItemSpool:
    items = ItemSpool(task)
    cleanup.callback(items.close)
    if not items.count:
        raise ConfigError(f"{task.dataset.source} has no items for {task.name!r}.")
    return items


def _find_judges(task: Task) -> Iterator[tuple[str, Model]]:
    """Yield the models that are attributes of the probe, or elements of a list, tuple or dict attribute."""
    for name, value in get_attributes(task.probe).items():
        if isinstance(value, Model):
            yield name, value
        elif type(value) in (list, tuple, dict):
            for position, child in enumerate(value.values() if type(value) is dict else value):
                if type(child) not in SCALAR_TYPES and isinstance(child, Model):
                    yield f"{name}[{position}]", child


def _reject_async_methods(instance: object, *method_names: str) -> None:
    for name in method_names:
        if iscoroutinefunction(getattr(instance, name, None)):
            raise ConfigError(
                f"{type(instance).__name__}.{name} is `async`. Make it a plain `def`: "
                "items already run concurrently."
            )


def _resolve_model(model: Model, reuse: bool) -> ResolvedModel:
    _reject_async_methods(model, "generate", "chat", "loglikelihood")
    is_builtin = not needs_adapting(model) and type(model).__module__.startswith("insidellms_ray.")
    fingerprint = None if is_builtin else fingerprint_model(model)
    engine_model: Any = model
    if fingerprint and needs_adapting(model):
        inherited_identity = model.refresh_identity() if isinstance(model, EngineModel) else {}
        engine_model = AdaptedModel(model, {**inherited_identity, **fingerprint.to_identity()})
    identity = {**engine_model.refresh_identity(), "generation": engine_model.generation}
    if fingerprint:
        identity["source"] = fingerprint.source
    trusted = engine_model.fingerprinted or reuse
    return ResolvedModel(engine_model, model, identity, trusted, has_user_code=not is_builtin)
