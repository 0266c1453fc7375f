"""Runs synchronous probe code for many items on threads, and gathers their requests into batches."""

import ctypes
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field

from insidellms_ray.engines.contract import Engine, Reply, Request
from insidellms_ray.errors import ItemError

IDLE_TIMEOUT_SECONDS = 1.0
"""After this long without progress, a batch is sent without the items that are blocked elsewhere."""
POLL_INTERVAL_SECONDS = 0.25
_WAIT_SECONDS_PER_REPLY = 0.005


class ItemCancelledError(BaseException):
    """Ends an item whose result is no longer needed. `except Exception` in a probe does not catch it."""


@dataclass(eq=False, slots=True)
class InFlightItem:
    """The state of an item that a thread is running."""

    item_index: int
    thread_id: int
    pending_call_count: int = 0
    """Calls that are waiting for a reply. A probe with threads of its own can have several."""
    is_cancelled: bool = False
    seconds: float = 0.0
    """Engine time is charged to the item that is answered next, so the items' sum is the engine's."""


@dataclass(eq=False, slots=True)
class _Call:
    in_flight_item: InFlightItem
    call_index: int
    engine: Engine
    request: Request
    answer: Reply | ItemError | None = None
    answered: threading.Lock = field(default_factory=threading.Lock)


class Batcher[Item, Result]:
    """Threads take the items in order. A batch is sent when every thread is waiting for one, sorted by
    (item, call number), so batches do not depend on thread timing. An engine that batches continuously
    also receives each item's next call between its steps.

    An exception from `run_item` or from an engine is fatal, and the items that it interrupts give no result.
    """

    def __init__(
        self,
        items: Sequence[Item],
        run_item: Callable[[Item, InFlightItem], Result],
        build_timeout_result: Callable[[Item], Result],
        thread_count: int,
        item_timeout: float,
    ) -> None:
        self._items, self._run_item, self._build_timeout_result = items, run_item, build_timeout_result
        self._thread_count, self._item_timeout = min(thread_count, len(items)), item_timeout
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._queue = deque(range(len(items)))
        self._in_flight: set[InFlightItem] = set()
        self._calls: list[_Call] = []
        self._results: list[Result] = []
        self._running_count = 0
        self._fatal_error: BaseException | None = None
        self._direct_calls: list[bool] = []
        """For each call in `send_directly`, whether it counts towards `item_timeout`."""
        self._wait_credit = IDLE_TIMEOUT_SECONDS
        self._accounted_until = 0.0
        self.last_progress_time = time.monotonic()
        """The time at which an item last ended, or a request was last made or answered."""

    def run(self) -> Generator[None, None, None]:
        """Run all items, yielding often so that the caller can collect their results."""
        try:
            self._start_threads(self._thread_count)
            while True:
                with self._lock:
                    self._changed.wait_for(
                        lambda: self._fatal_error or not self._running_count, POLL_INTERVAL_SECONDS
                    )
                    if self._fatal_error:
                        raise self._fatal_error
                    if not self._running_count and not self._calls:
                        return
                    is_timed = all(self._direct_calls)  # Read first: a call records progress, and then ends.
                    idle_seconds = time.monotonic() - self.last_progress_time
                    batch: list[_Call] = []
                    if not self._running_count or idle_seconds > IDLE_TIMEOUT_SECONDS:
                        batch, self._calls = self._calls, []
                if batch:
                    yield from self._run_batch(batch)
                elif idle_seconds > self._item_timeout and is_timed:
                    self._cancel_timed_out_items()
                yield
        finally:
            self._stop_items()

    def collect_results(self) -> list[Result]:
        """Return the results since the last call."""
        with self._lock:
            results, self._results = self._results, []
        return results

    def record_progress(self) -> None:
        """Restart `item_timeout`, as a request does."""
        self.last_progress_time = time.monotonic()

    def send_batched(
        self, in_flight_item: InFlightItem, call_index: int, engine: Engine, requests: Sequence[Request]
    ) -> list[Reply | ItemError]:
        """Add `requests`, which must not be empty, to the next batch, and wait for all their answers."""
        calls = [_Call(in_flight_item, call_index, engine, request) for request in requests]
        for call in calls:
            call.answered.acquire()
        with self._lock:
            self._raise_if_cancelled(in_flight_item)
            self._calls += calls
            self.last_progress_time = time.monotonic()
            if not in_flight_item.pending_call_count:
                self._decrement_running_count()
            in_flight_item.pending_call_count += len(calls)
        answers = []
        for call in calls:
            call.answered.acquire()
            if call.answer is not None:
                answers.append(call.answer)
        if len(answers) < len(calls):
            in_flight_item.is_cancelled = True
            raise ItemCancelledError
        return answers

    def send_directly(
        self, in_flight_item: InFlightItem, engine: Engine, requests: Sequence[Request], timed: bool
    ) -> list[Reply | ItemError]:
        """Call an engine that does its own batching. With `timed`, the call counts towards `item_timeout`."""
        # This runs for every call, so it avoids the lock. The GIL makes each update atomic.
        self._raise_if_cancelled(in_flight_item)
        if not self._direct_calls:
            self._accounted_until = time.monotonic()
        self._direct_calls.append(timed)
        try:
            if len(requests) == 1:
                ((_, answer),) = engine.run(requests)
                return [answer]
            answers = dict(engine.run(requests))
            return [answers[index] for index in range(len(requests))]
        except Exception as error:
            self._record_fatal_error(in_flight_item, error)
            raise ItemCancelledError from None
        finally:
            self.last_progress_time = now = time.monotonic()
            start_time, self._accounted_until = self._accounted_until, now
            in_flight_item.seconds += now - start_time
            self._direct_calls.remove(timed)

    def _run_items(self) -> None:
        thread_id, in_flight_item, result = threading.get_ident(), None, None
        try:
            while True:
                with self._lock:
                    if in_flight_item is not None:
                        if in_flight_item not in self._in_flight:
                            return  # It timed out, and another thread has taken over.
                        self._in_flight.remove(in_flight_item)
                        self.last_progress_time = time.monotonic()
                        if not in_flight_item.is_cancelled:
                            self._results.append(result)  # type: ignore[arg-type]
                    if not self._queue:
                        if in_flight_item is None or not in_flight_item.pending_call_count:
                            self._decrement_running_count()
                        return
                    if (
                        in_flight_item is not None and in_flight_item.pending_call_count
                    ):  # A probe thread outlived its item.
                        self._running_count += 1
                    in_flight_item = InFlightItem(self._queue.popleft(), thread_id)
                    self._in_flight.add(in_flight_item)
                try:
                    result = self._run_item(self._items[in_flight_item.item_index], in_flight_item)
                except Exception as error:
                    self._record_fatal_error(in_flight_item, error)
        except ItemCancelledError:
            with self._lock:
                if in_flight_item in self._in_flight:
                    self._in_flight.remove(in_flight_item)
                    self._decrement_running_count()

    def _run_batch(self, batch: list[_Call]) -> Iterator[None]:
        unanswered = dict.fromkeys(batch)
        try:
            for engine in dict.fromkeys(call.engine for call in batch):
                yield from self._run_engine(
                    engine, [call for call in batch if call.engine is engine], unanswered
                )
            if unanswered:
                raise RuntimeError(f"The engine left {len(unanswered)} requests unanswered.")
        finally:
            for call in unanswered:
                self._set_answer(call, None)

    def _run_engine(
        self, engine: Engine, batch: list[_Call], unanswered: dict[_Call, None]
    ) -> Iterator[None]:
        """Run `batch` on `engine`, with any further calls that arrive if it polls for them."""
        submitted: list[_Call] = []

        def poll_requests() -> list[Request]:
            calls = self._take_follow_up_calls(engine) if submitted else batch
            calls.sort(key=lambda call: (call.in_flight_item.item_index, call.call_index))
            submitted.extend(calls)
            unanswered.update(dict.fromkeys(calls))
            return [call.request for call in calls]

        start_time = time.monotonic()
        for index, answer in engine.run_continuous(poll_requests):
            call = submitted[index]
            del unanswered[call]
            self.last_progress_time = time.monotonic()
            call.in_flight_item.seconds += self.last_progress_time - start_time
            self._wait_credit += _WAIT_SECONDS_PER_REPLY * (self._wait_credit > 0)
            self._set_answer(call, answer)
            yield
            start_time = time.monotonic()

    def _take_follow_up_calls(self, engine: Engine) -> list[_Call]:
        """Wait until each item that has a reply has ended or made its next call, and return those for `engine`.

        The wait makes batches, and so 16-bit rounding, independent of thread timing. Probes that are slower
        than their credit would stall the device, so from then on their calls join whenever they arrive.
        """
        with self._lock:
            if self._running_count and self._wait_credit > 0:
                start_time = time.monotonic()
                self._changed.wait_for(
                    lambda: self._fatal_error or not self._running_count, self._wait_credit
                )
                self._wait_credit -= time.monotonic() - start_time
                self._wait_credit = min(self._wait_credit, IDLE_TIMEOUT_SECONDS)
            calls = [call for call in self._calls if call.engine is engine]
            if calls:
                self._calls = [call for call in self._calls if call.engine is not engine]
            return calls

    def _set_answer(self, call: _Call, answer: Reply | ItemError | None) -> None:
        with self._lock:
            call.in_flight_item.pending_call_count -= 1
            self._running_count += (
                not call.in_flight_item.pending_call_count and call.in_flight_item in self._in_flight
            )
        call.answer = answer
        call.answered.release()

    def _cancel_timed_out_items(self) -> None:
        with self._lock:
            timed_out_items = [
                in_flight_item for in_flight_item in self._in_flight if not in_flight_item.pending_call_count
            ]
            for in_flight_item in timed_out_items:
                self._in_flight.remove(in_flight_item)
                self._running_count -= 1
                self._results.append(self._build_timeout_result(self._items[in_flight_item.item_index]))
                _interrupt_thread(in_flight_item)
            self.last_progress_time = time.monotonic()
        self._start_threads(len(timed_out_items))

    def _stop_items(self) -> None:
        """Let the items that already have their replies finish, and cancel the rest."""
        with self._lock:
            self._fatal_error = self._fatal_error or ItemCancelledError()
            self._queue.clear()
            calls, self._calls = self._calls, []
        for call in calls:
            self._set_answer(call, None)
        with self._lock:
            self._changed.wait_for(lambda: not self._running_count, IDLE_TIMEOUT_SECONDS)
            for in_flight_item in self._in_flight:
                _interrupt_thread(in_flight_item)

    def _record_fatal_error(self, in_flight_item: InFlightItem, error: BaseException) -> None:
        with self._lock:
            in_flight_item.is_cancelled = True
            self._fatal_error = self._fatal_error or error
            self._queue.clear()
            self._changed.notify()

    def _start_threads(self, thread_count: int) -> None:
        with self._lock:
            self._running_count += thread_count
        for _ in range(thread_count):
            threading.Thread(target=self._run_items, daemon=True).start()

    def _raise_if_cancelled(self, in_flight_item: InFlightItem) -> None:
        if self._fatal_error or in_flight_item not in self._in_flight:
            in_flight_item.is_cancelled = True
            raise ItemCancelledError

    def _decrement_running_count(self) -> None:
        """The caller must hold the lock."""
        self._running_count -= 1
        if not self._running_count:
            self._changed.notify()


def _interrupt_thread(in_flight_item: InFlightItem) -> None:
    """A thread cannot be killed, but one that is running Python code can be made to raise."""
    in_flight_item.is_cancelled = True
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(in_flight_item.thread_id), ctypes.py_object(ItemCancelledError)
    )
