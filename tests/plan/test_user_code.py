"""Probes with the attributes, classes and module layouts that users write."""

import ctypes
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import jinja2
import pytest

from insidellms_ray import ConfigError, DummyModel, Model, Probe, ProbeRunner, run


def to_upper(text):
    return text.upper()


def to_lower(text):
    return text.lower()


class FunctionProbe(Probe):
    def __init__(self, is_upper):
        self.transform = to_upper if is_upper else to_lower

    def run(self, model, data):
        return self.transform(data)


class AttributeProbe(Probe):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def run(self, model, data):
        return self.get_output(self)


@dataclass(slots=True, frozen=True)
class SlottedProbe(Probe):
    judge: Model
    suffix: str

    def run(self, model, data):
        return self.judge.generate(data) + self.suffix


def create_probe_in_cell(word, **namespace):
    cell = f"WORD = {word!r}\nclass Cell(Probe):\n    def run(self, model, data):\n        return WORD"
    exec(cell, namespace := {"Probe": Probe, **namespace})
    return namespace["Cell"]()


@pytest.mark.parametrize(
    "create_probe",
    [
        lambda word: FunctionProbe(word == "A"),
        lambda word: AttributeProbe(password=word, get_output=lambda self: self.password),
        lambda word: AttributeProbe(text=jinja2.Template(word), get_output=lambda self: self.text.render()),
        lambda word: AttributeProbe(
            namespace=SimpleNamespace(word=lambda: word), get_output=lambda self: self.namespace.word()
        ),
        lambda word: AttributeProbe(handle=ctypes.pointer(ctypes.c_int()), get_output=lambda self: word),
        lambda word: SlottedProbe(DummyModel(canned_response=""), word),
        create_probe_in_cell,
        lambda word: create_probe_in_cell(word, __name__="notebook"),
    ],
    ids=["function", "password", "template", "namespace", "pointer", "slots", "exec", "named exec"],
)
def test_changed_probe_gets_new_rows_and_unchanged_probe_does_not(create_probe, tmp_path):
    outputs = [
        ProbeRunner(DummyModel(), create_probe(word), output_dir=tmp_path).run(["a"])[0].output
        for word in "AaA"
    ]
    assert outputs == list("AaA")
    assert len(list((tmp_path / "results").iterdir())) == 2


def test_run_id_is_the_same_in_every_process(tmp_path):
    script = """
import enum, functools, logging, re, threading, types
import jinja2
from insidellms_ray import DummyModel, Probe, ProbeRunner
from concurrent.futures import ThreadPoolExecutor
Kind = enum.Enum("Kind", "a b c d")
class UserProbe(Probe):
    def __init__(self):
        self.kinds, self.namespace = set(Kind), types.SimpleNamespace(words=set("abcdefg"))
        self.resources = logging.getLogger("x"), re.compile("a"), threading.Lock(), ThreadPoolExecutor()
        self.text = jinja2.Template("{{ x }}")
    @functools.lru_cache
    def run(self, model, data):
        return True
assert ProbeRunner(DummyModel(), UserProbe(), output_dir="out").run(["a"])[0].output
"""
    for seed in "12":
        env = {**os.environ, "PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, check=True)
    assert json.loads((tmp_path / "out/summary.json").read_text())["runs"][0]["reused"]


def test_judges_in_a_list_are_loaded_once():
    loads = []

    class Judge(DummyModel):
        def load(self, placement):
            loads.append(self)
            return super().load(placement)

    probe = AttributeProbe(
        judges=[Judge(canned_response="x")], get_output=lambda self: self.judges[0].generate("?")
    )
    assert [result.output for result in probe.run_batch(DummyModel(), list("abc"))] == ["x"] * 3
    assert len(loads) == 1


def test_async_methods_are_rejected_before_execution():
    class AsyncProbe(Probe):
        async def run(self, model, data):
            return await model.generate(data)

    class AsyncModel(Model):
        async def generate(self, prompt):
            return prompt

    for model, probe in ((DummyModel(), AsyncProbe()), (AsyncModel(), FunctionProbe(True))):
        with pytest.raises(ConfigError, match="plain `def`"):
            probe.run_batch(model, ["a"])


PROBE = """
from insidellms_ray import Probe
{head}
class UserProbe(Probe):
    name = "{name}"
    def run(self, model, data):
        return {{"score": VALUE}}
"""


def test_imports_may_share_a_file_name_or_be_in_a_package(tmp_path, write_config, run_cli):
    def write_file(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    def get_scores():
        return [result["value"] for result in json.loads(run_cli("run", config, "--json").stdout)["runs"]]

    write_file("one/probes.py", PROBE.format(name="one", head="VALUE = 1"))
    write_file("two/probes.py", PROBE.format(name="two", head="VALUE = 2"))
    write_file("three/probes.py", PROBE.format(name="three", head="from .values import VALUE"))
    write_file("three/__init__.py", "")
    write_file("three/values.py", "VALUE = 3")
    names = ["one", "two", "three"]
    imports = [f"{name}/probes.py" for name in names]
    config = write_config(model="dummy", imports=imports, probes=names, dataset={"items": ["a"]})
    assert get_scores() == [1, 2, 3]
    write_file("one/probes.py", PROBE.format(name="one", head="VALUE = 10"))
    write_file("three/values.py", "VALUE = 30")
    assert get_scores() == [10, 2, 30]


GRADED_BY_HELPER = """
import os
import grading_rules
from insidellms_ray import Probe

class Graded(Probe[dict]):
    name = "graded_by_helper"

    def run(self, model, data):
        model.generate(data["question"])
        if data["question"] == os.environ.get("FAILING_QUESTION"):
            raise ValueError("injected")
        return {"score": grading_rules.SCORE * float(os.environ.get("WEIGHT", 1))}
"""


def run_project(directory, score):
    directory.mkdir(exist_ok=True)
    (directory / "graded.py").write_text(GRADED_BY_HELPER)
    (directory / "grading_rules.py").write_text(f"SCORE = {score}")
    config = {
        "imports": ["graded.py"],
        "model": "dummy",
        "probe": "graded_by_helper",
        "dataset": {"items": [{"question": f"q{index}"} for index in range(4)]},
        "output_dir": str(directory / "results"),
    }
    (directory / "config.yaml").write_text(json.dumps(config))
    return run(directory / "config.yaml").build_summary()["runs"][0]["value"]


def test_each_job_imports_its_own_current_helper_modules(tmp_path):
    scores = [run_project(tmp_path / name, score) for name, score in (("a", 1), ("a", 0.5), ("b", 0.25))]
    assert scores == [1, 0.5, 0.25]


def test_retry_does_not_mix_old_and_new_grades(tmp_path, monkeypatch):
    monkeypatch.setenv("FAILING_QUESTION", "q2")
    assert run_project(tmp_path, 1) == 1
    monkeypatch.delenv("FAILING_QUESTION")
    monkeypatch.setenv("WEIGHT", "0.5")
    assert run_project(tmp_path, 1) == 0.5
