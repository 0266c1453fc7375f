import json
from pathlib import Path

from insidellms_ray import DummyModel, Probe, Results
from insidellms_ray.datasets.task import Dataset, Task
from insidellms_ray.engines.contract import Engine, Reply
from insidellms_ray.pipeline.stages import run_job
from insidellms_ray.plan.job import Evaluation, Job


class FinishReasonEngine(Engine):
    """Ends each reply with the finish reason that its prompt starts with."""

    def run(self, requests):
        for index, request in enumerate(requests):
            yield index, Reply("text", request.prompt, finish_reason=request.prompt.split()[0])


class FinishReasonModel(DummyModel):
    def load(self, placement):
        return FinishReasonEngine()


class MultiTurnProbe(Probe[dict]):
    def run(self, model, data):
        return {
            "replies": [model.generate(f"{reason} {turn}") for turn, reason in enumerate(data)],
            "score": 1,
        }


def run_tasks(output, **datasets):
    tasks = [
        Task(name, MultiTurnProbe(), Dataset(name, lambda items=items: enumerate(items)), group="both")
        for name, items in datasets.items()
    ]
    return run_job(Job([Evaluation("model", FinishReasonModel(), tasks)], output))


def test_truncated_counts_items_in_the_summary_terminal_and_report(invoke, read_summary, tmp_path):
    first = [["stop"], ["length"], ["length", "length"], [], ["stop", "length"]]
    results = run_tasks(tmp_path / "out", first=first, second=[["length"], ["stop"]])
    stored = read_summary(tmp_path / "out")
    assert [entry["truncated"] for entry in (*stored["runs"], *stored["groups"])] == [3, 1, 4]
    assert stored["complete"] and "truncated" in repr(results)
    output = invoke("report", "out")
    assert "3 truncated" in output
    for text in (output, Path("out/report.html").read_text()):
        assert "4 of 7 items have a reply that was truncated" in text and "max_new_tokens" in text


def test_truncated_is_recovered_for_a_summary_without_the_key(read_summary, tmp_path):
    run_tasks(tmp_path, first=[["length"], ["stop"]])
    stored = read_summary(tmp_path)
    del stored["runs"][0]["truncated"]
    (tmp_path / "summary.json").write_text(json.dumps(stored))
    assert Results.open(tmp_path).runs[0].truncated == 1


def test_complete_replies_produce_no_message(tmp_path):
    assert run_tasks(tmp_path, first=[["stop"]]).describe_truncation() == []
    assert "max_new_tokens" not in (tmp_path / "report.html").read_text()
