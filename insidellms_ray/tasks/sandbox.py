"""A Jinja sandbox that also limits time and memory.

The limits are checked at every loop iteration, call and filter. Unlike a signal handler, this works on any
thread, and adds no cost to reading a field.
"""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, partial, wraps
from random import Random
from typing import Any

from jinja2 import StrictUndefined, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.visitor import NodeTransformer

from insidellms_ray.config.limits import MAX_ROW_BYTES, MAX_TEMPLATE_SECONDS

TIMEOUT_MESSAGE = f"its run time is over the limit of {MAX_TEMPLATE_SECONDS} seconds"
_MAX_TOTAL_BYTES = 32 * MAX_ROW_BYTES
_MAX_INTEGER_BITS = 10_000
_MAX_WIDTH = 10_000
_SIZED_TYPES = (str, bytes, list)
_WIDTH_OPERATIONS = frozenset(
    {
        "center",
        "ljust",
        "rjust",
        "zfill",
        "expandtabs",
        "indent",
        "tojson",
        "batch",
        "slice",
        "round",
        "to_bytes",
    }
)
_FORMAT_OPERATIONS = frozenset({"%", "format", "format_map"})
_LARGE_FORMAT_WIDTH = re.compile(r"%(\(\w*\))?[-+ #\d.]{0,9}(\*|[1-9]\d{4})|\{[^{}:]*:[^{}]*[1-9]\d{4}")
_GROWING_OPERATIONS = _WIDTH_OPERATIONS | _FORMAT_OPERATIONS | {"replace", "join"}


@dataclass(slots=True)
class _Budget:
    deadline: float
    remaining_bytes: int


_current_budget: ContextVar[_Budget] = ContextVar("template_budget")


def start_budget() -> None:
    """Reset the time and memory limits of the current thread. Call it before each render."""
    _current_budget.set(_Budget(time.monotonic() + MAX_TEMPLATE_SECONDS, _MAX_TOTAL_BYTES))


def check_limits(size: int = 0) -> None:
    """Charge a value of `size` to the current budget. Raises SecurityError or TimeoutError at a limit."""
    budget = _current_budget.get()
    budget.remaining_bytes -= size
    if size > MAX_ROW_BYTES:
        raise SecurityError(f"a value is over the limit of {MAX_ROW_BYTES >> 20} MiB")
    if budget.remaining_bytes < 0:
        raise SecurityError(f"its intermediate values are over the limit of {_MAX_TOTAL_BYTES >> 20} MiB")
    if time.monotonic() > budget.deadline:
        raise TimeoutError


def _check_result[T](value: T) -> T:
    check_limits(len(value) if isinstance(value, _SIZED_TYPES) else 0)
    return value


def _check_nested_size[T](value: T) -> T:
    """Check the printed size of `value`, which grows exponentially under repeated `a = [a, a]`."""
    check_limits(len(value if isinstance(value, str) else repr(value)))
    return value


def _check_each_iteration[T](values: Iterable[T]) -> Iterator[T]:
    for value in values:
        check_limits()
        yield value


