"""The schema of a config file."""

import os
from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import Field, GetJsonSchemaHandler, PositiveInt, field_validator, model_validator

from insidellms_ray.config.audit import AuditConfig
from insidellms_ray.config.execution import ExecutionConfig
from insidellms_ray.config.sources import BenchmarkEntry, ConfigSection, DatasetConfig, GenerationSection
from insidellms_ray.models.base import Model


class _ShorthandSection(ConfigSection):
    """A section whose JSON Schema also accepts a string, which the subclass expands."""

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {"anyOf": [{"type": "string"}, handler(core)]}


class RegistryEntry(_ShorthandSection):
    """An object that a registry constructs. A string is shorthand for `{type: string}`."""

    type: str = Field(description="A registered name. See `insidellms list`.")
    name: str | None = Field(default=None, description="The label in the results.")
    args: dict[str, Any] = Field(default_factory=dict, description="The constructor's arguments.")

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, entry: Any) -> Any:
        return {"type": entry} if isinstance(entry, str) else _drop_null_values(entry)


class ModelEntry(RegistryEntry):
    """A model type and its arguments."""

    _instance: Model | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _wrap_instance(cls, entry: Any, validate: Callable[[Any], Self]) -> Self:
        if not isinstance(entry, Model):
            return validate(entry)
        wrapped = validate({"type": type(entry).__name__})
        wrapped._instance = entry
        return wrapped

    @property
    def instance(self) -> Model | None:
        """The model object that a Python caller gave in place of the entry. It is never dumped or copied."""
        return self._instance


class ProbeEntry(RegistryEntry, GenerationSection):
    """A probe type and its arguments."""

    dataset: DatasetConfig | None = Field(None, description="Overrides the config's dataset.")
    repeats: PositiveInt | None = Field(default=None, description="The number of samples for each item.")


class CheckpointsConfig(_ShorthandSection):
    """The checkpoints of a training run. A string is shorthand for `{path: string}`."""

    path: str = Field(description="The directory that contains the checkpoints, such as checkpoint-500.")
    watch: bool = Field(False, description="Keep evaluating new checkpoints until stopped.")
    base: str | None = Field(
        None,
        description="The model that training started from: a Hub id, a directory, or a `name` in `models`. "
        "It is evaluated as step 0, and each checkpoint's KL divergence from it is measured.",
    )
    type: Literal["huggingface", "vllm"] = Field(
        "huggingface", description="The model type of the checkpoints."
    )
    args: dict[str, Any] = Field(default_factory=dict, description="Its arguments, other than `model_name`.")

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, section: Any) -> Any:
        section = {"path": section} if isinstance(section, str | os.PathLike) else _drop_null_values(section)
        if isinstance(section, dict):
            return {key: _convert_path(value) for key, value in section.items()}
        return section

    @field_validator("args")
    @classmethod
    def _reject_location_arguments(cls, args: dict[str, Any]) -> dict[str, Any]:
        for key in args.keys() & {"model_name", "adapter", "name", "revision", "base_url"}:
            raise ValueError(f"remove `{key}`: each checkpoint's name and files come from `path`")
        return args


class TrackerEntry(RegistryEntry):
    """An experiment tracker that receives the scores by step."""

    type: Literal["tensorboard", "wandb", "mlflow"]
    name: str | None = Field(None, description="The name of the tracker's run.")
    args: dict[str, Any] = Field(default_factory=dict, description="The tracker's settings.")


class Config(GenerationSection):
    """A job for `insidellms run`. Relative paths are resolved against the config's directory."""

    models: list[ModelEntry] = Field(default_factory=list)
    model: ModelEntry | None = Field(None, description="A single model, instead of `models`.")
    probes: list[ProbeEntry] = Field(default_factory=list)
    probe: ProbeEntry | None = Field(None, description="A single probe, instead of `probes`.")
    dataset: DatasetConfig | None = None
    benchmarks: list[BenchmarkEntry] = Field(default_factory=list)
    include_path: list[str] = Field(default_factory=list, description="Directories of lm-eval task files.")
    checkpoints: CheckpointsConfig | None = None
    trackers: list[TrackerEntry] = Field(default_factory=list)
    audit: AuditConfig | None = None
    imports: list[str] = Field(
        default_factory=list, description="Python files or modules to import before the job."
    )
    max_examples: PositiveInt | None = Field(None, description="Use only the first N items of each dataset.")
    seed: int = 0
    output_dir: str = Field("results", description="A path, or an s3:// or gs:// URI.")
    execution: ExecutionConfig = Field(default_factory=ExecutionConfig)
    error_budget: float = Field(0, ge=0, le=1, description="The fraction of a run's items that may fail.")
    confidence_level: float = Field(0.95, gt=0, lt=1)
    report_title: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _apply_defaults_to_empty_keys(cls, config: Any) -> Any:
        return _drop_null_values(config)

    @field_validator("benchmarks", mode="before", json_schema_input_type=list[BenchmarkEntry | str])
    @classmethod
    def _expand_benchmark_shorthand(cls, entries: Any) -> Any:
        if isinstance(entries, list):
            return [{"name": entry} if isinstance(entry, str) else entry for entry in entries]
        return entries

    @field_validator("include_path", mode="before", json_schema_input_type=list[str] | str)
    @classmethod
    def _wrap_single_path(cls, paths: Any) -> Any:
        paths = [paths] if isinstance(paths, str | os.PathLike) else paths
        return list(map(_convert_path, paths)) if isinstance(paths, list) else paths

    @field_validator("trackers", mode="before", json_schema_input_type=list[TrackerEntry] | TrackerEntry)
    @classmethod
    def _wrap_single_tracker(cls, trackers: Any) -> Any:
        return [trackers] if isinstance(trackers, str | dict) else trackers

    @model_validator(mode="after")
    def _check_job_is_complete(self) -> Self:
        for singular, plural in (("model", "models"), ("probe", "probes")):
            if getattr(self, singular) and getattr(self, plural):
                raise ValueError(f"set `{singular}` or `{plural}`, not both")
        if self.audit is not None:
            if self.checkpoints:
                raise ValueError("set `audit` or `checkpoints`, not both. `diff` gates a stored checkpoint")
            return self
        if not self.model_entries and not self.checkpoints:
            raise ValueError("no model: add `models: [{type: huggingface, args: {model_name: ...}}]`")
        if not self.probe_entries and not self.benchmarks:
            raise ValueError("nothing to run: add `probes` or `benchmarks`")
        probes_without_dataset = [entry.type for entry in self.probe_entries if entry.dataset is None]
        if probes_without_dataset and self.dataset is None:
            raise ValueError(f"the probe {probes_without_dataset[0]!r} has no items: add `dataset`")
        if self.dataset is not None and not probes_without_dataset:
            raise ValueError("no probe uses `dataset`: add one under `probes`, or remove it")
        return self

    @property
    def model_entries(self) -> list[ModelEntry]:
        return [self.model] if self.model else self.models

    @property
    def probe_entries(self) -> list[ProbeEntry]:
        return [self.probe] if self.probe else self.probes


def _convert_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _drop_null_values(section: Any) -> Any:
    """Remove keys without a value, such as `args:`, so that their defaults apply."""
    if isinstance(section, dict):
        return {key: value for key, value in section.items() if value is not None}
    return section
