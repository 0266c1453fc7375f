"""The Python entry points: overrides of `run_batch`, and the caller's process state."""

import logging
import os
import random
import sys

import numpy as np
import pytest

from insidellms_ray import DummyModel, Probe, ProbeResult, ProbeRunner, run


class Echo(Probe[str]):
    def run(self, model, data, suffix=""):
        return model.generate(data) + suffix


class PostProcessing(Echo):
    def run_batch(self, model, dataset, **kwargs):
        results = super().run_batch(model, dataset, **kwargs)
        for result in results:
            result.output += "!"
        return results


class PlainOutputs(Echo):
    def run_batch(self, model, dataset, **kwargs):
        return [self.run(model, data, **kwargs) + "!" for data in dataset]


@pytest.mark.parametrize("probe", [PostProcessing(), PlainOutputs()], ids=["super", "outputs"])
def test_runner_applies_an_overridden_run_batch_once(probe):
    results = ProbeRunner(DummyModel(canned_response="x"), probe).run(["a", "b"], suffix="?")
    assert [result.output for result in results] == ["x?!"] * 2


def test_direct_call_applies_an_overridden_run_batch_once():
    probe = PostProcessing()
    for _ in range(2):
        assert probe.run_batch(DummyModel(canned_response="x"), ["a"])[0].output == "x!"


def test_failure_in_an_overridden_run_batch_fails_only_its_item():
    class Failing(Echo):
        def run_batch(self, model, dataset):
            [data] = dataset
            return {"ok": [data], "none": [], "error": [ProbeResult(data, status="error", error="bad")]}[data]

    ok, none, error = ProbeRunner(DummyModel(), Failing()).run(["ok", "none", "error"])
    assert (ok.output, error.error) == ("ok", "bad")
    assert "one result for each item" in none.error


PLUGIN = """
import logging, os, random
import numpy as np
from insidellms_ray import Probe

class Careless(Probe):
    name = "careless"

    def run(self, model, data):
        os.environ["SET_BY_PROBE"] = "1"
        logging.getLogger().setLevel(1)
        np.random.seed(0)
        return random.random()
"""


def test_callers_process_state_is_preserved(tmp_path, write_config):
    def get_process_state():
        numpy_state = np.random.get_state()[1].tolist()
        return random.getstate(), numpy_state, dict(os.environ), list(sys.path), logging.getLogger().level

    (tmp_path / "careless.py").write_text(PLUGIN)
    config = write_config(model="dummy", imports=["careless.py"], probe="careless", dataset={"items": ["a"]})
    expected = get_process_state()
    assert not run(config).problems()
    assert get_process_state() == expected
    assert ProbeRunner(DummyModel(), sys.modules["careless"].Careless()).run(["a"])[0].error is None
    assert get_process_state() == expected
