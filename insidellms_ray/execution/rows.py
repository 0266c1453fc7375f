"""Runs one item through its probe, and converts the outcome to a row of the store's schema."""

import copy
import math
import time
from collections.abc import Sequence
from itertools import chain, count
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa

from insidellms_ray.diagnostics.redaction import redact_secrets
from insidellms_ray.errors import ConfigError, EngineError, ItemError
from insidellms_ray.execution.batcher import ItemCancelledError
from insidellms_ray.execution.blocks import Block, BlockResult, RunSpec
from insidellms_ray.execution.handle import Call, CallLog, ModelClient, ModelHandle
from insidellms_ray.execution.probe_copies import ProbeCopier
from insidellms_ray.models.adapted import convert_to_item_error
from insidellms_ray.plan.items import build_array, convert_to_table
from insidellms_ray.plan.runs import Run
from insidellms_ray.repeats import combine_outputs, get_repeats, measure_item
from insidellms_ray.statistics.measures import REASONING_TOKENS
from insidellms_ray.store.parts import ComputeCost
from insidellms_ray.store.schema import CALL_TYPE, ROW_SCHEMA
from insidellms_ray.store.values import Codec

_MAX_ERROR_LENGTH = 4000
_RESULT_COLUMNS = (
    *("cluster", "status", "output", "output_typed", "score", "measures"),
    *("error", "calls", "latency_ms"),
)

type Item = tuple[int, str, int, str, str | None]
"""The position of an item in its block, and its `run_id`, `index`, `input` and `input_typed`."""
type RowValues = tuple[Any, ...]
"""An item's value for each of `_RESULT_COLUMNS`. `calls` is a list of `Call`."""


def list_items(block: Block) -> list[Item]:
    return list(zip(count(), *block.select(["run_id", "index", "input", "input_typed"]).to_pydict().values()))


class ItemRunner:
    """Runs the items of one run."""

    def __init__(
        self, spec: RunSpec, clients: Sequence[ModelClient], seed: int, secrets: Sequence[str]
    ) -> None:
        self._spec, self._secrets = spec, secrets
        client = clients[spec.model_index]
        generation = {**client.spec.model.generation, **spec.generation}
        if not client.spec.model.limits_reasoning:
            generation.pop("count_reasoning", None)
        self._model_arguments = client, spec.reply_indexes.get(spec.model_index), generation, seed
        self._judge_arguments = {
            id(judge.spec.original): (judge, spec.reply_indexes.get(index), judge.spec.model.generation, seed)
            for index, judge in ((index, clients[index]) for index in spec.judge_indices)
        }
        self._evaluate = getattr(type(spec.probe), spec.probe.get_entry_method_name())
        self._output_codec = Codec.for_outputs(spec.probe)
        self._copier = ProbeCopier(spec.probe)
        self._sample_count = get_repeats(spec.probe)

    def run_item(self, item: Item, call_log: CallLog) -> tuple[RowValues, int]:
        """Return the item's row, and the number of characters in its output and calls."""
        start_time, spec = time.perf_counter(), self._spec
        _, _, _, input_text, input_typed = item
        shares_large_values = self._copier.shares_large_values
        cluster = error_message = judges = None
        call_log.sample_count = self._sample_count
        try:
            if self._judge_arguments:
                judges = {key: ModelHandle(*args, call_log) for key, args in self._judge_arguments.items()}
            probe = self._copier.create_copy(judges, shares_large_values)
            data = spec.input_codec.decode_item(input_text, input_typed)
            cluster = probe.cluster(data)
            model = ModelHandle(*self._model_arguments, call_log)
            output = self._evaluate(probe, model, data, **spec.run_kwargs)
            if (
                self._sample_count > 1 and call_log.seed_count
            ):  # An item that generated nothing is not repeated.
                outputs = [output]
                for _ in range(1, self._sample_count):
                    call_log.start_next_sample()
                    probe = self._copier.create_copy(judges, shares_large_values)
                    data = spec.input_codec.decode_item(input_text, input_typed)
                    outputs.append(self._evaluate(probe, model, data, **spec.run_kwargs))
                output = combine_outputs(outputs)
            try:
                # The copy replaces any read-only containers in the output with ordinary ones.
                text, typed = self._output_codec.encode(
                    copy.deepcopy(output) if shares_large_values else output
                )
            except ValueError as error:
                raise ItemError(f"The probe's output cannot be stored: {error}.") from None
            measures = {name: float(value) for name, value in measure_item(probe, data, output).items()}
            if model.reasoning_token_count is not None:
                measures[REASONING_TOKENS] = model.reasoning_token_count / (call_log.sample_index + 1)
            score = measures.pop("score", None)
            if score is not None and not math.isfinite(score):
                raise ItemError(f"The item's score is {score}, but it must be finite.")
            status = "success"
        except ItemCancelledError, ConfigError, EngineError:
            raise
        except BaseException as error:  # Even a probe's sys.exit() fails only its item.
            item_error = convert_to_item_error(error)
            status, text, typed, score, measures = item_error.status.value, None, None, None, {}
            error_message = redact_secrets(str(item_error), self._secrets)[:_MAX_ERROR_LENGTH]
        if shares_large_values and self._copier.detect_write(error_message):
            call_log.restart()
            return self.run_item(item, call_log)

        latency_ms = (time.perf_counter() - start_time) * 1000
        row = cluster, status, text, typed, score, measures, error_message, call_log.calls, latency_ms
        return row, call_log.text_length + len(text or "")


