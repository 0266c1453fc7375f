"""`manifest.json`: the runs that an output directory holds, and the settings of the latest command."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from insidellms_ray.errors import ConfigError
from insidellms_ray.store.directory import OutputDirectory
from insidellms_ray.store.schema import FORMAT_VERSION

MANIFEST_NAME = "manifest.json"


@dataclass(frozen=True)
class RunEntry:
    """One model × probe × dataset with `n` items. `model` and `probe` are labels. `run_id` hashes `identity`."""

    run_id: str
    model: str
    probe: str
    n: int
    group: str | None = None
    metric: str = "score"
    higher_is_better: bool = True
    fingerprinted: bool = False
    """Whether an equal identity implies equal weights, for the model and every judge."""
    identity: Mapping[str, Any] = field(default_factory=dict)
    dataset: Mapping[str, Any] = field(default_factory=dict)
    measure_higher_is_better: Mapping[str, bool | None] | None = None
    """`Probe.measure_higher_is_better`. None in manifests written before the field existed."""
    source_digest: str | None = None
    """A hash of the user's source files when the run started. An interrupted run resumes only if it is unchanged."""
    cache_source_run_ids: Sequence[str] = ()
    """The earlier attempts of an unfinished job whose replies this run may use, even without `--reuse`."""
    corpus_metrics: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The fields of each of `Probe.corpus_metrics`, by name."""
    skipped: int = 0
    """The number of items that have no row because early stopping had decided the task's gates."""
    step: int | None = None
    """The training step of the model, if it is a checkpoint."""
    series: str | None = None
    """The training run that the checkpoint belongs to."""
    training_id: str | None = None
    """Distinguishes the training runs that wrote to the same `series`."""


@dataclass(frozen=True)
class Manifest:
    """`runs` are those of the latest command. `earlier_runs` are the other stored runs, oldest first."""

    runs: tuple[RunEntry, ...] = ()
    earlier_runs: tuple[RunEntry, ...] = ()
    finished: bool = False
    """Whether the latest command completed within its error budget."""
    title: str | None = None
    seed: int = 0
    confidence_level: float = 0.95
    error_budget: float = 0.0
    config: Mapping[str, Any] = field(default_factory=dict)
    versions: Mapping[str, str] = field(default_factory=dict)
    scores: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The last `summary.json` entry of each stored run and group, with its `time`. See store/history.py."""

    @classmethod
    def read(cls, directory: OutputDirectory) -> Manifest | None:
        """Return the manifest of `directory`, if any. Raises ConfigError for a foreign file or a newer format."""
        if not directory.exists(MANIFEST_NAME):
            return None
        stored = directory.read_json(MANIFEST_NAME)
        version = stored.get("format") if isinstance(stored, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ConfigError(
                f"{directory.location} holds results in format {version}, and this version reads formats up to "
                f"{FORMAT_VERSION}. Upgrade insidellms-ray."
            )
        try:
            entries = {
                key: tuple(build_dataclass(RunEntry, run) for run in stored[key])
                for key in ("runs", "earlier_runs")
            }
            # A run id becomes part of a path.
            if not isinstance(version, int) or not all(
                run.run_id.isalnum() for runs in entries.values() for run in runs
            ):
                raise TypeError
            return build_dataclass(cls, {**stored, **entries})
        except KeyError, TypeError, AttributeError:
            raise ConfigError(
                f"{directory.get_display_path(MANIFEST_NAME)} was not written by insidellms-ray. "
                "Choose another output directory."
            ) from None

    def write(self, directory: OutputDirectory) -> None:
        directory.write_json(MANIFEST_NAME, {"format": FORMAT_VERSION, **vars(self)})


def build_dataclass[T](dataclass_type: type[T], stored: Mapping[str, Any]) -> T:
    """Build a dataclass from stored JSON. Unknown keys are ignored, since keys may be added within a format."""
    names = [definition.name for definition in fields(dataclass_type)]  # type: ignore[arg-type]
    return dataclass_type(**{name: stored[name] for name in names if name in stored})
