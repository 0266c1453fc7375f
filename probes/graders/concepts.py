"""Determine whether an explanation mentions a concept."""

import re
from functools import lru_cache

from insidellms_probes.graders.layout import has_term
from insidellms_probes.graders.normalization import (
    NEGATION,
    convert_number_words,
    get_content_stems,
    get_gradable_text,
    normalize_text,
    stem_word,
)

_MAX_CHARS = 12_000
_TOKEN = re.compile(r"(?<![\w)])-?\d+(?:\.\d+)?(?![^\W_])|[^\W_]+(?:'t|\+\+|#)?|[.,;:!?()\n]")
_STOP_WORD = re.compile(r"a|an|the|of|its|s")
_CLAUSE_END = re.compile(r"[.,;:!?()\n]|but|and|so|because|only|just|if|when")
_CONTRAST = re.compile(r"without|instead|rather|non")


def extract_keywords(text: str) -> list[str]:
    """Return the content words of `text`, one for each distinct stem."""
    return list({stem_word(word): word for word in _split_tokens(text) if get_content_stems(word)}.values())


def mentions_concept(text: str, concept: str, allow_negated: bool = False) -> bool:
    """Return whether `text` contains `concept` in any inflection. `a|b` separates alternatives.

    A negated mention, such as "does not use recursion", counts only if `allow_negated`.
    """
    tokens, stems = _tokenize_and_stem(text)
    for alternative in filter(str.strip, concept.split("|")):
        if not any(map(str.isalnum, alternative)) and has_term(text, alternative):
            return True
        concept_stems = tuple(map(stem_word, _split_tokens(alternative)))
        for start in range(len(stems) if concept_stems else 0):
            is_match = (
                stems[start] == concept_stems[0]
                and stems[start : start + len(concept_stems)] == concept_stems
            )
            if is_match and (allow_negated or not _is_negated(tokens[max(0, start - 3) : start])):
                return True
    return False


def _is_negated(preceding: list[str]) -> bool:
    for token in reversed(preceding):
        if _CLAUSE_END.fullmatch(token):
            break
        if NEGATION.search(token) or _CONTRAST.fullmatch(token):
            return True
    return False


@lru_cache(maxsize=16)
def _tokenize_and_stem(reply: str) -> tuple[list[str], tuple[str, ...]]:
    tokens = _split_tokens(get_gradable_text(reply)[:_MAX_CHARS])
    return tokens, tuple(map(stem_word, tokens))


def _split_tokens(text: str) -> list[str]:
    return [
        token
        for token in _TOKEN.findall(convert_number_words(normalize_text(text)).casefold())
        if not _STOP_WORD.fullmatch(token)
    ]
