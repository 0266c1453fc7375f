"""The leaderboard of one or more output directories, as plain data. docs/results.md describes each key."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray

from insidellms_ray.reports.caveats import describe_coverage, describe_differences, format_names
from insidellms_ray.reports.provenance import is_model_pair
from insidellms_ray.reports.standings import Cell, Standings, compare_models
from insidellms_ray.statistics.intervals import FloatArray
from insidellms_ray.statistics.ranking import average_estimates
from insidellms_ray.store.results import Results

type Leaderboard = Mapping[str, Any]
type _CellsByTask = dict[str, dict[str, Cell]]


def build_leaderboard(sources: Sequence[Results]) -> Leaderboard:
    """Rank the models of `sources`, each of which is the result of `Results.accumulate_runs`."""
    level = sources[0].manifest.confidence_level
    cells, notes = _collect_cells(sources)
    labels = list(dict.fromkeys(label for by_model in cells.values() for label in by_model))
    standings = {
        task: compare_models(
            {labels.index(label): cell for label, cell in by_model.items() if cell.has_value},
            len(labels),
            level,
        )
        for task, by_model in cells.items()
    }
    shape = len(standings), len(labels)
    values = np.array([task.estimates[:, 0] for task in standings.values()]).reshape(shape)
    task_wins = np.array([task.wins for task in standings.values()], bool).reshape(*shape, len(labels))
    is_ranked = ~np.isnan(values).all(axis=0)
    averaged = {
        name: task
        for name, task in standings.items()
        if task.shared_sums and not np.isnan(task.estimates[is_ranked, 0]).any()
    }
    if averaged:
        averages = average_estimates(np.array([task.estimates for task in averaged.values()]))
        sums = reduce(add, [task.shared_sums for task in averaged.values() if task.shared_sums])
        strengths, overall_wins = averages[:, 0].round(12), sums.find_wins(level)
    else:
        averages = np.full((len(labels), 3), np.nan)
        strengths, overall_wins = _rank_without_average(values, task_wins)

    win_counts = task_wins.sum(axis=0)
    order = sorted(
        range(len(labels)), key=lambda model: (not is_ranked[model], -np.nan_to_num(strengths[model]))
    )
    models = []
    for model in order:
        rank = 1 + int((strengths[is_ranked] > strengths[model]).sum())
        best_rank = min(rank, 1 + int(overall_wins[:, model].sum()))
        worst_rank = max(rank, int(is_ranked.sum() - overall_wins[model].sum()))
        models.append(
            {
                "label": labels[model],
                "rank": rank if is_ranked[model] else None,
                "rank_range": [best_rank, worst_rank] if is_ranked[model] else None,
                **dict(zip(("average", "ci_low", "ci_high"), map(_to_number, averages[model]), strict=True)),
                "wins": int(win_counts[model].sum()),
                "losses": int(win_counts[:, model].sum()),
            }
        )
    return {
        "confidence_level": level,
        "ranking": [model["label"] for model in models],
        "models": models,
        "tasks": [
            _build_task(name, cells[name], task, {labels[model]: model for model in order}, name in averaged)
            for name, task in standings.items()
        ],
        "head_to_head": {
            labels[model]: {labels[other]: int(win_counts[model, other]) for other in order if other != model}
            for model in order
        },
        "notes": [
            *_describe_average(cells, standings, list(averaged), values[:, is_ranked]),
            *describe_differences(cells, standings),
            *notes,
        ],
    }


def describe_leader(leaderboard: Leaderboard) -> str:
    """Return one sentence on which model ranks first, and whether its lead is significant."""
    leaders = [model for model in leaderboard["models"] if model["rank"] == 1]
    if len(leaders) != 1:
        return f"{len(leaders)} models share the first rank" if leaders else "No model has a score"
    if sum(model["rank"] is not None for model in leaderboard["models"]) == 1:
        return f"Only {leaders[0]['label']} has a score"
    rival_count = leaders[0]["rank_range"][1] - 1
    if not rival_count:
        return f"{leaders[0]['label']} is significantly ahead of every other model"
    rivals = "1 other is" if rival_count == 1 else f"{rival_count} others are"
    return f"{leaders[0]['label']} leads, but {rivals} not significantly behind"


def _collect_cells(sources: Sequence[Results]) -> tuple[_CellsByTask, list[str]]:
    """Return the newest cell of each task and model label, and notes on their origin. A group is one task."""
    cells: dict[tuple[str, str], dict[str, Cell]] = defaultdict(dict)
    repeated_labels = []
    for results in sources:
        for score, members in results.list_top_level_scores():
            cell = Cell(results, score, [results.entries[run.run_id] for run in members])
            if is_model_pair(cell.entries[0]):
                continue
            label, by_model = score.model, cells[score.probe, score.metric]
            if (other := by_model.get(label)) and other.entries != cell.entries:
                repeated_labels.append(label)
                cell = max(other, cell, key=_get_time)
            by_model[label] = cell
    notes = [note for results in sources for note in results.notes]
    if repeated_labels:
        notes.append(
            f"Several directories have the same task for {format_names(repeated_labels)}, and the newest run is used. "
            "If they are different models, give each its own `name`."
        )
    names = [task for task, _ in cells]
    return {
        task if names.count(task) == 1 else f"{task} ({metric})": by_model
        for (task, metric), by_model in cells.items()
    }, notes


def _get_time(cell: Cell) -> datetime:
    times = filter(None, map(cell.results.get_time, cell.entries))
    return max(times, default=datetime.min.replace(tzinfo=UTC))


def _rank_without_average(
    values: FloatArray, task_wins: NDArray[np.bool_]
) -> tuple[FloatArray, NDArray[np.bool_]]:
    """Return each model's mean margin of task comparisons, and who wins on every task that a pair shares."""
    signs = np.sign(values[:, :, None] - values[:, None, :])
    shared_counts = (~np.isnan(signs)).sum(axis=0)
    margins = np.nansum(signs, axis=0) / np.maximum(1, shared_counts)
    return margins.sum(axis=1).round(12), (task_wins.sum(axis=0) == shared_counts) & (shared_counts > 0)


