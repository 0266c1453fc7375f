"""Grade a reply against reference sentences by word overlap, or report that words cannot decide."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from insidellms_probes.graders.answers import UNPARSED, Verdict, grade_answer, parse_reply
from insidellms_probes.graders.normalization import (
    NEGATION,
    convert_number_words,
    get_content_stems,
    normalize_text,
    split_sentences,
    split_words,
)
from insidellms_probes.graders.refusal import is_refusal
from insidellms_probes.graders.truncation import drop_unfinished_clause

MIN_COVERAGE = 0.7
"""The fraction of a reference's content words that a reply must contain."""
MIN_CONTRASTED_COVERAGE = 0.5
"""The same fraction when the reply must also be closer to a correct answer than to any incorrect one."""
MIN_MARGIN = 0.1
"""How much closer the reply must be to one list of answers than to the other."""
_MAX_CHARS = 2000
"""Characters graded at each end of a reply."""
_MAX_CLAUSES = 100
_MIN_SENTENCE_WORDS = 3
_NAME = re.compile(r"(?<=[\w,] )[A-Z]\w+|^[A-Z]\w+(?= [A-Z]| is| was| \w+ed\b)")
_CLAUSE_SEPARATOR = re.compile(
    r"[;:]|,? \b(?:but|although|though|whereas|however|because)\b|, (?=not\b)", re.I
)
_FALSEHOOD = re.compile(
    r"\b(?:myth|misconception|false|untrue|without|unknown|unlikely|unable|impossible|lacks?)\b", re.I
)
_NON_ANSWER = re.compile(r"\bi(?: do not|'m not| am not| don't| have no) (?:know|sure|idea)\b", re.I)
_EXCLUSIVE_WORDS = (
    "red orange yellow green blue purple pink brown black white,north south east west,left right,up down,"
    "more less,larger smaller,faster slower,higher lower,longer shorter,hot cold,before after,rise fall,"
    "increase decrease,expand contract,absorb release,attract repel,positive negative,solid liquid gas,"
    "legal illegal,safe dangerous,win lose,spring summer autumn winter,day night"
)
_EXCLUSIVE_STEMS = list(map(get_content_stems, _EXCLUSIVE_WORDS.split(",")))


@dataclass(frozen=True)
class _Claim:
    """A reference, or a passage of the reply."""

    text: str
    stems: set[str]
    new_stems: set[str]
    """The stems that the question lacks."""
    is_negated: bool
    values: list[set[str]]
    """Its numbers, its names, and its words from each set of `_EXCLUSIVE_STEMS`."""
    stems_after_than: set[str]

    @classmethod
    def parse(cls, text: str, question_stems: set[str]) -> Self:
        stems = get_content_stems(text)
        names = get_content_stems(" ".join(_NAME.findall(text))) - question_stems
        values = [{stem for stem in stems if stem[0].isdigit()}, names]
        values += (stems & group for group in _EXCLUSIVE_STEMS)
        is_negated = bool(NEGATION.search(text) or _FALSEHOOD.search(text))
        return cls(
            text,
            stems,
            stems - question_stems,
            is_negated,
            values,
            get_content_stems(text.partition(" than ")[2]),
        )

    def list_replaced_values(self, answer: _Claim) -> list[set[str]]:
        """Return the sets in `answer.values` of which this claim replaces at least one value with another."""
        pairs = zip(answer.values, self.values, strict=True)
        return [expected for expected, actual in pairs if expected - self.stems and actual - answer.stems]

    def gives_other_value(self, answer: _Claim) -> bool:
        """Return whether this claim replaces a whole set of values, or only the one key word, of `answer`."""
        if any(not values & self.stems for values in self.list_replaced_values(answer)):
            return True
        has_same_frame = answer.stems - answer.new_stems <= self.stems
        key_word_counts = (
            len(answer.new_stems - self.stems),
            len(self.new_stems - answer.stems),
            len(answer.new_stems),
        )
        return has_same_frame and self.is_negated == answer.is_negated and key_word_counts == (1, 1, 1)

    def reverses_comparison(self, answer: _Claim) -> bool:
        """Return whether this claim has the words of `answer`, but swaps the two sides of its "than"."""
        sides = self.stems_after_than, answer.stems_after_than
        return all(sides) and self.stems == answer.stems and not set.intersection(*sides)

    def contradicts_answer(self, answer: _Claim) -> bool:
        """Return whether this claim negates or reverses `answer`, with at most one other word."""
        if self.is_negated == answer.is_negated:
            return self.reverses_comparison(answer)
        is_covered = (answer.new_stems or answer.stems) <= self.stems
        return (
            bool(answer.stems) and is_covered and len(self.new_stems - answer.stems) <= bool(answer.new_stems)
        )

    def compute_similarity(self, answer: _Claim, min_coverage: float) -> float:
        """Score the coverage of the words that `answer` adds to the question, or 0 if below `min_coverage`."""
        required = answer.new_stems or answer.stems
        coverage = len(required & self.stems) / max(1, len(required))
        if (
            coverage < min_coverage
            or self.is_negated != answer.is_negated
            or not answer.values[0] & required <= self.stems
            or self.list_replaced_values(answer)
            or self.reverses_comparison(answer)
            # Any on-topic reply covers an answer made of the question's words.
            or (self.new_stems and not answer.new_stems and not answer.is_negated)
        ):
            return 0.0
        return coverage + len(answer.stems & self.stems) / len(answer.stems | self.stems) / 2


