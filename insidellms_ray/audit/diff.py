"""The comparison of any two results directories, with the statistics of an audit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from insidellms_ray.audit.metrics import compute_metrics
from insidellms_ray.audit.pairing import PairedRuns, StoredRun
from insidellms_ray.audit.reduce import filter_runs
from insidellms_ray.audit.report import build_report, join_names
from insidellms_ray.audit.rules import (
    Rule,
    TaskMetrics,
    evaluate_rule,
    find_gated_metric,
    list_groups,
    resolve_rules,
)
from insidellms_ray.config.audit import ComparisonSettings, GatePolicy
from insidellms_ray.errors import ConfigError, format_suggestion
from insidellms_ray.reports.provenance import build_provenance, build_score_cells, is_model_pair
from insidellms_ray.store.results import Results

type _RunsByTask = dict[str, StoredRun]
type _RunsByModel = dict[str, _RunsByTask]


def select_runs(
    before: Results, after: Results, models: Sequence[str] | None = None
) -> tuple[Results, Results]:
    """Return the runs to compare, from the newest run of each model and task in the two directories.

    With `models`, they are those of its first label in `before` and of its second in `after`. Otherwise they are
    those of each directory's latest command, and the earlier runs that have a counterpart in the other one.
    """
    all_a = _accumulate_runs(before)
    all_b = all_a if after is before else _accumulate_runs(after)
    if models:
        return _select_model(all_a, models[0]), _select_model(all_b, models[1])

    def select_side(latest: Results, accumulated: Results, other: Results) -> Results:
        latest_ids = {run.run_id for run in latest.runs}
        labels = {run.model for run in (*latest.runs, *other.runs)}
        tasks = {run.probe for run in other.runs}
        return filter_runs(
            accumulated, lambda run: run.run_id in latest_ids or (run.model in labels and run.probe in tasks)
        )

    return select_side(before, all_a, all_b), select_side(after, all_b, all_a)


def _accumulate_runs(results: Results) -> Results:
    """Return the newest run of each model and task, except those of weights that their label no longer has."""
    accumulated = results.accumulate_runs()
    weights = {
        run_id: [entry.identity["model"].get(key) for key in ("weights", "adapter")]
        for run_id, entry in accumulated.entries.items()
    }
    current_weights = {run.model: weights[run.run_id] for run in accumulated.runs if any(weights[run.run_id])}
    return filter_runs(
        accumulated,
        lambda run: not any(weights[run.run_id]) or weights[run.run_id] == current_weights[run.model],
    )


def _select_model(results: Results, name: str) -> Results:
    """Return the runs of the model whose label is `name`, or else is the only one that ends in `/name`.

    A KL run is left out, because it is already a comparison.
    """
    labels = list(dict.fromkeys(run.model for run in results.runs))
    matches = (
        [name] if name in labels else [label for label in labels if label.rstrip("/").endswith(f"/{name}")]
    )
    if len(matches) != 1:
        problem = "several models that match" if matches else "no model"
        advice = f"Choose from: {', '.join(matches)}." if matches else format_suggestion(name, labels)
        raise ConfigError(f"{results.directory.location} has {problem} {name!r}. {advice}")
    pair_ids = {entry.run_id for entry in results.manifest.runs if is_model_pair(entry)}
    return filter_runs(results, lambda run: run.model == matches[0] and run.run_id not in pair_ids)


def diff_results(
    before: Results,
    after: Results,
    settings: ComparisonSettings,
    seed: int = 0,
    policy: GatePolicy | None = None,
) -> dict[str, Any]:
    """Return the report.json that compares `after` (B) with `before` (A).

    The report is incomplete if B lacks an item or a task of A. Raises ConfigError if the two have no item
    in common.
    """
    runs_a, runs_b = _index_runs(before), _index_runs(after)
    model_pairs = _match_models(runs_a, runs_b)
    tasks: dict[str, PairedRuns] = {}
    policy = policy or GatePolicy.model_validate({})
    rules = resolve_rules(policy.max_regression, _list_metrics(runs_a, runs_b))
    pair_rules: list[Rule] = []
    compared_names: set[str] = set()
    for model_a, model_b in model_pairs:
        label = model_a if model_a == model_b else f"{model_a} → {model_b}"
        prefix = "" if len(model_pairs) == 1 else f"{label} / "
        names = {
            name for task in _list_metrics({model_a: runs_a[model_a]}) for name in (task.name, *task.groups)
        }
        compared_names |= names
        pair_rules += [
            replace(rule, name=prefix + rule.name, task=prefix + rule.task)
            for rule in rules
            if rule.task in names
        ]
        for base, derivative in _match_tasks(runs_a[model_a], runs_b[model_b]):
            paired = PairedRuns.from_runs(base, derivative)
            if paired.pair_count or base.run.missing or derivative.run.missing:
                tasks[prefix + base.run.probe] = paired
    if not tasks:
        raise ConfigError(
            f"The two directories have no items in common. {_describe_runs(before)} {_describe_runs(after)} "
            "Runs pair by task name and, among several models, by model label. Items pair by `id`, or else "
            "by content."
        )
    pair_counts = {
        id(stored): paired.pair_count
        for paired in tasks.values()
        for stored in (paired.base, paired.derivative)
    }
    only_in_a, only_in_b = (
        [
            f"{model} / {task}"
            for model, runs_by_task in runs_by_model.items()
            for task, stored in runs_by_task.items()
            if id(stored) not in pair_counts
        ]
        for runs_by_model in (runs_a, runs_b)
    )
    sides = {"A": before, "B": after}
    problems = [f"{side}: {problem}" for side, results in sides.items() for problem in results.problems()]
    if only_in_a:
        problems.append(f"B has no results for {join_names(only_in_a)}.")
    for name, paired in tasks.items():
        base_run = paired.base.run
        # Rows that were not run or were deleted are already in `problems`.
        absent_count = (
            paired.base.item_count - base_run.missing - paired.derivative.run.missing - paired.pair_count
        )
        if absent_count > 0:
            problems.append(f"{name}: B lacks {absent_count:,} of A's {paired.base.item_count:,} items.")

    level = after.manifest.confidence_level
    provenance_a, provenance_b = build_provenance(before, "A: "), build_provenance(after, "B: ")
    metadata = {
        "kind": "diff",
        "title": "Diff",
        "base": {"model_id": ", ".join(dict(model_pairs)), "location": before.directory.location},
        "derivative": {
            "model_id": ", ".join(dict.fromkeys(model_b for _, model_b in model_pairs)),
            "location": after.directory.location,
        },
        "settings": {
            "confidence_level": level,
            "seed": seed,
            **settings.model_dump(exclude={"kl_floor"}),
            "strict": policy.strict,
        },
        "unpaired": sum(entry.n - entry.skipped for entry in (*before.manifest.runs, *after.manifest.runs))
        - sum(pair_counts.values()),
        "scores": [*build_score_cells(before, "A: "), *build_score_cells(after, "B: ")],
        "compared": {key: {**provenance_a[key], **provenance_b[key]} for key in provenance_a},
    }
    # A rule whose task was not compared stays in the report, as unmeasured.
    pair_rules += [rule for rule in rules if rule.task not in compared_names]
    metrics = compute_metrics(
        tasks, settings, level, seed, {(rule.task, rule.measure) for rule in pair_rules}
    )
    return build_report(
        metadata,
        tasks,
        metrics,
        gates=[evaluate_rule(rule, find_gated_metric(rule, metrics, tasks), level) for rule in pair_rules],
        problems=problems,
        not_measured=dict.fromkeys(only_in_a, "B has none of its items"),
        truncations=[
            f"{side}: {line}"
            for side, results in sides.items()
            for line in (*_describe_skipped_items(results), *results.describe_truncation())
        ],
        notes=[f"{name} is only in B, and was not compared." for name in only_in_b],
    )


def _describe_skipped_items(results: Results) -> Iterator[str]:
    if entries := [entry for entry in results.manifest.runs if entry.skipped]:
        names = list(dict.fromkeys(entry.probe for entry in entries))
        yield (
            f"Early stopping skipped {sum(entry.skipped for entry in entries):,} of "
            f"{sum(entry.n for entry in entries):,} items of {join_names(names)}. The intervals do not allow for "
            "that. Run the audit without --early-stop to complete it."
        )


def _list_metrics(*sides: _RunsByModel) -> Iterator[TaskMetrics]:
    for stored in (stored for side in sides for runs in side.values() for stored in runs.values()):
        directions = {name: stored.get_direction(name) for name in stored.list_secondary_scores()}
        run = stored.run
        yield TaskMetrics(
            run.probe, run.metric, list_groups(run.group, run.metric, stored.entry.dataset), directions
        )


def _index_runs(results: Results) -> _RunsByModel:
    runs: _RunsByModel = {}
    for run in results.runs:
        runs.setdefault(run.model, {})[run.probe] = StoredRun(results, run)
    return runs


def _match_models(runs_a: _RunsByModel, runs_b: _RunsByModel) -> list[tuple[str, str]]:
    """Pair equal labels. If one side has exactly one other model, pair it with each remaining model."""
    pairs = [(label, label) for label in runs_a if label in runs_b]
    only_in_a = [label for label in runs_a if label not in runs_b]
    only_in_b = [label for label in runs_b if label not in runs_a]
    if 1 in (len(only_in_a), len(only_in_b)):
        return pairs + [(model_a, model_b) for model_a in only_in_a for model_b in only_in_b]
    # Two audits differ in two labels, the derivative's and the model pair's, so match those by their tasks.
    for model_a in only_in_a:
        task_names = runs_a[model_a].keys()
        candidates_a = [label for label in only_in_a if runs_a[label].keys() == task_names]
        candidates_b = [label for label in only_in_b if runs_b[label].keys() == task_names]
        if len(candidates_a) == len(candidates_b) == 1:
            pairs.append((model_a, candidates_b[0]))
    return pairs


def _match_tasks(runs_a: _RunsByTask, runs_b: _RunsByTask) -> Iterator[tuple[StoredRun, StoredRun]]:
    """Pair tasks by name. A single task on each side also pairs if the probe class is the same."""
    yield from ((stored, runs_b[name]) for name, stored in runs_a.items() if name in runs_b)
    if len(runs_a) == len(runs_b) == 1 and runs_a.keys() != runs_b.keys():
        (run_a,), (run_b,) = runs_a.values(), runs_b.values()
        if run_a.entry.identity["probe"]["type"] == run_b.entry.identity["probe"]["type"]:
            yield run_a, run_b


def _describe_runs(results: Results) -> str:
    return f"{results.directory.location} has {join_names([f'{run.model} / {run.probe}' for run in results.runs])}."
