"""Reads YAML files within size limits, without YAML's implicit conversions of unquoted strings."""

import re
from enum import Enum, auto
from pathlib import Path
from typing import Any

import yaml

from insidellms_ray.config.limits import MAX_DEPTH, MAX_YAML_BYTES, MAX_YAML_NODES
from insidellms_ray.config.text_file import open_text_file
from insidellms_ray.config.validation import redact_key
from insidellms_ray.errors import ConfigError

_UNTAGGED = "plain"
_CORE_TAG_PREFIX = "tag:yaml.org,2002:"
_LITERALS = {"": None, "~": None, "null": None, "true": True, "True": True, "false": False, "False": False}
_SETTING_LITERALS = {"TRUE": True, "FALSE": False, "Null": None, "NULL": None, ".inf": float("inf")}
_AMBIGUOUS_BOOLEANS = ("yes", "no", "on", "off")
_INTEGER = re.compile(r"[-+]?(0|[1-9]\d{0,99}(_\d{3})*)", re.ASCII)
_DECIMAL = re.compile(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)", re.ASCII)
# No schema defines the types of the values under these keys, so `0.70` must become a number here.
_SETTINGS_KEYS = ("args", "generation", "dataset")
_STRING_SETTING = re.compile(r"columns|stop|subset|split|dataset_hash|(\w+_)?(name|revision|path|response)")
_NO_BREAK_SPACE_AFTER_KEY = re.compile(r"\w+:\xa0")
_NO_BREAK_SPACE_HINT = "Replace the no-break space (U+00A0) after the colon with a normal space."
_NESTING_ERROR = f"nesting is over the limit of {MAX_DEPTH} levels."


class _Scope(Enum):
    """The part of a document that contains a node. It determines how unquoted scalars are converted."""

    SCHEMA = auto()
    SETTINGS = auto()
    DATA = auto()


def read_yaml(path: Path) -> Any:
    """Return the content of a YAML file. Raises ConfigError, with the line, if it is invalid or too large.

    An unquoted value becomes a number only if the number prints as it was written, so `007`, `1.10`, `no`
    and `2024-01-02` remain strings. A schema converts them where it requires another type.
    """
    with open_text_file(path) as file:
        text = file.read(MAX_YAML_BYTES + 1)
    if len(text) > MAX_YAML_BYTES:
        raise ConfigError(
            f"{path} is over the limit of {MAX_YAML_BYTES >> 20} MiB. Move its items to a JSONL file."
        )
    try:
        _check_expanded_size(text)
        root = yaml.compose(text, _Loader)
        return None if root is None else _construct_value(root, _Scope.SCHEMA, 0)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"{path}, {_format_yaml_error(error, text)}") from None
    except yaml.reader.ReaderError as error:
        line_number = text.encode().count(b"\n", 0, error.position) + 1
        raise ConfigError(
            f"{path}, line {line_number}: {error.reason}. Save the file as UTF-8 text."
        ) from None


class _Loader(yaml.CBaseLoader):
    """Tags quoted scalars as strings, and all other nodes without an explicit tag as `_UNTAGGED`."""

    def resolve(self, kind: type, value: Any, implicit: Any) -> str:
        return _UNTAGGED if kind is not yaml.ScalarNode or implicit[0] else f"{_CORE_TAG_PREFIX}str"


def _build_error(node: Any, problem: str) -> yaml.MarkedYAMLError:
    """Build an error at the position of `node`, a YAML node or parser event."""
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _format_yaml_error(error: yaml.MarkedYAMLError, text: str) -> str:
    """Return the line number, the problem and a hint. The line itself is omitted: it may hold a secret."""
    line_index = error.problem_mark.line if error.problem_mark else 0
    message = f"line {line_index + 1}: {error.problem}"
    if type(error) is yaml.MarkedYAMLError or "nesting" in message:
        return message
    if error.context_mark and error.context_mark.line != line_index:
        message += f" ({error.context}, from line {error.context_mark.line + 1})"
    lines = text.split("\n", line_index + 1)[: line_index + 1]
    if re.match(r"[ -]*\t", lines[-1]):
        return f"{message}. The line is indented with a tab: use spaces."
    if lines[-1].startswith("```"):
        return f"{message}. Remove the Markdown fence (```) around the file."
    for line_number, line in enumerate(lines, 1):
        if _NO_BREAK_SPACE_AFTER_KEY.match(line.lstrip(" -")):
            return f"line {line_number}: {error.problem}. {_NO_BREAK_SPACE_HINT}"
    return f"{message}. Check the indentation, and quote strings that contain `: ` or start with a symbol."


