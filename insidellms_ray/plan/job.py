"""The input of the pipeline, built from a config, an audit or a Python call."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from insidellms_ray.config.execution import ExecutionConfig
from insidellms_ray.config.schema import TrackerEntry
from insidellms_ray.datasets.task import Task
from insidellms_ray.errors import ConfigError
from insidellms_ray.models.base import Model
from insidellms_ray.store.directory import OutputDirectory
from insidellms_ray.store.results import Results

if TYPE_CHECKING:
    from insidellms_ray.plan.runs import Run


@dataclass(frozen=True)
class Evaluation:
    """A model, its label and its tasks. A Task object that several evaluations share is read once."""

    label: str
    model: Model
    tasks: Sequence[Task]
    step: int | None = None
    """The training step of the model, if it is a checkpoint."""
    series: str | None = None
    """The training run that the checkpoint belongs to."""
    training_id: str | None = None
    """Distinguishes the training runs that wrote to the same `series`."""


@dataclass(frozen=True)
class SeriesState:
    """What the earlier jobs of one `--checkpoints` command pass on to the next."""

    series: str
    finished_labels: Collection[str]
    """The models whose stored runs join the job's results without being planned again."""
    failures: Mapping[str, Exception]
    """The error of each model that is left out of the job because of it, by label."""
    is_deleted: Callable[[str], bool]
    """Returns whether the checkpoint with that label has lost its files, which excuses its failure."""
    training_id: str | None = None
    """That of the latest checkpoint. Stored steps with another one are left out."""


@dataclass(frozen=True)
class Job:
    """The evaluations to run, and the settings that apply to all of them."""

    evaluations: Sequence[Evaluation]
    output_directory: str | os.PathLike[str] | None = None
    """The output directory, as a path or a URI. None keeps the results in memory."""
    execution: ExecutionConfig = field(default_factory=ExecutionConfig)
    seed: int = 0
    reuse: bool = False
    """Use the stored rows and replies of models whose weights cannot be fingerprinted."""
    force: bool = False
    """Ignore stored rows and cached replies."""
    isolate: bool = False
    """Without Ray, run user code in a child process, so that the job survives a crash of that code."""
    keep_loaded: bool = False
    """In the driver's process, keep each engine loaded on its model object for the next job."""
    releases_gpus: bool = False
    """Keep the driver's process off the GPUs, so that it holds none after the job."""
    confidence_level: float = 0.95
    error_budget: float = 0.0
    title: str | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    """Written to the manifest with its secrets masked. Those are also redacted from error messages."""
    base_directory: Path = Path()
    """The directory that a relative `output` is relative to."""
    build_comparisons: Callable[[Results], list[dict[str, Any]]] | None = None
    """An audit's paired reduce, which returns the content of report.json for each derivative."""
    report_subdirectories: Sequence[str] = ()
    """The subdirectories of `output` that also receive reports."""
    trackers: Sequence[TrackerEntry] = ()
    series_state: SeriesState | None = None
    schedule_batches: Callable[[Sequence[Run], OutputDirectory], Iterator[None]] | None = None
    """Runs the items in successive batches, on workers that stay up.

    Before each `yield` it sets every `run.pending`, in place, to a subset of the items that were pending at the
    start. When it is resumed, their rows are in the store.
    """

    def __post_init__(self) -> None:
        if self.force and self.reuse:
            raise ConfigError(
                "--force ignores stored replies and --reuse uses them. Pass only one of the two."
            )
