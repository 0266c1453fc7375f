"""Exception types. Each has its own scope (job, model or item) and exit code."""

from collections.abc import Iterable
from difflib import get_close_matches

from insidellms_ray.types import ResultStatus


class ConfigError(ValueError):
    """Invalid usage, config or data. The message names the cause and the fix. Exit code 2."""


class EngineError(RuntimeError):
    """A model cannot serve further requests. Its runs stop, and other models continue. Exit code 3."""


class StoreError(OSError):
    """Results could not be written. Previously stored rows are intact. Exit code 3."""


class ItemError(Exception):
    """One item failed. The run continues, and the item's row records `status`."""

    def __init__(self, message: str, status: ResultStatus = ResultStatus.ERROR) -> None:
        super().__init__(message)
        self.status = status


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `known_names` to `name`, or else lists them all."""
    options = sorted(known_names)
    if matches := get_close_matches(name.lower(), options, n=1):
        return f"Did you mean {matches[0]!r}?"
    return f"Choose from: {', '.join(options)}."
