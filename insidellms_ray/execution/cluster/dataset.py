"""A round as a Ray Dataset: a lazy datasource of blocks, mapped by an actor pool of workers."""

import logging
import os
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.data.block import BlockMetadata

from insidellms_ray.errors import ConfigError, EngineError
from insidellms_ray.execution.blocks import BlockResult
from insidellms_ray.execution.cluster.encoding import DatasetConfig, encode_result, nest_block, read_stream
from insidellms_ray.execution.serialization import deserialize_assignment
from insidellms_ray.execution.watchdog import Watchdog
from insidellms_ray.execution.worker import Worker
from insidellms_ray.plan.items import BLOCK_SCHEMA

STARTUP_BARRIER_SECONDS = 20.0


def execute_dataset(config: DatasetConfig) -> Iterator[dict[str, Any]]:
    """Run the round, and yield each encoded result. This changes the process's DataContext and logging."""
    context = ray.data.DataContext.get_current()
    context.target_max_block_size = 1  # Otherwise an actor buffers its results until the block ends.
    context.max_errored_blocks = -1
    context.max_consecutive_actor_init_deaths = 2 * config.worker_count
    context.execution_no_progress_timeout_s = -1  # The driver has its own timeouts.
    context.enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.INFO if config.verbose else logging.CRITICAL)
    # Ray fuses a read and a map that request equal resources, so each worker reads its own blocks. It would not
    # fuse `map_batches`, which needs a `batch_size` on a GPU.
    resources: dict[str, Any] = {"num_cpus": config.cpus, "num_gpus": config.gpus}
    dataset = ray.data.read_datasource(
        BlockDatasource(config.coordinator),
        override_num_blocks=config.worker_count + config.max_crashes,
        **resources,
    ).flat_map(
        WorkerActor,
        fn_constructor_args=(config,),
        compute=ray.data.ActorPoolStrategy(size=config.worker_count, max_tasks_in_flight_per_actor=1),
        **resources,
    )
    for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for index in range(table.num_rows):  # Ray passes a buffer on without copying it.
            yield {name: table[name][index].as_buffer() for name in table.column_names}


class BlockDatasource(ray.data.Datasource):
    """Reads blocks from the coordinator as the driver builds them, so no node needs the driver's files."""

    def __init__(self, coordinator: Any) -> None:
        super().__init__()
        self._coordinator = coordinator

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        """Return tasks that each read blocks until none is left, and a last task that ends the round.

        A crash ends its worker's task, and the new worker takes the next one.
        """
        readers = [*[_read_blocks] * (parallelism - 1), _discard_blocks]
        metadata = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None)
        return [ray.data.ReadTask(partial(reader, self._coordinator), metadata) for reader in readers]


def _read_blocks(coordinator: Any) -> Iterator[pa.Table]:
    while block := ray.get(coordinator.take_block.remote()):
        yield nest_block(read_stream(block))


def _discard_blocks(coordinator: Any) -> list[pa.Table]:
    ray.get(coordinator.end_blocks.remote(discard=True))
    return []


class WorkerActor:
    """Hosts one Worker. A ConfigError or EngineError is returned as a result, so that Ray does not retry it."""

    def __init__(self, config: DatasetConfig) -> None:
        runtime = ray.get_runtime_context()
        if runtime.was_current_actor_reconstructed:
            # Ray would retry a block that crashes its actor forever, and `max_task_retries` is deprecated in
            # Ray Data. Failing the restart makes it drop the block and start a new actor.
            raise SystemError("This worker crashed, and is replaced instead of restarted.")
        if not config.gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray leaves all GPUs visible when `num_gpus` is 0.
        self._worker: Worker | ConfigError
        try:
            assignment = deserialize_assignment(ray.get(config.assignment_ref))
            watchdog = Watchdog(assignment.execution, exits_process=True)
            self._worker = Worker(assignment, config.read_cache_page, watchdog)
            self._worker.load_models()
        except ConfigError as error:
            self._worker = error
        ray.get(config.coordinator.register_worker.remote(runtime.get_node_id(), runtime.current_actor))
        # Wait for the other workers, so that the first does not take all of a short job. Ray's
        # `wait_for_min_actors_s` would fail the round if one of them lost its node.
        deadline = time.monotonic() + STARTUP_BARRIER_SECONDS
        while (
            ray.get(config.coordinator.count_workers.remote()) < config.worker_count
            and time.monotonic() < deadline
        ):
            time.sleep(0.1)

    def __call__(self, row: dict[str, list[Any]]) -> Iterator[dict[str, Any]]:
        try:
            if isinstance(self._worker, ConfigError):
                raise self._worker
            yield from map(encode_result, self._worker.run_block(pa.table(row, schema=BLOCK_SCHEMA)))
        except (ConfigError, EngineError) as error:
            yield encode_result(BlockResult(), error)

    def __del__(self) -> None:
        if isinstance(worker := getattr(self, "_worker", None), Worker):
            worker.close()
