"""Parse the fields of an item, which may be text cells of a CSV file."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from insidellms_ray.api.probe import is_blank


def get_field(data: Any, *names: str) -> Any:
    """Return the first non-blank value among the fields `names` of `data`, or None."""
    values = map(data.get, names) if isinstance(data, Mapping) else ()
    return next((value for value in values if not is_blank(value)), None)


def get_document_text(data: Any) -> str:
    """Return the item if it is a string, or else its `text` field. Raise ValueError if that is blank."""
    text = data.get("text") if isinstance(data, Mapping) else data
    if not isinstance(text, str) or not text.strip():
        raise ValueError("no text: an item must be a string, or a mapping with `text`")
    return text


def parse_structured_cell(value: Any) -> Any:
    """Return the list or dict that `value` encodes as JSON or as a Python literal, or else `value` itself."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(parsed := parse(value.strip()), list | dict):
                    return parsed
    return value


def parse_list(value: Any, separators: str = r"[;\n]") -> list[Any]:
    """Return the non-blank entries of a list, a JSON array, or a string split by the regex `separators`."""
    value = parse_structured_cell(value)
    if isinstance(value, str):
        if re.match(r"""\s*(?:\{|\[\s*["'{])""", value):
            raise ValueError(f"{value[:60]!r} starts like JSON but is not valid JSON")
        value = [part.strip() for part in re.split(separators, value)]
    return [entry for entry in (value if isinstance(value, list | tuple) else [value]) if not is_blank(entry)]


def parse_integer(name: str, value: Any, minimum: int = 0) -> int:
    """Return `value` as an int. Raise a ValueError that names `name` unless it is an integer >= `minimum`."""
    if not re.fullmatch(r"\d{1,12}(\.0+)?", str(value).strip()) or float(value) < minimum:
        raise ValueError(f"`{name}` must be an integer of at least {minimum}, not {value!r}")
    return int(float(value))
