"""What does and does not change a run id."""

import json
import shutil
import subprocess
import sys

import pytest

from insidellms_ray import DummyModel, EngineError, Model, Probe, ProbeRunner, run
from insidellms_ray.registry import model_registry

PROBE_SOURCE = """
from insidellms_ray import EngineError, Probe
import os

class Graded(Probe[dict]):
    name = "graded"

    def __init__(self, suffix=""):
        self.suffix = suffix

    def run(self, model, data):
        from grading import grade

        if data == os.environ.get("FATAL_ITEM"):
            raise EngineError("interrupted")
        return {"score": grade(model.generate(data + self.suffix))}
"""
model_loads = []


class LoadCountingModel(DummyModel):
    def load(self, placement):
        model_loads.append(self.name)
        return super().load(placement)


@pytest.fixture
def project_directory(tmp_path):
    directory = tmp_path / "project"
    directory.mkdir()
    (directory / "graded.py").write_text(PROBE_SOURCE)
    (directory / "grading.py").write_text("def grade(reply):\n    return 0\n")
    (directory / "items.jsonl").write_text('"a"\n"b"\n"c"\n')
    return directory


@pytest.fixture
def run_project(project_directory, write_config, monkeypatch):
    """Return a function that runs the project with changes to its config, and returns the scores."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    model_registry.register("load_counting", LoadCountingModel)

    def run_with_changes(directory_name="project", **changes):
        sys.modules.pop("grading", None)
        model_loads.clear()
        config = {
            "model": "load_counting",
            "imports": ["graded.py"],
            "probe": "graded",
            "dataset": {"path": "items.jsonl"},
        }
        return run(write_config(f"{directory_name}/config.yaml", **config | changes)).runs

    return run_with_changes


def test_settings_arguments_source_and_items_change_the_run_id(run_project, project_directory):
    run_ids = [run_project()[0].run_id]
    for changes in (
        {"seed": 1},
        {"generation": {"temperature": 1}},
        {"max_examples": 2},
        {"probe": {"type": "graded", "args": {"suffix": "?"}}},
        {"model": {"type": "load_counting", "args": {"canned_response": "no"}}},
    ):
        run_ids.append(run_project(**changes)[0].run_id)
    (project_directory / "graded.py").write_text(PROBE_SOURCE + "# edited\n")
    run_ids.append(run_project()[0].run_id)
    (project_directory / "items.jsonl").write_text('"a"\n"b"\n"d"\n')
    run_ids.append(run_project()[0].run_id)
    assert len(set(run_ids)) == len(run_ids)


def test_labels_paths_and_execution_do_not_change_the_run_id(run_project, project_directory, tmp_path):
    [first] = run_project()
    shutil.move(project_directory, tmp_path / "moved")
    [second] = run_project(
        "moved", execution={"block_size": 1, "concurrency": 2}, model={"type": "load_counting", "name": "new"}
    )
    assert (second.run_id, second.reused, model_loads) == (first.run_id, True, [])


def test_changed_data_file_changes_the_score(run_project, project_directory):
    (project_directory / "grading.py").write_text(
        "from pathlib import Path\ndef grade(reply):\n    return int(Path(__file__).with_name('grade').read_text())"
    )
    outcomes = []
    for grade in "010":
        (project_directory / "grade").write_text(grade)
        outcomes += [(score.value, score.reused) for score in run_project()]
    assert outcomes == [(0, False), (1, False), (0, True)]


def test_interrupted_run_is_regraded_if_a_helper_module_changed(run_project, project_directory, monkeypatch):
    monkeypatch.setenv("FATAL_ITEM", "c")
    with pytest.raises(EngineError):
        run_project()
    monkeypatch.delenv("FATAL_ITEM")
    (project_directory / "grading.py").write_text("def grade(reply):\n    return 1\n")
    assert run_project()[0].value == 1


def test_adding_a_model_loads_only_that_model(run_project):
    run_project()
    new_model = {"type": "load_counting", "args": {"name": "new", "canned_response": "no"}}
    scores = run_project(model=None, models=["load_counting", new_model])
    assert ([score.reused for score in scores], model_loads) == ([True, False], ["new"])


def test_one_model_under_two_labels_has_rows_under_both(run_project, project_directory, read_rows):
    for _ in range(2):
        run_project(model=None, models=[{"type": "dummy", "name": name} for name in "ab"])
        assert [row["model"] for row in read_rows(project_directory / "results")] == list("aaabbb")


def test_script_constants_change_the_result_and_execution_settings_keep_the_run_id(tmp_path):
    def run_script(word, block_size):
        (tmp_path / "script.py").write_text(f"""
from insidellms_ray import DummyModel, Probe, ProbeRunner
WORD = {word!r}
class Contains(Probe):
    def run(self, model, data):
        return WORD in model.generate(data)
ProbeRunner(DummyModel(), Contains(), output_dir="out", execution={{"block_size": {block_size}}}).run(["x"])
""")
        subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)
        [score] = json.loads((tmp_path / "out/summary.json").read_text())["runs"]
        return score["run_id"], score["value"]

    assert run_script("x", 1) == run_script("x", 2)
    assert run_script("z", 2)[1] == 0


class Echo(Probe[str]):
    def run(self, model, data):
        return model.generate(data)


def test_model_stays_loaded_between_python_runs_until_its_identity_changes():
    model = LoadCountingModel(canned_response="a")
    model_loads.clear()
    assert [model.generate("?"), *(Echo().run_batch(model, ["?"])[0].output for _ in range(2))] == ["a"] * 3
    assert len(model_loads) == 1
    model.canned_response = "b"
    assert (Echo().run_batch(model, ["?"])[0].output, len(model_loads)) == ("b", 2)


class NestedJudge(Probe[str]):
    def __init__(self, judge):
        self.panels = {"first": [judge]}

    def run(self, model, data):
        return self.panels["first"][0].generate(data)


def test_deeply_nested_model_is_part_of_the_identity(tmp_path):
    identities = []
    for reply in "ab":
        ProbeRunner(DummyModel(), NestedJudge(DummyModel(canned_response=reply)), output_dir=tmp_path).run(
            ["?"]
        )
        identities.append(
            json.loads((tmp_path / "manifest.json").read_text())["runs"][0]["identity"]["probe"]
        )
    assert identities[0] != identities[1]


def test_deeply_nested_custom_model_makes_the_run_unfingerprinted(tmp_path):
    class CustomModel(Model):
        def generate(self, prompt):
            return prompt

    ProbeRunner(DummyModel(), NestedJudge(CustomModel()), output_dir=tmp_path).run(["?"])
    assert not json.loads((tmp_path / "manifest.json").read_text())["runs"][0]["fingerprinted"]
