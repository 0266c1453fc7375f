"""Perplexity of a model on whole texts."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from insidellms_probes.fields import get_document_text, get_field
from insidellms_ray.api.probe import Probe
from insidellms_ray.errors import ItemError
from insidellms_ray.models.base import Model
from insidellms_ray.statistics.corpus import PERPLEXITY_METRICS
from insidellms_ray.statistics.measures import Measures
from insidellms_ray.types import ProbeScore

_NATS_PER_BIT = math.log(2)
_UNITS = ("word", "byte", "token")


class PerplexityProbe(Probe[dict[str, Any]]):
    """Bits per byte, and perplexity per word, byte and token. Lower is better.

    An item is a string or has `text`. Words and bytes are counted in `source_text` if present, so that
    preprocessing does not change the counts. An item's score is its own bits per byte; a run's score pools all
    bytes.
    """

    name = "perplexity"
    metric = "bits_per_byte"
    higher_is_better = False
    corpus_metrics = PERPLEXITY_METRICS
    scoring_methods = ("text_loglikelihood",)
    scores_raw_text = True

    def check_item(self, data: Any) -> None:
        get_document_text(data)

    def run(self, model: Model, data: Any, **kwargs: Any) -> dict[str, Any]:
        text = get_document_text(data)
        scored = model.text_loglikelihood(text)
        if not math.isfinite(scored["loglikelihood"]):
            raise ItemError(f"The text's log-likelihood is {scored['loglikelihood']}.")
        source_text = get_field(data, "source_text") or text
        return {
            "loglikelihood": scored["loglikelihood"],
            "tokens": scored["tokens"],
            # As in lm-eval, leading or trailing whitespace adds one word.
            "words": len(re.findall(r"\s+", source_text)) + 1,
            "bytes": len(source_text.encode()),
        }

    def measure(self, data: Any, output: Any) -> Mapping[str, float]:
        return {"score": -output["loglikelihood"] / output["bytes"] / _NATS_PER_BIT, **output}

    def summarize(self, measures: Measures) -> ProbeScore:
        score = super().summarize(measures)
        counts = {f"{unit}s": int(measures.total(f"{unit}s")) for unit in _UNITS}
        return replace(score, details={**score.details, **counts})
