"""Partitions pending items into blocks, and isolates the items that crash a worker."""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from insidellms_ray.plan.runs import Run

MAX_BLOCK_BYTES = 2**25
SPLIT_FACTOR = 16
MIN_CRASH_COUNT = 3
"""An item fails only after this many crashes, since a pre-emption also looks like a crash."""

type Indices = NDArray[np.int64]


class BlockPartitioner:
    """Builds the blocks of successive rounds.

    After its first crash a block is retried whole. After each later one it is split `SPLIT_FACTOR` ways,
    until the item that causes the crashes is alone in its block.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs
        self._crash_counts = {run: np.zeros(run.entry.n, np.int16) for run in runs}
        self._size_limits = {run: np.full(run.entry.n, np.iinfo(np.int32).max, np.int32) for run in runs}
        self._block_items: list[list[tuple[Run, Indices]]] = []
        """The items of each block of the current round, by block id."""

    def iter_blocks(self, block_size: int) -> Iterator[pa.Table]:
        """Start a round, and lazily yield the pending items in blocks of at most `block_size`.

        Items stay in order, which keeps shared prefixes together. Runs on the same models share blocks.
        """
        self._block_items = []
        slices: list[tuple[Run, pa.Table]] = []
        row_count, byte_count, block_key = 0, 0, None
        for run, table, size_limit in self._read_pending_items(block_size):
            while table.num_rows:
                is_full = row_count >= size_limit or byte_count > MAX_BLOCK_BYTES
                if slices and (is_full or block_key != (run.models, size_limit)):
                    yield self._build_block(slices)
                    slices, row_count, byte_count = [], 0, 0
                block_key = run.models, size_limit
                head, table = table[: size_limit - row_count], table[size_limit - row_count :]
                slices.append((run, head))
                row_count += head.num_rows
                byte_count += head.nbytes
        if slices:
            yield self._build_block(slices)

    def iter_sample_blocks(self, sample_size: int) -> Iterator[pa.Table]:
        """Start a round, and yield `sample_size` randomly chosen pending items, each in its own block."""
        self._block_items = []
        pending = np.concatenate([run.pending for run in self._runs])
        selected = np.zeros_like(pending)
        selected[np.random.default_rng(0).choice(np.flatnonzero(pending), sample_size, replace=False)] = True
        masks = np.split(selected, np.cumsum([run.entry.n for run in self._runs[:-1]], dtype=int))
        for run, mask in zip(self._runs, masks, strict=True):
            for table in run.items.read_tables(run.entry.run_id, mask):
                for offset in range(table.num_rows):
                    yield self._build_block([(run, table.slice(offset, 1))])

    def record_crashes(self, started_block_ids: Collection[int]) -> list[tuple[Run, int, int]]:
        """Count a crash for each item of a started block that is still pending after the round.

        Returns `(run, index, crash_count)` for each item that is now known to crash its worker.
        """
        fatal_items = []
        for block_id in sorted(started_block_ids):
            block_items = self._block_items[block_id]
            is_alone = sum(len(indices) for _, indices in block_items) == 1
            lost_items = [(run, indices[run.pending[indices]]) for run, indices in block_items]
            lost_count = sum(len(indices) for _, indices in lost_items)
            for run, indices in lost_items:
                self._crash_counts[run][indices] += 1
                counts = self._crash_counts[run][indices]
                split_size = math.ceil(lost_count / SPLIT_FACTOR)
                self._size_limits[run][indices] = np.where(counts > 1, split_size, lost_count)
                if is_alone and lost_count and counts[0] >= MIN_CRASH_COUNT:
                    fatal_items.append((run, int(indices[0]), int(counts[0])))
        return fatal_items

    def _read_pending_items(self, block_size: int) -> Iterator[tuple[Run, pa.Table, int]]:
        """Yield tables of pending items, each with the block size limit that all of its items have."""
        for run in self._runs:
            for table in run.items.read_tables(run.entry.run_id, run.pending.copy()):
                limits = np.minimum(self._size_limits[run][table["index"].to_numpy()], block_size, dtype=int)
                for start, stop in pairwise([0, *np.flatnonzero(np.diff(limits)) + 1, len(limits)]):
                    yield run, table[start:stop], int(limits[start])

    def _build_block(self, slices: Sequence[tuple[Run, pa.Table]]) -> pa.Table:
        self._block_items.append([(run, table["index"].to_numpy().copy()) for run, table in slices])
        return pa.concat_tables(table for _, table in slices)
