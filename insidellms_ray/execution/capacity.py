"""Computes how many workers a model gets, and the GPUs and CPUs of each."""

import math
import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from insidellms_ray.config.execution import ExecutionConfig
from insidellms_ray.errors import ConfigError
from insidellms_ray.models.base import EngineModel


class Node(NamedTuple):
    cpus: float
    gpus: float


@dataclass(frozen=True)
class ResourceRequest:
    """The GPUs for each worker of a pool, and the bounds on the pool's size."""

    gpus: float
    min_workers: int
    max_workers: int


@dataclass(frozen=True)
class Capacity:
    """The total resources of the live nodes. `name` and `remedy` are used in error messages."""

    nodes: Sequence[Node]
    name: str = "the Ray cluster"
    remedy: str = "set execution.wait_for_resources to wait for an autoscaler"

    @property
    def gpus(self) -> float:
        return sum(node.gpus for node in self.nodes)

    @property
    def cpus(self) -> float:
        return sum(node.cpus for node in self.nodes)

    def count_workers(self, cpus: float, gpus: float) -> int:
        """Return how many workers with `cpus` and `gpus` fit on the nodes. At least one must be nonzero."""
        return sum(
            int(min(node.cpus / cpus if cpus else math.inf, node.gpus / gpus if gpus else math.inf) + 1e-9)
            for node in self.nodes
        )

    def create_request(self, models: Sequence[EngineModel], execution: ExecutionConfig) -> ResourceRequest:
        """Return the request of a pool that runs `models`, or raise ConfigError if it cannot fit."""
        runs_on_worker = any(model.uses_gpu for model in models)
        gpus = execution.gpus_per_worker
        if gpus is None:
            gpus = 1 if runs_on_worker and (self.gpus or execution.wait_for_resources) else 0
        if gpus > 1 and gpus % 1:
            raise ConfigError(f"execution.gpus_per_worker is {gpus:g}. Above 1 it must be a whole number.")
        requested_count, cpus = execution.workers or 1, execution.cpus_per_worker or 0
        available_count = self.count_workers(cpus, gpus) if gpus or cpus else requested_count
        if available_count < requested_count and not execution.wait_for_resources:
            raise ConfigError(
                f"{requested_count} worker(s) with {format_resources(cpus, gpus)} each were requested, but "
                f"{self.name} has {self.gpus:g} GPU(s) and {self.cpus:g} CPU(s) on {len(self.nodes)} node(s). "
                f"Lower execution.workers or execution.gpus_per_worker, or {self.remedy}."
            )
        # Without GPUs, one worker on each node uses all of that node's cores.
        default_count = available_count if gpus else runs_on_worker * sum(n.cpus > 0 for n in self.nodes)
        max_workers = execution.workers or max(1, default_count)
        while max_workers > 1 and not all(model.get_worker_concurrency(max_workers) for model in models):
            max_workers -= 1
        return ResourceRequest(gpus, max_workers if execution.workers else 1, max_workers)

    def divide_cpus(self, worker_count: int, gpus: float) -> float:
        """Return the CPUs for each of `worker_count` workers, as a whole number if there are enough.

        A worker with `gpus` gets the same fraction of its node's CPUs as of its node's GPUs.
        """
        if gpus:
            return min((node.cpus * gpus / node.gpus for node in self.nodes if node.gpus), default=1)
        max_cpus = int(max(node.cpus for node in self.nodes))
        candidates = (*range(max_cpus, 0, -1), *(1 / divisor for divisor in range(2, worker_count + 1)))
        return next((cpus for cpus in candidates if self.count_workers(cpus, 0) >= worker_count), 0)


def format_resources(cpus: float, gpus: float) -> str:
    return " and ".join(f"{amount:g} {unit}(s)" for amount, unit in ((gpus, "GPU"), (cpus, "CPU")) if amount)


def get_local_capacity() -> Capacity:
    """Return this machine's resources without importing torch or Ray, which takes seconds."""
    gpus = 0
    if nvidia_smi := shutil.which("nvidia-smi"):
        output = subprocess.run(
            [nvidia_smi, "--list-gpus"], capture_output=True, text=True, timeout=60
        ).stdout
        gpus = sum(line.startswith("GPU ") for line in output.splitlines())
    if (visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpus = min(gpus, sum(name.strip() not in ("", "-1") for name in visible_devices.split(",")))
    node = Node(os.process_cpu_count() or 1, gpus)
    return Capacity([node], "this machine", "point RAY_ADDRESS to a cluster")
