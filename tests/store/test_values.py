import datetime as dt
import json
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from insidellms_ray import DummyModel, Probe, ProbeRunner, ProbeScore, run
from insidellms_ray.registry import probe_registry
from insidellms_ray.store.values import Codec


class Mood(Enum):
    GLAD = 1


class Span(NamedTuple):
    start: int
    end: int


class Note(BaseModel):
    text: str


@dataclass(frozen=True)
class Verdict:
    mood: Mood
    spans: list[Span]
    note: Note | None = None


OUTPUTS = [
    *(4, "four", {}, {"a": 1}, None, float("inf"), 2**70, 1.0, True, "\ud800", {"tuple": [1]}),
    *((1, (2,)), {1: "a", "1": "b"}, {3, 4}, Counter("aab"), b"\xff", Decimal("1.10"), dt.date(2020, 1, 2)),
    *(np.float32(0.1), np.int64(3), np.bool_(True), np.arange(6).reshape(2, 3)),
    Verdict(Mood.GLAD, [Span(1, 2)], Note(text="x")),
]
scored_outputs = []


class MixedOutputProbe(Probe[Verdict]):
    def run(self, model, data):
        return OUTPUTS[data]

    def score(self, results):
        scored_outputs.append([result.output for result in results])
        return ProbeScore(0.0)


def test_score_receives_the_original_outputs_in_fresh_and_repeated_runs(tmp_path, read_rows):
    probe_registry.register("mixed", MixedOutputProbe)
    config = {"model": "dummy", "probe": "mixed", "dataset": {"items": list(range(len(OUTPUTS)))}}
    assert [run(config, output_dir=tmp_path).runs[0].reused for _ in range(2)] == [False, True]
    assert list(map(repr, scored_outputs)) == [repr(OUTPUTS)] * 2
    plain = [json.loads(row["output"]) for row in read_rows(tmp_path)]
    assert plain[-1] == {"mood": 1, "spans": [{"start": 1, "end": 2}], "note": {"text": "x"}}
    assert plain[:6] == OUTPUTS[:6]


def create_cyclic_list():
    values = []
    values.append(values)
    return values


@pytest.mark.parametrize(
    ("create_output", "expected_message"),
    [
        (object, "no JSON form"),
        (lambda: Span(1, 2), "Probe[Span]"),
        (create_cyclic_list, "nested"),
        (lambda: "x" * 2**25, "limit"),
    ],
)
def test_an_output_that_cannot_be_stored_fails_its_item_only(create_output, expected_message):
    class UnstorableOutputProbe(Probe[dict]):
        def run(self, model, data):
            return create_output() if data else "fine"

    succeeded, failed = ProbeRunner(DummyModel(), UnstorableOutputProbe()).run([0, 1])
    assert (succeeded.output, failed.status) == ("fine", "error")
    assert expected_message in failed.error


def test_a_stored_tag_cannot_name_a_class_that_was_not_declared():
    with pytest.raises(ValueError, match="does not declare"):
        Codec().decode("{}", '{"class:Popen": [["args", "id"]]}')


def test_a_str_subclass_is_stored_as_plain_text():
    class Reply(str):
        pass

    assert Codec().encode({"reply": Reply("a")}) == ('{"reply":"a"}', None)
    assert Codec().decode(*Codec().encode((Reply("a"),))) == ("a",)


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()


@settings(derandomize=True, max_examples=200, database=None)
@given(
    st.recursive(
        leaves,
        lambda inner: (
            st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(), inner)
        ),
        max_leaves=12,
    )
)
def test_any_nested_value_survives_a_round_trip(value):
    assert repr(Codec().decode(*Codec().encode(value))) == repr(value)
