"""The driver's side of a round on Ray."""

import logging
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from insidellms_ray.diagnostics.verbosity import is_verbose
from insidellms_ray.errors import ConfigError, EngineError
from insidellms_ray.execution.blocks import BlockResult
from insidellms_ray.execution.capacity import Capacity, Node, format_resources
from insidellms_ray.execution.cluster.cache_relay import serve_cache_pages
from insidellms_ray.execution.cluster.connection import connect_to_ray, ray
from insidellms_ray.execution.cluster.coordinator import Coordinator
from insidellms_ray.execution.cluster.encoding import DatasetConfig, decode_result, write_stream
from insidellms_ray.execution.executor import Executor, Round, RoundAbortedError
from insidellms_ray.execution.serialization import read_user_sources, serialize_assignment
from insidellms_ray.plan.items import BLOCK_SCHEMA

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_NODE_CHECK_SECONDS = 1.0
_CLOSE_TIMEOUT_SECONDS = 10.0
_LOST_BLOCK_TIMEOUT_SECONDS = 30.0


class _DatasetHandle:
    """The driver's handle on a Ray Dataset, which runs one round or, if its workers stay up, several."""

    def __init__(self, config: DatasetConfig, cleanup: ExitStack) -> None:
        self.config, self._cleanup, self._owns_coordinator = config, cleanup, True
        self.block_count = 0
        self.result_ref: Any = None
        """The next result. None before the Dataset has started and after it has ended."""

    def detach_coordinator(self) -> Any:
        """Return the coordinator of a Dataset that has ended, so that it can run another."""
        self._owns_coordinator = False
        return self.config.coordinator

    def close(self) -> None:
        """Kill the coordinator, and with it the Dataset's actors."""
        with self._cleanup:
            if self._owns_coordinator:
                ray.kill(self.config.coordinator)


