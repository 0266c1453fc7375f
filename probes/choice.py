"""Multiple-choice questions, scored by the log-likelihood of each choice."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from numbers import Integral
from types import MappingProxyType
from typing import Any

from insidellms_probes.fields import get_field, parse_structured_cell
from insidellms_probes.prompts import build_prompt, get_question_text
from insidellms_ray.api.probe import Probe, is_blank
from insidellms_ray.errors import ItemError
from insidellms_ray.models.base import Model
from insidellms_ray.statistics.measures import Measures
from insidellms_ray.types import ProbeCategory, ProbeScore


class MultipleChoiceProbe(Probe[dict[str, Any]]):
    """Selects the choice with the highest log-likelihood.

    An item has `choices`, an `answer`, and a `context` (one string, or one per choice), a `question` or
    `messages`. Tied choices share the credit. `accuracy_norm` first divides each log-likelihood by the length
    of its choice in characters.
    """

    name = "multiple_choice"
    category = ProbeCategory.KNOWLEDGE
    metric = "accuracy"
    scoring_methods = ("loglikelihood",)
    scores_raw_text = True
    measure_higher_is_better: Mapping[str, bool | None] = MappingProxyType({"accuracy_norm": True})

    def __init__(self, separator: str = " ", name: str | None = None) -> None:
        """`separator` is inserted between a string context and each choice."""
        super().__init__(name)
        self.separator = separator

    def get_choices(self, data: Any) -> list[str]:
        """Return the continuations to score. Raise ValueError if `choices` is invalid."""
        choices = parse_structured_cell(get_field(data, "choices"))
        if not isinstance(choices, list | tuple) or len(choices) < 2:
            raise ValueError("`choices` must be a list of two or more strings")
        if not all(isinstance(choice, str | int | float) for choice in choices):
            raise ValueError("each of the `choices` must be a string or a number")
        return [str(choice) for choice in choices]

    def get_correct_indices(self, data: Any) -> set[int]:
        """Return the indices of the correct choices."""
        return {parse_answer_index(data, self.get_choices(data))}

    def check_item(self, data: Any) -> None:
        _build_context(data, len(self.get_choices(data)))
        self.get_correct_indices(data)

    def run(self, model: Model, data: Any, **kwargs: Any) -> dict[str, Any]:
        choices = self.get_choices(data)
        # An assistant turn has no leading separator.
        separator = "" if data.get("messages") else self.separator
        context = _build_context(data, len(choices))
        scores = model.loglikelihood(context, [separator + choice for choice in choices], **kwargs)
        scores = [float(score) for score in scores]
        if len(scores) != len(choices) or any(map(math.isnan, scores)) or math.isinf(max(scores)):
            raise ItemError(f"The log-likelihoods {scores} cannot rank {len(choices)} choices.")
        best, correct_indices = find_best_indices(scores), self.get_correct_indices(data)
        output = {
            "loglikelihoods": scores,
            "prediction": best[0] if len(best) == 1 else None,
            "expected": sorted(correct_indices),
            "score": _compute_credit(best, correct_indices),
        }
        labels = _build_labels(context, choices)
        return output if labels == get_field(data, "choices") else {**output, "choices": labels}

    def measure(self, data: Any, output: Any) -> Mapping[str, float]:
        scores, correct_indices = output["loglikelihoods"], self.get_correct_indices(data)
        pairs = zip(scores, self.get_choices(data), strict=True)
        per_character = [score / len(choice) if choice else -math.inf for score, choice in pairs]
        return {
            "score": output["score"],
            "accuracy_norm": _compute_credit(find_best_indices(per_character), correct_indices),
            "tied": float(output["prediction"] is None),
        }

    def summarize(self, measures: Measures) -> ProbeScore:
        score = super().summarize(measures)
        details = {key: value for key, value in score.details.items() if key not in ("tied", "tied_ci")}
        score.details = {**details, "ties": int(measures.total("tied"))}
        score.custom_metrics = {key: value for key, value in score.custom_metrics.items() if key != "tied"}
        return score


def find_best_indices(scores: Sequence[float]) -> list[int]:
    """Return the indices of all `scores` that equal the maximum."""
    best_score = max(scores)
    return [index for index, score in enumerate(scores) if score == best_score]


def parse_answer_index(data: Mapping[str, Any], choices: Sequence[str]) -> int:
    """Return the index of the correct choice, given as a zero-based index, a capital letter or the choice's
    text.

    Raise ValueError if the answer is missing, out of range or ambiguous.
    """
    answer = get_field(data, "answer", "expected", "reference_answer")
    if answer is None:
        raise ValueError("no `answer`: give the correct choice's zero-based index, its letter or its text")
    if isinstance(answer, Integral) and not isinstance(answer, bool):
        candidates = {int(answer)}
    else:
        text = str(answer).strip()
        candidates = {index for index, choice in enumerate(choices) if choice.strip() == text}
        if re.fullmatch(r"[0-9]{1,9}(\.0)?", text):
            candidates.add(int(float(text)))
        elif len(text) == 1 and "A" <= text <= "Z":
            candidates.add(ord(text) - ord("A"))
    indices = sorted(index for index in candidates if 0 <= index < len(choices))
    if not indices:
        raise ValueError(
            f"the answer {answer!r} is none of the {len(choices)} choices: give an index from 0 to "
            f"{len(choices) - 1}, a letter or a choice's text"
        )
    if len(indices) > 1:
        raise ValueError(
            f"the answer {answer!r} could mean any of the indices {indices}: give one as a number "
            "(in a template, {{ answer | int }} or {{ choices.index(answer) }})"
        )
    return indices[0]


def _compute_credit(best_indices: Sequence[int], correct_indices: set[int]) -> float:
    return len(correct_indices.intersection(best_indices)) / len(best_indices)


def _build_labels(context: Any, choices: list[str]) -> list[str]:
    """Return the text to display for each choice, preceded by the words in which its own context differs."""
    if isinstance(context, str) or isinstance(context[0], Mapping):
        return choices
    words = [get_question_text(prompt).split() for prompt in context]
    shared = list(takewhile(lambda column: len(set(column)) == 1, zip(*words, strict=False)))
    return [" ".join([*own[len(shared) :], choice]) for own, choice in zip(words, choices, strict=True)]


def _build_context(data: Mapping[str, Any], choice_count: int) -> Any:
    if messages := data.get("messages"):
        if isinstance(messages, list) and all(isinstance(conversation, list) for conversation in messages):
            if len(messages) != choice_count:
                raise ValueError(
                    f"nested `messages` need one conversation for each of the {choice_count} choices"
                )
            return [build_prompt({"messages": conversation}) for conversation in messages]
        return build_prompt(data)
    context, question = data.get("context"), data.get("question")
    if isinstance(context, list | tuple):
        if len(context) != choice_count or not all(isinstance(text, str) for text in context):
            raise ValueError(f"a list `context` needs one string for each of the {choice_count} choices")
        return context
    parts = [] if is_blank(context) else [str(context)]
    if not is_blank(question):
        parts.append(f"Question: {question}\nAnswer:")
    if not parts:
        raise ValueError(f"no prompt: give a `context` or a `question` (found {', '.join(map(str, data))})")
    return "\n".join(parts)
