"""The schema of a benchmark's YAML file, and its loader."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, model_validator

from insidellms_ray.config.sources import ConfigSection, DatasetConfig, GenerationSection
from insidellms_ray.config.validation import validate_model
from insidellms_ray.config.yaml_file import read_yaml
from insidellms_ray.errors import ConfigError, format_suggestion
from insidellms_ray.registry import benchmark_registry


class BenchmarkProbe(ConfigSection):
    """The probe that runs and grades the items. A string is shorthand for `{type: string}`."""

    type: str = Field(description="A registered probe.")
    args: dict[str, Any] = Field(default_factory=dict, description="The probe's arguments.")

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, data: Any) -> Any:
        return {"type": data} if isinstance(data, str) else data


class FewShot(ConfigSection):
    """The few-shot examples before each prompt. The templates can also read the example's `item`."""

    count: NonNegativeInt = Field(default=0, description="The default of num_fewshot.")
    split: str | None = Field(default=None, description="The Hugging Face split that holds the examples.")
    path: str | None = Field(
        default=None, description="The file that holds the examples. Default: the benchmark's rows."
    )
    sampler: Literal["first", "random"] = Field(
        default="random", description="Use the first rows, or a random sample for each item."
    )
    seed: int = Field(default=1234, description="The sampler's seed. The default is lm-eval's.")
    draw_extra: bool = Field(
        default=False, description="Draw count + 1 rows and keep the first count, as some lm-eval tasks do."
    )
    exclude_duplicates: bool = Field(
        default=True, description="Replace examples that ask the item's own question. lm-eval does not."
    )
    question: str | None = Field(
        default=None, description="Template of an example's prompt. Default: its item's prompt."
    )
    answer: str = Field(description="Template of an example's answer.")
    answer_separator: str = Field(default=" ", description="The text between question and answer.")
    separator: str = Field(default="\n\n", description="The text after each example.")


class Benchmark(GenerationSection):
    """A dataset, templates that turn its rows into items, and a probe."""

    name: str = Field(description="The name in the results. Default: the file's stem.")
    version: int | str = Field(default=1, description="Incremented whenever scores stop being comparable.")
    description: str = Field(default="", description="What is measured.")
    licence: str = Field(default="", description="The data's licence.")
    credit: str = Field(default="", description="The data's authors.")
    notes: str = Field(default="", description="Differences from the published protocol.")
    dataset: DatasetConfig = Field(description="The rows. In a `path`, {subset} is replaced by each subset.")
    subsets: list[str] = Field(
        default_factory=list,
        description="Each is scored separately. All run by default, unless `dataset` sets `subset`.",
    )
    document_start: str | None = Field(
        default=None,
        description="Template that is true for the first row of a document. Other templates then read each "
        "document's `rows`, and whether it is the `last`.",
    )
    filter: str | None = Field(default=None, description="Template that is true for the rows to keep.")
    item: dict[str, Any] | None = Field(
        default=None, description="The item's fields, as templates. Default: the row."
    )
    preamble: str | None = Field(default=None, description="Template of the text before the examples.")
    fewshot: FewShot | None = Field(default=None, description="Few-shot examples.")
    chat_template: bool | None = Field(
        default=None, description="Whether to apply the model's chat template to prompts."
    )
    probe: BenchmarkProbe = Field(description="The probe.")

    _file: Path | None = None

    @property
    def file(self) -> Path | None:
        """The YAML file. Dataset paths are resolved against its directory."""
        return self._file


def load_benchmark(name_or_path: str | Path, base_directory: Path = Path()) -> Benchmark:
    """Load a registered benchmark, or a YAML file whose path is relative to `base_directory`."""
    name = str(name_or_path)
    if name in benchmark_registry:
        definition = benchmark_registry.get(name)
    elif name.lower().endswith((".yaml", ".yml")):
        definition = base_directory / Path(name).expanduser()
    else:
        hint = format_suggestion(name, benchmark_registry)
        raise ConfigError(
            f"Unknown benchmark {name!r}. {hint} The path of a benchmark file must end in .yaml."
        )
    if not isinstance(definition, str | Path):
        return validate_model(Benchmark, _add_default_name(definition, name), f"The benchmark {name!r}")
    path = Path(definition)
    default_name = name if name in benchmark_registry else path.stem
    benchmark = validate_model(Benchmark, _add_default_name(read_yaml(path), default_name), str(path))
    benchmark._file = path
    return benchmark


def _add_default_name(data: Any, name: str) -> Any:
    return {"name": name, **data} if isinstance(data, dict) else data
