"""Runs one worker on this machine without Ray: in the driver's process, or in a child process."""

import os
from collections.abc import Generator

from insidellms_ray.errors import ConfigError
from insidellms_ray.execution.blocks import BlockResult
from insidellms_ray.execution.capacity import Capacity, get_local_capacity
from insidellms_ray.execution.executor import Executor, Round
from insidellms_ray.execution.serialization import read_user_sources, serialize_assignment
from insidellms_ray.execution.worker_process import run_in_child_process
from insidellms_ray.execution.worker_thread import run_in_thread
from insidellms_ray.plan.job import Job


class LocalExecutor(Executor):
    def __init__(self, job: Job) -> None:
        self._isolate, self._keep_loaded, self._releases_gpus = (
            job.isolate,
            job.keep_loaded,
            job.releases_gpus,
        )

    def get_capacity(self) -> Capacity:
        return get_local_capacity()

    def run_round(self, round_: Round) -> Generator[BlockResult]:
        assignment, execution = round_.assignment, round_.assignment.execution
        models = [spec.model for spec in assignment.models]
        requires_child = any(model.requires_own_process for model in models)
        # Only terminating a process stops code that holds the GIL, so an explicit `stall_timeout` isolates.
        isolates = round_.has_user_code and (self._isolate or "stall_timeout" in execution.model_fields_set)
        # CUDA_VISIBLE_DEVICES has no effect on a process that has initialized CUDA, and only its exit frees a GPU.
        avoids_gpus = (
            (execution.gpus_per_worker == 0 or self._releases_gpus)
            and any(model.uses_gpu for model in models)
            and self.get_capacity().gpus
        )
        is_in_memory = any(model.is_in_memory for model in models)
        if not is_in_memory and (requires_child or ((isolates or avoids_gpus) and os.name == "posix")):
            try:
                return run_in_child_process(round_, serialize_assignment(assignment, read_user_sources()))
            except ConfigError:  # An assignment that cannot be pickled can still run in this process.
                if requires_child:
                    raise
        return run_in_thread(round_, resident=self._keep_loaded and not assignment.placement.threads)
