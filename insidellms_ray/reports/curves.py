"""The curves of a training run: each metric by step, its best checkpoint, and where a regression begins."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from math import ceil, floor, isfinite, log10
from pathlib import PurePath
from typing import Any

from insidellms_ray.reports.provenance import is_model_pair
from insidellms_ray.reports.standings import Cell, compare_models
from insidellms_ray.store.results import Results

_TICK_COUNT = 4


@dataclass(frozen=True)
class Point:
    label: str
    step: int
    value: float
    ci_low: float | None
    ci_high: float | None
    item_count: int
    is_regressed: bool = False
    """Whether it is significantly worse than the point of an earlier step."""


@dataclass(frozen=True)
class Axis:
    """A linear scale from `low` to `high`."""

    low: float
    high: float

    @classmethod
    def from_values(cls, values: Sequence[float]) -> Axis:
        padding = (max(values) - min(values)) / 20 or abs(values[0]) / 20 or 1
        return cls(min(values) - padding, max(values) + padding)

    def to_percent(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    def list_ticks(self, min_spacing: float = 0) -> list[float]:
        """Return multiples of 1, 2 or 5 times a power of ten."""
        target = max((self.high - self.low) / (_TICK_COUNT + 1), min_spacing)
        spacing = min(
            size for factor in (1, 2, 5, 10) if (size := factor * 10 ** floor(log10(target))) >= target
        )
        return [index * spacing for index in range(ceil(self.low / spacing), floor(self.high / spacing) + 1)]


@dataclass(frozen=True)
class Curve:
    series: str
    task: str
    metric: str
    higher_is_better: bool | None
    points: Sequence[Point]
    """In step order."""
    best: Point | None
    """None if neither direction is better."""
    regression: Point | None
    """The first point after `best` that is significantly worse than it."""
    is_tested: bool
    level: float

    @property
    def x_axis(self) -> Axis:
        return Axis.from_values([point.step for point in self.points])

    @property
    def y_axis(self) -> Axis:
        bounds = [bound for point in self.points for bound in (point.value, point.ci_low, point.ci_high)]
        return Axis.from_values([bound for bound in bounds if bound is not None])


def build_curves(results: Results) -> list[Curve]:
    """Return a curve for each metric of each task of each training run. A group stands for its members."""
    cells_by_task: dict[tuple[str, str], list[Cell]] = {}
    for score, members in results.list_top_level_scores():
        if score.step is not None and score.value is not None:
            cell = Cell(results, score, [results.entries[member.run_id] for member in members])
            cells_by_task.setdefault((score.series or "", score.probe), []).append(cell)
    curves = []
    for (series, task), task_cells in cells_by_task.items():
        # A job scores all comparable steps together. Older ones have other items or settings, or were retrained.
        times = [
            results.manifest.scores.get(cell.entries[0].run_id, {}).get("time", "") for cell in task_cells
        ]
        cells_by_metric: dict[tuple[str, bool | None], list[Cell]] = {}
        for task_cell in compress(task_cells, map(max(times).__eq__, times)):
            for cell, higher_is_better in _split_metrics(task_cell):
                cells_by_metric.setdefault((cell.score.metric, higher_is_better), []).append(cell)
        curves += [
            _build_curve(series, task, metric, cells, higher_is_better, results.manifest.confidence_level)
            for (metric, higher_is_better), cells in cells_by_metric.items()
        ]
    return curves


def _split_metrics(cell: Cell) -> Iterator[tuple[Cell, bool | None]]:
    """Yield a cell for each metric of `cell` that has a value, with its direction."""
    score, entry = cell.score, cell.entries[0]
    # Training is meant to move a model, so neither more nor less divergence from the base is better.
    has_direction = not is_model_pair(entry)
    if cell.has_value:
        yield cell, score.higher_is_better if has_direction else None
    directions = {
        **{name: fields["higher_is_better"] for name, fields in entry.corpus_metrics.items()},
        **(entry.measure_higher_is_better or {}),
    }
    for name, value in score.get_other_metrics().items():
        if isfinite(value) and f"{name}_ci" in score.details:
            ci_low, ci_high = score.details[f"{name}_ci"] or (None, None)
            direction = directions.get(name) if has_direction else None
            metric_score = replace(
                score,
                metric=name,
                value=value,
                ci_low=ci_low,
                ci_high=ci_high,
                higher_is_better=bool(direction),
            )
            yield replace(cell, score=metric_score), direction


def _build_curve(
    series: str, task: str, metric: str, cells: list[Cell], higher_is_better: bool | None, level: float
) -> Curve:
    cells = sorted(cells, key=lambda cell: cell.entries[0].step or 0)
    points = list(map(_build_point, cells))
    name = PurePath(series).name
    if higher_is_better is None:
        return Curve(name, task, metric, None, points, None, None, False, level)
    # The data select the best checkpoint, so the correction covers every pair of checkpoints.
    standings = compare_models(dict(enumerate(cells)), len(cells), level)
    points = [
        replace(point, is_regressed=bool(standings.wins[:index, index].any()))
        for index, point in enumerate(points)
    ]
    best_index = (max if higher_is_better else min)(range(len(points)), key=lambda index: points[index].value)
    worse_points = (
        points[index] for index in range(best_index, len(points)) if standings.wins[best_index, index]
    )
    return Curve(
        name,
        task,
        metric,
        higher_is_better,
        points,
        points[best_index],
        next(worse_points, None),
        standings.is_tested,
        level,
    )


def _build_point(cell: Cell) -> Point:
    score: Any = cell.score
    has_interval = all(bound is not None and isfinite(bound) for bound in (score.ci_low, score.ci_high))
    interval = (score.ci_low, score.ci_high) if has_interval else (None, None)
    return Point(
        score.model,
        cell.entries[0].step or 0,
        score.value,
        interval[0],
        interval[1],
        score.get_graded_count(),
    )
