"""The data that crosses Ray Data: blocks and results, and the Dataset's settings.

A block or a result is one row. Ray Data regroups rows by count and size, so this keeps the
partitioner's block boundaries and lets a partial result leave the actor at once.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa

from insidellms_ray.errors import ConfigError, EngineError
from insidellms_ray.execution.blocks import BlockResult
from insidellms_ray.store.parts import ComputeCost
from insidellms_ray.store.schema import ROW_SCHEMA


@dataclass(frozen=True)
class DatasetConfig:
    """What the coordinator and the actors of one round need. See `Round` for the fields that it shares."""

    coordinator: Any
    assignment_ref: Any
    """The serialized Assignment in the object store."""
    read_cache_page: Any
    worker_count: int
    cpus: float
    gpus: float
    max_crashes: int
    verbose: bool


def write_stream(tables: Iterable[pa.Table], schema: pa.Schema) -> bytes:
    """Return `tables` as an Arrow IPC stream. Ray would serialize each array of a table separately, in Python."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, schema) as writer:
        for table in tables:
            writer.write_table(table)
    return sink.getvalue().to_pybytes()


def read_stream(content: bytes | pa.Buffer) -> pa.Table:
    return pa.ipc.open_stream(content).read_all()


def nest_block(block: pa.Table) -> pa.Table:
    """Return one row that holds each column of `block` as a list."""
    columns = [pa.ListArray.from_arrays([0, len(block)], column.combine_chunks()) for column in block.columns]
    return pa.table(columns, names=block.column_names)


def encode_result(
    block_result: BlockResult, error: ConfigError | EngineError | None = None
) -> dict[str, Any]:
    """Return one row with `block_result`, and with the error that stopped the worker, if any."""
    header = {
        "runs": [(run_id, len(table), asdict(cost)) for run_id, (table, cost) in block_result.rows.items()],
        "is_last": block_result.is_last,
        "error": error and str(error),
        "is_config_error": isinstance(error, ConfigError),
    }
    rows = write_stream((table for table, _ in block_result.rows.values()), ROW_SCHEMA)
    return {"header": json.dumps(header), "rows": rows}


def decode_result(row: dict[str, Any]) -> BlockResult:
    """Return the result that `encode_result` stored in `row`, or raise its error."""
    header = json.loads(bytes(row["header"]))
    if header["error"] is not None:
        raise (ConfigError if header["is_config_error"] else EngineError)(header["error"])
    rows, rows_by_run = read_stream(row["rows"]), {}
    for run_id, row_count, cost in header["runs"]:
        rows_by_run[run_id], rows = (rows[:row_count], ComputeCost(**cost)), rows[row_count:]
    return BlockResult(rows_by_run, header["is_last"])
