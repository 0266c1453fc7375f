"""Writes results in the layout of lm-eval's `--output_path DIR --log_samples`."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from hashlib import sha256
from itertools import chain
from typing import Any

import numpy as np
import pyarrow.compute as pc

from insidellms_ray.engines.contract import is_sampled
from insidellms_ray.reports.export import write_chunks
from insidellms_ray.statistics.corpus import load_corpus_metrics
from insidellms_ray.store.directory import OutputDirectory
from insidellms_ray.store.manifest import RunEntry
from insidellms_ray.store.results import Results, RunScore

_METRIC_NAMES = {"accuracy": "acc", "accuracy_norm": "acc_norm"}
"""lm-eval's names for the metrics of the built-in benchmarks."""
_SAMPLE_COLUMNS = ("status", "input", "output", "score", "measures", "prompts", "replies")


def write_lm_eval_files(results: Results, location: str) -> list[str]:
    """Write a directory for each model under `location`, and return the path of each results file.

    The names hold the current time, as lm-eval's do, so no existing file is replaced.
    """
    now, paths, directory_names = datetime.now(), [], set[str]()
    timestamp = now.isoformat(timespec="microseconds").replace(":", "-")
    for model in dict.fromkeys(run.model for run in results.runs):
        directory_name = _choose_file_name(model, directory_names)
        directory, task_names = OutputDirectory(f"{location.rstrip('/')}/{directory_name}"), set[str]()
        runs = [
            pair for pair in zip(results.runs, results.manifest.runs, strict=True) if pair[0].model == model
        ]
        for run, entry in runs:
            name = f"samples_{_choose_file_name(run.probe, task_names)}_{timestamp}.jsonl"
            write_chunks(_encode_samples(results, run, entry), directory, name)
        content = _build_results(results, model, runs)
        content |= {"date": now.timestamp(), "model_name": model, "model_name_sanitized": directory_name}
        write_chunks(iter([_encode_json(content, indent=2)]), directory, name := f"results_{timestamp}.json")
        paths.append(directory.get_display_path(name))
    return paths


def _choose_file_name(label: str, used_names: set[str]) -> str:
    name = re.sub(r'["<>:/|\\?*\[\]\x00-\x1f]+|^\.+$', "__", label)[-180:]
    while name in used_names:
        name += "_"
    used_names.add(name)
    return name


def _encode_json(value: Any, indent: int | None = None) -> bytes:
    return json.dumps(value, indent=indent, ensure_ascii=False).encode(errors="backslashreplace")


def _get_key(name: str) -> str:
    return name if "," in name else f"{_METRIC_NAMES.get(name, name)},none"


def _get_stderr_key(name: str) -> str:
    return "_stderr,".join(_get_key(name).rsplit(",", 1))


def _list_metrics(score: RunScore) -> dict[str, Any]:
    """Return the run's metrics by their names in `details`, whose integers are counts."""
    return {score.metric: score.value} | {
        name: value
        for name, value in score.details.items()
        if isinstance(value, float) and name != "errors_as_zero"
    }


