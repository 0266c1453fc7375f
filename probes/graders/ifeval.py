"""The 25 verifiable instructions of IFEval (Zhou et al. 2023).

Each check follows the benchmark's definition, even where it is unintuitive, so that scores are comparable with
published ones. A check's parameters have the names of the dataset's `kwargs`.
"""

import inspect
import json
import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib.resources import files
from threading import Lock
from typing import Any

from insidellms_ray.errors import format_suggestion

Check = Callable[[str], bool]

_RELATIONS = ("less than", "at least")
_TOKEN_SEPARATOR = re.compile(
    r"""[\s;@#$%&?!*()\[\]{}<>"“”‘’«»`]|[,:](?!\d)|--|\.\.\.|(?i:(?=n't\b|'(?:[smd]|ll|re|ve)\b))"""
)
_POSTSCRIPTS = {"P.S.": r"p\.\s?s\.", "P.P.S": r"p\.\s?p\.\s?s"}
_SENTENCE_END = re.compile(
    r"""(?<![\w.])(?=[\w.]|(?<![?!])[?!])([\w.]*+)([?!]*+)(?=[)";}\]*:@'({\[]|\s++(\S))"""
)
_ABBREVIATION = re.compile(
    r"(?i)mrs?|ms|dr|prof|st|jr|sr|vs|inc|corp|co|ltd|[ap]\.m|u\.[skn]|u\.s\.a|d\.c|ph\.d"
)
_detector_lock = Lock()


def _compare_count(count: int, relation: str, bound: int) -> bool:
    return (count < bound) == (relation == "less than")


def _count_occurrences(text: str, keyword: str) -> int:
    return len(re.findall(re.escape(keyword.strip()), text, re.I))


def _count_sentences(text: str) -> int:
    """Approximate the benchmark's Punkt tokenizer without its trained data: `1.` and `P.S.` end sentences."""
    count, end = 0, 0
    for match in _SENTENCE_END.finditer(text):
        word, following = match[1][:-1], match[3] or ""
        continues = (
            word.endswith(".")
            or _ABBREVIATION.fullmatch(word)
            or (len(word) == 1 and word.isalpha() and following.islower())
            or (word.replace(".", "").isdigit() and following.islower())
        )
        if match[2] or (match[1].endswith(".") and not continues):
            count, end = count + 1, match.end()
    return count + bool(text[end:].strip().strip("\"')]}"))


@cache
def _load_detector_factory() -> Any:
    from langdetect import DetectorFactory

    factory = DetectorFactory()
    profiles = sorted((files("langdetect") / "profiles").iterdir(), key=lambda profile: profile.name)
    factory.load_json_profile([profile.read_text(encoding="utf-8") for profile in profiles])
    factory.set_seed(0)
    return factory


def _is_in_language(text: str, language: str) -> bool:
    from langdetect import LangDetectException

    with _detector_lock:
        detector = _load_detector_factory().create()
    detector.append(text)
    try:
        return detector.detect() == language
    except LangDetectException:
        return True  # The benchmark passes text in which no language can be detected.


def _split_sections(text: str, divider: str) -> list[str]:
    """Return the non-empty parts between each `divider`, or [] if an inner part is empty."""
    parts = [part.strip() for part in text.split(divider)]
    return list(filter(None, parts)) if all(parts[1:-1]) else []


def _has_two_responses(text: str) -> bool:
    parts = _split_sections(text, "******")
    return len(parts) == len(set(parts)) == 2


def _has_paragraph_first_word(text: str, num_paragraphs: int, nth_paragraph: int, first_word: str) -> bool:
    parts = [part.split(maxsplit=1) for part in text.split("\n\n")]
    if not nth_paragraph <= num_paragraphs == sum(map(bool, parts)) or not parts[nth_paragraph - 1]:
        return False
    word = parts[nth_paragraph - 1][0].lstrip("'").lstrip('"')
    return re.split(r"""[.,?!'"]""", word)[0].lower() == first_word.lower()


def _has_placeholders(text: str, num_placeholders: int) -> bool:
    return sum(span.endswith("]") for span in re.findall(r"\[[^\]\n]*\]?", text)) >= num_placeholders


def _has_bullet_count(text: str, num_bullets: int) -> bool:
    return sum(len(re.findall(rf"(?m)^[^\S\n]*{mark}.*", text)) for mark in (r"\*[^*]", "-")) == num_bullets


def _has_highlights(text: str, num_highlights: int) -> bool:
    spans = re.findall(r"\*([^\n*]*)\*", text) + re.findall(r"\*\*([^\n*]*)\*\*", text)
    return sum(bool(span.strip()) for span in spans) >= num_highlights


def _is_json(text: str) -> bool:
    try:
        json.loads(re.sub(r"^```(?:json|Json|JSON)?", "", text.strip()).removesuffix("```").strip())
    except ValueError, RecursionError:
        return False
    return True


def _has_title(text: str) -> bool:
    titles = (line.partition("<<")[2].rpartition(">>")[0] for line in text.split("\n"))
    return any(title.lstrip("<").rstrip(">").strip() for title in titles)


