"""The probe of every lm-eval task. It runs on workers, so this module does not import lm-eval."""

import math
from collections.abc import Mapping
from typing import Any

from insidellms_ray.errors import ItemError
from insidellms_ray.models.base import Model
from insidellms_ray.probe_base import BaseProbe


class LmEvalProbe(BaseProbe[dict[str, Any]]):
    """Sends an item's requests. Its output has lm-eval's `resps`, which the driver grades."""

    def __init__(self, definition_hash: str, needs_greedy: bool, has_external_code: bool) -> None:
        super().__init__("lm_eval")
        self.definition_hash, self.needs_greedy = definition_hash, needs_greedy
        self.has_external_code = has_external_code

    def run(self, model: Model, data: Any, **kwargs: Any) -> dict[str, Any]:
        responses: list[list[Any]] = []
        for request in data["requests"]:
            contexts, settings, count = request["contexts"], request["settings"], request["repeats"]
            if request["type"] == "generate_until":
                responses.append(model.generate_samples(contexts[0], count, **settings))
            elif request["type"] == "loglikelihood_rolling":
                responses.append(
                    [_check_number(model.text_loglikelihood(contexts[0])["loglikelihood"])] * count
                )
            else:
                scores = self._score_request(model, contexts if len(contexts) > 1 else contexts[0], request)
                responses += ([[_check_number(score), is_greedy]] * count for score, is_greedy in scores)
        return {"resps": responses}

    def measure(self, data: Any, output: Any) -> Mapping[str, float]:
        return output.get("measures", {})

    def _score_request(self, model: Model, context: Any, request: Mapping[str, Any]) -> Any:
        arguments, settings = (context, request["continuations"]), request["settings"]
        # `is_greedy` costs the transformers engine nothing, but makes vLLM skip its prefix cache.
        if not (self.needs_greedy or getattr(model, "lockstep", False)):
            return [(score, None) for score in model.loglikelihood(*arguments, **settings)]
        return model.score_continuations(*arguments, **settings)


def _check_number(loglikelihood: float) -> float:
    if math.isnan(loglikelihood):
        raise ItemError("The model returned a log-likelihood of NaN.")
    return float(loglikelihood)
