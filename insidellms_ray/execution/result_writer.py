"""Writes the workers' rows to the store in the background, each item exactly once."""

import operator
import threading
import time
from collections.abc import Callable, Sequence

import pyarrow as pa

from insidellms_ray.execution.blocks import BlockResult
from insidellms_ray.plan.runs import Run
from insidellms_ray.store.directory import OutputDirectory
from insidellms_ray.store.parts import ComputeCost, RunParts, get_indexes

ProgressCallback = Callable[[int, int], object]
"""Called with the number of completed items, including those already stored, and the total number."""

MIN_FLUSH_INTERVAL_SECONDS = 0.1
"""Blocks that finish within this time share a file."""
MAX_FLUSH_INTERVAL_SECONDS = 30.0
_MAX_BUFFERED_BYTES = 2**26


class ResultWriter:
    """Buffers rows, and flushes them at the end of each block, when the buffer is full, or after an interval.

    The interval grows with the job's duration: a short job loses little in a crash, and a long job does not
    create a file every second. Flushing runs in its own thread, where KeyboardInterrupt cannot interrupt it.
    """

    def __init__(
        self, directory: OutputDirectory, runs: Sequence[Run], progress: ProgressCallback | None
    ) -> None:
        self._directory, self._progress = directory, progress
        self._runs = {run.entry.run_id: run for run in runs}
        self.call_grader: Callable[..., pa.Table] = operator.call
        """Calls a task's grader. A dispatcher that adds rows from other threads replaces it."""
        self._total_count = sum(run.entry.n for run in runs)
        self._completed_count = self._total_count - sum(int(run.pending.sum()) for run in runs)
        self._condition = threading.Condition()
        self._buffer: dict[str, list[tuple[pa.Table, ComputeCost]]] = {}
        self._buffered_bytes = 0
        self._flush_requested = self._closed = self._is_writing = False
        self._write_error: Exception | None = None
        self._thread = threading.Thread(target=self._flush_until_closed, daemon=True)
        self._thread.start()

    def add(self, block_result: BlockResult) -> int:
        """Buffer the rows of items that are still pending, and return their number.

        Blocks while the buffer is full. Raises StoreError once a write has failed.
        """
        new_count, tables = 0, dict(block_result.rows)
        for run_id, (rows, cost) in tables.items():
            if grader := self._runs[run_id].task.grader:
                tables[run_id] = self.call_grader(grader.grade_rows, rows), cost
        with self._condition:
            self._condition.wait_for(lambda: self._buffered_bytes < _MAX_BUFFERED_BYTES or self._write_error)
            if self._write_error:
                raise self._write_error
            if self._closed:
                return 0
            for run_id, (rows, cost) in tables.items():
                pending, indexes = self._runs[run_id].pending, get_indexes(rows)
                is_new = pending[indexes]
                new_rows = rows if is_new.all() else rows.filter(is_new)
                self._buffer.setdefault(run_id, []).append((new_rows, cost))
                pending[indexes] = False
                new_count += new_rows.num_rows
                self._buffered_bytes += new_rows.nbytes
            self._completed_count += new_count
            if block_result.is_last or self._buffered_bytes >= _MAX_BUFFERED_BYTES:
                self._flush_requested = True
                self._condition.notify_all()
            if self._progress:
                self._progress(self._completed_count, self._total_count)
        return new_count

    def flush(self) -> None:
        """Block until the buffered rows are in the store. Raises StoreError if a write has failed."""
        with self._condition:
            self._flush_requested = True
            self._condition.notify_all()
            self._condition.wait_for(lambda: not (self._buffer or self._is_writing) or self._write_error)
        if self._write_error:
            raise self._write_error

    def close(self) -> None:
        """Flush the remaining rows. Raises StoreError if a write has failed."""
        with self._condition:
            self._flush_requested = self._closed = True
            self._condition.notify_all()
        self._thread.join()
        if self._write_error:
            raise self._write_error

    def _flush_until_closed(self) -> None:
        start_time, unwritten_run_ids, closed = time.monotonic(), set(self._runs), False
        try:
            while not closed:
                with self._condition:
                    self._is_writing = False
                    self._condition.notify_all()
                    self._condition.wait_for(lambda: self._closed, MIN_FLUSH_INTERVAL_SECONDS)
                    timeout = min(MAX_FLUSH_INTERVAL_SECONDS, 0.5 + (time.monotonic() - start_time) / 20)
                    self._condition.wait_for(lambda: self._flush_requested, timeout)
                    buffer, closed = self._buffer, self._closed
                    self._buffer, self._buffered_bytes, self._flush_requested = {}, 0, False
                    self._is_writing = True
                    self._condition.notify_all()
                for run_id, entries in buffer.items():
                    parts = RunParts(self._directory, run_id)
                    # Delete the failed rows before writing their retries, so that a crash leaves no duplicate.
                    if run_id in unwritten_run_ids:
                        unwritten_run_ids.remove(run_id)
                        parts.delete_failed()
                    tables, costs = zip(*entries, strict=True)
                    parts.append(pa.concat_tables(tables), sum(costs, ComputeCost()))
        except Exception as error:
            with self._condition:
                self._write_error = error
                self._condition.notify_all()
