"""Fingerprints of probes and models: hashes of their source files and of their attributes."""

import inspect
import io
import json
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial
from pathlib import Path
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from blake3 import blake3

from insidellms_ray.config.limits import MAX_DEPTH
from insidellms_ray.diagnostics.redaction import is_credential_name
from insidellms_ray.models.base import RUNTIME_ATTRIBUTES, EngineModel, Model
from insidellms_ray.plan.sources import (
    BUILTIN_PROBES_PACKAGE,
    CORE_PACKAGES,
    find_modules,
    get_module_file,
    is_user_module,
)
from insidellms_ray.probe_base import BaseProbe

SCALAR_TYPES = frozenset({str, bytes, int, float, bool, type(None)})
_SCRIPT = "__main__"
"""Stands for all code outside an importable module: a script, a notebook cell or a string given to `exec`."""
_PY_TPFLAGS_HEAPTYPE = 1 << 9


def compute_digest(value: Any) -> str:
    """Return a hash of the JSON data `value` that does not depend on the order of its keys."""
    return blake3(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest(16)


def get_attributes(instance: object) -> dict[str, Any]:
    """Return the attributes of `instance`, including those in slots."""
    state: Any = object.__getstate__(instance)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})


def find_user_module(code: type | FunctionType | ModuleType) -> str | None:
    """Return the name of the user's module that defines `code`, or None if a library defines it."""
    name = code.__name__ if isinstance(code, ModuleType) else code.__module__ or _SCRIPT
    if name == _SCRIPT or (name == "builtins" and getattr(code, "__flags__", 0) & _PY_TPFLAGS_HEAPTYPE):
        return _SCRIPT
    if is_user_module(name):
        return name
    module = sys.modules.get(name)
    return None if getattr(module, "__spec__", None) or hasattr(module, "__file__") else _SCRIPT


@dataclass(frozen=True)
class Fingerprint:
    """The class name of a probe or model, a hash of its source, and a hash of its attributes."""

    type: str
    source: str
    arguments: str
    modules: frozenset[str]
    """The modules, outside this package, that define its classes and the functions among its attributes."""
    holds_unfingerprinted_model: bool
    has_external_code: bool
    """Whether a user's code that is not part of the object, such as an lm-eval task's Python, grades its items."""

    def to_identity(self) -> dict[str, str]:
        return {"type": self.type, "source": self.source, "arguments": self.arguments}

    @property
    def has_user_code(self) -> bool:
        return any(name == _SCRIPT or is_user_module(name) for name in self.modules)

    @property
    def is_builtin_class(self) -> bool:
        return self.modules <= {BUILTIN_PROBES_PACKAGE}

    @property
    def is_builtin(self) -> bool:
        """Whether all of its code is ours, so that its results depend on nothing but its identity."""
        return self.is_builtin_class and not self.has_external_code


def fingerprint_probe(probe: BaseProbe[Any], run_kwargs: Mapping[str, Any]) -> Fingerprint:
    return _Fingerprinter(is_model=False).build_fingerprint(probe, run_kwargs)


def fingerprint_model(model: Model) -> Fingerprint:
    """Attributes that are not plain data are identified by their type alone, since they may hold weights."""
    return _Fingerprinter(is_model=True).build_fingerprint(model, None)


def hash_project_sources(modules: Iterable[str]) -> str | None:
    """Return a hash of `modules` and of the user's modules beside them, or None if one of them has no file."""
    files, directories = set(), set()
    for name in set(modules) - {BUILTIN_PROBES_PACKAGE}:
        if (path := get_module_file(name)) is None:
            return None
        files.add(path)
        if name == _SCRIPT or is_user_module(name):
            directories.add(path.resolve().parents[name.count(".") + (path.stem == "__init__")])
    files |= {path for directory in directories for _, path in find_modules(directory)}
    return compute_digest(sorted({_hash_text(path.read_bytes()) for path in files}))


