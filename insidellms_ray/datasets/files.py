"""Streaming readers for JSONL and Parquet files."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from jiter import from_json

from insidellms_ray.config.limits import MAX_DEPTH, MAX_ROW_BYTES
from insidellms_ray.config.text_file import open_text_file
from insidellms_ray.errors import ConfigError
from insidellms_ray.types import Row

type NumberedItems = Iterator[tuple[int, Any]]
"""Pairs of a 1-based line or row number and an item."""


def convert_to_item(value: Any) -> Any:
    """Wrap a plain dict in a Row. Other values are returned unchanged."""
    return Row(value) if type(value) is dict else value


def build_row_size_error(path: Path, line_number: int) -> ConfigError:
    return ConfigError(
        f"{path}, line {line_number}: the row is over the limit of {MAX_ROW_BYTES >> 20} MiB. "
        "Put each item on a separate line, and check that every quote is closed."
    )


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield `(line_number, line)`. A line over MAX_ROW_BYTES is rejected before it is read in full."""
    with open_text_file(path) as file:
        for line_number, line in enumerate(iter(partial(file.readline, MAX_ROW_BYTES + 1), ""), 1):
            if len(line) > MAX_ROW_BYTES:
                raise build_row_size_error(path, line_number)
            if "\0" in line:
                raise ConfigError(
                    f"{path}, line {line_number}: not UTF-8 text (contains a NUL byte). Save it as UTF-8."
                )
            yield line_number, line


def read_jsonl(path: Path) -> NumberedItems:
    """Yield the value of each non-blank line, with its line number."""
    for line_number, line in read_lines(path):
        # Concatenated files contain a BOM at the start of each part.
        if not (text := line.lstrip("\ufeff").strip()):
            continue
        try:
            value = from_json(text.encode(), catch_duplicate_keys=True, cache_mode="keys")
        except ValueError as error:
            reason = str(error).replace("line 1 column", "column")
            raise ConfigError(
                f"{path}, line {line_number}: not valid JSON ({reason}). JSONL requires one complete JSON "
                "value per line, with double quotes, no trailing comma and no enclosing array."
            ) from None
        may_be_too_deep = len(text) > 2 * MAX_DEPTH and text.count("[") + text.count("{") > MAX_DEPTH
        if may_be_too_deep and _exceeds_max_depth(value):
            raise ConfigError(f"{path}, line {line_number}: nesting is over the limit of {MAX_DEPTH} levels.")
        if line_number == 1 and type(value) is list and _count_nonblank_lines(path) == 1:
            raise ConfigError(
                f"{path} is one JSON array, but JSONL has one item per line. Convert it with `jq -c '.[]'`."
            )
        yield line_number, convert_to_item(value)


def _count_nonblank_lines(path: Path) -> int:
    return sum(not line.isspace() for _, line in read_lines(path))


def _exceeds_max_depth(value: Any) -> bool:
    containers = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        containers = [
            child
            for container in containers
            for child in (container.values() if isinstance(container, dict) else container)
            if isinstance(child, dict | list)
        ]
    return bool(containers)


def read_parquet(path: Path) -> NumberedItems:
    """Yield each row with its number. Temporal and decimal columns, which JSON lacks, become strings."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            schema = pa.schema(
                field.with_type(pa.string())
                if pa.types.is_temporal(field.type) or pa.types.is_decimal(field.type)
                else field
                for field in file.schema_arrow
            )
            batches = file.iter_batches(batch_size=256)
            yield from enumerate((Row(row) for batch in batches for row in batch.cast(schema).to_pylist()), 1)
    except (pa.ArrowException, OSError) as error:
        raise ConfigError(f"{path} cannot be read as Parquet: {error}") from None