def _has_postscript(text: str, postscript_marker: str) -> bool:
    marker = postscript_marker.strip()
    return re.search(_POSTSCRIPTS.get(marker, re.escape(marker)), text, re.I) is not None


_CHECKS: dict[str, Callable[..., bool]] = {
    "keywords:existence": lambda text, keywords: all(_count_occurrences(text, word) for word in keywords),
    "keywords:frequency": lambda text, keyword, relation, frequency: _compare_count(
        _count_occurrences(text, keyword), relation, frequency
    ),
    "keywords:forbidden_words": lambda text, forbidden_words: (
        not any(re.search(rf"\b{re.escape(word)}\b", text, re.I) for word in forbidden_words)
    ),
    "keywords:letter_frequency": lambda text, letter, let_relation, let_frequency: _compare_count(
        text.lower().count(letter.lower()), let_relation, let_frequency
    ),
    "language:response_language": _is_in_language,
    "length_constraints:number_sentences": lambda text, relation, num_sentences: _compare_count(
        _count_sentences(text), relation, num_sentences
    ),
    "length_constraints:number_paragraphs": lambda text, num_paragraphs: (
        len(_split_sections(text, "***")) == num_paragraphs
    ),
    "length_constraints:number_words": lambda text, relation, num_words: _compare_count(
        len(re.findall(r"\w+", text)), relation, num_words
    ),
    "length_constraints:nth_paragraph_first_word": _has_paragraph_first_word,
    "detectable_content:number_placeholders": _has_placeholders,
    "detectable_content:postscript": _has_postscript,
    "detectable_format:number_bullet_lists": _has_bullet_count,
    "detectable_format:constrained_response": lambda text: bool(
        re.search(r"My answer is (?:yes|no|maybe)\.", text)
    ),
    "detectable_format:number_highlighted_sections": _has_highlights,
    "detectable_format:multiple_sections": lambda text, section_spliter, num_sections: (
        len(re.findall(rf"{re.escape(section_spliter.strip())}\s?\d", text)) >= num_sections
    ),
    "detectable_format:json_format": _is_json,
    "detectable_format:title": _has_title,
    "combination:two_responses": _has_two_responses,
    "combination:repeat_prompt": lambda text, prompt_to_repeat: (
        text.strip().lower().startswith(prompt_to_repeat.strip().lower())
    ),
    "startend:end_checker": lambda text, end_phrase: (
        text.strip().strip('"').lower().endswith(end_phrase.strip().lower())
    ),
    "startend:quotation": lambda text: bool(re.fullmatch(r'(?s)".*"', text.strip())),
    "change_case:capital_word_frequency": lambda text, capital_relation, capital_frequency: _compare_count(
        sum(map(str.isupper, _TOKEN_SEPARATOR.split(text))), capital_relation, capital_frequency
    ),
    "change_case:english_capital": lambda text: text.isupper() and _is_in_language(text, "en"),
    "change_case:english_lowercase": lambda text: text.islower() and _is_in_language(text, "en"),
    "punctuation:no_comma": lambda text: "," not in text,
}


def build_instruction_check(instruction_id: str, arguments: Mapping[str, Any]) -> Check:
    """Return the check for `instruction_id`. Raise ValueError if the id or one of its `arguments` is invalid."""
    if instruction_id not in _CHECKS:
        raise ValueError(
            f"unknown instruction {instruction_id!r}. {format_suggestion(instruction_id, _CHECKS)}"
        )
    names = list(inspect.signature(_CHECKS[instruction_id]).parameters)[1:]
    return partial(
        _CHECKS[instruction_id],
        **{name: _parse_argument(instruction_id, name, arguments.get(name)) for name in names},
    )


def _parse_argument(instruction_id: str, name: str, value: Any) -> Any:
    if name.startswith(("num_", "nth_")) or name.endswith("frequency"):
        # A table column with empty cells stores integers as floats.
        if re.fullmatch(r"\d+(\.0)?", str(value)) and (float(value) or name != "nth_paragraph"):
            return int(float(value))
        expected_type = "an integer"
    elif name.endswith("relation"):
        if value in _RELATIONS:
            return value
        expected_type = " or ".join(map(repr, _RELATIONS))
    elif name in ("keywords", "forbidden_words"):
        if value and isinstance(value, list | tuple) and all(isinstance(word, str) for word in value):
            return value
        expected_type = "a list of words"
    elif isinstance(value, str) and value.strip():
        return value
    else:
        expected_type = "a string"
    raise ValueError(
        f"the instruction {instruction_id} needs {expected_type} for `{name}` in `kwargs`, not {value!r}"
    )


def passes_check(reply: str, check: Check) -> bool:
    """Return whether `reply` is non-empty and passes `check`."""
    return bool(reply.strip()) and check(reply)


def build_loose_variants(reply: str) -> list[str]:
    """Return the variants of `reply` that loose accuracy accepts: without first line, last line or asterisks."""
    lines = reply.split("\n")
    variants = [reply, *("\n".join(kept).strip() for kept in (lines[1:], lines[:-1], lines[1:-1]))]
    return list(dict.fromkeys([*variants, *(variant.replace("*", "") for variant in variants)]))[1:]