class _Fingerprinter:
    """Converts objects to JSON data that is the same in every process, and records the modules that it meets.

    A module is identified by its file. A script also holds settings such as the worker count, so its code is
    identified by the source of each function instead.
    """

    def __init__(self, is_model: bool) -> None:
        self._is_model = is_model
        self._modules: set[str] = set()
        self._holds_unfingerprinted_model = False
        self._visited: dict[int, tuple[Any, str]] = {}
        self._find_user_module = cache(find_user_module)

    def build_fingerprint(self, instance: object, extra_arguments: Any) -> Fingerprint:
        class_description = self._describe_value(type(instance))
        ignored = RUNTIME_ATTRIBUTES if isinstance(instance, EngineModel) else ()
        attributes = {name: value for name, value in get_attributes(instance).items() if name not in ignored}
        arguments = self._describe_value([attributes, extra_arguments])
        return Fingerprint(
            type(instance).__qualname__,
            compute_digest([class_description, sorted(map(self._hash_module, self._modules - {_SCRIPT}))]),
            compute_digest(arguments),
            frozenset(self._modules),
            self._holds_unfingerprinted_model,
            attributes.get("has_external_code") is True,
        )

    def _hash_module(self, name: str) -> str:
        if name == BUILTIN_PROBES_PACKAGE:
            return _hash_builtin_probes()
        text = path.read_bytes().replace(b"\r\n", b"\n") if (path := get_module_file(name)) else b""
        if self._is_model:  # Editing a probe in the model's file must not invalidate the model's replies.
            for value in list(vars(sys.modules[name]).values()):
                if isinstance(value, type) and issubclass(value, BaseProbe):
                    text = text.replace(_get_source(value).encode(), b"")
        return _hash_text(text)

    def _describe_value(self, value: Any, depth: int = 0) -> Any:
        if type(value) in SCALAR_TYPES:
            return value
        if depth > MAX_DEPTH:
            return type(value).__qualname__
        if id(value) not in self._visited:
            # Holding the value prevents the reuse of its id. The name stands in for it within a cycle.
            name = value.__qualname__ if isinstance(value, type | FunctionType) else ""
            self._visited[id(value)] = value, name
            contents = ascii(self._describe_contents(value, depth + 1))
            self._visited[id(value)] = value, blake3(contents.encode()).hexdigest(16)
        return [self._visited[id(value)][1]]

    def _describe_contents(self, value: Any, depth: int) -> Any:
        describe = partial(self._describe_value, depth=depth)
        match value:
            case Mapping():
                # A probe's `password` is kept: it may be the very text that the model is asked to protect.
                entries = _drop_credentials(value) if self._is_model else value
                return [[describe(key), describe(child)] for key, child in entries.items()]
            case list() | tuple():
                return [describe(child) for child in value]
            case set() | frozenset():
                return sorted(repr(describe(child)) for child in value)
            case ModuleType():
                self._record_user_module(value)
                return value.__name__
            case type():
                return [self._describe_class(base) for base in value.__mro__]
            case FunctionType():
                return describe(self._describe_function(value))
            case MethodType():
                return describe((value.__func__, value.__self__))
            case partial():
                return describe((value.func, value.args, value.keywords))
            case EngineModel():
                self._holds_unfingerprinted_model |= not value.fingerprinted
                return describe((type(value).__qualname__, value.identity(), value.generation))
            case Model() if not self._is_model:
                self._holds_unfingerprinted_model = True
                return fingerprint_model(value).to_identity()
            case Enum():
                return describe((type(value).__qualname__, value.value))
        value_type = type(value)
        if hasattr(value, "__wrapped__"):
            return describe(value.__wrapped__)
        if self._record_user_module(value_type):
            return describe((value_type, None if self._is_model else get_attributes(value)))
        if self._is_model:
            return value_type.__qualname__
        try:
            return _hash_pickle(value, describe)
        except Exception:  # A template or a client, whose private attributes differ between processes.
            attributes = get_attributes(value).items()
            public = {name: child for name, child in attributes if not name.startswith("_")}
            return describe((value_type.__qualname__, _drop_credentials(public)))

    def _record_user_module(self, code: type | FunctionType | ModuleType) -> str | None:
        if name := self._find_user_module(code):
            self._modules.add(name)
        return name

    def _describe_class(self, cls: type) -> list[str]:
        module, package = self._record_user_module(cls), cls.__module__.partition(".")[0]
        if not module and issubclass(cls, (BaseProbe, Model)) and package not in CORE_PACKAGES:
            self._modules.add(package if package == BUILTIN_PROBES_PACKAGE else cls.__module__)
        # The class of a notebook cell has no retrievable source, but its methods do.
        members = [cls, *vars(cls).values()] if module == _SCRIPT else []
        return [cls.__qualname__, *(_get_source(member) for member in members if callable(member))]

    def _describe_function(self, function: FunctionType) -> tuple[Any, ...]:
        if not self._record_user_module(function):
            return function.__module__, function.__qualname__, getattr(function, "__wrapped__", None)
        captured = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
        defaults = function.__defaults__, function.__kwdefaults__
        return function.__qualname__, _get_source(function), defaults, captured


def _get_source(code: Any) -> str:
    try:
        return inspect.getsource(code)
    except OSError, TypeError:
        return ""


def _hash_text(text: bytes) -> str:
    return blake3(text.replace(b"\r\n", b"\n")).hexdigest()


@cache
def _hash_builtin_probes() -> str:
    """Hash the whole package, since the built-in probes share their graders."""
    directory = Path(sys.modules[BUILTIN_PROBES_PACKAGE].__path__[0])
    modules = find_modules(directory, BUILTIN_PROBES_PACKAGE)
    return compute_digest([_hash_text(path.read_bytes()) for _, path in modules])


def _hash_pickle(value: Any, describe: Callable[[Any], Any]) -> str:
    """Hash a library's object by its pickle.

    Plain pickle would write functions by name, sets in an order that differs between processes, and tensors
    with their addresses.
    """
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", ())

    class DeterministicPickler(pickle.Pickler):
        def persistent_id(self, child: Any) -> Any:
            if isinstance(child, tensor_type):
                return _hash_pickle(child.detach().cpu().double().numpy(), describe)
            if isinstance(child, set | frozenset | FunctionType | type):
                return compute_digest(describe(child))
            return None

    file = io.BytesIO()
    DeterministicPickler(file, protocol=5).dump(value)
    return blake3(file.getvalue()).hexdigest()


def _drop_credentials(values: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in values.items() if not is_credential_name(str(key))}
