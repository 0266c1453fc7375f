"""Runs a worker in the driver's process, on a thread that the driver can abandon if it stalls."""

import ctypes
import queue
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress

from insidellms_ray.errors import EngineError
from insidellms_ray.execution.blocks import BlockResult
from insidellms_ray.execution.executor import Round
from insidellms_ray.execution.watchdog import Watchdog
from insidellms_ray.execution.worker import Worker

_POLL_SECONDS = 0.25
_INTERRUPT_TIMEOUT_SECONDS = 5.0


def run_in_thread(round_: Round, resident: bool) -> Generator[BlockResult]:
    """Yield the rows of `round_`. Raise EngineError if the worker exceeds `stall_timeout`."""
    worker = round_.idle_workers.acquire()
    watchdog = worker.watchdog if worker else Watchdog(round_.assignment.execution, exits_process=False)
    thread = _WorkerThread(round_, worker, watchdog, resident)
    thread.start()
    try:
        has_rows = False
        # A worker that was waiting for its rows to be consumed has not stalled.
        while has_rows or not watchdog.is_expired():
            try:
                message = thread.messages.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                has_rows = False
                continue
            if message is None:
                return
            if isinstance(message, BaseException):
                raise message
            has_rows = bool(message.rows)
            yield message
        raise EngineError(
            f"the worker made no progress for {round_.assignment.execution.stall_timeout:g} s while loading or "
            "calling the model. If it needs longer, raise execution.stall_timeout."
        )
    except KeyboardInterrupt, EngineError:
        yield from thread.interrupt()
        raise
    finally:
        for _ in thread.interrupt():
            pass
        thread.messages.shutdown(immediate=True)


class _WorkerThread(threading.Thread):
    def __init__(self, round_: Round, worker: Worker | None, watchdog: Watchdog, resident: bool) -> None:
        super().__init__(name="insidellms-worker", daemon=True)
        self._round, self._worker, self._watchdog, self._resident = round_, worker, watchdog, resident
        self._is_stopping = False
        self.messages = queue.Queue[BlockResult | BaseException | None](maxsize=1)
        """Rows, and finally the worker's exception or None."""

    def run(self) -> None:
        round_, outcome = self._round, None
        with suppress(queue.ShutDown, KeyboardInterrupt):
            try:
                worker = self._worker or Worker(
                    round_.assignment, round_.read_cache_page, self._watchdog, self._resident
                )
                with ExitStack() as on_error:
                    on_error.callback(worker.close)
                    worker.load_models()
                    for block_id, block in enumerate(round_.blocks):
                        round_.started_block_ids.add(block_id)
                        with closing(worker.run_block(block)) as block_results:
                            for block_result in block_results:
                                self.messages.put(block_result)
                    on_error.pop_all()
                round_.idle_workers.release(worker, round_.assignment)
            except BaseException as error:
                outcome = error
            self._is_stopping = True
            self.messages.put(outcome)

    def interrupt(self) -> Iterator[BlockResult]:
        """Raise KeyboardInterrupt in the thread if it is still working, and yield the rows that it had finished.

        A thread that is blocked in C code receives the exception when that call returns, and is not waited for.
        """
        if self._is_stopping:
            return
        self._is_stopping = True
        exception = ctypes.py_object(KeyboardInterrupt)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident or 0), exception)
        deadline = time.monotonic() + _INTERRUPT_TIMEOUT_SECONDS
        with suppress(queue.Empty):
            while (timeout := deadline - time.monotonic()) > 0:
                if not isinstance(message := self.messages.get(timeout=timeout), BlockResult):
                    return
                yield message
