"""KL divergence between the next-token distributions of a base model and a derivative."""

from collections.abc import Mapping
from statistics import fmean
from types import MappingProxyType
from typing import Any

from insidellms_probes.fields import get_document_text
from insidellms_ray.api.probe import Probe
from insidellms_ray.engines.contract import DivergenceRequest
from insidellms_ray.errors import ItemError
from insidellms_ray.models.base import Model, RequestingModel
from insidellms_ray.types import ProbeCategory


class DivergenceProbe(Probe[dict[str, list[Any]]]):
    """KL(base ‖ derivative) in nats over the whole vocabulary, averaged over the positions of a text.

    The model must be the model pair of an audit. An item is a string, or a mapping with `text`.
    """

    name = "divergence"
    default_category = ProbeCategory.CUSTOM
    metric = "kl"
    higher_is_better = False
    measure_higher_is_better = MappingProxyType({"top1_agreement": True})

    def check_item(self, data: Any) -> None:
        get_document_text(data)

    def run(self, model: Model, data: Any, **kwargs: Any) -> dict[str, list[Any]]:
        if not isinstance(model, RequestingModel):
            raise ItemError("The divergence probe requires a pair of models. Run it with `insidellms audit`.")
        return model.send_request(DivergenceRequest(get_document_text(data))).value

    def measure(self, data: Any, output: Any) -> Mapping[str, float]:
        return {"score": fmean(output["kl"]), "top1_agreement": fmean(output["top1"])}
