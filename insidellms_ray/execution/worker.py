"""The worker, which loads its models once and runs blocks of items. Every executor uses this class."""

import os
import socket
import time
from collections import defaultdict
from collections.abc import Generator
from contextlib import suppress
from functools import partial

from insidellms_ray.diagnostics.redaction import redact_secrets
from insidellms_ray.engines.contract import Engine
from insidellms_ray.errors import ConfigError, EngineError, ItemError
from insidellms_ray.execution.batcher import Batcher, InFlightItem
from insidellms_ray.execution.blocks import Assignment, Block, BlockResult
from insidellms_ray.execution.handle import CallLog, LazyEngine, ModelClient
from insidellms_ray.execution.rows import (
    Item,
    ItemRunner,
    RowValues,
    build_error_row,
    build_table,
    list_items,
)
from insidellms_ray.execution.watchdog import Watchdog
from insidellms_ray.models.base import EngineModel
from insidellms_ray.store.parts import ComputeCost
from insidellms_ray.store.replies import ReadPage, ReplyReader
from insidellms_ray.types import ResultStatus

RESULT_INTERVAL_SECONDS = 0.5
MAX_UNDELIVERED_LENGTH = 2**26
"""The number of characters in undelivered rows above which no new item starts."""
LOAD_ATTEMPTS = 2

type FinishedItem = tuple[str, int, RowValues, float, int]
"""An item's run id, its position in the block, its row, and the seconds and tokens that engines spent on it."""