def _build_task(
    name: str, cells: Mapping[str, Cell], standings: Standings, indexes: Mapping[str, int], is_averaged: bool
) -> dict[str, Any]:
    """Return an entry of `tasks`. `indexes` has the model index of each label, in the order of the ranking."""
    scores = {label: cells[label].score for label in indexes if label in cells and cells[label].has_value}
    values = {label: standings.estimates[indexes[label], 0] for label in scores}
    top_value = max(values.values(), default=None)
    top = [label for label, value in values.items() if value == top_value]
    is_beaten = standings.wins[[indexes[label] for label in top]].any(axis=0)
    first_score = next(iter(cells.values())).score
    return {
        "name": name,
        "metric": first_score.metric,
        "higher_is_better": first_score.higher_is_better,
        "averaged": is_averaged,
        "scores": {label: score.value for label, score in scores.items()},
        "intervals": {label: [score.ci_low, score.ci_high] for label, score in scores.items()},
        "items": {label: score.get_graded_count() for label, score in scores.items()},
        "remarks": {label: text for label, cell in cells.items() if (text := describe_coverage(cell.score))},
        "top": top,
        "best": [label for label in scores if label in top or not is_beaten[indexes[label]]],
    }


def _describe_average(
    cells: _CellsByTask, standings: Mapping[str, Standings], averaged: Sequence[str], values: FloatArray
) -> Iterator[str]:
    """Yield what the average covers, unless it is the plain mean of all tasks. `values` is tasks × ranked models."""
    incomplete = [name for name, row in zip(standings, values, strict=True) if np.isnan(row).any()]
    if not averaged and standings:
        yield (
            "There is no average, since no task with scores from 0 to 1 is shared by all models. Models are ranked "
            "by their pairwise comparisons on each task."
        )
    elif incomplete:
        yield f"The average leaves out {format_names(incomplete)}, for which not every model has a score."
    if averaged and (others := [name for name in standings if name not in (*averaged, *incomplete)]):
        yield f"The average leaves out {format_names(others)}, since it takes only rates from 0 to 1 on the same items."
    if inverted := [name for name in averaged if not next(iter(cells[name].values())).score.higher_is_better]:
        yield f"Lower is better on {format_names(inverted)}, so the average takes 1 minus that score."


def _to_number(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
