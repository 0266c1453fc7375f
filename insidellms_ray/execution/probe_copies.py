"""Gives each item its own copy of a probe, so that no item sees another's changes to the probe's attributes.

Copying a large lookup table for each item would take quadratic time. Items therefore share a read-only version
of it until one of them tries to write. From then on every item gets a private copy, and the items that had the
read-only version run again.
"""

import copy
import datetime
import re
import sys
from collections import ChainMap, Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from numbers import Number
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import yaml

from insidellms_ray.models.base import Model
from insidellms_ray.plan.identity import SCALAR_TYPES, find_user_module, get_attributes
from insidellms_ray.probe_base import BaseProbe
from insidellms_ray.types import Row

LARGE_BYTES = 2**16
"""The pickled size above which a value is shared if possible."""

_IMMUTABLE_TYPES = (
    *(str, Number, np.bool_, Enum, range, re.Pattern, PurePath, datetime.date, datetime.timedelta),
    *(type, FunctionType, BuiltinFunctionType, ModuleType),
)
_MAPPING_TYPES = (dict, Row, defaultdict, Counter, OrderedDict)
_DATA_PACKAGES = sys.stdlib_module_names | {"numpy"}
_COLLECTION_TYPES = (list, set, deque)
_MUTATING_METHODS = (
    *("__setitem__", "__delitem__", "__iadd__", "__imul__", "__ior__", "__iand__", "__isub__", "__ixor__"),
    *("__setattr__", "__delattr__", "add", "append", "appendleft", "clear", "difference_update", "discard"),
    *("extend", "extendleft", "insert", "intersection_update", "move_to_end", "pop", "popitem", "popleft"),
    *("remove", "reverse", "rotate", "setdefault", "sort", "symmetric_difference_update", "update"),
)


class SharedValueWriteError(Exception):
    """An item tried to modify the read-only version of an attribute."""


