"""Selects the items that a single-file report shows, within a limit on the file's size."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain, islice, zip_longest
from typing import Any

import numpy as np
from markupsafe import escape

from insidellms_ray.reports.items import MAX_TEXT_LENGTH, read_previews, truncate_text
from insidellms_ray.store.parts import RunParts
from insidellms_ray.store.results import Results, RunScore

OUTCOMES = ("failed", "wrong", "partial", "right", "other")
"""`other` is an item without a score, or with one that is not on the scale from wrong to right."""

_MAX_MISTAKES = 500
_MAX_OTHER_EXAMPLES = 100
_MAX_SAMPLED_RUNS = 200
_MAX_EXAMPLE_BYTES = 3_000_000
_TEXT_KEYS = ("prompt", "expected", "text", "reasoning")

type _Candidate = tuple[str, int, int]
"""An outcome, a run's index and an item's index."""


def get_best_score(run: RunScore) -> int | None:
    """Return the item score that means right in `run`, or None if its scores are not rates."""
    return int(run.higher_is_better) if run.value is None or 0 <= run.value <= 1 else None


def select_examples(results: Results) -> tuple[list[dict[str, Any]], Counter[str]]:
    """Return example items, and the number of items of each outcome in the runs that they are taken from.

    Examples are taken round-robin, so the share that one run does not need goes to the others.
    """
    stride = math.ceil(len(results.runs) / _MAX_SAMPLED_RUNS) or 1
    runs = [
        *(run for run in results.runs if run.errors),
        *(run for run in results.runs[::stride] if not run.errors),
    ][:_MAX_SAMPLED_RUNS]
    counts = Counter[str]()
    mistakes, others = list[list[_Candidate]](), list[list[_Candidate]]()
    for run_index, run in enumerate(runs):
        for outcome, indexes in _classify_items(results, run).items():
            counts[outcome] += len(indexes)
            candidates = [(outcome, run_index, index) for index in indexes[:_MAX_MISTAKES].tolist()]
            (others if outcome in ("right", "other") else mistakes).append(candidates)
    selected = [
        candidate
        for queues, limit in ((mistakes, _MAX_MISTAKES), (others, _MAX_OTHER_EXAMPLES))
        for candidate in islice(filter(None, chain(*zip_longest(*queues))), limit)
    ]
    previews = [
        read_previews(results, run, [index for _, owner, index in selected if owner == run_index])
        for run_index, run in enumerate(runs)
    ]
    examples = []
    for outcome, run_index, index in sorted(selected, key=lambda candidate: OUTCOMES.index(candidate[0])):
        run, preview = runs[run_index], previews[run_index][index]
        labels = {"task": run.probe, "model": run.model, "kind": outcome}
        examples.append({**labels, **preview.question, "answers": [preview.answer]})
    return examples, counts


def fit_examples(examples: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Return `examples` with their longest texts cut, until their HTML takes at most _MAX_EXAMPLE_BYTES."""
    max_length, fitted = MAX_TEXT_LENGTH, list(examples)
    # The escaped keys of the JSON take about as many bytes as the markup that replaces them.
    while (
        len(escape(json.dumps(fitted, ensure_ascii=False)).encode(errors="replace")) > _MAX_EXAMPLE_BYTES
        and max_length > 50
    ):
        max_length //= 2
        fitted = _truncate_texts(fitted, max_length)
    return fitted


def _classify_items(results: Results, run: RunScore) -> dict[str, Any]:
    """Return the indexes of the items of each outcome. The viewer's query has the same rules."""
    indexes, scores, succeeded = RunParts(results.directory, str(run.run_id)).get_scores()
    distances = np.abs(scores - (np.nan if (best_score := get_best_score(run)) is None else best_score))
    is_partial = (distances > 0) & (distances < 1)
    codes = np.select([~succeeded, distances == 1, is_partial, distances == 0], range(4), 4)
    return {outcome: indexes[codes == code] for code, outcome in enumerate(OUTCOMES)}


def _truncate_texts(value: Any, max_length: int, key: str = "") -> Any:
    if isinstance(value, Mapping):
        return {name: _truncate_texts(child, max_length, name) for name, child in value.items()}
    if isinstance(value, list):
        return [_truncate_texts(child, max_length) for child in value]
    return (
        truncate_text(value, max_length, keep_end=key == "prompt") if key in _TEXT_KEYS and value else value
    )