class RayExecutor(Executor):
    """Runs rounds on the cluster that this process is connected or pointed to, or else on a local Ray."""

    runs_pools_concurrently = True

    def __init__(self) -> None:
        # After `ray.init`, another node on this machine deletes and unpacks the job's working directory again.
        self._user_sources = read_user_sources()
        self._connection = ExitStack()
        self._connection.enter_context(connect_to_ray())
        self._state_changed = threading.Condition()
        self._is_closed, self._active_call_count = False, 0
        self._idle_coordinators: list[Any] = []
        self._progress_time = 0.0
        """When any round last made progress. A pool may be queued in Ray behind another pool of this job."""
        self._shortage_times: dict[float, float] = {}
        """When the last node for a worker was lost, by GPUs per worker. All pools share one timeout."""

    def get_capacity(self) -> Capacity:
        with self._keep_connected():
            resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        return Capacity([Node(amounts.get("CPU", 0), amounts.get("GPU", 0)) for amounts in resources])

    def run_round(self, round_: Round) -> Generator[BlockResult]:
        assignment = round_.assignment
        with self._keep_connected(), ExitStack() as stack:
            dataset = round_.idle_workers.acquire() or self._prepare_dataset(round_)
            stack.callback(dataset.close)
            try:
                yield from self._stream_round(round_, dataset)
                if dataset.result_ref:
                    stack.pop_all()
                    round_.idle_workers.release(dataset, assignment)
                else:
                    self._idle_coordinators.append(dataset.detach_coordinator())
            except ray.exceptions.RayError as error:
                cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
                reason = str(cause).strip().partition("\n")[0]
                if isinstance(cause, ray.exceptions.RayActorError):
                    stall_timeout = assignment.execution.stall_timeout
                    reason = f"worker processes crashed or hung (stall_timeout={stall_timeout:g} s)."
                raise RoundAbortedError(
                    f"{type(cause).__name__}: {reason} INSIDELLMS_VERBOSE=1 shows Ray's logs."
                ) from error

    def close(self) -> None:
        with self._state_changed:
            self._is_closed = True
            # A Ray call from a pool's thread after `ray.shutdown` would start a new local Ray.
            self._state_changed.wait_for(lambda: not self._active_call_count, _CLOSE_TIMEOUT_SECONDS)
        with self._connection:
            while self._idle_coordinators:
                ray.kill(self._idle_coordinators.pop())

    def _prepare_dataset(self, round_: Round) -> _DatasetHandle:
        assignment = round_.assignment
        if not round_.is_retry and assignment.placement.gpus not in self._shortage_times:
            self._wait_for_autoscaler(round_)
        with ExitStack() as stack:
            read_cache_page = None
            if assignment.uses_cache:
                read_cache_page = stack.enter_context(serve_cache_pages(round_.read_cache_page))
            config = DatasetConfig(
                assignment_ref=ray.put(serialize_assignment(assignment, self._user_sources)),
                coordinator=self._acquire_coordinator(),
                read_cache_page=read_cache_page,
                worker_count=assignment.worker_count,
                cpus=round_.cpus,
                gpus=assignment.placement.gpus,
                max_crashes=round_.max_crashes,
                verbose=is_verbose(),
            )
            return _DatasetHandle(config, stack.pop_all())

    def _stream_round(self, round_: Round, dataset: _DatasetHandle) -> Iterator[BlockResult]:
        """Send blocks to the coordinator as it accepts them, and yield results as they arrive.

        If the workers are to stay up, this returns once every block has finished, with the Dataset still running.
        """
        coordinator, first_id = dataset.config.coordinator, dataset.block_count
        blocks, unfinished_count, is_input_open = enumerate(round_.blocks, first_id), 0, True
        if not dataset.result_ref:
            ray.get(self._wait_for_any([coordinator.start_round.remote(dataset.config)], timeout=None))
            dataset.result_ref = coordinator.get_result.remote()
        send_ref = ray.put(True)  # Resolves to whether to send another block. None after the last block.
        self._progress_time = check_time = result_time = time.monotonic()
        while send_ref or unfinished_count or not is_input_open:
            refs = [ref for ref in (send_ref, dataset.result_ref) if ref]
            ready = self._wait_for_any(refs, _NODE_CHECK_SECONDS)
            if send_ref in ready:
                is_accepting, send_ref = ray.get(send_ref), None
                if is_accepting and (entry := next(blocks, None)):
                    send_ref = coordinator.put_block.remote(entry[0], write_stream([entry[1]], BLOCK_SCHEMA))
                    dataset.block_count += 1
                    unfinished_count += 1
            if dataset.result_ref in ready:
                if (row := ray.get(dataset.result_ref)) is None:
                    dataset.result_ref = None
                    break
                dataset.result_ref = coordinator.get_result.remote()
                yield (block_result := decode_result(row))
                unfinished_count -= block_result.is_last
                self._progress_time = result_time = time.monotonic()
            if time.monotonic() > check_time + _NODE_CHECK_SECONDS:
                check_time = time.monotonic()
                self._collect_started_blocks(round_, coordinator, first_id)
                self._check_cluster(round_, coordinator)
            if not (first_id or round_.started_block_ids):
                result_time = time.monotonic()  # The workers are still loading.
            # Ray Data drops the block of a crashed worker silently. Only the Dataset's end shows that.
            may_be_lost = time.monotonic() > result_time + _LOST_BLOCK_TIMEOUT_SECONDS
            if is_input_open and not send_ref and (may_be_lost or not round_.idle_workers.is_enabled):
                ray.get(coordinator.end_blocks.remote())
                is_input_open = False
        self._collect_started_blocks(round_, coordinator, first_id)

    def _collect_started_blocks(self, round_: Round, coordinator: Any, first_id: int) -> None:
        if block_ids := ray.get(coordinator.pop_started_block_ids.remote()):
            round_.started_block_ids.update(block_id - first_id for block_id in block_ids)
            self._progress_time = time.monotonic()

    def _check_cluster(self, round_: Round, coordinator: Any) -> None:
        """Release the blocks of dead nodes, and raise if the round cannot continue or has timed out."""
        execution, gpus, now = round_.assignment.execution, round_.assignment.placement.gpus, time.monotonic()
        if dead_node_ids := {node["NodeID"] for node in ray.nodes() if not node["Alive"]}:
            ray.get(coordinator.kill_workers_on.remote(dead_node_ids))
        capacity, min_cpus = self.get_capacity(), execution.cpus_per_worker or min(round_.cpus, 1)
        if (min_cpus or gpus) and not capacity.count_workers(min_cpus, gpus):
            if now - self._shortage_times.setdefault(gpus, now) >= execution.wait_for_resources:
                raise EngineError(
                    f"the Ray cluster has no node left with {format_resources(min_cpus, gpus)} for a worker "
                    f"(execution.wait_for_resources={execution.wait_for_resources:g} s)."
                )
            self._progress_time = now
            return
        self._shortage_times.pop(gpus, None)
        if round_.cpus and not capacity.count_workers(round_.cpus, gpus):
            raise RoundAbortedError(
                f"no node is left with {round_.cpus:g} CPU(s)"
            )  # The next round asks for fewer.
        # A worker's watchdog allows `stall_timeout` for the load, and the same again for the first reply.
        if now - self._progress_time > (timeout := 2 * execution.stall_timeout + 60):
            raise RoundAbortedError(
                f"no worker started or returned a result in {timeout:g} s (twice execution.stall_timeout, plus "
                "60 s). `ray status` shows whether other jobs hold the cluster's resources."
            )

    def _wait_for_autoscaler(self, round_: Round) -> None:
        """Request the whole pool's resources, and raise ConfigError after `wait_for_resources` seconds."""
        assignment, gpus = round_.assignment, round_.assignment.placement.gpus
        timeout, worker_count = assignment.execution.wait_for_resources, assignment.worker_count
        bundle = {name: amount for name, amount in (("CPU", round_.cpus), ("GPU", gpus)) if amount}
        if not timeout or not bundle or self.get_capacity().count_workers(round_.cpus, gpus) >= worker_count:
            return
        log.info("Waiting up to %g s for %d worker(s) to fit on the cluster.", timeout, worker_count)
        placement_group = ray.util.placement_group([bundle] * worker_count)
        deadline = time.monotonic() + timeout
        try:
            while not placement_group.wait(_POLL_SECONDS):
                self._raise_if_closed()
                if time.monotonic() > deadline:
                    raise ConfigError(
                        f"The Ray cluster could not fit {worker_count} worker(s) with "
                        f"{format_resources(round_.cpus, gpus)} each after {timeout:g} s. Check its "
                        "autoscaler's limits, or raise execution.wait_for_resources."
                    )
        finally:
            ray.util.remove_placement_group(placement_group)

    def _wait_for_any(self, refs: list[Any], timeout: float | None) -> list[Any]:
        """Return those of `refs` that are ready, which may be none after `timeout` seconds."""
        started = time.monotonic()
        while True:
            self._raise_if_closed()
            if ray.wait(refs, timeout=_POLL_SECONDS)[0]:
                return ray.wait(refs, num_returns=len(refs), timeout=0)[0]
            if timeout and time.monotonic() > started + timeout:
                return []

    def _acquire_coordinator(self) -> Any:
        """Return an idle or a new coordinator on the driver's node."""
        with self._state_changed:
            if self._idle_coordinators:
                return self._idle_coordinators.pop()
        label_selector = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        return ray.remote(num_cpus=0, max_concurrency=10_000, label_selector=label_selector)(
            Coordinator
        ).remote()

    @contextmanager
    def _keep_connected(self) -> Iterator[None]:
        """Make `close` wait for the body."""
        with self._state_changed:
            self._raise_if_closed()
            self._active_call_count += 1
        try:
            yield
        finally:
            with self._state_changed:
                self._active_call_count -= 1
                self._state_changed.notify_all()

    def _raise_if_closed(self) -> None:
        if self._is_closed:
            raise EngineError("the job was stopped")
