import json
from pathlib import Path

import pytest

from insidellms_ray import Model, ProbeRunner


class ScriptedModel(Model):
    """Returns `reply`, or `reply(prompt)` if it is callable, and records its prompts."""

    def __init__(self, reply):
        super().__init__()
        self.reply, self.prompts = reply, []

    def generate(self, prompt, **kwargs):
        self.prompts.append(prompt)
        return self.reply(prompt) if callable(self.reply) else self.reply


@pytest.fixture
def make_model():
    return ScriptedModel


@pytest.fixture
def run_probe():
    """Run a probe on a model or a scripted reply. Return the outputs and the score."""

    def run_probe(probe, model, items):
        results = ProbeRunner(model if isinstance(model, Model) else ScriptedModel(model), probe).run(items)
        return [result.output for result in results], probe.score(results)

    return run_probe


@pytest.fixture
def load_examples():
    def load_examples(probe_type):
        path = Path(__file__).parents[2] / "examples/probes" / f"{probe_type}.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()]

    return load_examples
