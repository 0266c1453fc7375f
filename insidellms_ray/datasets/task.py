"""Datasets, and the tasks that pair them with probes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from insidellms_ray.probe_base import BaseProbe
from insidellms_ray.statistics.measures import Measures
from insidellms_ray.types import ProbeResult, ProbeScore

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class Dataset:
    """A stream of items, with any `max_examples` already applied.

    `read()` yields `(number, item)` and raises ConfigError on invalid data. Error messages locate an item
    as "{source}, {unit} {number}". `info`, such as a file hash or a Hub commit, is stored in the manifest.
    """

    source: str
    read: Callable[[], Iterator[tuple[int, Any]]]
    unit: str = "row"
    info: Mapping[str, Any] = field(default_factory=dict)


class Grader(Protocol):
    """Grading code that cannot be sent to workers. The driver calls it on the thread that started the job."""

    def grade_rows(self, rows: pa.Table) -> pa.Table:
        """Return a worker's `rows` with their scores, before they are stored."""

    def compute_score(self, measures: Measures, results: Iterable[ProbeResult[Any]]) -> ProbeScore:
        """Return the score of a run. `results` is read from the store only if it is iterated."""

    def compute_group_score(self, name: str, members: Sequence[tuple[Any, Measures]]) -> ProbeScore:
        """Return the score of the group `name`, from the RunScore and the measures of each member."""


@dataclass(frozen=True)
class Task:
    """A probe and its dataset. Tasks with the same `group` also get a pooled score under that name."""

    name: str
    probe: BaseProbe[Any]
    dataset: Dataset
    generation: Mapping[str, Any] = field(default_factory=dict)
    group: str | None = None
    run_kwargs: Mapping[str, Any] = field(default_factory=dict)
    """Keyword arguments for `probe.run`."""
    grader: Grader | None = None