def _check_arguments(operation: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Reject a single filter or method call whose result would be too large to check afterwards."""
    if operation in _WIDTH_OPERATIONS and any(
        type(value) is int and abs(value) > _MAX_WIDTH for value in arguments
    ):
        raise SecurityError(f"an argument of `{operation}` is over the limit of {_MAX_WIDTH:,}")
    if not isinstance(subject, str):
        return
    if operation in _FORMAT_OPERATIONS and _LARGE_FORMAT_WIDTH.search(subject):
        raise SecurityError(f"a format width is over the limit of {_MAX_WIDTH:,}")
    if operation == "replace" and len(arguments) > 1:
        old, new = str(arguments[0]), str(arguments[1])
        if len(subject) * len(new) > MAX_ROW_BYTES:
            check_limits(subject.count(old) * len(new))
    elif operation == "join" and arguments and isinstance(arguments[0], Sequence):
        check_limits(len(subject) * len(arguments[0]))


def _limit_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    subject_index = int(hasattr(function, "jinja_pass_arg"))  # Some filters take a context first.
    is_growing = name in _GROWING_OPERATIONS
    if name in (
        "trim",
        "default",
        "length",
        "first",
        "last",
        "map",
    ):  # `map` applies a limited filter lazily.
        return function

    @wraps(function)
    def call_filter(*args: Any, **kwargs: Any) -> Any:
        if is_growing:
            subject, *arguments = *args[subject_index:], *kwargs.values()
            if name == "join" and arguments:  # The filter's operands are those of `str.join`, swapped.
                subject, arguments = arguments[0], [subject]
            _check_arguments(name, subject, arguments)
        return _check_result(function(*args, **kwargs))

    return call_filter


@lru_cache(maxsize=256)
def _bind_pattern_method(pattern: str, method: str) -> Callable[..., Any]:
    """Return a method of the compiled `pattern`, with a timeout if it could backtrack catastrophically."""
    if len(re.findall(r"[*+?}]\??", pattern)) <= 1 and not re.search(r"\)[*+{]", pattern):
        return getattr(re.compile(pattern), method)
    import regex  # It takes twice as long as `re`, but has a timeout.

    return partial(getattr(regex.compile(pattern), method), timeout=MAX_TEMPLATE_SECONDS, concurrent=False)


def _replace_matches(text: str, pattern: str, replacement: str) -> str:
    if len(text) * len(replacement) > MAX_ROW_BYTES:
        check_limits(len(_find_matches(text, pattern)) * len(replacement))
    return _bind_pattern_method(pattern, "sub")(replacement, text)


def _find_matches(text: str, pattern: str) -> list[Any]:
    return _bind_pattern_method(pattern, "findall")(text)


@pass_context
def _choose_random(context: Context, values: Sequence[Any]) -> Any:
    """Replace Jinja's `random`, which uses the global generator and so differs between reads of a row."""
    return Random(repr((context["row"], values))).choice(values)


def _reject_null(value: Any) -> Any:
    if value is None:
        raise ValueError("a value is null, and would be written as None. Add a default: {{ field or '' }}")
    return value


class _LimitedSandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self) -> None:
        super().__init__(undefined=StrictUndefined, keep_trailing_newline=True, finalize=_reject_null)
        self.globals = {"range": self.globals["range"], "zip": zip}
        self.filters |= {"regex_replace": _replace_matches, "regex_findall": _find_matches}
        self.filters["random"] = _choose_random
        self.filters = {name: _limit_filter(name, function) for name, function in self.filters.items()}
        self.filters |= {
            "check_nested_size": _check_nested_size,
            "check_each_iteration": _check_each_iteration,
        }

    def make_globals(self, template_globals: Any) -> dict[str, Any]:
        # Jinja copies the globals on every render, and its default ChainMap is slow to copy.
        return self.globals

    def concat(self, pieces: Iterable[str]) -> str:
        """Join the output of a template, a macro or a block."""
        output, size = [], 0
        for piece in pieces:
            output.append(piece)
            if (size := size + len(piece)) > MAX_ROW_BYTES:
                break
        check_limits(size)
        return "".join(output)

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Otherwise a field named `items` or `values` would resolve to the dict method.
        if isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (name := getattr(function, "__name__", None)) in _GROWING_OPERATIONS:
            method = getattr(function, "__wrapped__", function)  # The sandbox wraps `str.format`.
            _check_arguments(name, getattr(method, "__self__", None), (*args, *kwargs.values()))
        return _check_result(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _check_arguments(operator, left, ())
        elif isinstance(left, int) and isinstance(right, int):
            bit_count = (
                left.bit_length() * right if operator == "**" else (abs(left) | abs(right)).bit_length()
            )
            if bit_count > _MAX_INTEGER_BITS:
                raise SecurityError(f"an integer is over the limit of {_MAX_INTEGER_BITS:,} bits")
        else:
            for value, count in ((left, right), (right, left)):
                if isinstance(value, str | bytes | list | tuple) and isinstance(count, int):
                    check_limits(len(value if isinstance(value, str) else repr(value)) * max(count, 0))
        return super().call_binop(context, operator, left, right)


SANDBOX = _LimitedSandbox()


class _CheckInserter(NodeTransformer):
    """Adds the checks for which the sandbox has no hook: loops, concatenation and container literals."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _apply_filter("check_each_iteration", node.iter)
        elif isinstance(node, nodes.Concat | nodes.Add | nodes.Mod | nodes.List | nodes.Dict) or (
            isinstance(node, nodes.Tuple) and node.ctx == "load"
        ):
            return _apply_filter("check_nested_size", node)
        return node


def _apply_filter(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno, environment=SANDBOX)


def insert_limit_checks(tree: nodes.Template) -> nodes.Template:
    """Instrument a template that has statements. Without loops or variables, values grow only linearly."""
    if any(not isinstance(node, nodes.Output | nodes.If) for node in tree.find_all(nodes.Stmt)):
        _CheckInserter().visit(tree)
    return tree
