"""Validates data against a pydantic model, with errors that name each key and never show a value."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from insidellms_ray.errors import ConfigError, format_suggestion

type _Location = Sequence[str | int]

_MAX_REPORTED_ERRORS = 10
_UNION_TAGS = ("str", "int", "float", "bool")


def validate_model[M: BaseModel](model_class: type[M], data: Any, source: str) -> M:
    """Return `data` as a `model_class`. Raises ConfigError, prefixed with `source`, if it is invalid."""
    try:
        return model_class.model_validate(data)
    except ValidationError as error:
        # Unknown keys are reported first, because a misspelled key also explains a missing one.
        errors = sorted(error.errors(include_url=False), key=lambda entry: entry["type"] != "extra_forbidden")
    # Raised outside the handler, because the ValidationError contains input values, which may be secrets.
    messages = dict.fromkeys(
        _format_error(model_class, data, entry) for entry in errors[:_MAX_REPORTED_ERRORS]
    )
    raise ConfigError((" " if len(messages) == 1 else "\n  ").join([f"{source}:", *messages]))


def format_unknown_key(key: str, known_keys: Iterable[str]) -> str:
    return f"unknown key {redact_key(key)!r}. {format_suggestion(redact_key(key), known_keys)}"


def redact_key(key: str) -> str:
    """Remove the text after `:` or `=`. Without its space, `{api_key:abc}` is one key that holds a secret."""
    return re.sub(r"(?s)([:=]).+", r"\1...", key)


def _format_error(model_class: type[BaseModel], data: Any, error: Mapping[str, Any]) -> str:
    location = error["loc"]
    match error["type"]:
        case "extra_forbidden":
            *location, key = location
            message = format_unknown_key(str(key), _get_known_keys(model_class, location))
        case "missing":
            *location, key = location
            message = f"the key {key!r} is missing."
        case "model_type" | "dict_type":
            message = "expected a mapping of `key: value` lines."
        case _:
            message = error["msg"].removeprefix("Value error, ").replace("Input should", "should").rstrip()
            message += "" if message.endswith((".", "?")) else "."
    if error["input"] is None and error["type"] != "extra_forbidden":
        message = f"{message.removesuffix('.')}, but it is empty."
    key_path = _format_key_path(data, location)
    return f"{key_path}: {message}" if key_path else message


def _format_key_path(data: Any, location: _Location) -> str:
    """Format `location` as in `models[0].args`, without the tags that pydantic adds for union members."""
    path = ""
    for part in location:
        if isinstance(part, int) and isinstance(data, list) and part < len(data):
            path, data = f"{path}[{part}]", data[part]
        elif isinstance(data, Mapping) and part in data:
            path, data = f"{path}.{redact_key(str(part))}", data[part]
        elif isinstance(part, str) and part.isidentifier() and part.islower() and part not in _UNION_TAGS:
            path += f".{part}"
    return path.removeprefix(".")


def _get_known_keys(model_class: type[BaseModel], location: _Location) -> set[str]:
    models = [model_class]
    for part in location:
        if fields := [model.model_fields[str(part)] for model in models if part in model.model_fields]:
            models = [model for field in fields for model in _find_model_classes(field.annotation)]
    return {field.alias or name for model in models for name, field in model.model_fields.items()}


def _find_model_classes(annotation: Any) -> Iterator[type[BaseModel]]:
    for argument in get_args(annotation):
        yield from _find_model_classes(argument)
    if not get_args(annotation) and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
