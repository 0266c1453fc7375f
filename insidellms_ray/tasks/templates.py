"""Compiles the Jinja templates of a benchmark. The text of a row is only ever a value, never a template."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jinja2 import TemplateSyntaxError, Undefined, UndefinedError, nodes

from insidellms_ray.errors import ConfigError, format_suggestion
from insidellms_ray.tasks.sandbox import (
    SANDBOX,
    TIMEOUT_MESSAGE,
    check_limits,
    insert_limit_checks,
    start_budget,
)

type RenderFunction = Callable[[Mapping[str, Any], Mapping[str, Any]], Any]
"""Takes a row and additional variables. Raises a ValueError that names the template."""


def compile_template(source: Any, key: str, file: str) -> RenderFunction:
    """Compile a string, or a list or mapping of strings. `key` and `file` are used in error messages.

    A string that consists of a single `{{ expression }}` renders to the value, not to its text.
    """
    if isinstance(source, dict):
        fields = {name: compile_template(value, f"{key}.{name}", file) for name, value in source.items()}
        return lambda row, extra: {name: render(row, extra) for name, render in fields.items()}
    if isinstance(source, list):
        elements = [compile_template(value, f"{key}[{index}]", file) for index, value in enumerate(source)]
        return lambda row, extra: [render(row, extra) for render in elements]
    if not isinstance(source, str) or "{" not in source:
        return lambda row, extra: source
    start_budget()  # Jinja evaluates constant expressions at compile time.
    try:
        tree = SANDBOX.parse(source)
        names = {node.name for node in tree.find_all(nodes.Name)}
        evaluate = _compile_expression(source, tree) or SANDBOX.from_string(insert_limit_checks(tree)).render
    except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
        raise ConfigError(f"{file}: {key}: not a valid Jinja template: {error}") from None

    def render(row: Mapping[str, Any], extra: Mapping[str, Any]) -> Any:
        variables = {"row": row, **extra, **{name: row[name] for name in names if name in row}}
        start_budget()
        try:
            return evaluate(variables)
        except Exception as error:
            missing = [name for name in names - variables.keys() if repr(name) in str(error)]
            hint = (
                f" {format_suggestion(missing[0], row)}"
                if missing and isinstance(error, UndefinedError)
                else ""
            )
            reason = (
                TIMEOUT_MESSAGE if isinstance(error, TimeoutError) else str(error) or type(error).__name__
            )
            raise ValueError(f"the template `{key}` of {file} failed: {reason}.{hint}") from None

    return render


def _compile_expression(source: str, tree: nodes.Template) -> Callable[[dict[str, Any]], Any] | None:
    """Return None unless `source` consists of a single `{{ expression }}`."""
    match = re.fullmatch(r"\{\{-?(.*?)-?\}\}", source, re.DOTALL)
    if not match or len(tree.body) != 1 or len(list(tree.body[0].iter_child_nodes())) != 1:
        return None
    expression = SANDBOX.compile_expression(match[1], undefined_to_none=False)
    return lambda variables: _materialize_value(expression(variables))


def _materialize_value(value: Any) -> Any:
    """Convert lazy sequences in `value` to lists. Raises UndefinedError for a missing field."""
    if isinstance(value, str):
        check_limits(len(value))
        return value
    if value is None or isinstance(value, int | float | bytes):
        return value
    if isinstance(value, Undefined):
        return str(value)
    if callable(value):
        raise ValueError("the result is a method, not a value. Add () to call it")
    check_limits()
    if isinstance(value, Mapping):
        return {key: _materialize_value(child) for key, child in value.items()}
    return [_materialize_value(child) for child in value] if isinstance(value, Iterable) else value
