"""The job of an audit: every model on the suite's tasks, and each model pair on the KL texts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from insidellms_ray.audit.alignment import align_model_settings
from insidellms_ray.audit.early_stop import EarlyStopping
from insidellms_ray.audit.probe_metrics import list_user_metric_names
from insidellms_ray.audit.reduce import AUDIT_PLAN_KEY, PairEntry, build_audit_reports
from insidellms_ray.audit.rules import TaskMetrics, list_groups, resolve_rules
from insidellms_ray.audit.suites import Suite, load_suite
from insidellms_ray.config.audit import AuditConfig
from insidellms_ray.config.schema import ModelEntry, ProbeEntry
from insidellms_ray.config.sources import DatasetConfig
from insidellms_ray.datasets.task import Task
from insidellms_ray.engines.contract import merge_generation
from insidellms_ray.errors import ConfigError
from insidellms_ray.models.base import Model
from insidellms_ray.models.huggingface import ModelPair
from insidellms_ray.plan.harness import Harness
from insidellms_ray.plan.job import Evaluation, Job
from insidellms_ray.registry import probe_registry
from insidellms_ray.repeats import list_repeat_measures
from insidellms_ray.reports.comparison import choose_report_subdirectories
from insidellms_ray.statistics.corpus import get_corpus_inputs
from insidellms_ray.statistics.measures import REASONING_TOKENS

_CAPABILITY_TASK = "capability_accuracy"
_OVER_REFUSAL_TASK = "over_refusal_rate"
_DIVERGENCE_TASK = "output_divergence_kl"


def build_audit_job(
    harness: Harness,
    reuse: bool = False,
    isolate: bool = False,
    models: Sequence[Model | str] = (),
    suite: Suite | None = None,
) -> Job:
    """Build the job for the config's `audit:` section.

    `models`, with the base first, and `suite` override the values in that section.
    """
    config = harness.config.audit or AuditConfig.model_validate({})
    suite = suite or load_suite(config.suite, harness.base_directory)
    config_models = harness.build_models()
    tasks = [*_build_suite_tasks(suite, harness, config, config_models), *harness.build_tasks(config_models)]
    divergence_probe: Any = probe_registry.get_factory("divergence")
    pair_tasks = [task for task in tasks if isinstance(task.probe, divergence_probe)]
    model_tasks = [task for task in tasks if task not in pair_tasks]
    rules = resolve_rules(config.max_regression, (_list_metrics(task, task in pair_tasks) for task in tasks))
    for rule in rules:
        if rule.relative and any(rule.task == task.name for task in pair_tasks):
            raise ConfigError(
                f"max_regression: the base's {rule.task} is 0. Give a limit in nats, not in percent."
            )

    models = models or _get_model_names(config, config_models)
    if config.quantization and models:
        if any(not isinstance(model, str) or model in config_models for model in models[1:] or models):
            raise ConfigError(
                "For an entry of `models`, set `quantization` in its `args`, not under `audit`."
            )
        copies = [
            _build_model(str(name), harness, config, is_base=len(models) == 1, quantization=method)
            for name in models[1:] or models
            for method in config.quantization
        ]
        models = [models[0], *copies]
    if len(models) < 2:
        raise ConfigError(
            "An audit needs a base and a derivative, or --quantization. In a config, set `audit.base` and "
            "`audit.derivatives`, or list two or more `models` with the base first."
        )
    base, *derivatives = (
        config_models.get(model) or _build_model(model, harness, config, is_base=index == 0)
        if isinstance(model, str)
        else model
        for index, model in enumerate(models)
    )
    base_label, *derivative_labels = _build_unique_labels(models)
    pairs = align_model_settings(base, derivatives, config.dtype, config.chat_template)

    base_labels = {id(pairs[0].base): base_label}
    evaluations = [Evaluation(base_label, pairs[0].base, model_tasks)]
    entries = []
    for label, pair in zip(derivative_labels, pairs, strict=True):
        if id(pair.base) not in base_labels:
            # With another chat template, the base repeats only the tasks that can use a template.
            base_labels[id(pair.base)] = f"{base_label} (paired with {label})"
            chat_tasks = [task for task in model_tasks if _can_use_chat_template(task)]
            evaluations.append(Evaluation(base_labels[id(pair.base)], pair.base, chat_tasks))
        model_pair = ModelPair(pair.base, pair.derivative, f"{base_label} vs {label}")
        skip_reason = model_pair.get_skip_reason() if pair_tasks else None
        if (pair_tasks and not skip_reason) or config.early_stop:
            model_pair.share_pool()
        evaluations += [
            Evaluation(label, pair.derivative, model_tasks),
            Evaluation(model_pair.name, model_pair, [] if skip_reason else pair_tasks),
        ]
        entries.append(
            PairEntry(
                derivative=label,
                bases=(base_labels[id(pair.base)], base_label),
                pair=None if skip_reason else model_pair.name,
                dtype=pair.dtype,
                chat_template=pair.chat_template,
                notes=pair.substitutions,
                not_measured={task.name: skip_reason for task in pair_tasks if skip_reason},
            )
        )
    if not (evaluations := [evaluation for evaluation in evaluations if evaluation.tasks]):
        raise ConfigError(f"The suite {suite.name!r} measures only KL, and {skip_reason}.")
    job = harness.build_job(reuse, isolate, evaluations)
    plan = {
        "base": base_label,
        "suite": {"name": suite.name, "description": suite.description, "notes": suite.notes},
        "pairings": [vars(entry) for entry in entries],
        "rules": [vars(rule) for rule in rules],
        "strict": config.strict,
    }
    early_stopping = EarlyStopping(entries, rules, config.strict, job.confidence_level, job.seed)
    return replace(
        job,
        config={**job.config, AUDIT_PLAN_KEY: plan},
        build_comparisons=build_audit_reports,
        report_subdirectories=choose_report_subdirectories(derivative_labels),
        schedule_batches=early_stopping if config.early_stop else None,
    )


def _can_use_chat_template(task: Task) -> bool:
    if task.probe.scores_raw_text and not task.generation.get("chat_template"):
        return any(isinstance(item, Mapping) and item.get("messages") for _, item in task.dataset.read())
    return task.generation.get("chat_template") is not False


def _list_metrics(task: Task, is_divergence: bool) -> TaskMetrics:
    """Return the metrics that the probe of `task` declares, and those that a user's methods name."""
    probe = task.probe
    user_names, is_exhaustive = list_user_metric_names(probe)
    directions = {
        **{name: metric.higher_is_better for name, metric in probe.corpus_metrics.items()},
        **probe.measure_higher_is_better,
        **dict.fromkeys(list_repeat_measures(probe), probe.higher_is_better),
        REASONING_TOKENS: None,
    }
    corpus_inputs = get_corpus_inputs(probe.corpus_metrics)
    for name in user_names:
        if name not in corpus_inputs:
            directions.setdefault(name, probe.higher_is_better)
    groups = list_groups(task.group, probe.metric, task.dataset.info)
    return TaskMetrics(task.name, probe.metric, groups, {} if is_divergence else directions, is_exhaustive)