def _check_expanded_size(text: str) -> None:
    """Enforce the limits on the document with its aliases expanded, without constructing it."""
    node_count = char_count = 0
    anchor_sizes: dict[str | None, tuple[int, int]] = {}
    open_collections: list[tuple[str | None, int, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.ScalarEvent):
            node_count, char_count = node_count + 1, char_count + len(event.value)
            anchor_sizes[event.anchor] = 1, len(event.value)
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, node_count, char_count))
            node_count += 1
            if len(open_collections) > MAX_DEPTH:
                raise _build_error(event, _NESTING_ERROR)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_node_count, start_char_count = open_collections.pop()
            anchor_sizes[anchor] = node_count - start_node_count, char_count - start_char_count
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchor_sizes:
                raise _build_error(
                    event, "undefined or recursive alias. Quote a string that starts with `*`."
                )
            anchor_node_count, anchor_char_count = anchor_sizes[event.anchor]
            node_count, char_count = node_count + anchor_node_count, char_count + anchor_char_count
        if node_count > MAX_YAML_NODES or char_count > 4 * MAX_YAML_BYTES:
            raise _build_error(
                event,
                f"with its aliases expanded, the file is over the limit of {MAX_YAML_NODES:,} values "
                f"or {4 * MAX_YAML_BYTES >> 20} MiB. Move its items to a JSONL file.",
            )


def _construct_value(node: yaml.Node, scope: _Scope, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise _build_error(node, _NESTING_ERROR)
    if node.tag != _UNTAGGED:
        tag = node.tag.removeprefix(_CORE_TAG_PREFIX)
        if tag not in ("str", "int", "float", "bool", "null", "seq", "map"):
            raise _build_error(
                node, "custom YAML tags are not supported. Quote a string that starts with `!`."
            )
        if isinstance(node, yaml.ScalarNode):
            return node.value if tag == "str" else _parse_scalar(node.value, is_setting=True)
    if isinstance(node, yaml.ScalarNode):
        if "\xa0" in node.value and _NO_BREAK_SPACE_AFTER_KEY.match(node.value):
            raise _build_error(node, f"`key: value` is read as one string. {_NO_BREAK_SPACE_HINT}")
        return _parse_scalar(node.value, scope is _Scope.SETTINGS)
    if isinstance(node, yaml.SequenceNode):
        return [_construct_value(child, scope, depth + 1) for child in node.value]
    return _construct_mapping(node, scope, depth)


def _construct_mapping(node: yaml.Node, scope: _Scope, depth: int) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    merged_entries: dict[str, Any] = {}
    for key_node, value_node in node.value:
        if not isinstance(key := key_node.value, str):
            raise _build_error(key_node, "a key must be a string. Quote a value that starts with `{{`.")
        if key in entries:
            raise _build_error(key_node, f"duplicate key {redact_key(key)!r}. Remove one.")
        if "\xa0" in key and _NO_BREAK_SPACE_AFTER_KEY.match(key):
            raise _build_error(key_node, f"`key: value` is read as one key. {_NO_BREAK_SPACE_HINT}")
        value_scope = scope
        if key == "items" or (scope is _Scope.SETTINGS and _STRING_SETTING.fullmatch(key)):
            value_scope = _Scope.DATA
        elif scope is _Scope.SCHEMA and key in _SETTINGS_KEYS:
            value_scope = _Scope.SETTINGS
        value = _construct_value(value_node, value_scope, depth + 1)
        if key == "<<" and key_node.tag == _UNTAGGED:
            for mapping in value if isinstance(value, list) else [value]:
                if not isinstance(mapping, dict):
                    raise _build_error(key_node, "`<<` merges only mappings.")
                merged_entries = mapping | merged_entries
            continue
        # As a string, `trust_remote_code: no` would be true.
        is_unquoted_setting = value_scope is _Scope.SETTINGS and value_node.tag == _UNTAGGED
        if is_unquoted_setting and isinstance(value, str) and value.lower() in _AMBIGUOUS_BOOLEANS:
            problem = f'`{key}: {value}` is ambiguous. Write true, false, or "{value}" in quotes.'
            raise _build_error(key_node, problem)
        entries[key] = value
    return merged_entries | entries


def _parse_scalar(text: str, is_setting: bool) -> Any:
    if text in _LITERALS:
        return _LITERALS[text]
    if is_setting and text in _SETTING_LITERALS:
        return _SETTING_LITERALS[text]
    number = int(text) if _INTEGER.fullmatch(text) else float(text) if _DECIMAL.fullmatch(text) else None
    return number if number is not None and (is_setting or repr(number) == text) else text
