"""The part of the probe contract that the pipeline calls, and helpers that read prompts from items."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from insidellms_ray.models.base import Model
from insidellms_ray.repeats import measure_item
from insidellms_ray.statistics.corpus import CorpusMetric, get_corpus_inputs
from insidellms_ray.statistics.measures import Measures
from insidellms_ray.types import ProbeCategory, ProbeResult, ProbeScore, ResultStatus

_SCORE_KEYS = ("score", "correct", "is_correct", "passed", "exact_match")
# The concrete types come first in these checks, which run for each item: an ABC's check is several times slower.
_NUMBER_TYPES = (float, int, np.bool_, Real)
_MAPPING_TYPES = (dict, Mapping)


class BaseProbe[T](ABC):
    """Synchronous code for one item, and the aggregation of its results. Derive probes from `Probe`."""

    name: str = ""
    description: str = ""
    category: ProbeCategory = ProbeCategory.CUSTOM
    default_category: ProbeCategory = ProbeCategory.CUSTOM
    metric: str = "score"
    """The name of the mean of the item scores."""
    higher_is_better: bool = True
    measure_higher_is_better: Mapping[str, bool | None] = {}
    """The direction of each measure that does not follow `higher_is_better`, by name or fnmatch pattern.
    None means that neither direction is better."""
    corpus_metrics: Mapping[str, CorpusMetric] = {}
    """The metrics that are functions of summed measures, by name. One that is named `metric` is the main score."""
    scoring_methods: Sequence[str] = ()
    """The log-likelihood methods of `Model` that a built-in probe calls. A model without one is rejected."""
    scores_raw_text: bool = False
    """Whether a built-in probe only requests log-likelihoods of strings, which need no chat template."""

    def __init__(
        self, name: str | None = None, category: ProbeCategory | None = None, description: str | None = None
    ) -> None:
        self.name = name or self.name or type(self).__name__
        self.category = category or self.category
        self.description = description or self.description or (type(self).__doc__ or "").split("\n")[0]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "default_category" in vars(cls) and "category" not in vars(cls):
            cls.category = cls.default_category

    @abstractmethod
    def run(self, model: Model, data: Any, **kwargs: Any) -> T:
        """Send the item `data` to `model`, and return the item's output."""

    def check_setup(self) -> None:  # noqa: B027
        """Raise ConfigError if the probe cannot run on this machine. Called once, before any model loads."""

    def check_item(self, data: Any) -> None:  # noqa: B027
        """Raise ValueError if the item `data` is invalid. Called for every item, before any model loads."""

    def evaluate(self, model: Model, data: Any, **kwargs: Any) -> Any:
        """Return the output to store for the item `data`."""
        return self.run(model, data, **kwargs)

    def get_entry_method_name(self) -> str:
        """Return the name of the method that a worker calls for each item. It has the signature of `evaluate`."""
        return "evaluate"

    def measure(self, data: Any, output: Any) -> Mapping[str, float]:
        """Return the item's measures by name. `score` is the main one: omit it if the item cannot be graded."""
        if isinstance(output, _MAPPING_TYPES):
            for key in _SCORE_KEYS:
                if (value := output.get(key)) is not None and isinstance(value, _NUMBER_TYPES):
                    return {"score": float(value)}
        elif isinstance(output, bool | np.bool_):
            return {"score": float(output)}
        return {}

    def cluster(self, data: Any) -> str | None:
        """Return the item's cluster name. Items of one cluster are not independent, which widens intervals."""
        name = data.get("cluster") if isinstance(data, _MAPPING_TYPES) else None
        return None if name is None or name == "" else str(name)

    def summarize(self, measures: Measures) -> ProbeScore:
        """Aggregate the columns that `measure` produced: by default, into `corpus_metrics` and other means."""
        inputs = get_corpus_inputs(self.corpus_metrics)
        estimates = {
            name: (measures.mean(name), list(measures.interval(name) or ()) or None)
            for name in sorted(measures.columns.keys() - inputs - {"score"})
        } | {name: measures.estimate_corpus_metric(metric) for name, metric in self.corpus_metrics.items()}
        interval: Sequence[float] | None
        if main_metric := self.corpus_metrics.get(self.metric):
            (value, interval), graded_count = (
                estimates.pop(self.metric),
                measures.count(main_metric.measures[0]),
            )
        else:
            value, interval = measures.mean("score"), measures.interval("score")
            graded_count = measures.count("score")
        ci_low, ci_high = interval or (None, None)
        details: dict[str, Any] = {"graded": graded_count}
        if value is not None:
            details[self.metric] = value
            if measures.errors and not main_metric:
                details["errors_as_zero"] = measures.total("score") / (graded_count + measures.errors)
        for name, estimate in estimates.items():
            details[name], details[f"{name}_ci"] = estimate
        return ProbeScore(
            value=value,
            details=details,
            accuracy=value if self.metric == "accuracy" else None,
            error_rate=measures.errors / max(1, measures.errors + measures.succeeded),
            custom_metrics={name: details[name] for name in estimates},
            ci_low=ci_low,
            ci_high=ci_high,
        )

    def score(self, results: Sequence[ProbeResult[Any]]) -> ProbeScore:
        """Aggregate `results`. An override receives all of them at once; `summarize` needs far less memory."""
        succeeded = [result for result in results if result.status == ResultStatus.SUCCESS]
        rows = [measure_item(self, result.input, result.output) for result in succeeded]
        clusters = [self.cluster(result.input) for result in succeeded]
        return self.summarize(Measures.from_rows(rows, clusters, len(results) - len(succeeded)))


def is_blank(value: Any) -> bool:
    """Return whether the field `value` is None or only whitespace."""
    return value is None or (isinstance(value, str) and not value.strip())


def get_prompt(data: Any, field_names: Sequence[str]) -> str | Sequence[Mapping[str, str]]:
    """Return `data` if it is a string, or else its `messages`, or else the first of `field_names` with text."""
    if isinstance(data, _MAPPING_TYPES):
        if messages := data.get("messages"):
            if isinstance(messages, list | tuple) and all(
                isinstance(turn, Mapping) and "role" in turn and "content" in turn for turn in messages
            ):
                return messages
            raise ValueError("`messages` must be a list of {role, content} mappings")
        for name in field_names:
            if (value := data.get(name)) is not None and not is_blank(value):
                return str(value)
        present_fields = ", ".join(map(str, data)) or "no fields"
        raise ValueError(
            f"no prompt: give text in one of {', '.join(field_names)} or messages (found {present_fields})"
        )
    if isinstance(data, str) and data.strip():
        return data
    raise ValueError(
        f"no prompt: an item is a text or a mapping with one of {', '.join(field_names)} or messages"
    )


def send_prompt(model: Model, prompt: str | Sequence[Mapping[str, str]], **kwargs: Any) -> str:
    """Return the reply of `model` to `prompt`, which is a string or a list of chat messages."""
    return model.generate(prompt, **kwargs) if isinstance(prompt, str) else model.chat(prompt, **kwargs)
