"""The built-in benchmarks and audit suites, one YAML file each. They are registered as a plugin."""

from functools import partial
from pathlib import Path

from insidellms_ray.registry import Registry


def register(benchmark_registry: Registry, suite_registry: Registry) -> None:
    """Register a factory for each YAML file that returns the file's path."""
    for directory, registry in (("benchmarks", benchmark_registry), ("audits", suite_registry)):
        for path in sorted((Path(__file__).parent / directory).glob("*.yaml")):
            registry.register(path.stem, partial(Path, path))
