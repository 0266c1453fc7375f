"""The first step of grading: select the span of a reply that is its final answer, for any type of answer."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from insidellms_probes.graders.normalization import BOX_END, BOX_START, split_words
from insidellms_probes.graders.parsed_reply import CONCLUSION, Mention, ParsedReply, normalize_answer
from insidellms_probes.graders.truncation import is_leading_answer, is_stated

_RESULT_PREFIX = re.compile(
    r"(?:[=≈:是为は共于有]|\b(?:is|are|was|be|equals?|gets?|gives?|makes?|total of|leaves|leaving)|'s) ?$",
    re.I,
)
_SUBORDINATE_CLAUSE = re.compile(
    r"(?:\([^()]*|\b(?:because|since|after|when|given|which(?! \w+s )|as there|although|while)\b(?:(?! so )[^,;])*)$",
    re.I,
)
_PREPOSITION = re.compile(
    r"\b(?:for|in|from|over|per|every|each|on|at|(?<!total )of)(?: (?:the\w*|all))? $", re.I
)
_SUBSTITUTION = re.compile(r"\b(?:(?<!up )with|using|for|at|substituting|setting) [a-z]\w{0,2} ?=", re.I)
_CLOSING_REMARK = re.compile(
    r"\W{0,4}(?:(?:to |let's |let me |we can |double.)?(?:check|verif|confirm)|note\b|p\.?s\b|confidence|source"
    r"|i hope|let me know|by the way|i(?:'m| am) \d+%)",
    re.I,
)
_EXPLANATION = re.compile(
    r"\W{0,4}(?:(?:th(?:is|at)(?: is|'s) )?because|here(?:'s| is)|explanation|why)", re.I
)
_RECONSIDERATION = re.compile(r"\b(?:wait|hmm|actually|re-?(?:compute|calculate|consider|do|think))\b", re.I)
_CONSEQUENCE_OR_CONTRAST = re.compile(r", (?:so|but|therefore|thus|hence) (?!also\b)|所以|因此")
_CLAUSE_SEPARATOR = re.compile(r"[,;] | and | but ")
_EQUALS = re.compile("[=≈]")
_BOLD = re.compile(r"\*\*([^*\n:]{1,60})\*\*(?!:)")
_HEDGE = r"(?:maybe|perhaps|possibly|(?:it )?(?:could|might|may)(?: also)? be)"
_ALTERNATIVE_SEPARATOR = re.compile(
    rf"(?:[ -][a-z]+\b)?[\s,.;?()\"'{BOX_END}]{{0,4}}(?:or|and/or|oder|ou|или"
    rf"|或者?|还是|か|または|또는|หรือ|(?:but )?{_HEDGE})"
    rf"(?: (?:{_HEDGE}|even|it's|it is|option))*[ ,(\"'{BOX_START}]{{0,3}}",
    re.I,
)
_LIST_SEPARATOR = re.compile(
    rf"[ ){BOX_END}]?(?:[,;/、和]|,? ?(?:and|to)|-|\n[-*]?)?[ ({BOX_START}]{{0,3}}|{_ALTERNATIVE_SEPARATOR.pattern}",
    re.I,
)


@dataclass(frozen=True)
class AnswerType(ABC):
    """A reference, with the rules that recognize answers of its type and compare them with it."""

    expected: Any
    is_numeric = False
    """Whether the reasoning is likely to contain intermediate values of this type."""
    is_categorical = False
    """Whether a reply that asserts several values, and designates none, has given no single answer."""

    @abstractmethod
    def find_candidates(self, parsed: ParsedReply) -> list[Mention]:
        """Return the whole spans of this type that the reply does not negate, in order."""

    def are_compatible(self, first: Any, second: Any) -> bool:
        """Return whether the values of two candidates can express the same answer."""
        return first == second

    def compare(self, actual: Any, parsed: ParsedReply) -> bool | None:
        """Return whether the value `actual` equals the reference, or None if it cannot be parsed."""
        return actual == self.expected


def extract_answer(parsed: ParsedReply, answer_type: AnswerType, truncated: bool = False) -> Mention | None:
    """Return the reply's final answer, or None. If the reply offers several, the mention's value is None."""
    candidates = answer_type.find_candidates(parsed)
    if not candidates or not (asserted := parsed.filter_asserted(candidates)):
        return None
    selected = asserted[0] if len(asserted) == 1 else _select_answer(parsed, asserted, answer_type)
    # A model that starts a question of its own had completed its answer.
    if selected and truncated and not parsed.has_next_question:
        repetitions = [mention for mention in asserted if mention.value == selected.value][:5]
        if not any(
            is_stated(parsed, mention, answer_type.is_numeric) for mention in [selected, *repetitions]
        ):
            return None
    if not selected:
        return None if truncated else Mention(asserted[0].start, asserted[-1].end, None)
    if parsed.text.startswith(BOX_END, selected.end):  # Only another box competes with a box.
        candidates = [mention for mention in candidates if parsed.text.startswith(BOX_END, mention.end)]
    return _find_hedge(parsed, selected, candidates, answer_type) or selected


def _select_answer(parsed: ParsedReply, asserted: list[Mention], answer_type: AnswerType) -> Mention | None:
    """Return the last declared answer, or else the mention of highest rank, or None if nothing designates one."""
    text, is_numeric = parsed.text, answer_type.is_numeric
    starts = [parsed.get_sentence_span(mention.start)[0] for mention in asserted]
    conclusion = max((start for start in starts if CONCLUSION.match(text, start)), default=-1)
    if declared := next(filter(parsed.is_declared, reversed(asserted)), None):
        # In "Answer: 16 eggs are laid each day. So she makes $18", the marker starts the reasoning.
        end = parsed.get_sentence_span(declared.start)[1]
        starts_reasoning = declared.start < 12 and len(split_words(text[declared.end : end])) > 3
        if conclusion < end or not (starts_reasoning or _RECONSIDERATION.search(text, end, conclusion)):
            return declared
    marker_end = parsed.answer_marker_ends[-1] if parsed.answer_marker_ends and not declared else 0
    after_marker = [mention.start for mention in asserted if mention.start >= marker_end > 12][:1]
    last_equation = -1 if _CLOSING_REMARK.match(text, starts[-1]) else text.rfind("=", 0, asserted[-1].end)
    bold_words = [set(split_words(normalize_answer(bold))) for bold in _BOLD.findall(parsed.raw)[-10:]]

    def rank_mention(mention: Mention) -> tuple[float, ...]:
        start, end = parsed.get_sentence_span(mention.start)
        words = set(split_words(text[mention.start : mention.end][-100:].rpartition("=")[2]))
        is_explained = is_numeric and _EXPLANATION.match(text, end) is not None
        is_new_opening = start == starts[0] and not words <= parsed.question_words
        can_restate = end > last_equation and (not is_numeric or start == starts[-1] or is_new_opening)
        return (
            not _CLOSING_REMARK.match(text, start),
            any(start <= offset < end for offset in after_marker),
            start == conclusion and end > last_equation,
            end * any(words <= bold for bold in bold_words),
            start == starts[0] and (is_explained or is_leading_answer(text, mention)),
            parsed.get_question_coverage(text[start:end]) if can_restate else 0,
            start,
            *_rank_in_sentence(parsed, mention, is_numeric),
        )

    ranks = {mention: rank_mention(mention) for mention in asserted}
    selected = max(asserted, key=ranks.__getitem__)
    if not answer_type.is_categorical or any(ranks[selected][1:3]) or len({m.value for m in asserted}) == 1:
        return selected
    line_count = sum(not split_words(parsed.get_text_before(mention.start)) for mention in asserted)
    return asserted[0] if line_count < 2 and not split_words(text[: asserted[0].start]) else None


def _rank_in_sentence(parsed: ParsedReply, mention: Mention, is_numeric: bool) -> tuple[float, ...]:
    """Return a sort key that is highest for the mention that its sentence presents as a result."""
    before, span = parsed.get_text_before(mention.start), parsed.text[mention.start : mention.end][-100:]
    after = parsed.text[mention.end : parsed.get_sentence_span(mention.start)[1]][:120]
    is_consequence = _CONSEQUENCE_OR_CONTRAST.search(before) is not None
    clause_end = _CLAUSE_SEPARATOR.split(after)[0]
    coverage = parsed.get_question_coverage(f"{_CLAUSE_SEPARATOR.split(before)[-1]} {clause_end}")
    if not is_numeric:
        return is_consequence, coverage, -mention.start
    is_computed = _EQUALS.search(before[-2:] + span) is not None
    is_result = is_computed or _RESULT_PREFIX.search(before[-12:]) is not None
    is_subordinate = _SUBORDINATE_CLAUSE.search(before + span.rpartition("=")[0]) or (
        _SUBSTITUTION.search(before[-14:] + span[:5]) if is_computed else _PREPOSITION.search(before[-30:])
    )
    return (
        not (span in parsed.question and re.search(r"\w [A-Z][a-z]+ $", before[-30:])),  # "World War 2"
        not is_subordinate or re.fullmatch(r"1\d{3}|20\d\d", span) is not None,  # "in 1945"
        not (_EQUALS.search(clause_end) or (is_computed and after.startswith(" is "))),  # An operand.
        is_consequence,
        is_computed or not parsed.question_words.issuperset(split_words(span.replace(",", ""))[:1]),
        is_computed
        or coverage + parsed.get_question_coverage(after[1:].partition(" ")[0]),  # "8 eyes, 6 legs"
        is_result,
        mention.start if is_result else -mention.start,
    )


def _find_hedge(
    parsed: ParsedReply, selected: Mention, mentions: list[Mention], answer_type: AnswerType
) -> Mention | None:
    """Return the span that offers `selected` alongside other values, as "3 or 4" and "A, B, C" do, or None."""

    def is_joined_to_next(index: int) -> bool:
        first, second = mentions[index : index + 2]
        is_calculation = any(
            re.search(r"\d[^=]*=", parsed.text[start:end][:50]) for start, end, _ in (first, second)
        )
        return not is_calculation and separator.fullmatch(parsed.text, first.end, second.start) is not None

    for separator in (_ALTERNATIVE_SEPARATOR, _LIST_SEPARATOR):
        first = last = mentions.index(selected)
        while first > 0 and is_joined_to_next(first - 1):
            first -= 1
        while last + 1 < len(mentions) and is_joined_to_next(last):
            last += 1
        others = [mention.value for mention in mentions[first : last + 1] if mention is not selected]
        if all(answer_type.are_compatible(selected.value, other) for other in others):
            continue
        hedge = Mention(mentions[first].start, mentions[last].end, None)
        gap = parsed.text[mentions[first].end : mentions[first + 1].start].strip(f" (){BOX_START}{BOX_END}")
        if (
            separator is _ALTERNATIVE_SEPARATOR
            or last - first > 1
            or gap in ("-", "to", "and", "/", "和", "、")
        ):
            return hedge
        # Two mentions separated by a comma or newline are often unrelated: "In 2020, 4 people came".
        ends_sentence = not split_words(parsed.text[hedge.end : parsed.get_sentence_span(hedge.end - 1)[1]])
        if ends_sentence and (gap or not split_words(parsed.get_text_before(hedge.start))):
            return hedge
    return None
