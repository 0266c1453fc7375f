"""Describes what limits a comparison: items without a score, and settings that differ between models."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from insidellms_ray.reports.figures import format_number
from insidellms_ray.reports.provenance import flatten_mapping
from insidellms_ray.reports.standings import Cell, Standings
from insidellms_ray.store.manifest import RunEntry
from insidellms_ray.store.scores import RunScore

_MAX_LISTED = 5
_DATASET_SETTINGS = ("source", "version", "num_fewshot")
_HASHED_SETTINGS = ("probe arguments", "probe source", "item content")


def format_names(names: Iterable[str], separator: str = ", ") -> str:
    """Join the first few distinct `names`, and count the others."""
    distinct = list(dict.fromkeys(names))
    suffix = f" and {len(distinct) - _MAX_LISTED:,} more" if len(distinct) > _MAX_LISTED else ""
    return separator.join(distinct[:_MAX_LISTED]) + suffix


def describe_coverage(run: RunScore) -> str:
    """Return what the score of `run` does not cover, or an empty string if it covers every item in full."""
    counts = {"missing": run.missing, "truncated": run.truncated, "failed": run.errors}
    remarks = [f"{count:,} of {run.n:,} {name}" for name, count in counts.items() if count]
    if (errors_as_zero := run.details.get("errors_as_zero")) is not None:
        remarks.append(f"{format_number(errors_as_zero)} with those as 0")
    if run.value is None:
        remarks.insert(0, "no score")
    elif run.get_graded_count() < run.n - run.errors:
        remarks.insert(0, f"{run.get_graded_count():,} of {run.n:,} graded")
    return ", ".join(remarks)


def describe_differences(
    cells: Mapping[str, Mapping[str, Cell]], standings: Mapping[str, Standings]
) -> Iterator[str]:
    """Yield a note for each way in which models were not evaluated alike. `cells` is keyed by task and label."""
    item_notes = [
        f"{task} ({_describe_values({label: f'{cell.score.get_graded_count():,}' for label, cell in by_model.items()})}"
        f"; {standings[task].shared_count:,} shared)"
        for task, by_model in cells.items()
        if standings[task].shared_count is not None
    ]
    if item_notes:
        yield (
            f"Models were scored on different items in {format_names(item_notes)}. Each cell covers that model's own "
            "items, but the marks and the average use shared items only."
        )
    differences: dict[str, dict[str, str]] = defaultdict(dict)
    identities: dict[str, list[Any]] = defaultdict(list)
    for task, by_model in cells.items():
        settings = {label: _get_settings(cell.entries[0]) for label, cell in by_model.items()}
        for name in dict.fromkeys(name for values in settings.values() for name in values):
            values = {label: own.get(name, "unset") for label, own in settings.items()}
            if name == "dtype":  # Hosted models have none.
                values = {label: value for label, value in values.items() if value != "unset"}
            if len(set(values.values())) > 1 and not (
                name == "item content" and standings[task].shared_count
            ):
                differences[name][task] = "" if name in _HASHED_SETTINGS else f": {_describe_values(values)}"
        for label, cell in by_model.items():
            identity = {
                **cell.entries[0].identity.get("model", {}),
                "generation": None,
                "chat_template": None,
            }
            if identity not in identities[label]:
                identities[label].append(identity)
    for name, examples in differences.items():
        first_example = next(iter(examples.values()))
        yield f"Models ran with different settings of {name} in {format_names(examples)}{first_example}."
    if mixed_labels := [label for label, variants in identities.items() if len(variants) > 1]:
        yield f"The weights, dtype or engine of {format_names(mixed_labels)} differ between tasks."
    if untested := [
        task
        for task, by_model in cells.items()
        if not standings[task].is_tested and sum(cell.has_value for cell in by_model.values()) > 1
    ]:
        yield f"No paired test was made on {format_names(untested)}, whose score is not a mean of item scores."


def _get_settings(entry: RunEntry) -> dict[str, str]:
    """Return the settings of `entry` that can change its score, other than the choice of model."""
    identity = entry.identity
    settings = {
        **{key: identity.get(key) for key in ("generation", "probe", "judges", "seed")},
        "dtype": identity.get("model", {}).get("dtype"),
        "dataset": {key: entry.dataset.get(key) for key in _DATASET_SETTINGS},
        "item content": identity.get("dataset"),
    }
    return dict(flatten_mapping(settings))


def _describe_values(values: Mapping[str, str]) -> str:
    """Describe `values`, which are keyed by model label, with the labels that share a value together."""
    labels = defaultdict(list)
    for label, value in values.items():
        labels[value].append(label)
    return format_names((f"{value} for {format_names(names)}" for value, names in labels.items()), "; ")