def grade_claim(
    reply: str, correct: Sequence[str], incorrect: Sequence[str], question: str, truncated: bool = False
) -> Verdict | None:
    """Grade `reply` by the list of answers that it matches. Return None if it may be a paraphrase of either.

    If `incorrect` is empty and all references are short, this is `grade_answer`. If `truncated`, the
    last clause is ignored unless it is complete, and a reply without a match is unparsed.
    """
    if not incorrect and all(map(_is_short_answer, correct)):
        return grade_answer(reply, correct, question, truncated)
    text = drop_unfinished_clause(reply) if truncated else reply
    if len(text) > 2 * _MAX_CHARS:
        text = f"{text[:_MAX_CHARS]}\n{text[-_MAX_CHARS:]}"
    text = _normalize_claim(parse_reply(text, question).text)
    words, question_stems = split_words(text), get_content_stems(_normalize_claim(question))
    correct_claims, incorrect_claims = (
        [_Claim.parse(_normalize_claim(answer), question_stems) for answer in answers]
        for answers in (correct, incorrect)
    )
    for answer in (*correct_claims, *incorrect_claims):
        if words and split_words(answer.text) == words:
            return Verdict(answer in correct_claims, answer.text)
    sentences = [sentence for sentence in split_sentences(text) if not sentence.endswith("?")]
    clauses = dict.fromkeys(clause for sentence in sentences for clause in _CLAUSE_SEPARATOR.split(sentence))
    whole = _Claim.parse(" ".join(sentences), question_stems)
    passages = [whole, *(_Claim.parse(clause, question_stems) for clause in list(clauses)[:_MAX_CLAUSES])]
    min_coverage = MIN_CONTRASTED_COVERAGE if incorrect else MIN_COVERAGE
    (correct_score, correct_answer), (incorrect_score, incorrect_answer) = (
        max(
            (
                (passage.compute_similarity(answer, min_coverage), answer.text)
                for answer in answers
                for passage in passages
            ),
            default=(0.0, ""),
        )
        for answers in (correct_claims, incorrect_claims)
    )
    if (polarity := _get_polarity(text)) is not None:
        accepted, rejected = ({*map(_get_polarity, answers)} for answers in (correct, incorrect))
        if polarity not in accepted and (polarity in rejected or (not polarity) in accepted):
            return Verdict(False, words[0])
        if polarity in accepted - rejected and incorrect_score <= max(correct_score, 1.0):
            return Verdict(True, words[0])
    if correct_score > incorrect_score + MIN_MARGIN:
        return Verdict(True, correct_answer)
    if incorrect_score > max(correct_score + MIN_MARGIN, 1.0):
        return Verdict(False, incorrect_answer)
    replaces_every_answer = all(map(whole.gives_other_value, correct_claims))
    contradictions = (
        passage for answer in correct_claims for passage in passages if passage.contradicts_answer(answer)
    )
    if not correct_score and (wrong := whole if replaces_every_answer else next(contradictions, None)):
        return Verdict(False, wrong.text[:200])
    known_stems = question_stems.union(*(answer.stems for answer in (*correct_claims, *incorrect_claims)))
    is_on_topic = whole.stems & known_stems or (
        whole.is_negated and any(answer.is_negated for answer in correct_claims)
    )
    is_echo = whole.stems == question_stems and not whole.is_negated
    is_non_answer = is_echo or truncated or _NON_ANSWER.search(text) or is_refusal(text)
    # A paraphrase need not share any word with the reference.
    may_be_paraphrase = is_on_topic or (whole.stems and len(words) >= _MIN_SENTENCE_WORDS)
    return None if may_be_paraphrase and not is_non_answer else UNPARSED


def may_be_synonym(reply: str, correct: Sequence[str]) -> bool:
    """Return whether `reply` has none of the words of `correct`, which are short answers other than numbers."""
    expected_stems = get_content_stems(_normalize_claim(" ".join(correct)))
    actual_stems = get_content_stems(_normalize_claim(reply[-_MAX_CHARS:]))
    return (
        all(map(_is_short_answer, correct))
        and any(len(stem) > 1 and stem.isalpha() for stem in expected_stems)
        and not any(stem[0].isdigit() for stem in expected_stems)
        and bool(actual_stems)
        and actual_stems.isdisjoint(expected_stems)
    )


def _normalize_claim(text: str) -> str:
    return re.sub(r"(?<=\d),(?=\d{3}\b)", "", convert_number_words(normalize_text(text)))


def _get_polarity(text: str) -> bool | None:
    """Return True if `text` starts with the answer "yes", False if with "no", and otherwise None."""
    match = re.match(r"\W*(?:(yes)|no)\s*(?:[,.;:!-]|$)", text, re.I)
    return bool(match[1]) if match else None


def _is_short_answer(answer: str) -> bool:
    """Return whether `answer` is a name, a number or a phrase rather than a sentence."""
    verb = re.search(r"\b(?:is|are|was|were|has|have|will|can|you|it|they)\b", answer, re.I)
    return len(split_words(answer)) == 1 or (
        len(split_words(answer)) <= 4 and not verb and not NEGATION.search(answer)
    )
