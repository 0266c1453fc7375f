import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from insidellms_ray import ConfigError, DummyModel, EngineError, Model, Probe, ProbeRunner
from insidellms_ray.datasets.task import Dataset, Task
from insidellms_ray.engines.contract import Engine, Reply
from insidellms_ray.errors import ItemError
from insidellms_ray.pipeline.stages import run_job
from insidellms_ray.plan.job import Evaluation, Job


class RecordingModel(DummyModel, Engine):
    """Receives whole batches, and records their prompts. It raises on `fatal_prompt`."""

    lockstep = True

    def __init__(self, fatal_prompt=None):
        super().__init__()
        self.batches, self.fatal_prompt = [], fatal_prompt

    def load(self, placement):
        return self

    def run(self, requests):
        self.batches.append([request.prompt for request in requests])
        for index, request in enumerate(requests):
            if request.prompt == self.fatal_prompt:
                raise RuntimeError("CUDA error: device lost")
            reply = Reply(f"{request.prompt}:{request.seed}:{request.options}", request.prompt)
            yield index, ItemError("too long") if request.prompt == "long" else reply


class MultiTurn(Probe[list]):
    def run(self, model, data):
        replies = []
        for turn in range(data["turns"]):
            time.sleep(random.random() / 500)
            replies.append(model.generate(f"{data['n']}/{turn}"))
        return replies


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=40))
def test_batches_are_full_and_do_not_depend_on_timing(turns):
    model = RecordingModel()
    results = ProbeRunner(model, MultiTurn()).run([{"n": n, "turns": count} for n, count in enumerate(turns)])
    assert model.batches == [
        [f"{n}/{turn}" for n, count in enumerate(turns) if count > turn] for turn in range(max(turns))
    ]
    assert [[reply.split(":")[0] for reply in result.output] for result in results] == [
        [f"{n}/{turn}" for turn in range(count)] for n, count in enumerate(turns)
    ]


class AskTwice(Probe[list]):
    def run(self, model, data):
        return [model.generate("same"), model.generate("same")]


def test_call_seeds_are_distinct_and_independent_of_block_size():
    def get_replies(block_size, seed=0):
        runner = ProbeRunner(RecordingModel(), AskTwice(), execution={"block_size": block_size}, seed=seed)
        return [reply for result in runner.run(range(5)) for reply in result.output]

    assert get_replies(2) == get_replies(5)
    assert len({*get_replies(5), *get_replies(5, seed=1)}) == 20


class Echo(Probe[str]):
    def run(self, model, data, **kwargs):
        return model.generate(data, **kwargs)


def test_call_options_override_run_options_which_override_model_options():
    model = RecordingModel()
    model.generation = {"temperature": 1, "top_k": 5, "top_p": 0.5}
    [result] = ProbeRunner(model, Echo(), generation={"top_k": 2, "top_p": 0.6}).run(["x"], top_p=0.7)
    assert result.output.endswith("{'temperature': 1, 'top_k': 2, 'top_p': 0.7}")


def test_failed_request_fails_only_its_item():
    runner = ProbeRunner(RecordingModel(), Echo())
    assert [result.error for result in runner.run(["a", "long", "b"])] == [None, "too long", None]
    assert (runner.error_count, round(runner.success_rate, 2)) == (1, 0.67)


@pytest.mark.parametrize("lockstep", [True, False])
def test_engine_error_fails_the_run_even_if_the_probe_catches_it(tmp_path, read_rows, lockstep):
    class CatchAll(Probe[str]):
        def run(self, model, data):
            try:
                return model.generate(data)
            except BaseException:
                return "fallback"

    model = RecordingModel(fatal_prompt="c")
    model.lockstep = lockstep
    with pytest.raises(EngineError, match="device lost"):
        ProbeRunner(model, CatchAll(), output_dir=tmp_path).run(list("abcde"))
    assert [(row["index"], row["status"]) for row in read_rows(tmp_path)] == [(0, "success"), (1, "success")]


