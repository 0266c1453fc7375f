"""Parse constraints written in English, such as "Use at most 20 words".

A pattern must match the entire text. Otherwise "under 10 words per sentence" would be checked as "under 10
words" and give a wrong score.
"""

import re
from collections.abc import Callable
from functools import partial

from insidellms_probes.graders import layout
from insidellms_probes.graders.constraints import (
    CONSTRAINT_KEYS,
    FORMATS,
    UNIT_COUNTERS,
    Check,
    Constraint,
    MonotonicCheck,
    build_count_check,
    build_keyword_check,
    parse_constraint_mapping,
)
from insidellms_probes.graders.normalization import convert_number_words

Checks = tuple[Check, ...]

_MAX_LENGTH = 500
_FILLER_PREFIX = re.compile(
    r"(?:(?:please|the|your|you|it|entire|whole|response|answer|reply|output|text|must|should|has to|be|is|use"
    r"|using|write|written|respond|keep|make|give|return|provide|format|formatted|have|contain|include|list"
    r"|in|as|with|to|an?|only|just|valid|all|entirely|length|of):? )*",
    re.I,
)
_FILLER_SUFFIX = re.compile(
    r"(?: (?:only|long|format|form|please|in total|total|(?:in )?(?:your |the )?(?:response|answer|reply)))*$",
    re.I,
)
_NEGATED = re.compile(r"(?:(?:do )?not|don't|never|no|avoid|without|exclude) ", re.I)
_UNIT = r"(?P<unit>word|char(?:acter)?|sentence|paragraph|line|(?:list )?item|bullet(?: point)?)s?"
_AT_MOST = (
    r"at most|(?:no|not) (?:more|longer) than|(?:do not|don't|not) (?:exceed|(?:use|write) more than)"
    r"|up to|within|max(?:imum)?\.?(?: of)?"
    r"|limit(?:ed)?(?: it| (?:your |the )?(?:answer|response|reply))?(?: to| of)?|<="
)
_AT_LEAST = r"at least|(?:no|not) (?:fewer|less) than|min(?:imum)?\.?(?: of)?|>="
_BOUNDS: list[tuple[str, Callable[..., tuple[float, float]]]] = [
    (rf"(?:{_AT_MOST}):? ?(\d+) {_UNIT}", lambda n: (0, n)),
    (rf"(\d+)[ -]{_UNIT} (?:or (?:less|fewer)|max(?:imum)?|at most|limit)", lambda n: (0, n)),
    (rf"(\d+) or (?:less|fewer) {_UNIT}", lambda n: (0, n)),
    (rf"(?:max(?:imum)? (?=\w+:? \d)|(?=\w+ limit)){_UNIT}(?: limit)?(?::| of)? (\d+)", lambda n: (0, n)),
    (rf"(?:under|below|(?:less|fewer|shorter) than|<) ?(\d+) {_UNIT}", lambda n: (0, n - 1)),
    (rf"(?:{_AT_LEAST}):? ?(\d+) {_UNIT}", lambda n: (n, float("inf"))),
    (rf"(\d+) {_UNIT} (?:or more|min(?:imum)?|at least)", lambda n: (n, float("inf"))),
    (rf"(\d+)(?:\+| or more) {_UNIT}", lambda n: (n, float("inf"))),
    (rf"(?:over|(?:more|longer) than|>) ?(\d+) {_UNIT}", lambda n: (n + 1, float("inf"))),
    (rf"(?:between |from )?(\d+)(?: and | to | ?[-–] ?)(\d+) {_UNIT}", lambda low, high: (low, high)),
    (rf"(?:exactly )?(\d+)[ -]{_UNIT}(?: exactly)?", lambda n: (n, n)),
]
_FORMAT_PATTERNS = {
    "json": r"json(?: object| array)?",
    "numbered_list": r"numbered(?: list| steps| points| items)?",
    "bullet_list": r"bullet(?:s|ed)?(?:[ -]points?)?(?: list)?",
    "lowercase": r"lower[ -]?case(?: letters)?",
    "uppercase": r"(?:upper[ -]?case|caps|capitals?)(?: letters)?",
}
_SYMBOL_PATTERNS = {
    r"commas?": r"[,，]",
    r"exclamation (?:marks?|points?)": r"[!！]",
    r"question marks?": r"[?？]",
    r"semicolons?": r";",
    r"digits?|numerals?": r"\d",
    r"punctuation(?: marks?)?": r"[.,;:!?\"()…—]",
    r"bullet(?:s|[ -]points?)": r"(?m)^[ \t]*[-*+•] ",
}
_QUOTED = r"""(?:"[^"]+"|'(?:[^']|'(?=\w))++'|`[^`]+`)"""
_TERM_SEPARATOR = r"(?:,? (?:and|or|nor) |, ?)"
_VERB = r"(?P<verb>(?:include|including|contain|use|using|mention|mentioning|say|saying|have) )?(?:any )?"
# After "include", these words name a kind of content rather than a literal keyword.
_CONTENT_CATEGORY = re.compile(
    r"[a-z]+(?<!s)s|[a-z]+(?:tion|ing)|code|humou?r|detail|evidence|context|jargon|slang|markdown|emoji|data|math"
    r"|profanity|dialogue|imagery|rhyme|text|prose|preamble|commentary|anything|it|them|html|json|yourself"
)