def build_error_row(error: ItemError) -> RowValues:
    """Return the row of an item whose probe never returned."""
    return None, error.status.value, None, None, None, {}, str(error), [], None


def build_error_result(run: Run, index: int, error: ItemError) -> BlockResult:
    """Return a result that records `error` for the item at `index` of `run`."""
    (block,) = run.items.read_tables(run.entry.run_id, np.arange(run.entry.n) == index)
    table = build_table(
        block, [build_error_row(error)], model=run.entry.model, probe=run.entry.probe, worker=None
    )
    return BlockResult({run.entry.run_id: (table, ComputeCost())}, is_last=True)


def build_table(items: Block, rows: Sequence[RowValues], **labels: str | None) -> pa.Table:
    """Return a table of ROW_SCHEMA from `items`, the row of each, and the `labels` that all rows share."""
    columns: dict[str, Any] = dict(zip(items.column_names, items.columns, strict=True))
    columns.update(zip(_RESULT_COLUMNS, zip(*rows, strict=True), strict=True))
    columns.update(_build_call_columns(columns["calls"]))
    for name, label in labels.items():
        columns[name] = pa.repeat(build_array([label], pa.string())[0], len(rows))
    return convert_to_table([columns[name] for name in ROW_SCHEMA.names], ROW_SCHEMA)


def _build_call_columns(calls_by_row: Sequence[Sequence[Call]]) -> dict[str, Any]:
    """Return the columns that describe each row's calls. Flat arrays convert faster than nested values."""
    offsets = np.cumsum([0, *map(len, calls_by_row)], dtype=np.int32)
    calls = list(chain.from_iterable(calls_by_row))
    prompts, texts, keys, kinds, replies = zip(*calls, strict=True) if calls else [()] * 5
    fields = {"request": keys, "kind": kinds}
    fields |= {name: tuple(map(attrgetter(name), replies)) for name in CALL_TYPE.names if name not in fields}
    entries = [build_array(fields[field.name], field.type) for field in CALL_TYPE]
    return {
        "prompts": pa.ListArray.from_arrays(offsets, build_array(prompts, pa.string())),
        "replies": pa.ListArray.from_arrays(offsets, build_array(texts, pa.string())),
        "calls": pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(entries, type=CALL_TYPE)),
        "prompt_tokens": np.diff(np.cumsum([0, *fields["prompt_tokens"]])[offsets]),
        "output_tokens": np.diff(np.cumsum([0, *fields["output_tokens"]])[offsets]),
    }
