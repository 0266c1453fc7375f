"""A task's items: read once, validated, hashed, and spooled until workers need them."""

import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from blake3 import blake3
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from insidellms_ray.datasets.task import Task
from insidellms_ray.errors import ConfigError
from insidellms_ray.store.values import Codec
from insidellms_ray.types import Row

BLOCK_SCHEMA = pa.schema(
    [
        ("run_id", pa.string()),
        ("index", pa.int64()),
        ("item_id", pa.string()),
        ("input", pa.string()),
        ("input_typed", pa.string()),
    ]
)
"""The columns in which items reach a worker."""

_CHUNK_BYTES = 2**18
_IN_MEMORY_BYTES = 2**22


class _SpoolFile:
    """An unnamed temporary file that all open spools share, so that a job may have thousands of tasks."""

    _instances: ClassVar[weakref.WeakSet[_SpoolFile]] = weakref.WeakSet()

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()
        self._instances.add(self)
        weakref.finalize(self, self._file.close)

    @classmethod
    def get_shared(cls) -> _SpoolFile:
        return next(iter(cls._instances), None) or cls()

    def append(self, value: Any) -> int:
        """Write `value` as a pickle, and return its offset. Arrow would make `validate` import pandas."""
        with self._lock:
            offset = self._file.seek(0, os.SEEK_END)
            pickle.dump(value, self._file, protocol=5)
        return offset

    def read(self, offset: int) -> Any:
        with self._lock:
            self._file.seek(offset)
            return pickle.load(self._file)


class ItemSpool:
    """Keeps a large dataset in an unnamed temporary file, so that memory does not grow with its size.

    Workers get the items that were hashed, even if the dataset's file changes during the job.
    """

    def __init__(self, task: Task) -> None:
        self.codec = Codec(learn=True)
        self.count = 0
        self.has_messages = False
        """Whether an item may have a `messages` field."""
        self._file = _SpoolFile.get_shared()
        self._chunks: list[tuple[slice, int]] = []
        """The item indices and the file offset of each chunk."""
        hasher, encode, check_item = blake3(), self.codec.encode, task.probe.check_item
        chunk: list[tuple[str, str, str | None]] = []
        chunk_bytes = 0
        for number, item in task.dataset.read():
            try:
                text, typed = encode(item)
                item = Row(item) if type(item) is dict else item
                check_item(item)
            except Exception as error:
                cause = error if isinstance(error, ValueError) else repr(error)
                location = f"{task.dataset.source}, {task.dataset.unit} {number}"
                raise ConfigError(f"{location} cannot be run by {task.name!r}: {cause}") from None
            self.has_messages = self.has_messages or '"messages":' in text
            content = (typed or text).encode()
            hasher.update(content + b"\n")
            chunk.append((_get_id_field(item) or xxh3_64_hexdigest(content), text, typed))
            chunk_bytes += len(content) + 32
            if chunk_bytes > _CHUNK_BYTES:
                self._write_chunk(chunk)
                chunk, chunk_bytes = [], 0
        if chunk:
            self._write_chunk(chunk)
        self.digest = hasher.hexdigest(16)

    def read_tables(self, run_id: str, selected: NDArray[np.bool_]) -> Iterator[pa.Table]:
        """Yield the items whose element of `selected` is true, in order, as tables of BLOCK_SCHEMA."""
        for indices, offset in self._chunks:
            if len(positions := np.flatnonzero(selected[indices])):
                chunk = self._file.read(offset)
                items = chunk if len(positions) == len(chunk) else [chunk[position] for position in positions]
                columns = [[run_id] * len(items), positions + indices.start, *zip(*items, strict=True)]
                yield convert_to_table(columns, BLOCK_SCHEMA)

    def close(self) -> None:
        vars(self).pop("_file", None)

    def _write_chunk(self, chunk: list[tuple[str, str, str | None]]) -> None:
        self._chunks.append((slice(self.count, self.count + len(chunk)), self._file.append(chunk)))
        self.count += len(chunk)


def convert_to_table(columns: Iterable[Any], schema: pa.Schema) -> pa.Table:
    """Convert `columns` of Python values to Arrow, escaping lone surrogates, which have no UTF-8 encoding."""
    return pa.Table.from_arrays(list(map(build_array, columns, schema.types, strict=True)), schema=schema)


def build_array(values: Any, data_type: pa.DataType) -> pa.Array:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    try:
        return pa.array(values, data_type, from_pandas=False)
    except UnicodeEncodeError:
        return pa.array(_escape_surrogates(values), data_type, from_pandas=False)


def _escape_surrogates(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_escape_surrogates, value))
    if isinstance(value, dict):
        return _escape_surrogates(list(value.items()))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _get_id_field(item: Any) -> str | None:
    item_id = item.get("id") if type(item) is Row or isinstance(item, Mapping) else None
    return str(item_id).strip() if isinstance(item_id, (str, int)) else None
