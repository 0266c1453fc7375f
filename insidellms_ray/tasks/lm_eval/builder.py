"""Builds the tasks of a benchmark entry that names an lm-eval task, group, tag or task file."""

import logging
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from insidellms_ray.config.sources import BenchmarkEntry
from insidellms_ray.datasets.files import NumberedItems
from insidellms_ray.datasets.task import Dataset, Task
from insidellms_ray.diagnostics.redaction import find_secrets
from insidellms_ray.errors import ConfigError
from insidellms_ray.repeats import set_repeats
from insidellms_ray.tasks.lm_eval.definitions import (
    Expansion,
    TaskDefinition,
    expand_entry,
    hash_definition,
    list_user_source_files,
    serialize_config,
)
from insidellms_ray.tasks.lm_eval.grading import LmEvalGrader
from insidellms_ray.tasks.lm_eval.index import IndexEntry, get_tasks_directory
from insidellms_ray.tasks.lm_eval.items import ItemBuilder
from insidellms_ray.tasks.lm_eval.loading import MissingDataError, TaskLoader
from insidellms_ray.tasks.lm_eval.probe import LmEvalProbe
from insidellms_ray.tasks.lm_eval.runtime import (
    get_random_state,
    locate_errors,
    replace_attribute,
    run_task_code,
)
from insidellms_ray.tasks.lm_eval.scores import list_group_metrics
from insidellms_ray.tasks.sampling import sample_row_ids

log = logging.getLogger(__name__)

_SCORING_METHODS = {"loglikelihood": "loglikelihood", "loglikelihood_rolling": "text_loglikelihood"}
"""The method of `Model` that serves each of lm-eval's log-likelihood request types."""


@dataclass(frozen=True)
class _LoadedTask:
    definition: TaskDefinition
    config: Any
    """The TaskConfig of lm-eval's task object."""
    items: ItemBuilder
    probe: LmEvalProbe
    grader: LmEvalGrader
    info: dict[str, Any]


def build_lm_eval_tasks(
    name: str,
    index: Mapping[str, IndexEntry],
    entry: BenchmarkEntry,
    base_directory: Path,
    data_dir: Path | None,
    max_examples: int | None,
) -> list[Task]:
    """Build a task for each lm-eval task under the entry `name` of `index`."""
    if entry.subsets:
        raise ConfigError(
            f"{name} is lm-eval's, and has no `subsets`. List its tasks as separate benchmarks."
        )
    _add_import_paths(index, base_directory)
    loader = TaskLoader(base_directory, data_dir)
    with run_task_code():
        expansion = expand_entry(name, index)
        tasks = _load_tasks(expansion, entry, loader, skips_missing_data=data_dir is not None)
        random_state = get_random_state()
    get_label = _choose_labels(name, entry.label, expansion, tasks.keys()).__getitem__

    def read_items(task: _LoadedTask, limit: int | None, ids: list[int] | None = None) -> NumberedItems:
        with (
            run_task_code(random_state),
            locate_errors(str(task.definition)),
            loader.redirect_datasets(task.definition, {}),
        ):
            items = list(task.items.build_items(limit, None if ids is None else set(ids)))
        return ((item["id"], item) for item in items)

    limit = min(filter(None, (entry.max_examples, max_examples)), default=None)
    readers = {key: partial(read_items, task, limit) for key, task in tasks.items()}
    if entry.sample:
        all_ids = {
            key: (f"{key}/{number}" for number in range(task.grader.document_count))
            for key, task in tasks.items()
        }
        readers = {}
        for key, row_ids in sample_row_ids(all_ids, entry.sample, entry.seed).items():
            ids = sorted(int(row_id.rpartition("/")[2]) for row_id in row_ids)[:limit]
            readers[key] = partial(read_items, tasks[key], ids[-1] + 1, ids)
        tasks = {key: tasks[key] for key in readers}
    for task in tasks.values():
        with replace_attribute(task.config, "num_fewshot", 0):  # Reading the few-shot pool can take seconds.
            _, first_item = next(read_items(task, 1))
        with run_task_code(), locate_errors(str(task.definition)):
            task.grader.declare_metrics(first_item)
        request_types = {request["type"] for request in first_item["requests"]}
        task.probe.scoring_methods = [
            name for kind, name in _SCORING_METHODS.items() if kind in request_types
        ]

    pooled_groups = _declare_groups(expansion, tasks, get_label)
    return [
        Task(
            get_label(key),
            task.probe,
            Dataset(f"The lm-eval task {key}", readers[key], "document", task.info),
            task.items.generation,
            next((get_label(group) for group in task.definition.groups if group in pooled_groups), None),
            grader=task.grader,
        )
        for key, task in tasks.items()
    ]


def _add_import_paths(index: Mapping[str, IndexEntry], base_directory: Path) -> None:
    """Let a user's `!function` name a module of the project, as it can under `python -m lm_eval`."""
    own_directory = str(get_tasks_directory())
    has_user_files = any(entry.path and not entry.path.startswith(own_directory) for entry in index.values())
    if has_user_files and str(base_directory) not in sys.path:
        sys.path.append(str(base_directory))


