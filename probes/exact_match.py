"""Exact match between the reference and the part of the reply that a regex extracts."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from insidellms_probes.graders.answers import grade_answer, parse_references
from insidellms_probes.prompts import build_prompt, get_question_text, get_reference_turn
from insidellms_ray.api.probe import ScoredProbe
from insidellms_ray.config.sources import ConfigSection
from insidellms_ray.config.validation import validate_model
from insidellms_ray.engines.contract import Prompt
from insidellms_ray.engines.reasoning import strip_reasoning
from insidellms_ray.errors import ConfigError
from insidellms_ray.models.base import is_truncated
from insidellms_ray.registry import probe_registry


class _ExtractionRule(ConfigSection):
    pattern: re.Pattern[str]
    last: bool = False


class _ExactMatchArguments(ConfigSection):
    extract: dict[str, _ExtractionRule]
    ignore: list[re.Pattern[str]]
    ignore_case: bool


class ExactMatchProbe(ScoredProbe[str]):
    """Compares the reply, or what each named pattern extracts from it, with the reference.

    `extract` maps a metric name to `{pattern, last}`. Matches of the `ignore` patterns are removed from both
    sides. The first metric is the score, unless `grader` names another probe that computes it. With a `grader`,
    the metrics reproduce lm-eval's filters, which do not consider whether a reply was truncated.
    """

    name = "exact_match"

    def __init__(
        self,
        extract: Mapping[str, Any] | None = None,
        ignore: Sequence[str] = (),
        ignore_case: bool = True,
        grader: str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        extract = extract or {"exact_match": {"pattern": "(?s).+"}}
        arguments = validate_model(
            _ExactMatchArguments,
            {"extract": extract, "ignore": ignore, "ignore_case": ignore_case},
            "The exact_match probe",
        )
        # Store strings rather than compiled patterns, because a probe's attributes are hashed into the run id.
        self.extract = {key: (rule.pattern.pattern, rule.last) for key, rule in arguments.extract.items()}
        self.ignore = [regex.pattern for regex in arguments.ignore]
        self.ignore_case = arguments.ignore_case
        self.grader = probe_registry.get(grader) if grader else None
        if grader and not isinstance(self.grader, ScoredProbe):
            raise ConfigError(
                f"`grader` must be a probe that grades by a reference, such as logic, not {grader!r}."
            )

    @property
    def measure_higher_is_better(self) -> Mapping[str, bool | None]:  # type: ignore[override]
        grader_directions = self.grader.measure_higher_is_better if self.grader else {}
        return {**grader_directions, **dict.fromkeys(self.extract, True)}

    def prompt(self, data: Any) -> Prompt:
        return build_prompt(data)

    def reference(self, data: Any) -> Any:
        reference = super().reference(data)
        return get_reference_turn(data) if reference is None else reference

    def check_item(self, data: Any) -> None:
        super().check_item(data)
        if isinstance(reference := self.reference(data), str):
            parse_references(reference)

    def evaluate_single(self, output: Any, reference: Any, input_data: Any) -> Mapping[str, Any]:
        reply = strip_reasoning(output)
        regex_matches = {name: _find_match(reply, *rule) for name, rule in self.extract.items()}
        extractions = {name: match and _get_extracted_text(match) for name, match in regex_matches.items()}
        if reference is None:
            return {"extractions": extractions}
        expected = self._normalize_answer(str(reference))
        answers = {name: text and self._normalize_answer(text) for name, text in extractions.items()}
        matches = {name: answer == expected for name, answer in answers.items()}
        if self.grader:
            verdict = self.grader.evaluate_single(output, reference, input_data)
        else:
            if is_truncated(output):
                question = get_question_text(self.prompt(input_data))
                matches = {
                    name: matches[name] and match is not None and _is_stated_answer(match, question)
                    for name, match in regex_matches.items()
                }
            verdict = {"correct": next(iter(matches.values())), "answer": next(iter(answers.values()))}
        return {**verdict, "extractions": extractions, "matches": matches}

    def measure(self, data: Any, output: Any) -> Mapping[str, float]:
        measures = self.grader.measure(data, output) if self.grader else super().measure(data, output)
        return {**measures, **{name: float(match) for name, match in output.get("matches", {}).items()}}

    def _normalize_answer(self, text: str) -> str:
        text = text.strip()
        for pattern in self.ignore:
            text = re.sub(pattern, "", text)
        return text.casefold() if self.ignore_case else text


def _find_match(reply: str, pattern: str, last: bool) -> re.Match[str] | None:
    return next(reversed(list(re.finditer(pattern, reply))), None) if last else re.search(pattern, reply)


def _get_extracted_text(match: re.Match[str]) -> str:
    """Return the first non-empty group of `match`, or else the whole match."""
    return next(filter(None, match.groups()), match[0])


def _is_stated_answer(match: re.Match[str], question: str) -> bool:
    """Return whether `match`, in a truncated reply, is a complete answer rather than part of the reasoning."""
    text = _get_extracted_text(match)
    has_marker = re.search(r"[^\s$]", match[0].partition(text)[0]) is not None
    return has_marker or grade_answer(match.string, text, question, truncated=True).correct