class Worker:
    """Runs blocks for the runs of `assignment`, and fetches cached replies with `read_cache_page`.

    With `resident`, each engine belongs to its model object, and stays loaded after `close` unless a block failed.
    """

    def __init__(
        self, assignment: Assignment, read_cache_page: ReadPage, watchdog: Watchdog, resident: bool = False
    ) -> None:
        self._assignment, self._execution = assignment, assignment.execution
        self.watchdog, self._resident, self._has_failed = watchdog, resident, False
        self._name = f"{socket.gethostname()}:{os.getpid()}"
        self._reply_reader = ReplyReader(read_cache_page)
        self._engines_by_key: dict[str, LazyEngine] = {}
        self._clients = [
            ModelClient(spec, self._create_engine(spec.model), self._get_max_concurrency(spec.model))
            for spec in assignment.models
        ]
        self._runners = {
            run_id: ItemRunner(spec, self._clients, assignment.seed, assignment.secrets)
            for run_id, spec in assignment.runs.items()
        }

    def load_models(self) -> None:
        """Load each model that some run has no cached replies for. The first request raises any load error.

        A training run's checkpoints replace each other in memory, so each is loaded by its first request.
        """
        runs = self._assignment.runs.values()
        indices = {
            i for run in runs for i in (run.model_index, *run.judge_indices) if i not in run.reply_indexes
        }
        with suppress(Exception), self.watchdog.watch_load():
            for index in sorted(indices):
                if not index or not self._clients[index].spec.model.is_transient:
                    self._clients[index].engine.ensure_loaded()

    def run_block(self, block: Block) -> Generator[BlockResult]:
        """Yield the block's rows as they finish, so that a crash does not lose all of a slow block.

        Raises ConfigError or EngineError, with secrets redacted, if a model cannot continue.
        """
        items = list_items(block)
        spec = self._assignment.runs[items[0][1]]
        clients = [self._clients[index] for index in (spec.model_index, *spec.judge_indices)]
        is_batched = any(client.lockstep for client in clients)
        thread_count = len(items) if is_batched else max(client.max_concurrency for client in clients)
        for client in self._clients:
            client.limit_concurrency(thread_count)
        runners, reply_reader = self._runners, self._reply_reader
        undelivered_length = 0

        def run_item(item: Item, in_flight_item: InFlightItem) -> FinishedItem:
            nonlocal undelivered_length
            while undelivered_length > MAX_UNDELIVERED_LENGTH:
                time.sleep(0.01)  # Unlike a wait on a lock, this lets the batcher cancel the item.
            position, run_id, index, _, _ = item
            call_log = CallLog(batcher, in_flight_item, reply_reader, index)
            row, length = runners[run_id].run_item(item, call_log)
            undelivered_length += length
            return run_id, position, row, in_flight_item.seconds, call_log.tokens_computed

        def collect_rows(last: bool = False) -> BlockResult:
            nonlocal undelivered_length
            undelivered_length = 0
            return self._build_block_result(block, batcher.collect_results(), last)

        batcher: Batcher[Item, FinishedItem] = Batcher(
            items, run_item, self._build_timeout_result, thread_count, self._execution.item_timeout
        )
        steps, deadline = batcher.run(), time.monotonic() + RESULT_INTERVAL_SECONDS
        try:
            with self.watchdog.watch_batcher(batcher):
                for _ in steps:
                    if time.monotonic() > deadline or undelivered_length > MAX_UNDELIVERED_LENGTH:
                        yield collect_rows()
                        deadline = time.monotonic() + RESULT_INTERVAL_SECONDS
        except (Exception, KeyboardInterrupt) as error:
            self._has_failed = True
            steps.close()
            yield collect_rows()
            if isinstance(error, KeyboardInterrupt):
                raise
            raise self._build_fatal_error(error) from None
        finally:
            steps.close()
        yield collect_rows(last=True)

    def close(self) -> None:
        for client in reversed(self._clients):
            if not self._resident:
                client.engine.close()
            elif self._has_failed:
                client.spec.model.unload()

    def _get_max_concurrency(self, model: EngineModel) -> int:
        if self._execution.concurrency and not (model.hosted or model.uses_gpu):
            return self._execution.concurrency
        return max(1, model.get_worker_concurrency(self._assignment.worker_count))

    def _create_engine(self, model: EngineModel) -> LazyEngine:
        """Return the model's engine. Models with the same `get_engine_key` attach to the first one's."""
        key = model.get_engine_key()
        if key in self._engines_by_key:
            shared_engine = self._engines_by_key[key]
            return LazyEngine(lambda: model.attach(shared_engine.ensure_loaded()))
        engine = LazyEngine(partial(self._load_engine, model))
        if key is not None:
            self._engines_by_key[key] = engine
        return engine

    def _load_engine(self, model: EngineModel) -> Engine:
        for _ in range(LOAD_ATTEMPTS):
            try:
                return (
                    model.get_resident_engine() if self._resident else model.load(self._assignment.placement)
                )
            except ConfigError:
                raise
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
        raise EngineError(f"{model.name} failed to load: {cause}")

    def _build_timeout_result(self, item: Item) -> FinishedItem:
        message = (
            f"The probe did not return within {self._execution.item_timeout:g} s. "
            "If it needs longer, raise execution.item_timeout."
        )
        return item[1], item[0], build_error_row(ItemError(message, ResultStatus.TIMEOUT)), 0, 0

    def _build_block_result(
        self, block: Block, finished_items: list[FinishedItem], last: bool
    ) -> BlockResult:
        items_by_run = defaultdict[str, list[FinishedItem]](list)
        for finished_item in finished_items:
            items_by_run[finished_item[0]].append(finished_item)
        tables = {}
        for run_id, run_items in items_by_run.items():
            _, positions, rows, item_seconds, item_tokens = zip(*run_items, strict=True)
            seconds = sum(item_seconds)
            for engine in (client.engine for client in self._clients):
                load_seconds = min(seconds, engine.unaccounted_load_seconds)
                engine.unaccounted_load_seconds -= load_seconds
                seconds -= load_seconds
            spec = self._assignment.runs[run_id]
            table = build_table(
                block.take(list(positions)),
                rows,
                model=spec.model_label,
                probe=spec.probe_label,
                worker=self._name,
            )
            tables[run_id] = table, ComputeCost(seconds, sum(item_tokens))
        return BlockResult(tables, last)

    def _build_fatal_error(self, error: Exception) -> Exception:
        is_known = isinstance(error, ConfigError | EngineError)
        message = str(error) if is_known else f"{type(error).__name__}: {error}"
        error_type = ConfigError if isinstance(error, ConfigError) else EngineError
        return error_type(redact_secrets(message, self._assignment.secrets))