def _build_results(results: Results, model: str, runs: Sequence[tuple[RunScore, RunEntry]]) -> dict[str, Any]:
    sections = defaultdict[str, dict[str, Any]](dict)
    scores, groups = sections["results"], dict[str, Any]()
    for run, entry in runs:
        description = entry.dataset.get("lm_eval", {})
        config, size = description.get("config", {}), run.n - run.errors - run.missing
        groups |= description.get("groups", {})
        scores[run.probe] = {
            "name": run.probe,
            "alias": config.get("task_alias", run.probe),
            "sample_len": size,
        }
        errors = _compute_standard_errors(results, run, entry)
        for name, value in _list_metrics(run).items():
            scores[run.probe] |= {_get_key(name): value, _get_stderr_key(name): errors.get(name, "N/A")}
        sections["n-shot"][run.probe] = fewshot_count = entry.dataset.get("num_fewshot", 0)
        sections["configs"][run.probe] = {**config, "task": run.probe, "num_fewshot": fewshot_count}
        sections["versions"][run.probe] = entry.dataset.get("version")
        sections["n-samples"][run.probe] = {
            "original": description.get("documents", run.n),
            "effective": size,
        }
        sections["higher_is_better"][run.probe] = {
            _get_key(name).rpartition(",")[0]: (entry.measure_higher_is_better or {}).get(
                name, run.higher_is_better
            )
            for name in _list_metrics(run)
        }
    for name, group in groups.items():
        scores[name] = {"name": name, "alias": group["alias"] or name}
        sections["versions"][name] = group["version"]
        sections["group_subtasks"][name] = group["subtasks"]
    for score in (score for score in results.groups if score.model == model):
        name, group = score.probe, groups.get(score.probe, {})
        members = [run.probe for run, entry in runs if name in entry.dataset.get("groups", [run.group])]
        sections["group_subtasks"].setdefault(name, members)
        row = sections["groups"][name] = scores.setdefault(name, {"name": name, "alias": name})
        row["sample_len"] = score.n - score.errors - score.missing
        for metric, value in _list_metrics(score).items():
            key, weight_by_size = _get_stderr_key(metric), group.get("weight_by_size", {}).get(metric, True)
            pairs = [
                (scores[member][key], scores[member]["sample_len"])
                for member in members
                if key in scores[member]
            ]
            row |= {_get_key(metric): value, key: _pool_standard_errors(pairs, weight_by_size)}
    entry = runs[0][1]
    description = entry.dataset.get("lm_eval", {})
    return {
        "group_subtasks": {},
        **sections,
        "config": {
            "model": model,
            "model_args": entry.identity.get("model"),
            "limit": results.manifest.config.get("max_examples"),
            "gen_kwargs": results.manifest.config.get("generation"),
        },
        "lm_eval_version": description.get("version"),
        "transformers_version": results.manifest.versions.get("transformers"),
        "model_source": "insidellms",
        "system_instruction": description.get("system_prompt"),
        "fewshot_as_multiturn": description.get("fewshot_as_multiturn"),
        "total_evaluation_time_seconds": str(sum(run.model_seconds for run, _ in runs)),
    }


def _compute_standard_errors(results: Results, run: RunScore, entry: RunEntry) -> dict[str, float]:
    """Return the standard error of each metric that has item values. A corpus metric's is the delta method's."""
    corpus_metrics = load_corpus_metrics(entry.corpus_metrics)
    tables, errors = list(results.iter_batches(run, ["score", "measures"])), {}

    def read_column(name: str) -> np.ndarray:
        is_score = name == run.metric and name not in corpus_metrics
        chunks = (
            table["score"] if is_score else pc.map_lookup(table["measures"], name, "first")
            for table in tables
        )
        return np.concatenate([np.empty(0), *(chunk.to_numpy() for chunk in chunks)])

    for name in _list_metrics(run):
        metric = corpus_metrics.get(name)
        columns = np.column_stack(list(map(read_column, metric.measures if metric else [name])))
        if len(columns := columns[np.isfinite(columns).all(axis=1)]) > 1:
            values = metric.linearize(columns) if metric else columns[:, 0]
            if math.isfinite(error := values.std(ddof=1) / math.sqrt(len(values))):
                errors[name] = float(error)
    return errors


def _pool_standard_errors(pairs: Sequence[tuple[Any, int]], weight_by_size: bool) -> float | str:
    """Return a group's standard error from the `(standard_error, item_count)` of each member."""
    if not pairs or any(isinstance(error, str) for error, _ in pairs):
        return "N/A"
    errors, sizes = np.array(pairs).T
    if not weight_by_size:
        return math.hypot(*errors) / len(errors)
    return math.sqrt(np.average(errors**2 * sizes, weights=sizes - 1) / sizes.sum())


