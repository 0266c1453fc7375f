"""Lossless JSON encoding of a probe's inputs and outputs.

A value that plain JSON would change, such as a tuple, a dict with integer keys or a dataclass, is stored twice:
as the nearest plain JSON for other readers, and as tagged JSON for decoding. A tag can name only a class that
the running program declared, so stored results cannot cause other code to run.
"""

import base64
import dataclasses
import datetime as dt
import json
import math
import typing
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from insidellms_ray.config.limits import MAX_DEPTH, MAX_ROW_BYTES
from insidellms_ray.types import Row

_STRING_PARSERS: dict[type, Callable[[str], Any]] = {
    dt.datetime: dt.datetime.fromisoformat,
    dt.date: dt.date.fromisoformat,
    dt.time: dt.time.fromisoformat,
    Decimal: Decimal,
    Fraction: Fraction,
    complex: complex,
    type(Path()): Path,
}
"""The types that are stored as `str(value)`, each with its inverse."""
_KEY_TYPES = frozenset({str})
_LOSSLESS_TYPES = frozenset({str, int, bool, type(None)})
"""The types all of whose values plain JSON preserves. It has no NaN, so `float` is not one."""
_COLLECTION_TYPES = (list, tuple, set, frozenset)
_MAPPING_TYPES = (dict, Counter, OrderedDict)
_TAG_DECODERS: dict[str, Callable[[Any], Any]] = {
    **{value_type.__name__: parse for value_type, parse in _STRING_PARSERS.items()},
    **{value_type.__name__: value_type for value_type in _COLLECTION_TYPES},
    "dict": dict,
    "Counter": lambda pairs: Counter(dict(pairs)),
    "OrderedDict": OrderedDict,
    "bytes": base64.b64decode,
    "numpy": lambda content: np.array(content[1], dtype=content[0]).reshape(content[2])[()],
}


class Codec:
    """Encodes and decodes values that may contain the record classes in the type annotations `declared`.

    A record class is a dataclass, an enum, a named tuple or a pydantic model. With `learn`, every record class
    that is encoded becomes declared.
    """

    def __init__(self, *declared: Any, learn: bool = False) -> None:
        self._classes: dict[str, type] = {}
        self._learn = learn
        for annotation in declared:
            self._declare_classes(annotation)

    @classmethod
    def for_outputs(cls, probe: object) -> Codec:
        """Create a codec for the `T` of the `Probe[T]` that `probe` derives from, and the classes of its fields."""
        bases = [base for parent in type(probe).__mro__ for base in vars(parent).get("__orig_bases__", ())]
        return cls(*bases, getattr(probe, "__orig_class__", None))

    def encode(self, value: Any) -> tuple[str, str | None]:
        """Return plain JSON, and tagged JSON if that is lossy. Raises ValueError if `value` cannot be stored."""
        typed = None
        try:
            text = orjson.dumps(value).decode() if _is_plain_json(value, MAX_DEPTH) else None
        except TypeError:  # orjson rejects lone surrogates and integers above 64 bits.
            text = None
        if text is None:
            typed = json.dumps(self._add_tags(value, MAX_DEPTH))
            text = json.dumps(to_json_value(value))
        if len(text) > MAX_ROW_BYTES:
            raise ValueError(f"it is {len(text):,} characters as JSON, and the limit is {MAX_ROW_BYTES:,}")
        return text, typed

    def decode(self, text: str | None, typed: str | None = None) -> Any:
        """Return the value for which `encode` returned `(text, typed)`."""
        if typed is not None:
            return json.loads(typed, object_hook=self._decode_tagged)
        return None if text is None else orjson.loads(text)

    def decode_item(self, text: str, typed: str | None = None) -> Any:
        """Decode a dataset item. A dict becomes a `Row`, whose keys are case-insensitive."""
        item = self.decode(text, typed)
        return Row(item) if type(item) is dict else item

    def _declare_classes(self, annotation: Any) -> None:
        for argument in typing.get_args(annotation):
            self._declare_classes(argument)
        origin = typing.get_origin(annotation) or annotation
        if not isinstance(origin, type) or self._classes.get(origin.__qualname__) is origin:
            return
        if _is_record_class(origin) or typing.is_typeddict(origin):
            self._classes[origin.__qualname__] = origin
            try:
                hints = typing.get_type_hints(origin)
            except NameError:  # A class that is named only in a function's local scope stays undeclared.
                return
            for hint in hints.values():
                self._declare_classes(hint)

    def _add_tags(self, value: Any, remaining_depth: int) -> Any:
        if remaining_depth < 0:
            raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
        if value is None or type(value) in (bool, int, float) or _is_text(value):
            return value
        tag, content = self._get_tag_and_content(value)
        if isinstance(content, list):
            child_depth = remaining_depth - (0 if tag == "pair" else 1)
            content = [self._add_tags(child, child_depth) for child in content]
        return content if tag in ("list", "pair") else {tag: content}

    def _get_tag_and_content(self, value: Any) -> tuple[str, Any]:
        value_type = type(value)
        type_name = value_type.__name__
        if value_type is _KeyValuePair:
            return "pair", list(value)
        if value_type in _COLLECTION_TYPES:
            return type_name, _to_ordered_list(value)
        if value_type in _STRING_PARSERS:
            return type_name, str(value)
        if value_type is bytes:
            return "bytes", base64.b64encode(value).decode()
        if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufU":
            return "numpy", [value.dtype.str, value.tolist(), list(value.shape)]
        if isinstance(value, dict):
            return type_name if value_type in _MAPPING_TYPES else "dict", list(
                map(_KeyValuePair, value.items())
            )
        if not _is_record_class(value_type):
            raise ValueError(f"it holds a {type_name}, which has no JSON form. Convert it to plain data")
        if self._learn:
            self._classes[value_type.__qualname__] = value_type
        if self._classes.get(value_type.__qualname__) is not value_type:
            raise ValueError(
                f"it holds a {type_name}, which the probe does not declare. "
                f"Derive the probe from Probe[{type_name}], or return a dict"
            )
        tag = f"class:{value_type.__qualname__}"
        if isinstance(value, Enum):
            return tag, [value.value]
        return tag, list(map(_KeyValuePair, _get_fields(value).items()))

    def _decode_tagged(self, tagged: dict[str, Any]) -> Any:
        ((tag, content),) = tagged.items()
        if tag in _TAG_DECODERS:
            return _TAG_DECODERS[tag](content)
        record_class: Any = self._classes.get(tag.removeprefix("class:"))
        if record_class is None:
            raise ValueError(f"a stored value is a {tag!r}, which the probe does not declare")
        if issubclass(record_class, Enum):
            return record_class(content[0])
        if issubclass(record_class, tuple):
            return record_class(*(value for _, value in content))
        if hasattr(record_class, "model_construct"):
            return record_class.model_construct(**dict(content))
        # Bypass __init__: a __post_init__ that transforms a field would transform it a second time.
        record = object.__new__(record_class)
        for name, value in content:
            object.__setattr__(record, name, value)
        return record


