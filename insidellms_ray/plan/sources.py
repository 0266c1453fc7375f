"""Locates the user's source files, which are hashed into identities and sent to workers."""

import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

CORE_PACKAGES = frozenset({"insidellms_ray", "insideLLMs", "modeldiffr", "insidellms_suites"})
BUILTIN_PROBES_PACKAGE = "insidellms_probes"
_WORKER_PACKAGES = CORE_PACKAGES | {
    BUILTIN_PROBES_PACKAGE,
    *("torch", "transformers", "vllm", "ray", "datasets", "peft"),
}
"""Workers have these packages, even if the driver's copy is an editable install."""


def is_user_module(name: str) -> bool:
    """Return whether the module `name` is a file that no package manager installed, so workers may lack it."""
    top_level_name = name.partition(".")[0]
    path = None if top_level_name in _WORKER_PACKAGES else _find_top_level_path(top_level_name)
    return path is not None and not _is_installed_path(path)


def get_module_file(name: str) -> Path | None:
    """Return the source file of the imported module `name`, or None if it has none."""
    path = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return Path(path) if isinstance(path, str) and path.endswith(".py") and os.path.isfile(path) else None


def find_user_source_files() -> dict[str, Path]:
    """Return the files of the user's modules by module name: those imported, and those on `sys.path`.

    The latter serve imports inside functions, which may first run on a worker.
    """
    files: dict[str, Path] = {}
    for entry in reversed(sys.path):
        if not _is_installed_path(directory := Path(entry).resolve()):
            files |= find_modules(directory)
    is_user_package = cache(is_user_module)
    for name in list(sys.modules):
        if is_user_package(name.partition(".")[0]) and (path := get_module_file(name)):
            files[name] = path
    return files


def find_modules(directory: Path, package: str = "") -> Iterator[tuple[str, Path]]:
    """Yield the name and file of each module in `directory`, and in its packages.

    A directory without `__init__.py` counts as a package at the top level only, which bounds the search.
    """
    with suppress(OSError):
        for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
            stem, path = entry.name.removesuffix(".py"), Path(entry.path)
            if not stem.isidentifier() or stem == "__main__" or (not package and stem in _WORKER_PACKAGES):
                continue
            name = f"{package}.{stem}" if package else stem
            if stem != entry.name and entry.is_file() and os.access(path, os.R_OK):
                yield name.removesuffix(".__init__"), path
            elif entry.is_dir() and (not package or os.path.isfile(path / "__init__.py")):
                yield from find_modules(path, name)


def _find_top_level_path(name: str) -> Path | None:
    """Return the file of a top-level module or the directory of a package, without importing it."""
    if name in ("__main__", "__mp_main__") or name in sys.builtin_module_names:
        return None
    if name in sys.modules:
        namespace = getattr(sys.modules[name], "__dict__", {})
        paths = [*namespace.get("__path__", ()), namespace.get("__file__")]
    elif spec := importlib.util.find_spec(name):
        paths = [*(spec.submodule_search_locations or ()), spec.origin if spec.has_location else None]
    else:
        return None
    return next((Path(path).resolve() for path in paths if path), None)


def _is_installed_path(path: Path) -> bool:
    return f"{path}{os.sep}".startswith(_get_install_prefixes())


@cache
def _get_install_prefixes() -> tuple[str, ...]:
    directories = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    directories += [entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages")]
    return tuple(f"{Path(directory).resolve()}{os.sep}" for directory in directories)
