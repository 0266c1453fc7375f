import pytest

import insidellms_ray
from insidellms_probes import MultipleChoiceProbe
from insidellms_ray import Model, ProbeRunner
from insidellms_ray.errors import ConfigError
from insidellms_ray.models.hosted import OpenAIModel

ITEMS = [{"text": "a cat", "question": "Which?", "choices": ["a", "bb"], "answer": 0}]
ENDPOINT = {"model_name": "m", "base_url": "http://127.0.0.1:9/v1"}


class TextOnlyModel(Model):
    def generate(self, prompt, **kwargs):
        return "a"


class ScoringModel(TextOnlyModel):
    def loglikelihood(self, context, continuations, **kwargs):
        return [-len(text) for text in continuations]


class WrappedHostedModel(OpenAIModel):
    def generate(self, prompt, **kwargs):
        return super().generate(prompt, **kwargs).strip()


@pytest.mark.parametrize(
    ("model", "probe", "method_name"),
    [
        ({"type": "openai", "args": ENDPOINT}, "multiple_choice", "loglikelihood"),
        ({"type": "vllm", "args": ENDPOINT}, "perplexity", "text_loglikelihood"),
        (WrappedHostedModel(**ENDPOINT), "multiple_choice", "loglikelihood"),
        (TextOnlyModel(), "multiple_choice", "loglikelihood"),
        (ScoringModel(), "perplexity", "text_loglikelihood"),
    ],
)
def test_scoring_probe_rejects_a_model_without_its_method(tmp_path, model, probe, method_name):
    with pytest.raises(ConfigError, match=f"{probe} needs log-likelihoods.*`{method_name}`"):
        insidellms_ray.run(
            {"model": model, "probe": probe, "dataset": {"items": ITEMS}}, output_dir=tmp_path / "out"
        )
    assert not (tmp_path / "out").exists()


def test_scoring_probe_accepts_a_custom_model_with_its_method():
    assert ProbeRunner(ScoringModel(), MultipleChoiceProbe()).run(ITEMS)[0].output["score"] == 1


def test_subclass_of_a_scoring_probe_may_generate_instead():
    class GeneratedChoiceProbe(MultipleChoiceProbe):
        def run(self, model, data, **kwargs):
            return {"score": float(model.generate(data["question"]) == "a")}

        def measure(self, data, output):
            return output

    assert ProbeRunner(TextOnlyModel(), GeneratedChoiceProbe()).run(ITEMS)[0].output == {"score": 1}