def parse_constraint_text(text: str) -> list[Constraint]:
    """Parse an English rule or `key: value`. A rule that matches no pattern has no checks."""
    pair = re.fullmatch(r"(\w+) ?[:=] ?(.+)", text.strip())
    if pair and pair[1] in CONSTRAINT_KEYS and (pair[1] != "format" or pair[2] in FORMATS):
        return parse_constraint_mapping({pair[1]: pair[2]})
    if len(text) > _MAX_LENGTH:
        return [Constraint(text)]
    normalized = " ".join(text.translate(str.maketrans("‘’“”", "''\"\"")).split()).rstrip(".!")
    return [Constraint(text, _parse_clause(normalized) or _parse_clauses(normalized))]


def _parse_clauses(text: str) -> Checks:
    parts = re.split(r",? and |[,;.] ", text)
    negated = [bool(_NEGATED.match(_FILLER_PREFIX.sub("", part, count=1))) for part in parts]
    checks = list(map(_parse_clause, parts))
    # In "no commas and bullet points" the negation may reach the second part.
    return sum(checks, ()) if all(checks) and negated == sorted(negated) else ()


def _parse_clause(text: str) -> Checks:
    text = _FILLER_SUFFIX.sub("", text)
    rule = _FILLER_PREFIX.sub("", text, count=1)
    if checks := _parse_count(rule.lower()):
        return checks
    for name, pattern in _FORMAT_PATTERNS.items():
        if re.fullmatch(pattern, rule.replace("_", " "), re.I):
            return (FORMATS[name][1],)
    affix_match = re.fullmatch(
        rf"(start|begin|end|finish)s? (?:(?:your|the) \w+ )?with (?:the (?:word|phrase) )?({_QUOTED})",
        rule,
        re.I,
    )
    if affix_match:
        anchor = "start" if affix_match[1].lower() in ("start", "begin") else "end"
        check = partial(layout.has_term, term=affix_match[2][1:-1], anchor=anchor)
        return (MonotonicCheck(check) if anchor == "start" else check,)
    if negation := _NEGATED.match(rule):
        return _parse_prohibition(rule[negation.end() :])
    if terms := _parse_terms(
        re.sub(r"(?i)^(?:(?:please|the|your|you|it|response|answer|reply|must|should) )*", "", text)
    ):
        is_disjunction = re.search(r" or ", re.sub(_QUOTED, "", text))
        return (
            (MonotonicCheck(lambda reply: any(layout.has_term(reply, term) for term in terms)),)
            if is_disjunction
            else (build_keyword_check(terms, True),)
        )
    return ()


def _parse_count(text: str) -> Checks:
    text = re.sub(r"\b(?:a )?single[ _]|\bone(?=[ -])", "1 ", text.replace("_", " "))
    text = " ".join(re.sub(r"(?<=\d),(?=\d{3})", "", convert_number_words(text)).replace(" -", " ").split())
    for pattern, bounds in _BOUNDS:
        if match := re.fullmatch(pattern, text):
            unit = next((name for name in UNIT_COUNTERS if name.startswith(match["unit"])), "items")
            check = build_count_check(
                unit, *bounds(*(int(group) for group in match.groups() if group.isdigit()))
            )
            return (check, FORMATS["bullet_list"][1]) if "bullet" in match["unit"] else (check,)
    return ()


def _parse_prohibition(text: str) -> Checks:
    if patterns := [
        pattern
        for name, pattern in _SYMBOL_PATTERNS.items()
        if re.fullmatch(rf"{_VERB}(?:{name})", text, re.I)
    ]:
        return (lambda reply: not re.search(patterns[0], reply),)
    if letter := re.fullmatch(rf"""{_VERB}the letter ["']?(?P<letter>\w)["']?""", text, re.I):
        return (lambda reply: letter["letter"].lower() not in reply.lower(),)
    return (build_keyword_check(terms, False),) if (terms := _parse_terms(text)) else ()


def _parse_terms(text: str) -> list[str]:
    """Return the keywords in `text`: quoted, after "the word", or bare after "include" or "mention"."""
    match = re.fullmatch(
        rf"{_VERB}(?P<named>(?:the )?(?:key ?word|word|term|phrase)s?:? )?(?P<terms>.+)", text, re.I
    )
    if not match:
        return []
    if re.fullmatch(rf"{_QUOTED}(?:{_TERM_SEPARATOR}{_QUOTED})*", match["terms"]):
        return [quoted[1:-1] for quoted in re.findall(_QUOTED, match["terms"])]
    terms, verb = re.split(_TERM_SEPARATOR, match["terms"]), (match["verb"] or "").lower()
    if not all(re.fullmatch(r"[\w+#-]+", term) for term in terms):
        return []
    literal = verb.startswith(("includ", "contain", "mention", "say")) and not any(
        map(_CONTENT_CATEGORY.fullmatch, terms)
    )
    return terms if match["named"] or literal else []