class ProbeCopier:
    """Creates the copies of one probe.

    These are never copied: models, objects that do not support copying (locks, connections), and large objects
    of third-party classes other than NumPy and pandas (networks, tensors, tokenizers).
    """

    def __init__(self, probe: BaseProbe[Any]) -> None:
        self._probe, self._attributes = probe, get_attributes(probe)
        self._has_slots = len(vars(probe)) < len(self._attributes)
        self._is_user_class: Callable[[type], bool] = cache(
            lambda cls: cls is SimpleNamespace or bool(find_user_module(cls))
        )
        self._create_read_only_class = cache(self._create_read_only_class)  # type: ignore[method-assign]
        # These map the id of a value to its replacement in a copy, as the memo of `copy.deepcopy` does.
        self._shared: dict[int, Any] = {}
        self._read_only: dict[int, Any] = {}
        self._data_frames: list[Any] = []
        self._originals: dict[int, Any] = {}
        self._read_only_lengths: list[tuple[list[Any], int]] = []
        self._is_write_protected = self._was_written = False
        visited = {id(probe): False}
        for value in self._attributes.values():
            try:
                self._record_shared_parts(value, visited)
            except RecursionError:  # Too deep for `copy.deepcopy` as well.
                self._shared[id(value)] = value
        self._mutable_attributes = {
            name: value
            for name, value in self._attributes.items()
            if isinstance(value, Model) or not (id(value) in self._shared or _is_immutable(value))
        }
        # `copy` is equivalent to `deepcopy`, and far faster, for distinct containers of immutable values.
        values = self._mutable_attributes.values()
        self._is_flat = len(set(map(id, values))) == len(values) and all(map(_is_flat_container, values))
        self._is_write_protected = True
        self.shares_large_values = bool(self._read_only)
        """Whether the next copy gets read-only versions of the large values."""

    def create_copy(self, replacements: dict[int, Any] | None, share_large_values: bool) -> BaseProbe[Any]:
        """Return a copy of the probe, with `replacements` for the values that have those ids."""
        probe = object.__new__(type(self._probe))
        attributes = self._attributes.copy()
        if self._is_flat and not share_large_values:
            for name, value in self._mutable_attributes.items():
                attributes[name] = value.copy()
        else:
            memo = self._shared | self._read_only if share_large_values else self._shared.copy()
            memo |= {id(frame): frame.copy(deep=False) for frame in self._data_frames}
            memo |= {**(replacements or {}), id(self._probe): probe}
            for name, value in self._mutable_attributes.items():
                attributes[name] = copy.deepcopy(value, memo)
        if self._has_slots:
            for name, value in attributes.items():
                object.__setattr__(probe, name, value)
        else:
            object.__setattr__(probe, "__dict__", attributes)
        return probe

    def detect_write(self, error_message: str | None) -> bool:
        """Return whether any item has tried to modify a read-only value, and if so stop sharing them.

        NumPy reports a write only through the item's error, and `heapq` bypasses the methods of a list.
        """
        if "read-only" in (error_message or "") or any(len(v) != n for v, n in self._read_only_lengths):
            self._was_written = True
        if self._was_written:
            self.shares_large_values = False
        return self._was_written

    def _record_shared_parts(self, value: Any, visited: dict[int, bool]) -> bool:
        """Record which parts of `value` are shared. Return whether it holds something that cannot be copied."""
        if id(value) in visited:
            return visited[id(value)]
        if _is_immutable(value):
            if isinstance(value, ModuleType):  # `copy.deepcopy` rejects a module.
                self._shared[id(value)] = value
            return False
        visited[id(value)] = holds_resource = False
        if isinstance(value, Model):
            self._shared[id(value)] = value
            return False
        if type(value).__name__ in ("DataFrame", "Series") and _get_package(type(value)) == "pandas":
            self._data_frames.append(value)  # Its shallow copies are copy-on-write.
            return False
        is_large, children = self._is_large(value), self._list_children(value)
        if is_large and self._try_sharing_read_only(value):
            return False
        if children is not None:
            holds_resource = any([self._record_shared_parts(child, visited) for child in children])  # noqa: C419
            # A lock guards the other attributes of its object, so they stay together.
            is_shared = holds_resource and self._is_user_class(type(value))
        else:
            is_shared = is_large and _get_package(type(value)) not in _DATA_PACKAGES
        if not is_shared and type(value) not in (*_MAPPING_TYPES, *_COLLECTION_TYPES, tuple):
            try:
                copy.deepcopy(value, ChainMap({id(self._probe): self._probe}, self._shared, self._read_only))  # type: ignore[arg-type]
            except Exception:
                is_shared = holds_resource = True
        if is_shared:
            self._shared[id(value)] = value
        visited[id(value)] = holds_resource
        return holds_resource

    def _list_children(self, value: Any) -> list[Any] | None:
        """Return the values inside a container, a callable or an instance of the user's class, or else None."""
        if type(value) in _MAPPING_TYPES:
            return list(value.values())
        if type(value) in (*_COLLECTION_TYPES, tuple):
            return list(value)
        if type(value) is MethodType:
            return [value.__self__]
        if type(value) is partial:
            return [value.func, *value.args, *value.keywords.values()]
        return list(get_attributes(value).values()) if self._is_user_class(type(value)) else None

    def _is_large(self, value: Any) -> bool:
        """Return whether the pickle of `value` exceeds LARGE_BYTES. Models that it holds are marked as shared."""
        byte_count = 0

        def count_bytes(data: Any) -> None:
            nonlocal byte_count
            byte_count += memoryview(data).nbytes
            if byte_count > LARGE_BYTES:
                raise OverflowError

        pickler = cloudpickle.Pickler(SimpleNamespace(write=count_bytes))
        pickler.persistent_id = lambda child: (
            id(self._shared.setdefault(id(child), child)) if isinstance(child, Model) else None
        )
        with suppress(Exception):
            pickler.dump(value)
        return byte_count > LARGE_BYTES

    def _try_sharing_read_only(self, value: Any) -> bool:
        try:
            read_only = self._convert_to_read_only(value, {})
        except (
            Exception
        ):  # It holds a value that has no read-only version, or a class that forbids subclasses.
            return False
        self._read_only[id(value)] = read_only
        if type(value) is list:
            self._read_only_lengths.append((read_only, len(value)))
        return True

    def _convert_to_read_only(self, value: Any, converted: dict[int, Any]) -> Any:
        """Return a version of `value` that rejects writes at any depth. Raises TypeError if there is none."""
        value_type = type(value)
        if value_type in SCALAR_TYPES or id(value) in converted:
            return converted.get(id(value), value)
        if value_type is tuple:
            return tuple(self._convert_to_read_only(child, converted) for child in value)
        if value_type is np.ndarray and not value.dtype.hasobject:
            view = value.view()
            view.flags.writeable = False
            return view
        if _is_immutable(value):
            return value
        if isinstance(value, Model | BaseProbe) or self._list_children(value) is None:
            raise TypeError(f"{value_type.__name__} has no read-only version")
        read_only_class = self._create_read_only_class(value_type)
        if value_type in _MAPPING_TYPES:
            result = (
                read_only_class(value.default_factory) if value_type is defaultdict else read_only_class()
            )
            converted[id(value)] = result
            for key, child in value.items():
                value_type.__setitem__(result, key, self._convert_to_read_only(child, converted))
        elif value_type in _COLLECTION_TYPES:
            children = [self._convert_to_read_only(child, converted) for child in value]
            result = read_only_class(children, *([value.maxlen] if value_type is deque else []))
        else:
            result = converted[id(value)] = object.__new__(read_only_class)
            for name, child in get_attributes(value).items():
                object.__setattr__(result, name, self._convert_to_read_only(child, converted))
        converted[id(value)], self._originals[id(result)] = result, value
        return result

    def _create_read_only_class(self, base: type) -> Any:
        """Return a subclass of `base` whose mutating methods raise, and whose deep copies are ordinary values."""

        def reject_write() -> None:
            self._was_written = True
            raise SharedValueWriteError

        def wrap_mutating_method(method: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *args, **kwargs: (
                reject_write() if self._is_write_protected else method(*args, **kwargs)
            )

        def copy_original(value: Any, memo: dict[int, Any]) -> Any:
            return (
                copy.deepcopy(self._originals[id(value)], memo)
                if id(value) in self._originals
                else reject_write()
            )

        names = ("__setattr__", "__delattr__") if self._is_user_class(base) else _MUTATING_METHODS
        methods = {name: wrap_mutating_method(getattr(base, name)) for name in names if hasattr(base, name)}
        members = {"__slots__": (), "__class__": property(lambda _: base), "__deepcopy__": copy_original}
        read_only_class = type(base.__name__, (base,), methods | members)
        for dumper in (yaml.SafeDumper, yaml.Dumper):  # PyYAML looks up the exact type.
            if base in dumper.yaml_representers:
                dumper.add_representer(read_only_class, dumper.yaml_representers[base])
        return read_only_class


def _is_immutable(value: Any) -> bool:
    """Return whether `value` is known to be immutable at every depth. Code counts as immutable."""
    if type(value) in SCALAR_TYPES:
        return True
    if isinstance(value, tuple | frozenset):
        return all(map(_is_immutable, value))
    if (parameters := getattr(type(value), "__dataclass_params__", None)) is not None:
        return parameters.frozen and all(map(_is_immutable, get_attributes(value).values()))
    return isinstance(value, _IMMUTABLE_TYPES)


def _is_flat_container(value: Any) -> bool:
    return type(value) in (list, set, dict) and all(
        map(_is_immutable, value.values() if type(value) is dict else value)
    )


def _get_package(cls: type) -> str:
    return cls.__module__.partition(".")[0]