def _load_tasks(
    expansion: Expansion, entry: BenchmarkEntry, loader: TaskLoader, skips_missing_data: bool
) -> dict[str, _LoadedTask]:
    """A data directory may have only some subsets of a dataset. At least one task must have its data."""
    tasks, errors, file_hashes = {}, [], dict[Path, str]()
    for name, definition in expansion.tasks.items():
        try:
            tasks[name] = _load_task(definition, entry, loader, file_hashes)
        except MissingDataError as error:
            errors.append(error)
            if not skips_missing_data or len(errors) == len(expansion.tasks):
                raise errors[0] from None
    if errors:
        log.warning(
            f"Warning: the data directory has only {len(tasks)} of the {len(expansion.tasks)} tasks of {entry.name}. "
            "The score of an incomplete group has those counts in its name, and is not the group's score."
        )
    return tasks


def _choose_labels(
    root: str, label: str | None, expansion: Expansion, loaded: Collection[str]
) -> dict[str, str]:
    """Return the name in the results of each task and group. `label` replaces `root`, and prefixes the others."""
    labels = {
        name: name if not label else label if name == root else f"{label}_{name}"
        for name in (*expansion.tasks, *expansion.groups)
    }
    for group in expansion.groups:
        members = [name for name, definition in expansion.tasks.items() if group in definition.groups]
        if (loaded_count := sum(name in loaded for name in members)) < len(members):
            labels[group] += f"_{loaded_count}_of_{len(members)}"
    return labels


def _load_task(
    definition: TaskDefinition, entry: BenchmarkEntry, loader: TaskLoader, file_hashes: dict[Path, str]
) -> _LoadedTask:
    with locate_errors(str(definition)):
        definition = replace(definition, config=_apply_entry(definition.config, entry))
        task, dataset_info = loader.load_task(definition)
        if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
            raise ConfigError("it executes generated code or is multimodal, which is not supported.")
        # As in lm-eval, a task that sets num_fewshot to 0 takes no examples.
        if entry.num_fewshot is not None and task.config.num_fewshot != 0:
            task.set_config("num_fewshot", entry.num_fewshot)
        task.set_config("num_fewshot", task.config.num_fewshot or 0)
        user_files = list_user_source_files(definition)
        has_default_metrics = not definition.config.keys() & {"class", "process_results", "filter_list"}
        probe = LmEvalProbe(
            hash_definition(definition, user_files, file_hashes),
            needs_greedy=task.OUTPUT_TYPE != "multiple_choice"
            or "exact_match" in task.aggregation()
            or not has_default_metrics,
            has_external_code=bool(user_files),
        )
        items = ItemBuilder(task, entry)
        if task.OUTPUT_TYPE == "generate_until":
            set_repeats(probe, entry.repeats)
        probe.scores_raw_text = not (
            "class" in definition.config
            or task.OUTPUT_TYPE == "generate_until"
            or items.generation["chat_template"]
        )
        grader = LmEvalGrader(task, probe, list(find_secrets(entry.args)))
        description = {
            "config": serialize_config({**definition.config, "output_type": task.OUTPUT_TYPE}),
            "documents": grader.document_count,
            "system_prompt": entry.system_prompt,
            "fewshot_as_multiturn": entry.fewshot_as_multiturn,
            "version": version("lm_eval"),
            "groups": {},
        }
        info = {
            **dataset_info,
            "benchmark": definition.name,
            "version": task.VERSION,
            "num_fewshot": task.config.num_fewshot,
            "lm_eval": description,
            "groups": {},
        }
        return _LoadedTask(definition, task.config, items, probe, grader, info)


def _apply_entry(config: dict[str, Any], entry: BenchmarkEntry) -> dict[str, Any]:
    metadata = config.get("metadata") or {}
    config = {
        **config,
        "metadata": (metadata if isinstance(metadata, dict) else {"_metadata": metadata}) | entry.args,
    }
    if entry.fewshot_split:
        config["fewshot_config"] = {**(config.get("fewshot_config") or {}), "split": entry.fewshot_split}
    return config


def _declare_groups(
    expansion: Expansion, tasks: Mapping[str, _LoadedTask], get_label: Callable[[str], str]
) -> set[str]:
    """Record each group's metrics on its members. Return the groups whose score is the mean over their items."""
    pooled_groups = set()
    present = {name for key, task in tasks.items() for name in (key, *task.definition.groups)}
    for name, group in expansion.groups.items():
        members = {get_label(key): task for key, task in tasks.items() if name in task.definition.groups}
        if not members:  # None has data, or `sample` selected none of their documents.
            continue
        label, metrics = (
            get_label(name),
            list_group_metrics(group, {key: task.probe for key, task in members.items()}),
        )
        next(iter(members.values())).info["lm_eval"]["groups"][label] = {
            "subtasks": [get_label(child) for child in expansion.children[name] if child in present],
            "alias": group.group_alias,
            "version": serialize_config(group.metadata or {}).get("version"),
            "weight_by_size": {key: metric.weight_by_size for key, metric in metrics.items()},
        }
        if (main_key := next(iter(metrics), None)) is None:
            continue
        for task in members.values():
            task.grader.groups[label] = metrics
            task.info["groups"][label] = {
                "metric": main_key,
                "higher_is_better": metrics[main_key].higher_is_better,
            }
        is_item_mean = all(metric.weight_by_size and not metric.corpus_metrics for metric in metrics.values())
        if is_item_mean and all(task.probe.metric == main_key for task in members.values()):
            pooled_groups.add(name)
    return pooled_groups
