"""The reply cache: the model replies in an output directory's rows, looked up by request key.

The cache has no files of its own. The driver indexes the keys in the Parquet parts, and reads replies one page
at a time when a worker asks for them.
"""

import json
import math
import os
import tempfile
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from insidellms_ray.engines.contract import Reply
from insidellms_ray.errors import ConfigError
from insidellms_ray.store.directory import OutputDirectory
from insidellms_ray.store.parts import RunParts, get_indexes

PAGE_ROWS = 128
WORKER_CACHE_BYTES = 2**24
"""The Arrow size of the decoded pages that a worker keeps."""

type ReadPage = Callable[[int], bytes]
"""Returns a page of the cache, by its number, as an Arrow IPC stream."""


@dataclass(frozen=True, eq=False)
class ReplyIndex:
    """The location of each cached reply. The arrays are parallel, and sorted by key and then by item index."""

    keys: NDArray[np.int64]
    item_indices: NDArray[np.int64]
    page_numbers: NDArray[np.int32]
    preferred: ReplyIndex | None = None
    """The index of the run that is being repeated, whose replies take priority for the same item."""

    def find_reply(self, key: int, item_index: int) -> tuple[int, int] | None:
        """Return the page number and the item index of a reply to `key`, or None if there is none.

        A model can answer one request in several ways, so the reply that `item_index` itself received is
        preferred, and after that the most recent one.
        """
        location = self.preferred and self.preferred.find_reply(key, item_index)
        if location and location[1] == item_index:
            return location
        keys, item_indices = self.keys.data, self.item_indices.data
        start = bisect_left(keys, key)
        if start == len(keys) or keys[start] != key:
            return None
        end = bisect_right(keys, key, start)
        position = bisect_left(item_indices, item_index, start, end)
        if position == end or item_indices[position] != item_index:
            position = start + int(self.page_numbers[start:end].argmax())
        return int(self.page_numbers[position]), item_indices[position]

    def count_requests(self) -> int:
        """Return the number of distinct keys."""
        return 1 + int(np.count_nonzero(self.keys[1:] != self.keys[:-1]))


class _Part(NamedTuple):
    parts: RunParts
    name: str
    first_page_number: int