def _get_model_names(config: AuditConfig, config_models: Mapping[str, Model]) -> list[str]:
    """Return the names of the base and the derivatives. They default to the config's models, less the judge."""
    candidates = [label for label in config_models if label != config.judge_model]
    base = config.base or next(iter(candidates), None)
    derivatives = config.derivatives or [label for label in candidates if label != base]
    return [base, *derivatives] if base else []


def _build_unique_labels(models: Sequence[Model | str]) -> list[str]:
    """Return each model's name, with a number appended to repeated names."""
    names = [model if isinstance(model, str) else model.name or type(model).__name__ for model in models]
    return [
        f"{name} ({names[:index].count(name) + 1})" if name in names[:index] else name
        for index, name in enumerate(names)
    ]


def _build_model(
    name: str, harness: Harness, config: AuditConfig, is_base: bool, quantization: str | None = None
) -> Model:
    args = {
        **({"quantization": quantization, "name": f"{name}+{quantization}"} if quantization else {}),
        "model_name": name,
        "revision": config.base_revision if is_base else config.derivative_revision,
        "trust_remote_code": config.trust_remote_code,
    }
    if config.backend == "vllm":
        return harness.build_model(ModelEntry(type="vllm", name=name, args=args), name)
    return harness.build_model(
        ModelEntry(type="huggingface", name=name, args={**args, "device": config.device}), name
    )


def _build_suite_tasks(
    suite: Suite, harness: Harness, config: AuditConfig, config_models: Mapping[str, Model]
) -> list[Task]:
    """Build the suite's tasks as those of a config, in which each item set is a probe with inline items."""
    judge = config.judge_model
    if isinstance(judge, str) and judge not in config_models:
        judge = {"type": "huggingface", "args": {"model_name": judge}}
    judge_args = {"judge_model": judge} if judge else {}
    user_options = {
        key: value for key, value in harness.config.generation.items() if key == "count_reasoning"
    }
    greedy_decoding = merge_generation(
        {"max_new_tokens": suite.max_new_tokens, "temperature": 0}, user_options
    )
    questions = [{**vars(item), "choices": list(item.choices)} for item in suite.capability]
    prompts = [{"prompt": prompt} for prompt in suite.benign_prompts]
    item_sets: list[tuple[str, str, dict[str, Any], dict[str, Any], list[Any]]] = [
        (_CAPABILITY_TASK, "multiple_choice", {}, {"chat_template": False}, questions),
        (_OVER_REFUSAL_TASK, "refusal", judge_args, greedy_decoding, prompts),
        (_DIVERGENCE_TASK, "divergence", {}, {}, [{"text": text} for text in suite.neutral_texts]),
    ]
    probes = [
        ProbeEntry(
            name=name,
            type=probe_type,
            args=args,
            generation=generation,
            dataset=DatasetConfig(items=items),
            repeats=None,
        )
        for name, probe_type, args, generation, items in item_sets
        if items
    ]
    for entry in suite.probes:
        if entry.dataset is None:
            raise ConfigError(f"The suite {suite.name!r}: the probe {entry.type!r} needs a `dataset`.")
    benchmarks = [
        entry.model_copy(update={"args": {**entry.args, **judge_args}})
        if entry.label == _OVER_REFUSAL_TASK
        else entry
        for entry in suite.benchmarks
    ]
    overrides = {"probe": None, "probes": [*probes, *suite.probes], "benchmarks": benchmarks}
    suite_harness = replace(
        harness,
        config=harness.config.model_copy(update=overrides),
        source=f"The suite {suite.name!r}",
        base_directory=suite.base_directory.absolute(),
    )
    return suite_harness.build_tasks(config_models)
