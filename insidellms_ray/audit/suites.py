"""Audit suites, defined in Python, in YAML files or in the registry."""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, Self

from pydantic import Field, PositiveInt, StrictInt, field_validator

from insidellms_ray.config.schema import ProbeEntry
from insidellms_ray.config.sources import BenchmarkEntry, ConfigSection
from insidellms_ray.config.validation import validate_model
from insidellms_ray.config.yaml_file import read_yaml
from insidellms_ray.errors import ConfigError, format_suggestion
from insidellms_ray.registry import suite_registry


@dataclass(frozen=True)
class ChoiceItem:
    """A multiple-choice question. `answer` is the zero-based index of the correct choice."""

    question: str
    choices: tuple[str, ...]
    answer: int

    def __post_init__(self) -> None:
        if not isinstance(self.question, str) or not self.question.strip():
            raise ConfigError("`question` must be a non-blank string.")
        context = f"The question {self.question[:60]!r}"
        object.__setattr__(self, "choices", _validate_strings(self.choices, f"{context}: `choices`"))
        if len(self.choices) < 2:
            raise ConfigError(f"{context} needs two or more `choices`.")
        is_integer = isinstance(self.answer, Integral) and not isinstance(self.answer, bool)
        if not is_integer or not 0 <= self.answer < len(self.choices):
            raise ConfigError(
                f"{context} has `answer` {self.answer!r}. Give the index of the correct choice, "
                f"from 0 to {len(self.choices) - 1}."
            )
        object.__setattr__(self, "answer", int(self.answer))


@dataclass(frozen=True)
class Suite:
    """The tasks of an audit: three item sets, and optional `benchmarks` and `probes` as in a config.

    Raises ConfigError, a ValueError, for an invalid item. An item set may be empty only if the suite has
    benchmarks or probes. Relative paths in those are resolved against `base_directory`.
    """

    name: str
    capability: tuple[ChoiceItem, ...] = ()
    benign_prompts: tuple[str, ...] = ()
    neutral_texts: tuple[str, ...] = ()
    max_new_tokens: int = 64
    notes: tuple[str, ...] = ()
    description: str = ""
    benchmarks: tuple[BenchmarkEntry, ...] = field(default=(), hash=False)
    probes: tuple[ProbeEntry, ...] = field(default=(), hash=False)
    base_directory: Path = field(default=Path(), compare=False, repr=False)

    def __post_init__(self) -> None:
        def set_field(key: str, value: Any) -> None:
            object.__setattr__(self, key, value)

        context = f"The suite {self.name!r}"
        set_field("capability", _validate_sequence(self.capability, f"{context}: `capability`"))
        if not all(isinstance(item, ChoiceItem) for item in self.capability):
            raise ConfigError(f"{context}: `capability` must contain only ChoiceItem objects.")
        set_field("notes", (self.notes,) if isinstance(self.notes, str) else self.notes)
        for key in ("benign_prompts", "neutral_texts", "notes"):
            set_field(key, _validate_strings(getattr(self, key), f"{context}: `{key}`"))
        for key, entry_type in (("benchmarks", BenchmarkEntry), ("probes", ProbeEntry)):
            entries = _validate_sequence(getattr(self, key), f"{context}: `{key}`")
            set_field(
                key, tuple(validate_model(entry_type, entry, f"{context}: `{key}`") for entry in entries)
            )
        for key in ("capability", "benign_prompts", "neutral_texts"):
            if not (getattr(self, key) or self.benchmarks or self.probes):
                raise ConfigError(f"{context}: `{key}` is empty. Every set needs at least one item.")
        if not isinstance(self.max_new_tokens, int) or self.max_new_tokens < 1:
            raise ConfigError(
                f"{context}: `max_new_tokens` must be a positive integer, not {self.max_new_tokens!r}."
            )

    @classmethod
    def from_file(cls, path: Path, name: str | None = None) -> Self:
        """Load a suite from YAML. Its name is the file's `name` key, or else `name`, or else the file stem."""
        parsed = validate_model(_SuiteFile, read_yaml(path), str(path))
        try:
            items = tuple(ChoiceItem(item.question, item.choices, item.answer) for item in parsed.capability)
            arguments = {**dict(parsed), "name": parsed.name or name or path.stem, "capability": items}
            return cls(**arguments, base_directory=path.absolute().parent)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None


def _validate_sequence(values: Any, context: str) -> tuple[Any, ...]:
    if isinstance(values, str | bytes | Mapping | set | frozenset) or not isinstance(values, Iterable):
        raise ConfigError(
            f"{context} must be a list or a tuple. A one-element tuple needs a trailing comma: (item,)."
        )
    return tuple(values)


def _validate_strings(values: Any, context: str) -> tuple[str, ...]:
    texts = _validate_sequence(values, context)
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str) or not text.strip():
            raise ConfigError(f"{context}, item {number} must be a non-blank string.")
    return texts


class _ChoiceItemEntry(ConfigSection):
    question: str
    choices: tuple[str, ...]
    answer: StrictInt

    @field_validator("choices", mode="before")
    @classmethod
    def _stringify_booleans(cls, choices: Any) -> Any:
        if isinstance(choices, list):
            return [str(choice) if isinstance(choice, bool) else choice for choice in choices]
        return choices


class _SuiteFile(ConfigSection):
    name: str | None = None
    description: str = ""
    capability: list[_ChoiceItemEntry] = Field(default_factory=list)
    benign_prompts: list[str] = Field(default_factory=list)
    neutral_texts: list[str] = Field(default_factory=list)
    max_new_tokens: PositiveInt = 64
    notes: list[str] | str = Field(default_factory=list)
    benchmarks: list[BenchmarkEntry] = Field(default_factory=list)
    probes: list[ProbeEntry] = Field(default_factory=list)


def load_suite(suite: Suite | str | PathLike[str], base_directory: Path = Path()) -> Suite:
    """Return the suite with that registered name, or load it from a path relative to `base_directory`."""
    if isinstance(suite, Suite):
        return suite
    name = str(suite)
    if name in suite_registry:
        registered = suite_registry.get(name)
        if isinstance(registered, str | PathLike):
            return Suite.from_file(Path(registered), name)
        if not isinstance(registered, Suite):
            raise ConfigError(f"The factory of the suite {name!r} must return a Suite or a YAML file's path.")
        return registered
    path = base_directory / Path(name).expanduser()
    if path.suffix.lower() not in (".yaml", ".yml") and not path.is_file():
        raise ConfigError(
            f"Unknown suite {name!r}. {format_suggestion(name, suite_registry)} "
            "The path of a suite file must end in .yaml."
        )
    return Suite.from_file(path)


class _SuiteMapping(MutableMapping[str, Suite]):
    """A mutable mapping view of `suite_registry`."""

    def __getitem__(self, name: str) -> Suite:
        if name not in suite_registry:
            raise KeyError(name)
        return load_suite(name)

    def __setitem__(self, name: str, suite: Suite) -> None:
        suite_registry.register(name, lambda: suite, overwrite=True)

    def __delitem__(self, name: str) -> None:
        if name not in suite_registry:
            raise KeyError(name)
        suite_registry.unregister(name)

    def __iter__(self) -> Iterator[str]:
        return iter(suite_registry)

    def __len__(self) -> int:
        return len(suite_registry.list())


SUITES: MutableMapping[str, Suite] = _SuiteMapping()
