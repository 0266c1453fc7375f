"""The interface between a pool and the executor that hosts its workers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa

from insidellms_ray.execution.blocks import Assignment, BlockResult
from insidellms_ray.execution.capacity import Capacity


class RoundAbortedError(Exception):
    """The executor stopped before it had attempted every block, so no item can be held responsible."""


class Workers(Protocol):
    """An executor's handle on the workers of one pool."""

    def close(self) -> None: ...


class IdleWorkers:
    """Holds a pool's workers between two of its rounds, with their models loaded, if `is_enabled`."""

    def __init__(self, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        self.assignment: Assignment | None = None
        """What the held workers were started with. None if there are none."""
        self._workers: Workers | None = None

    def acquire(self) -> Any:
        """Return the held workers, which the caller now owns, or None."""
        workers, self._workers, self.assignment = self._workers, None, None
        return workers

    def release(self, workers: Workers, assignment: Assignment) -> None:
        """Hold `workers` for the next round, or close them."""
        if self.is_enabled:
            self._workers, self.assignment = workers, assignment
        else:
            workers.close()

    def close(self) -> None:
        if workers := self.acquire():
            workers.close()


@dataclass(frozen=True)
class Round:
    """One attempt at each of a sequence of blocks. A block's id is its index in that sequence."""

    assignment: Assignment
    blocks: Iterator[pa.Table]
    read_cache_page: Callable[[int], bytes]
    has_user_code: bool
    cpus: float
    """The CPUs to reserve for each worker."""
    is_retry: bool
    max_crashes: int
    """The number of worker crashes at which the round ends, without starting its other blocks."""
    idle_workers: IdleWorkers
    """The executor takes its workers from here if there are any, and releases them after a complete round."""
    started_block_ids: set[int] = field(default_factory=set)
    """Filled by the executor with the blocks that a worker began to run."""


class Executor(ABC):
    runs_pools_concurrently: bool = False

    @abstractmethod
    def get_capacity(self) -> Capacity:
        """Return the resources of the nodes that are alive now."""

    @abstractmethod
    def run_round(self, round_: Round) -> Generator[BlockResult]:
        """Attempt each block once, and yield rows as they finish. A crashed block's other items get no row.

        Raises RoundAbortedError if the round ends early, and re-raises a worker's ConfigError or EngineError.
        """

    def close(self) -> None:  # noqa: B027
        """Cancel running rounds and stop the processes that this executor started."""