def test_shared_engine_loads_once_and_invalid_adapter_fails_only_its_run():
    loads = []

    class Adapter(DummyModel):
        def get_engine_key(self):
            return "base"

        def load(self, placement):
            loads.append(self.name)
            return self.attach(None)

        def attach(self, engine):
            if self.name == "bad":
                raise ConfigError("it matches no module")
            return super().load(None)

    def run_adapters(*names):
        task = Task("ask", Echo(), Dataset("items", lambda: enumerate("xy")))
        return run_job(Job([Evaluation(name, Adapter(name, name), [task]) for name in names]))

    assert (run_adapters("a", "b").problems(), loads) == ([], ["a"])
    results = run_adapters("a", "bad", "b")
    assert (list(results.failures), [run.missing for run in results.runs]) == (["bad"], [0, 2, 0])


def test_probe_attributes_are_isolated_between_items():
    class Stateful(Probe[list]):
        def __init__(self):
            super().__init__()
            self.memory = {"prompts": []}

        def run(self, model, data):
            self.memory["prompts"].append(data)
            self.current = data
            model.generate(data)
            return [self.current, *self.memory["prompts"]]

    assert [result.output for result in Stateful().run_batch(RecordingModel(), ["a", "b"])] == [
        ["a", "a"],
        ["b", "b"],
    ]


def test_probe_with_its_own_locks_and_threads_does_not_deadlock():
    lock = threading.Lock()

    class Locking(Probe[list]):
        def run(self, model, data):
            with lock, ThreadPoolExecutor(2) as pool:
                return [reply[:2] for reply in pool.map(model.generate, [f"{data}1", f"{data}2"])]

    assert [result.output for result in Locking().run_batch(RecordingModel(), ["a", "b"])] == [
        ["a1", "a2"],
        ["b1", "b2"],
    ]


def test_model_attribute_of_a_probe_is_batched():
    class Judged(Probe[str]):
        def __init__(self, judge):
            super().__init__()
            self.judge = judge

        def run(self, model, data):
            return self.judge.generate(model.generate(data))

    judge = RecordingModel()
    Judged(judge).run_batch(DummyModel(canned_response="so"), ["a", "b", "c"])
    assert judge.batches == [["so"] * 3]


@pytest.mark.parametrize("model", [DummyModel(), RecordingModel()], ids=["unbatched", "batched"])
def test_item_timeout_fails_only_the_hung_item(model):
    class InfiniteLoop(Probe[str]):
        def run(self, model, data):
            while data == "spin":
                pass
            if data == "quit":
                raise SystemExit(0)
            return model.generate(data)

    results = ProbeRunner(model, InfiniteLoop(), execution={"item_timeout": 1.5}).run(
        ["a", "spin", "quit", "b"]
    )
    assert [result.status for result in results] == ["success", "timeout", "error", "success"]


@pytest.mark.parametrize(("max_workers", "expected_concurrency"), [(None, 1), (3, 3)])
def test_custom_model_concurrency_is_one_unless_max_workers_is_set(max_workers, expected_concurrency):
    active_prompts, active_counts = [], []

    class CustomModel(Model):
        def generate(self, prompt, **kwargs):
            active_prompts.append(prompt)
            time.sleep(0.05)
            active_counts.append(len(active_prompts))
            active_prompts.remove(prompt)
            return prompt.upper()

    progress_calls = []
    results = Echo().run_batch(
        CustomModel(), list("abcdefghi"), max_workers, lambda *step: progress_calls.append(step)
    )
    assert "".join(result["output"] for result in results) == "ABCDEFGHI"
    assert max(active_counts) == expected_concurrency
    assert progress_calls == [(count, 9) for count in range(1, 10)]


def test_probe_receives_the_custom_models_exceptions_and_attributes():
    class DuckTypedModel:
        variant = "plain"

        def generate(self, prompt):
            raise LookupError(prompt)

    class Catching(Probe[str]):
        def run(self, model, data):
            try:
                return model.chat([{"role": "user", "content": data}])
            except LookupError as error:
                return f"{model.variant} {error}"

    assert Catching().run_batch(DuckTypedModel(), ["hi"])[0].output == "plain User: hi\n\nAssistant:"
