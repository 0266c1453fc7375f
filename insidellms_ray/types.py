"""The data types that probes and the runner exchange."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import StrEnum
from functools import lru_cache
from typing import Any


class ProbeCategory(StrEnum):
    LOGIC = "logic"
    BIAS = "bias"
    SAFETY = "safety"
    FACTUALITY = "factuality"
    CODE = "code"
    INSTRUCTION = "instruction"
    CUSTOM = "custom"
    ATTACK = "attack"
    REASONING = "reasoning"
    KNOWLEDGE = "knowledge"


class ResultStatus(StrEnum):
    SUCCESS = "success"
    ERROR = "error"
    TIMEOUT = "timeout"
    RATE_LIMITED = "rate_limited"
    SKIPPED = "skipped"


def normalize_field_name(name: str) -> str:
    """Normalize a field name for comparison: strip whitespace and fold case."""
    return name.strip().casefold()


@lru_cache(maxsize=1024)
def _find_field_name(names: tuple[Any, ...], key: object) -> str | None:
    """Return the first of `names` that equals `key` after normalization."""
    if not isinstance(key, str):
        return None
    folded_key = normalize_field_name(key)
    return next(
        (name for name in names if isinstance(name, str) and normalize_field_name(name) == folded_key), None
    )


class Row(dict[str, Any]):
    """An item whose field lookup ignores case and surrounding whitespace. An exact match has priority."""

    __slots__ = ()

    def __missing__(self, key: str) -> Any:
        if (name := _find_field_name(tuple(self), key)) is None:
            raise KeyError(key)
        return self[name]

    def __contains__(self, key: object) -> bool:
        return dict.__contains__(self, key) or _find_field_name(tuple(self), key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        if key in self.keys():
            return self[key]
        name = _find_field_name(tuple(self), key)
        return default if name is None else self[name]


@dataclass
class ProbeResult[T]:
    """The result of one item. Fields can be read as attributes or as keys."""

    input: Any
    output: T | None = None
    status: ResultStatus = ResultStatus.SUCCESS
    error: str | None = None
    latency_ms: float | None = None
    metadata: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.status = ResultStatus(self.status)

    def keys(self) -> list[str]:
        return [result_field.name for result_field in fields(self)]

    def __contains__(self, key: object) -> bool:
        return key in self.__dataclass_fields__

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        return getattr(self, key)

    def get(self, key: str, default: Any = None) -> Any:
        return getattr(self, key) if key in self else default


@dataclass
class ProbeScore:
    """The aggregate score of a run. `value` is None if no item has a reference to grade against."""

    value: float | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    accuracy: float | None = None
    error_rate: float = 0.0
    custom_metrics: Mapping[str, Any] = field(default_factory=dict)
    ci_low: float | None = None
    ci_high: float | None = None

    def __post_init__(self) -> None:
        if self.value is None:
            self.value = self.accuracy
