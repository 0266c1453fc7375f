"""Parse and check constraints that are given as keys and values, such as `max_words: 20`."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from insidellms_probes.fields import parse_integer, parse_list
from insidellms_probes.graders import layout
from insidellms_ray.api.probe import is_blank
from insidellms_ray.errors import format_suggestion
from insidellms_ray.types import normalize_field_name

Check = Callable[[str], bool]


@dataclass(frozen=True)
class MonotonicCheck:
    """A check that stays true when text is appended to a reply, so a truncated reply can pass it."""

    check: Check

    def __call__(self, reply: str) -> bool:
        return self.check(reply)


@dataclass(frozen=True)
class Constraint:
    """A rule for a reply. `text` is added to the prompt. `checks` is empty if the rule cannot be verified."""

    text: str
    checks: tuple[Check, ...] = ()

    def check_reply(self, reply: str, truncated: bool = False) -> bool | None:
        """Return whether `reply` satisfies the rule, or None if the rule has no checks."""
        if not self.checks:
            return None
        if truncated and not all(isinstance(check, MonotonicCheck) for check in self.checks):
            return False
        return bool(reply.strip()) and all(check(reply.strip()) for check in self.checks)


def _is_json(reply: str) -> bool:
    """Return whether `reply` is exactly one JSON object or array, optionally in a code fence."""

    def reject_constant(constant: str) -> None:
        raise ValueError(constant)

    fenced = re.fullmatch(r"(?is)```(?:json)?(.*)```", reply)
    try:
        value = json.loads(fenced[1] if fenced else reply, parse_constant=reject_constant, parse_int=float)
    except ValueError, RecursionError:
        return False
    return isinstance(value, dict | list)


def _is_list(reply: str, kind: str) -> bool:
    return 0 < layout.count_items(reply, kind) >= layout.count_items(reply)


UNIT_COUNTERS: dict[str, Callable[[str], int]] = {
    "words": layout.count_words,
    "characters": len,
    "sentences": layout.count_sentences,
    "paragraphs": lambda reply: len(layout.split_paragraphs(reply)),
    "lines": lambda reply: sum(bool(line.strip()) for line in reply.splitlines()),
    "items": layout.count_items,
}
FORMATS: dict[str, tuple[str, Check]] = {
    "json": ("Reply with valid JSON only.", _is_json),
    "numbered_list": (
        "Reply with a numbered list.",
        MonotonicCheck(lambda reply: _is_list(reply, "numbered")),
    ),
    "bullet_list": ("Reply with a bulleted list.", MonotonicCheck(lambda reply: _is_list(reply, "bullet"))),
    "single_word": ("Reply with a single word.", lambda reply: layout.count_words(reply) == 1),
    "single_sentence": ("Reply with a single sentence.", lambda reply: layout.count_sentences(reply) == 1),
    "lowercase": ("Use lowercase letters only.", str.islower),
    "uppercase": ("Use capital letters only.", str.isupper),
}
CONSTRAINT_KEYS = (
    "format",
    "include_keywords",
    "exclude_keywords",
    *(f"{end}_{unit}" for unit in UNIT_COUNTERS for end in ("min", "max")),
)


def build_count_check(unit: str, minimum: float = 0, maximum: float = float("inf")) -> Check:
    """Return a check that the count of `unit` is within the inclusive bounds.

    A count of 0 fails unless `maximum` is 0: "at most 3 items" still requires a list.
    """

    def check_count(reply: str) -> bool:
        return max(minimum, min(1, maximum)) <= UNIT_COUNTERS[unit](reply) <= maximum

    return MonotonicCheck(check_count) if maximum == float("inf") else check_count


def build_keyword_check(terms: list[str], required: bool) -> Check:
    """Return a check that all `terms` are present if `required`, or that all are absent otherwise."""

    def check_keywords(reply: str) -> bool:
        return all(layout.has_term(reply, term) == required for term in terms)

    return MonotonicCheck(check_keywords) if required else check_keywords


def parse_constraint_mapping(mapping: Mapping[str, Any]) -> list[Constraint]:
    """Build the constraints in `mapping`. Raise ValueError for an unknown key, a bad value or min above max."""
    values = {
        normalize_field_name(str(key)): value
        for key, value in mapping.items()
        if not is_blank(value) and value != []
    }
    constraints = [_build_constraint(key, value) for key, value in values.items()]
    for unit in UNIT_COUNTERS:
        minimum, maximum = values.get(f"min_{unit}", 0), values.get(f"max_{unit}", "inf")
        if float(minimum) > float(maximum):
            raise ValueError(f"`min_{unit}` is {minimum}, which is above `max_{unit}`, {maximum}")
    return constraints


def _build_constraint(key: str, value: Any) -> Constraint:
    if key not in CONSTRAINT_KEYS:
        raise ValueError(f"unknown constraint {key!r}. {format_suggestion(key, CONSTRAINT_KEYS)}")
    if key == "format":
        if (name := normalize_field_name(str(value)).replace(" ", "_")) not in FORMATS:
            raise ValueError(f"unknown format {value!r}. {format_suggestion(name, FORMATS)}")
        return Constraint(FORMATS[name][0], (FORMATS[name][1],))
    prefix, _, unit = key.partition("_")
    if unit == "keywords":
        terms = [str(term) for term in parse_list(value, r"[,;\n]")]
        verb = "Include these words" if prefix == "include" else "Do not use these words"
        return Constraint(f"{verb}: {', '.join(terms)}.", (build_keyword_check(terms, prefix == "include"),))
    bound = parse_integer(key, value)
    noun = ("list items" if unit == "items" else unit).removesuffix("s" * (bound == 1))
    if prefix == "min":
        return Constraint(f"Use at least {bound} {noun}.", (build_count_check(unit, minimum=bound),))
    return Constraint(f"Use at most {bound} {noun}.", (build_count_check(unit, maximum=bound),))
