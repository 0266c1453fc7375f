"""The runs that share a loaded model, and the retry loop that completes them."""

import logging
import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from insidellms_ray.engines.contract import Placement
from insidellms_ray.errors import EngineError, ItemError
from insidellms_ray.execution.assignment import build_assignment
from insidellms_ray.execution.executor import Executor, IdleWorkers, Round, RoundAbortedError
from insidellms_ray.execution.partitioner import BlockPartitioner
from insidellms_ray.execution.result_writer import ResultWriter
from insidellms_ray.execution.rows import build_error_result
from insidellms_ray.models.base import EngineModel
from insidellms_ray.plan.job import Job
from insidellms_ray.plan.runs import Run

log = logging.getLogger(__name__)

GPU_BLOCK_SIZE = 2048
"""Large, because the engine's batch drains at the end of each block."""
CPU_BLOCK_SIZE = 512
UNBATCHED_BLOCK_SIZE = 4096
MIN_BLOCKS_PER_WORKER = 4
MAX_ABORTED_ROUNDS = 2
"""The consecutive rounds that may be aborted without a new row."""
MAX_UNSAMPLED_ITEMS = 256
SAMPLE_SIZE = 32
MAX_CRASHES, MAX_RETRY_CRASHES = 16, 2 * SAMPLE_SIZE
"""The crashes that end a first round and a later one, plus two per worker. On Ray, each costs a spare task."""


@dataclass(frozen=True)
class ResourceAllocation:
    """A pool's size. `total_worker_count` includes the workers of the pools that run at the same time."""

    worker_count: int
    gpus: float
    total_worker_count: int