def _encode_samples(results: Results, run: RunScore, entry: RunEntry) -> Iterator[bytes]:
    """Yield a line for each successful item and filter, with all the lines of one filter together."""
    is_lm_eval = "lm_eval" in entry.dataset
    keys = entry.measure_higher_is_better or () if is_lm_eval else [",none"]
    for filter_name in dict.fromkeys(key.rpartition(",")[2] for key in keys):
        for table in results.iter_batches(run, _SAMPLE_COLUMNS):
            for row in table.filter(pc.equal(table["status"], "success")).to_pylist(maps_as_pydicts="lossy"):
                row["input"], row["output"] = json.loads(row["input"]), json.loads(row["output"])
                sample, metrics = (
                    _read_task_row(row, filter_name, entry) if is_lm_eval else _read_probe_row(row, run)
                )
                yield _encode_json(_format_sample(sample, filter_name, metrics)) + b"\n"


def _read_task_row(
    row: Mapping[str, Any], filter_name: str, entry: RunEntry
) -> tuple[dict[str, Any], dict[str, Any]]:
    item, outputs = row["input"], row["output"].get("samples", [row["output"]])
    arguments, prompts = [], iter(row["prompts"])
    for request in item["requests"]:
        is_generation, contexts = request["type"] == "generate_until", request["contexts"]
        rendered = [next(prompts, "") for _ in range(request["repeats"] if is_generation else 1)]
        if not isinstance(contexts[0], str):  # A row has the rendered text of each request's first context.
            contexts = [rendered[0], *contexts[1:]]
        if is_generation:
            arguments.append(
                [contexts[0], _format_generation({**entry.identity["generation"], **request["settings"]})]
            )
        elif continuations := request.get("continuations"):
            arguments += map(list, zip(contexts * len(continuations), continuations, strict=False))
        else:
            arguments.append(contexts)
    sample = {
        "doc_id": item["id"],
        "doc": item["doc"],
        "target": item["target"],
        "arguments": arguments,
        "resps": [
            list(chain(*responses))
            for responses in zip(*(output["resps"] for output in outputs), strict=True)
        ],
        "filtered_resps": outputs[0]["filtered_resps"][filter_name],
    }
    values = outputs[0]["metrics"] if len(outputs) == 1 else row["measures"]
    suffix = f",{filter_name}"
    return sample, {key.removesuffix(suffix): value for key, value in values.items() if key.endswith(suffix)}


def _read_probe_row(row: Mapping[str, Any], run: RunScore) -> tuple[dict[str, Any], dict[str, Any]]:
    output = row["output"] if isinstance(row["output"], dict) else {}
    responses = [[score, None] for score in output.get("loglikelihoods", ())] or row["replies"]
    sample = {
        "doc_id": row["index"],
        "doc": row["input"],
        "target": output.get("expected", ""),
        "arguments": [[prompt] for prompt in row["prompts"]],
        "resps": [[response] for response in responses],
        "filtered_resps": responses,
    }
    values = {run.metric: row["score"], **row["measures"]}
    return sample, {
        _METRIC_NAMES.get(name, name): value for name, value in values.items() if value is not None
    }


def _format_generation(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "until": settings.get("stop", []),
        "do_sample": is_sampled(settings),
        "temperature": settings.get("temperature", 1.0),
        "max_gen_toks": settings.get("max_new_tokens"),
    }


def _format_sample(sample: Mapping[str, Any], filter_name: str, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """lm-eval writes targets and responses as strings, so that each column has one type."""

    def convert_to_strings(value: Any) -> Any:
        return list(map(convert_to_strings, value)) if isinstance(value, list) else str(value)

    return {
        **sample,
        "target": str(sample["target"]),
        "arguments": {
            f"gen_args_{index}": {f"arg_{position}": value for position, value in enumerate(values)}
            for index, values in enumerate(sample["arguments"])
        },
        "resps": convert_to_strings(sample["resps"]),
        "filtered_resps": convert_to_strings(sample["filtered_resps"]),
        "filter": filter_name,
        "metrics": list(metrics),
        "doc_hash": sha256(_encode_json(sample["doc"], indent=2)).hexdigest(),
        "prompt_hash": _hash_text(sample["arguments"][0][0] if sample["arguments"] else ""),
        "target_hash": _hash_text(str(sample["target"])),
        **metrics,
    }


def _hash_text(text: str) -> str:
    return sha256(text.encode(errors="backslashreplace")).hexdigest()
