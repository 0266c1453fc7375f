"""Serializes an assignment, with the user's code, for a process that cannot read the user's files."""

import pickle
import sys
import threading
from collections.abc import Mapping
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_loader

import cloudpickle

from insidellms_ray.errors import ConfigError
from insidellms_ray.execution.blocks import Assignment
from insidellms_ray.plan.sources import find_user_source_files, is_user_module

_cloudpickle_registry_lock = threading.Lock()


type UserSources = Mapping[str, tuple[str, bytes]]
"""The path and the source of each of the user's modules, by module name."""


def read_user_sources() -> UserSources:
    return {name: (str(path), path.read_bytes()) for name, path in find_user_source_files().items()}


def serialize_assignment(assignment: Assignment, sources: UserSources) -> bytes:
    """Pickle `assignment` with the user's modules by value, so that workers see their current state.

    `sources` is included too. Workers use it for imports inside functions, and to import the modules
    again if one holds an object that cannot be pickled, such as a lock. Raises ConfigError if that fails too.
    """
    user_modules = [
        module
        for name in sources
        if (module := sys.modules.get(name)) and module.__name__ == name and is_user_module(name)
    ]
    last_error = None
    for by_value_modules in (user_modules, []):
        with _cloudpickle_registry_lock:
            for module in by_value_modules:
                cloudpickle.register_pickle_by_value(module)
            try:
                return pickle.dumps((sources, cloudpickle.dumps(assignment)))
            except Exception as error:  # `__reduce__` can raise any exception.
                last_error = error
            finally:
                for module in by_value_modules:
                    cloudpickle.unregister_pickle_by_value(module)
    raise ConfigError(
        f"A probe or model cannot be sent to workers: {last_error}. Create that object in a module's top level "
        "or inside `run`, or set execution.executor to local."
    )


def deserialize_assignment(data: bytes) -> Assignment:
    """Unpickle the result of `serialize_assignment`, and make the user's modules importable in this process."""
    sources, pickled_assignment = pickle.loads(data)
    sys.meta_path.append(_InMemoryImporter(sources))
    try:
        return pickle.loads(pickled_assignment)
    except Exception as error:
        raise ConfigError(
            f"A worker cannot load the probe or model: {type(error).__name__}: {error}. "
            "Install what it imports on every node."
        ) from None


class _InMemoryImporter(MetaPathFinder, SourceLoader):  # type: ignore[misc]
    """Imports modules from `sources`, which maps a module's name to its path and source."""

    def __init__(self, sources: UserSources) -> None:
        self._paths_by_name = {name: path for name, (path, _) in sources.items()}
        self._sources_by_path = dict(sources.values())

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if fullname in self._paths_by_name:
            return spec_from_loader(fullname, self)
        is_namespace_package = any(name.startswith(f"{fullname}.") for name in self._paths_by_name)
        return ModuleSpec(fullname, None, is_package=True) if is_namespace_package else None

    def get_filename(self, fullname: str) -> str:
        return self._paths_by_name[fullname]

    def get_data(self, path: str) -> bytes:
        if path not in self._sources_by_path:
            raise FileNotFoundError(path)
        return self._sources_by_path[path]