class ReplyCache:
    """The driver's side of the cache.

    A part is read once, on its first hit, and its pages are spooled to a temporary file. The cost of a lookup
    therefore does not depend on the order of the requests.
    """

    def __init__(self, directory: OutputDirectory, current_run_ids: set[str]) -> None:
        self._directory, self._current_run_ids = directory, current_run_ids
        self._indexes: dict[tuple[str, ...], ReplyIndex | None] = {}
        self._parts_by_page: list[_Part] = []
        self._page_extents: dict[int, tuple[int, int]] = {}
        self._spool = tempfile.SpooledTemporaryFile(2**22)  # noqa: SIM115
        self._lock = threading.Lock()

    def build_index(self, run_ids: tuple[str, ...], preferred_run_id: str | None = None) -> ReplyIndex | None:
        """Index the replies of `run_ids`, which are ordered oldest first. Return None if there are none."""
        if run_ids not in self._indexes:
            chunks = [chunk for run_id in run_ids for chunk in self._index_parts(run_id)]
            self._indexes[run_ids] = _merge_index_chunks(chunks) if chunks else None
        if (index := self._indexes[run_ids]) and preferred_run_id and preferred_run_id in run_ids[:-1]:
            return replace(index, preferred=self.build_index((preferred_run_id,)))
        return index

    def read_page(self, page_number: int) -> bytes:
        """Return a page as an Arrow IPC stream, or no bytes if its part is no longer readable. Thread-safe."""
        with self._lock:
            if page_number not in self._page_extents:
                with suppress(ConfigError, OSError):
                    self._spool_part(self._parts_by_page[page_number])
            offset, byte_count = self._page_extents.get(page_number, (0, 0))
            self._spool.seek(offset)
            return self._spool.read(byte_count)

    def close(self) -> None:
        self._spool.close()

    def _index_parts(self, run_id: str) -> Iterator[ReplyIndex]:
        """Yield an unsorted index of each part of the run, reading only the keys."""
        parts = RunParts(self._directory, run_id)
        for name in parts.list_names():
            part = _Part(parts, name, len(self._parts_by_page))
            rows = parts.read_part(name, ["index", "calls.list.element.request"])
            self._parts_by_page += [part] * math.ceil(rows.num_rows / PAGE_ROWS)
            calls = rows["calls"].combine_chunks()
            keys = calls.flatten().field("request")
            row_numbers = _to_numpy(pc.list_parent_indices(calls).filter(keys.is_valid()))
            if not len(row_numbers):
                continue
            if run_id in self._current_run_ids and name.endswith("-failed.parquet"):
                self._spool_part(part)  # The retry is about to delete it.
            page_numbers = (part.first_page_number + row_numbers // PAGE_ROWS).astype(np.int32)
            yield ReplyIndex(_to_numpy(keys.drop_null()), get_indexes(rows)[row_numbers], page_numbers)

    def _spool_part(self, part: _Part) -> None:
        rows = part.parts.read_part(part.name, ["index", "prompts", "replies", "calls"])
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        for page_number, start in enumerate(range(0, rows.num_rows, PAGE_ROWS), part.first_page_number):
            with pa.ipc.new_stream(sink := pa.BufferOutputStream(), rows.schema, options=options) as writer:
                writer.write_table(rows.slice(start, PAGE_ROWS))
            offset = self._spool.seek(0, os.SEEK_END)
            self._page_extents[page_number] = offset, self._spool.write(sink.getvalue())


class ReplyReader:
    """A worker's side of the cache. It keeps the most recently used pages, up to WORKER_CACHE_BYTES."""

    def __init__(self, read_page: ReadPage) -> None:
        self._read_page, self._lock = read_page, threading.Lock()
        self._pages: dict[int, tuple[dict[tuple[int, int], tuple[Any, ...]], int]] = {}
        self._byte_count = 0

    def get_reply(self, index: ReplyIndex, key: int, item_index: int, from_any_item: bool) -> Reply | None:
        """Return the cached reply to `key` for the item at `item_index`, or None."""
        if (location := index.find_reply(key, item_index)) is None:
            return None
        page_number, source_index = location
        if source_index != item_index and not from_any_item:
            return None
        with self._lock:
            if (page := self._pages.pop(page_number, None)) is None:
                while self._byte_count > WORKER_CACHE_BYTES:
                    self._byte_count -= self._pages.pop(next(iter(self._pages)))[1]
                page = _decode_page(self._read_page(page_number))
                self._byte_count += page[1]
            self._pages[page_number] = page
        if (entry := page[0].get((key, source_index))) is None:
            return None
        call, prompt, text = entry
        fields = {name: value for name, value in call.items() if name not in ("request", "kind")}
        return Reply(text if call["kind"] == "text" else json.loads(text), prompt, **fields)


def _decode_page(content: bytes) -> tuple[dict[tuple[int, int], tuple[Any, ...]], int]:
    """Return a page's (call, prompt, reply) entries by (key, item index), and its size in bytes."""
    if not content:
        return {}, 0
    rows = pa.ipc.open_stream(content).read_all()
    entries = {
        (call["request"], row["index"]): (call, prompt, reply)
        for row in rows.to_pylist()
        for call, prompt, reply in zip(row["calls"], row["prompts"], row["replies"], strict=True)
    }
    return entries, rows.nbytes


def _merge_index_chunks(chunks: Sequence[ReplyIndex]) -> ReplyIndex:
    """Sort the chunks into one index that keeps the last reply for each (key, item index)."""
    keys = np.concatenate([chunk.keys for chunk in chunks])
    item_indices = np.concatenate([chunk.item_indices for chunk in chunks])
    order = np.lexsort((item_indices, keys))
    keys, item_indices = keys[order], item_indices[order]
    is_last = np.append((keys[1:] != keys[:-1]) | (item_indices[1:] != item_indices[:-1]), True)
    page_numbers = np.concatenate([chunk.page_numbers for chunk in chunks])[order[is_last]]
    return ReplyIndex(keys[is_last], item_indices[is_last], page_numbers)


def _to_numpy(array: pa.Array) -> NDArray[np.int64]:
    """Convert through DLPack, since `Array.to_numpy` imports pandas."""
    return np.asarray(np.from_dlpack(array), np.int64)
