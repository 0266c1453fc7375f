"""No item sees another item's changes to a probe's attributes."""

import copy
import heapq
import json
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import pytest
import yaml

from insidellms_ray import DummyModel, Probe

SIZE = 40_000


class BatchedModel(DummyModel):
    """Makes all items run concurrently."""

    lockstep = True


@dataclass
class Record:
    values: list


class Stateful(Probe):
    """Applies `write` to its state, waits for the model, and returns `read` of the state."""

    def __init__(self, state, write, read):
        self.state, self.write, self.read = state, write, read

    def run(self, model, data):
        model.generate("before")
        self.write(self.state, data)
        model.generate("after")
        return self.read(self.state)


def append_value(state, value):
    state.append(value)


def increment(container, key, amount):
    container[key] += amount


def append_ignoring_errors(state, value):
    try:  # noqa: SIM105
        state.append(value)
    except BaseException:
        pass


CASES = {
    "list": (lambda size: [0] * size, append_value, sum),
    "caught error": (lambda size: [0] * size, append_ignoring_errors, sum),
    "heap": (lambda size: [0] * size, heapq.heappush, sum),
    "deque": (lambda size: deque([0] * size), append_value, sum),
    "set": (lambda size: set(map(str, range(size))), lambda s, v: s.add(v), lambda s: sum(s & {1, 2, 3})),
    "nested": (lambda size: {"a": ([0] * size,)}, lambda s, v: s["a"][0].append(v), lambda s: sum(s["a"][0])),
    "counter": (lambda size: Counter(range(size)), lambda s, v: increment(s, "x", v), lambda s: s["x"]),
    "ordered": (
        lambda size: OrderedDict.fromkeys(range(size), 0),
        lambda s, v: increment(s, 0, v),
        lambda s: s[0],
    ),
    "defaultdict": (
        lambda size: defaultdict(list, {index: [] for index in range(size // 4)}),
        lambda s, v: s["x"].append(v),
        lambda s: sum(s["x"]),
    ),
    "object": (
        lambda size: Record([0] * size),
        lambda s, v: setattr(s, "values", [*s.values, v]),
        lambda s: sum(s.values),
    ),
    "bytearray": (lambda size: bytearray(2 * size), lambda s, v: increment(s, 0, v), lambda s: s[0]),
    "array": (np.zeros, lambda s, v: increment(s, 0, v), lambda s: int(s[0])),
    "series": (lambda size: pd.Series(np.zeros(size)), lambda s, v: increment(s, 0, v), lambda s: int(s[0])),
    "beside a lock": (
        lambda size: [threading.Lock(), [0] * size],
        lambda s, v: s[1].append(v),
        lambda s: sum(s[1]),
    ),
}


@pytest.mark.parametrize("size", [1, SIZE], ids=["small", "large"])
@pytest.mark.parametrize(("create_state", "write", "read"), CASES.values(), ids=CASES)
def test_each_item_sees_only_its_own_writes(create_state, write, read, size):
    results = Stateful(create_state(size), write, read).run_batch(BatchedModel(), [1, 2, 3])
    assert [(result.output, result.error) for result in results] == [(1, None), (2, None), (3, None)]


def test_large_table_is_not_copied_for_items_that_only_read_it():
    def read_table(table):
        row = copy.deepcopy(table["7"])
        row.append("private")
        assert isinstance(table, dict) and json.loads(json.dumps(table["8"])) == [8]
        return {"id": id(table), "row": table["7"]}

    table = {str(index): [index] for index in range(SIZE // 4)}
    results = Stateful(table, lambda state, value: None, read_table).run_batch(BatchedModel(), [1, 2, 3])
    assert [result.output for result in results] == [{"id": results[0].output["id"], "row": [7]}] * 3


def test_item_that_restarts_after_a_write_repeats_no_model_call():
    prompts = []

    class LoggingModel:
        def generate(self, prompt):
            prompts.append(prompt)
            return prompt

    Stateful([0] * SIZE, append_value, len).run_batch(LoggingModel(), [1, 2])
    assert prompts == ["before", "after"] * 2


def test_object_with_a_lock_is_shared():
    class RateLimiter:
        def __init__(self):
            self.lock, self.calls = threading.Lock(), []

    limiter = RateLimiter()
    Stateful(limiter, lambda state, value: state.calls.append(value), id).run_batch(DummyModel(), [1, 2])
    assert limiter.calls == [1, 2]


def test_model_behind_a_partial_is_loaded_once():
    loads = []

    class Judge(DummyModel):
        def load(self, placement):
            loads.append(self)
            return super().load(placement)

    probe = Stateful(
        partial(Judge(canned_response="x").generate, "?"), lambda state, value: None, lambda f: f()
    )
    assert [result.output for result in probe.run_batch(DummyModel(), [1, 2, 3])] == ["x"] * 3
    assert len(loads) == 1


@pytest.mark.parametrize("dump", [yaml.dump, yaml.safe_dump])
def test_values_of_a_large_table_serialize_as_plain_yaml(dump):
    class DumpingProbe(Probe[str]):
        def __init__(self):
            super().__init__("dumping")
            self.table = {index: {"tags": [f"tag {index}"]} for index in range(20_000)}

        def run(self, model, data):
            return dump(self.table[data])

    results = DumpingProbe().run_batch(DummyModel(), [3])
    assert [result.output for result in results] == ["tags:\n- tag 3\n"]
