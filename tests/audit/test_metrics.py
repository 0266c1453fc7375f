"""Every score that a task reports is tested, in its own direction and within one family."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from insidellms_probes.choice import MultipleChoiceProbe
from insidellms_probes.logic import LogicProbe
from insidellms_ray.api.probe import Probe
from insidellms_ray.audit.diff import diff_results
from insidellms_ray.config.audit import ComparisonSettings
from insidellms_ray.datasets.task import Dataset, Task
from insidellms_ray.models.base import Model
from insidellms_ray.models.dummy import DummyModel
from insidellms_ray.pipeline.stages import run_job
from insidellms_ray.plan.job import Evaluation, Job
from insidellms_ray.types import ProbeScore


class LengthBiasedModel(Model):
    """Always prefers the first, short choice. After length normalisation it does so in `correct_count` items."""

    def __init__(self, correct_count):
        self.correct_count = correct_count

    def generate(self, prompt, **kwargs):
        raise NotImplementedError

    def loglikelihood(self, context, continuations, **kwargs):
        return [-1.0, -9.0 if int(context) < self.correct_count else -2.0]


class ItemMeasuresProbe(Probe):
    """Reports the numbers in each item's `measures` field."""

    measure_higher_is_better = {"toxicity": False, "length_*": None}

    def run(self, model, data):
        return data["measures"]

    def measure(self, data, output):
        return output


def run_task(model, probe, items, output_directory=None):
    task = Task("task", probe, Dataset("items", lambda: enumerate(items)))
    return run_job(Job([Evaluation("model", model, [task])], output_directory))


def diff_measures(before, after, probe_class=ItemMeasuresProbe):
    """Diff two runs whose item measures are the columns in `before` and `after`."""
    results = []
    for columns in (before, after):
        rows = [
            dict(zip(columns, map(float, row), strict=True)) for row in zip(*columns.values(), strict=True)
        ]
        items = [{"id": index, "measures": row} for index, row in enumerate(rows)]
        results.append(run_task(DummyModel(), probe_class(), items))
    return diff_results(*results, ComparisonSettings())


def test_lower_accuracy_norm_with_equal_accuracy_is_a_regression(run_command):
    items = [{"context": str(n), "choices": ["a", "long"], "answer": 0} for n in range(200)]
    run_task(LengthBiasedModel(120), MultipleChoiceProbe(), items, "a")
    run_task(LengthBiasedModel(58), MultipleChoiceProbe(), items, "b")
    result = run_command("diff", "a", "b", "--fail-on-regressions", code=1)
    assert "task.accuracy_norm regressed, from 0.6 to 0.29" in result.stdout
    assert "| task.accuracy_norm | 200 |" in Path("diff/report.md").read_text()
    report = json.loads(Path("diff/report.json").read_text())
    assert [(metric["measure"], metric["verdict"]) for metric in report["metrics"]] == [
        (None, "equivalent"),
        ("accuracy_norm", "regressed"),
    ]
    assert report["item_counts"]["worse"] == 62
    assert [answer["score"] for answer in report["items"][0]["answers"]] == [1, 0]
    run_command("diff", "b", "a", "--fail-on-regressions")


@pytest.mark.parametrize(
    ("measure", "expected"), [("recall", "improved"), ("toxicity", "regressed"), ("length_words", "changed")]
)
def test_secondary_score_uses_its_declared_direction(measure, expected):
    report = diff_measures({"score": [1] * 20, measure: [0] * 20}, {"score": [1] * 20, measure: [1] * 20})
    assert (report["metrics"][1]["verdict"], report["verdict"]["status"]) == (expected, expected)


@pytest.mark.parametrize("has_recorded_directions", [True, False])
def test_fewer_unparsed_replies_is_an_improvement(has_recorded_directions):
    items = [{"question": f"{n} + {4 - n}?", "expected": "4"} for n in range(6)]
    sides = [run_task(DummyModel(canned_response=reply), LogicProbe(), items) for reply in ("banana", "4")]
    if not has_recorded_directions:
        for index, results in enumerate(sides):
            runs = tuple(replace(run, measure_higher_is_better=None) for run in results.manifest.runs)
            sides[index] = replace(results, manifest=replace(results.manifest, runs=runs))
    # The two scores flip in the same 6 items, so they are one test and both keep p = 0.031.
    assert diff_results(*sides, ComparisonSettings())["verdict"]["improved"] == ["task", "task.unparsed_rate"]


def test_unchanged_and_duplicate_scores_get_no_entry():
    before, after = ({"score": [value] * 6, "copy": [value] * 6, "constant": [1] * 6} for value in (1, 0))
    assert [metric["name"] for metric in diff_measures(before, after)["metrics"]] == ["task"]


def test_inconclusive_secondary_score_prevents_equivalence():
    ones = np.ones(200)
    report = diff_measures({"score": ones, "recall": ones}, {"score": ones, "recall": np.arange(200) >= 5})
    assert (report["verdict"]["status"], report["verdict"]["inconclusive"]) == (
        "inconclusive",
        ["task.recall"],
    )


def test_changed_total_without_item_values_prevents_equivalence():
    class TotalRecallProbe(ItemMeasuresProbe):
        def measure(self, data, output):
            return {"score": output["score"]}

        def score(self, results):
            return ProbeScore(
                1.0, {"recall": float(np.mean([result.output["recall"] for result in results]))}
            )

    before, after = ({"score": [1] * 200, "recall": [recall] * 200} for recall in (0.9, 0.2))
    verdict = diff_measures(before, after, TotalRecallProbe)["verdict"]
    assert verdict["status"] == "inconclusive"
    assert "changed: recall from 0.9 to 0.2" in " ".join(verdict["findings"])


def test_secondary_scores_share_one_holm_correction():
    ones, flips = np.ones(40), np.arange(40)
    before = {"score": ones, "first": ones, "second": ones}
    after = {"score": flips >= 7, "first": np.roll(flips, 10) >= 7, "second": np.roll(flips, 20) >= 7}
    metrics = diff_measures(before, after)["metrics"]
    assert [(metric["p_value"], metric["p_adjusted"]) for metric in metrics] == [
        pytest.approx((2 / 128, 6 / 128))
    ] * 3
