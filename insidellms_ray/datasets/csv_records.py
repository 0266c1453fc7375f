"""Splits the lines of a CSV file into records."""

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path

from insidellms_ray.config.limits import MAX_ROW_BYTES
from insidellms_ray.datasets.files import build_row_size_error
from insidellms_ray.errors import ConfigError

type Record = tuple[int, list[str]]
"""The number of the line on which a record starts, and its cells."""


def parse_records(
    path: Path, lines: Iterable[tuple[int, str]], delimiter: str, skip_initial_space: bool
) -> Iterator[Record]:
    """Yield the records that have at least one non-blank cell."""
    start_line = record_size = 0
    field_size_limit = csv.field_size_limit()

    def iter_lines() -> Iterator[str]:
        nonlocal start_line, record_size
        for line_number, line in lines:
            start_line, record_size = start_line if record_size else line_number, record_size + len(line)
            if record_size > MAX_ROW_BYTES:
                raise build_row_size_error(path, start_line)
            if record_size > field_size_limit:  # The limit is process-wide, so raise it for this record only.
                csv.field_size_limit(MAX_ROW_BYTES)
            yield line

    def finish_record() -> None:
        nonlocal record_size
        if record_size > field_size_limit:
            csv.field_size_limit(field_size_limit)
        record_size = 0

    try:
        reader = csv.reader(
            iter_lines(), delimiter=delimiter, skipinitialspace=skip_initial_space, strict=True
        )
        for cells in reader:
            finish_record()
            if "".join(cells).strip():
                yield start_line, cells
    except csv.Error as error:
        raise ConfigError(
            f"{path}, line {start_line}: a quote is not closed, or text follows a closing quote ({error}). "
            'Enclose the whole cell in double quotes, and write "" for each quote inside it.'
        ) from None
    finally:
        finish_record()


def count_used_cells(cells: list[str]) -> int:
    """Return the number of cells without the trailing blank ones."""
    return next((index + 1 for index in reversed(range(len(cells))) if cells[index].strip()), 0)
