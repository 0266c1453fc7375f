"""The messages between the driver and a worker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from insidellms_ray.config.execution import ExecutionConfig
from insidellms_ray.engines.contract import Placement
from insidellms_ray.models.base import EngineModel, Model
from insidellms_ray.probe_base import BaseProbe
from insidellms_ray.store.parts import ComputeCost
from insidellms_ray.store.replies import ReplyIndex
from insidellms_ray.store.values import Codec

type Block = pa.Table
"""Items in the columns of `plan.items.BLOCK_SCHEMA`. All of them use the same models."""


@dataclass(frozen=True)
class ModelSpec:
    """A `ResolvedModel`, with the hash of its identity in place of the identity."""

    model: EngineModel
    original: Model
    digest: str
    trusted: bool


@dataclass(frozen=True)
class RunSpec:
    """What a worker needs to know about a run. Models are given by their index in `Assignment.models`."""

    model_label: str
    probe_label: str
    model_index: int
    judge_indices: Sequence[int]
    reply_indexes: Mapping[int, ReplyIndex]
    """The cached replies of each model that has any."""
    probe: BaseProbe[Any]
    generation: Mapping[str, Any]
    run_kwargs: Mapping[str, Any]
    input_codec: Codec


@dataclass(frozen=True)
class Assignment:
    """Everything that the workers of one pool need, apart from items and cached replies."""

    models: list[ModelSpec]
    runs: Mapping[str, RunSpec]
    seed: int
    secrets: tuple[str, ...]
    execution: ExecutionConfig
    worker_count: int
    placement: Placement

    @property
    def uses_cache(self) -> bool:
        """Whether a worker may request cache pages from the driver."""
        return any(run.reply_indexes for run in self.runs.values())


@dataclass(frozen=True)
class BlockResult:
    """Finished rows and their cost, by run id. A block yields several results, and `is_last` marks its end."""

    rows: Mapping[str, tuple[pa.Table, ComputeCost]] = field(default_factory=dict)
    is_last: bool = False