class _KeyValuePair(tuple[Any, Any]):
    """An entry of a mapping or a record. It does not count as a level of nesting."""


def _is_text(value: Any) -> bool:
    """Return whether `value` is stored as a plain string, as instances of most `str` subclasses are."""
    return isinstance(value, str) and not isinstance(value, Enum | np.generic)


def _is_plain_json(value: Any, remaining_depth: int) -> bool:
    """Return whether a round trip through plain JSON preserves `value`."""
    value_type = type(value)
    if value_type is dict or value_type is Row:
        if not _KEY_TYPES.issuperset(map(type, value)):
            return False
        value = value.values()
    elif value_type is not list:
        return (
            math.isfinite(value) if value_type is float else value_type in _LOSSLESS_TYPES or _is_text(value)
        )
    return remaining_depth > 0 and (
        _LOSSLESS_TYPES.issuperset(map(type, value))
        or all(map(_is_plain_json, value, repeat(remaining_depth - 1)))
    )


def _is_record_class(value_type: type) -> bool:
    return (
        dataclasses.is_dataclass(value_type)
        or issubclass(value_type, Enum)
        or (issubclass(value_type, tuple) and hasattr(value_type, "_asdict"))
        or hasattr(value_type, "model_construct")
    )


def _get_fields(record: Any) -> Mapping[str, Any]:
    if dataclasses.is_dataclass(record):
        declared = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
        return {**declared, **getattr(record, "__dict__", {})}
    return record._asdict() if isinstance(record, tuple) else dict(record)  # type: ignore[attr-defined]


def _to_ordered_list(values: Any) -> list[Any]:
    """Return `values` as a list. A set is sorted, since its iteration order differs between processes."""
    return sorted(values, key=repr) if isinstance(values, set | frozenset) else list(values)


def to_json_value(value: Any) -> Any:
    """Return the closest JSON-serialisable equivalent of `value`."""
    if isinstance(value, Enum):
        return to_json_value(value.value)
    if isinstance(value, np.generic | np.ndarray):
        return to_json_value(value.tolist())
    if value is None or isinstance(value, str | bool | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(to_json_value(key)): to_json_value(child) for key, child in value.items()}
    if _is_record_class(type(value)):
        return to_json_value(_get_fields(value))
    if isinstance(value, _COLLECTION_TYPES):
        return [to_json_value(child) for child in _to_ordered_list(value)]
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
