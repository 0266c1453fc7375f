"""The actor that executes a round's Ray Dataset on behalf of the driver."""

import asyncio
from collections.abc import Collection, Iterator
from typing import Any

from insidellms_ray.execution.cluster.connection import ray
from insidellms_ray.execution.cluster.encoding import DatasetConfig

QUEUED_BLOCKS_PER_WORKER = 2


class Coordinator:
    """Passes blocks from the driver to the Dataset, and results back. It runs one round at a time.

    It owns the Dataset's actors, so killing it cancels the round, for which Ray Data has no public call. It is an
    async actor, because every worker may be waiting for a block.
    """

    async def start_round(self, config: DatasetConfig) -> None:
        # Importing ray.data takes seconds, and the driver does not need it.
        from insidellms_ray.execution.cluster.dataset import execute_dataset

        self._blocks = asyncio.Queue[tuple[int, bytes]](QUEUED_BLOCKS_PER_WORKER * config.worker_count)
        self._started_block_ids: list[int] = []
        self._workers: list[tuple[str, Any]] = []
        self._results: Iterator[dict[str, Any]] = execute_dataset(config)

    async def put_block(self, block_id: int, block: bytes) -> bool:
        """Wait until `block` is queued. Return False if the round accepts no more blocks."""
        try:
            await self._blocks.put((block_id, block))
        except asyncio.QueueShutDown:
            return False
        return True

    async def end_blocks(self, discard: bool = False) -> None:
        """Accept no more blocks. With `discard`, the queued ones are not run either."""
        self._blocks.shutdown(immediate=discard)

    async def take_block(self) -> bytes | None:
        """Wait for the next block, and record that it has started. Return None after the last."""
        try:
            block_id, block = await self._blocks.get()
        except asyncio.QueueShutDown:
            return None
        self._started_block_ids.append(block_id)
        return block

    async def get_result(self) -> dict[str, Any] | None:
        """Wait for the Dataset's next row. Return None after the last."""
        return await asyncio.to_thread(next, self._results, None)

    async def pop_started_block_ids(self) -> list[int]:
        """Return the blocks that have started since the previous call."""
        block_ids, self._started_block_ids = self._started_block_ids, []
        return block_ids

    async def register_worker(self, node_id: str, actor: Any) -> None:
        self._workers.append((node_id, actor))

    async def count_workers(self) -> int:
        return len(self._workers)

    async def kill_workers_on(self, dead_node_ids: Collection[str]) -> None:
        """Kill the actors of dead nodes. Ray would keep their tasks until it could restart them elsewhere."""
        for node_id, actor in self._workers:
            if node_id in dead_node_ids:
                ray.kill(actor, no_restart=True)