class Pool:
    """Runs its pending items in rounds: one if no worker crashes, and more for the items of those that do."""

    def __init__(self, runs: Sequence[Run], job: Job, secrets: tuple[str, ...]) -> None:
        self.runs, self._job, self._secrets = runs, job, secrets
        self.idle_workers = IdleWorkers(is_enabled=False)

    @property
    def models(self) -> list[EngineModel]:
        """The evaluated models and their judges."""
        return [entry.model for entry in dict.fromkeys(model for run in self.runs for model in run.models)]

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys(run.entry.model for run in self.runs))

    @property
    def runs_on_worker(self) -> bool:
        """Whether a model runs on the worker itself, and so takes a GPU where there is one."""
        return any(model.uses_gpu for model in self.models)

    @property
    def is_in_memory(self) -> bool:
        """Whether a model's weights exist only in the driver's process."""
        return any(model.is_in_memory for model in self.models)

    def count_pending_items(self) -> int:
        return sum(int(run.pending.sum()) for run in self.runs)

    def split_first_model(self) -> list[Pool]:
        """Return a pool for the first model that has pending items, and one for any others that do."""
        pending_runs = [run for run in self.runs if run.pending.any()]
        first = [run for run in pending_runs if run.entry.model == pending_runs[0].entry.model]
        others = [run for run in pending_runs if run.entry.model != pending_runs[0].entry.model]
        return [Pool(runs, self._job, self._secrets) for runs in (first, others) if runs]

    def run_items(
        self, executor: Executor, allocation: ResourceAllocation, result_writer: ResultWriter
    ) -> None:
        """Commit a row for every pending item, or raise ConfigError or EngineError.

        An item that crashes its worker gets an error row. Isolating one costs a worker restart, so if workers
        crash before any row is complete, a large job first runs a sample to check that any item can succeed.
        """
        partitioner = BlockPartitioner(self.runs)
        has_rows = is_retry = False
        aborted_count = 0
        while pending_count := self.count_pending_items():
            is_sample = is_retry and not has_rows and pending_count > MAX_UNSAMPLED_ITEMS
            round_ = self._create_round(executor, allocation, partitioner, is_retry, is_sample)
            labels = self.labels
            log.info(
                "%s: a worker died. Retrying %d item(s) on %d worker(s)."
                if is_retry
                else "%s: %d item(s) on %d worker(s).",
                ", ".join(labels) if len(labels) < 5 else f"{labels[0]} and {len(labels) - 1} more models",
                pending_count,
                round_.assignment.worker_count,
            )
            abort_reason = self._run_round(executor, round_, result_writer)
            has_new_rows = self.count_pending_items() < pending_count
            has_rows, is_retry = has_rows or has_new_rows, True
            aborted_count = aborted_count + 1 if abort_reason and not has_new_rows else 0
            if aborted_count == MAX_ABORTED_ROUNDS:
                raise EngineError(f"no item finished in {aborted_count} attempts: {abort_reason}")
            if abort_reason:
                continue
            if is_sample and not has_rows:
                raise EngineError(
                    f"no item finished, and each of {SAMPLE_SIZE} randomly chosen items crashed or hung its "
                    "worker process. INSIDELLMS_VERBOSE=1 shows the workers' logs."
                )
            for run, index, crash_count in partitioner.record_crashes(round_.started_block_ids):
                error = ItemError(
                    f"Item {index} of run `{run.entry.probe}` crashed or hung the worker process in "
                    f"{crash_count} attempts (stall_timeout={self._job.execution.stall_timeout:g} s)."
                )
                result_writer.add(build_error_result(run, index, error))

    @staticmethod
    def _run_round(executor: Executor, round_: Round, result_writer: ResultWriter) -> str | None:
        """Commit the rows of `round_`. Return the reason if it was aborted."""
        try:
            with closing(executor.run_round(round_)) as block_results:
                for block_result in block_results:
                    result_writer.add(block_result)
        except RoundAbortedError as error:
            return str(error)
        return None if round_.started_block_ids else "no block reached a worker"

    def _create_round(
        self,
        executor: Executor,
        allocation: ResourceAllocation,
        partitioner: BlockPartitioner,
        is_retry: bool,
        is_sample: bool,
    ) -> Round:
        execution, capacity, gpus = self._job.execution, executor.get_capacity(), allocation.gpus
        pending_count = self.count_pending_items()
        worker_count = min(allocation.worker_count, pending_count)
        if (gpus or execution.cpus_per_worker) and not execution.wait_for_resources:
            # Nodes may have been lost since the job started.
            worker_count = (
                min(worker_count, capacity.count_workers(execution.cpus_per_worker or 0, gpus)) or 1
            )
        cpus = execution.cpus_per_worker or capacity.divide_cpus(allocation.total_worker_count, gpus)
        threads = max(1, int(cpus)) if executor.runs_pools_concurrently or execution.cpus_per_worker else None
        if not execution.cpus_per_worker and (gpus or not self.runs_on_worker):
            # A worker that reserved all of a node's CPUs could not start while anything else held one.
            cpus = min(cpus, 1)
        if is_sample:
            blocks = partitioner.iter_sample_blocks(SAMPLE_SIZE)
        else:
            block_size = execution.block_size or self._choose_block_size(pending_count, worker_count, gpus)
            blocks = partitioner.iter_blocks(block_size)
        idle_workers = self.idle_workers
        if is_retry:
            idle_workers.close()
            idle_workers = IdleWorkers(is_enabled=False)
        runs = [run for run in self.runs if idle_workers.is_enabled or run.pending.any()]
        return Round(
            idle_workers.assignment
            or build_assignment(runs, self._job, self._secrets, worker_count, Placement(threads, gpus)),
            blocks,
            read_cache_page=self.runs[0].reply_cache.read_page,
            has_user_code=any(run.has_user_code for run in self.runs),
            cpus=cpus,
            is_retry=is_retry,
            max_crashes=(MAX_RETRY_CRASHES if is_retry else MAX_CRASHES) + 2 * worker_count,
            idle_workers=idle_workers,
        )

    def _choose_block_size(self, pending_count: int, worker_count: int, gpus: float) -> int:
        if not any(model.uses_gpu or model.lockstep for model in self.models):
            block_size = UNBATCHED_BLOCK_SIZE
        else:
            block_size = GPU_BLOCK_SIZE if gpus else CPU_BLOCK_SIZE
        if worker_count == 1:
            return block_size
        return min(block_size, math.ceil(pending_count / (worker_count * MIN_BLOCKS_PER_WORKER)))
