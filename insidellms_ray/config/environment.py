"""Expansion of `${NAME}` references in a config."""

import os
import re
from typing import Any

from insidellms_ray.diagnostics.redaction import VARIABLE_REFERENCE
from insidellms_ray.errors import ConfigError


def expand_variables(value: Any, key_path: str, whole_only: bool = False) -> Any:
    """Replace each `${NAME}` in `value` with that environment variable.

    With `whole_only`, only strings that consist of one reference are replaced. Raises ConfigError, which
    names `key_path`, if a variable is not set.
    """

    def read_variable(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise ConfigError(f"{key_path} uses {match[0]}, which is not set. Export {match[1]} first.")
        return os.environ[match[1]]

    if isinstance(value, dict):
        return {key: expand_variables(child, f"{key_path}.{key}", whole_only) for key, child in value.items()}
    if isinstance(value, list):
        return [expand_variables(child, key_path, whole_only) for child in value]
    if isinstance(value, str) and (not whole_only or VARIABLE_REFERENCE.fullmatch(value)):
        return VARIABLE_REFERENCE.sub(read_variable, value)
    return value
