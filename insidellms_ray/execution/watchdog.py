"""Enforces `stall_timeout` on a worker that hangs while it loads a model or runs a block."""

import faulthandler
import math
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from insidellms_ray.config.execution import ExecutionConfig
from insidellms_ray.execution.batcher import Batcher

_ITEM_TIMEOUT_GRACE_SECONDS = 10.0
_RENEWAL_SECONDS = 1.0


class Watchdog:
    """Tracks the time by which a worker must next make progress.

    With `exits_process`, a missed deadline terminates the process, and the driver treats that as a crash. This
    uses faulthandler's timer, which runs in C and so fires even while other code holds the GIL. Otherwise the
    worker's owner polls `is_expired`.
    """

    def __init__(self, execution: ExecutionConfig, exits_process: bool) -> None:
        self._execution, self._exits_process = execution, exits_process
        self._deadline = math.inf

    def is_expired(self) -> bool:
        return time.monotonic() > self._deadline

    @contextmanager
    def watch_load(self) -> Iterator[None]:
        """Allow the body `stall_timeout` seconds."""
        self._set_deadline(time.monotonic() + self._execution.stall_timeout)
        try:
            yield
        finally:
            self._clear_deadline()

    @contextmanager
    def watch_batcher(self, batcher: Batcher[Any, Any]) -> Iterator[None]:
        """Keep the deadline `stall_timeout` seconds after the latest progress of `batcher`."""
        stopped = threading.Event()
        # The batcher enforces `item_timeout` unless an item holds the GIL, which also blocks the renewals.
        max_seconds = self._execution.item_timeout + _ITEM_TIMEOUT_GRACE_SECONDS
        interval = min(_RENEWAL_SECONDS, self._execution.stall_timeout / 10)

        def renew_deadline() -> None:
            self._set_deadline(batcher.last_progress_time + self._execution.stall_timeout, max_seconds)

        def renew_until_stopped() -> None:
            while not stopped.wait(interval):
                renew_deadline()

        renew_deadline()
        thread = threading.Thread(target=renew_until_stopped, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()
            self._clear_deadline()

    def _set_deadline(self, deadline: float, max_seconds: float = math.inf) -> None:
        self._deadline = deadline
        if self._exits_process:
            seconds = max(0.01, min(deadline - time.monotonic(), max_seconds))
            faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__ or 2)

    def _clear_deadline(self) -> None:
        self._deadline = math.inf
        if self._exits_process:
            faulthandler.cancel_dump_traceback_later()
