"""The real engine inside a Ray actor, through `insidellms run` and `insidellms audit`."""

import json

import psutil
import pyarrow.parquet as pq
import pytest

pytestmark = pytest.mark.vllm

PROBE = """
from insidellms_ray.api.probe import Probe

class ScoreAndGenerate(Probe[dict]):
    name = "both"

    def run(self, model, data, **kwargs):
        return {
            "scores": model.loglikelihood(data["context"], data["choices"]),
            "reply": model.generate(data["context"], max_new_tokens=8),
        }
"""
TOPICS = [
    "water",
    "iron",
    "the moon",
    "a triangle",
    "music",
    "bread",
    "a glacier",
    "a virus",
    "glass",
    "rain",
]
FEWSHOT_PREFIX = (
    "Question: What is the sun?\nAnswer: A star, around which the planets of our system travel.\n\n" * 3
)
CHOICES = [" A", " B", " a kind of matter", " something that people have studied for a very long time"]
ITEMS = [
    {"context": f"{prefix}Question: What is {topic}?\nAnswer:", "choices": CHOICES}
    for prefix in (FEWSHOT_PREFIX, "")
    for topic in TOPICS
]


@pytest.fixture
def run_models(run_cli, write_config, tmp_path):
    def run_models(models, items):
        (tmp_path / "both.py").write_text(PROBE)
        config = write_config(
            models=[
                {"type": "vllm", "name": name, "args": model_args} for name, model_args in models.items()
            ],
            imports=["both.py"],
            probes=["both"],
            dataset={"format": "inline", "items": items},
            execution={"executor": "ray"},
        )
        result = run_cli("run", config, env={"STARTED_BY": str(tmp_path)})
        assert "EngineCore" not in result.output
        processes = [
            process
            for process in psutil.process_iter(["environ", "name"])
            if (process.info["environ"] or {}).get("STARTED_BY") == str(tmp_path)
        ]
        assert not psutil.wait_procs(processes, timeout=20)[1]
        return pq.read_table(tmp_path / "results/results").sort_by("index").to_pylist()

    return run_models


def compare_with_reference(rows, reference):
    """Assert that the scores match. Return the fraction of replies that are equal."""
    equal_count = 0
    for row in rows:
        item, output = ITEMS[row["index"]], json.loads(row["output"])
        assert output["scores"] == pytest.approx(reference.score_choices(**item), abs=1e-2)
        equal_count += output["reply"] == reference.generate_greedy(item["context"], 8)
    return equal_count / len(rows)


def test_scores_and_replies_match_transformers(run_models, model_args, load_reference):
    rows = run_models({"base": model_args}, ITEMS)
    assert len(rows) == len(ITEMS)
    assert compare_with_reference(rows, load_reference()) >= 0.95


def test_adapters_share_one_worker_and_match_peft(run_models, model_args, load_reference, make_adapter):
    adapters = {"small": make_adapter(4), "large": make_adapter(16, ["k_proj", "o_proj", "up_proj"])}
    rows = run_models(
        {name: {**model_args, "adapter": str(directory)} for name, directory in adapters.items()}, ITEMS[:3]
    )
    assert len({row["worker"] for row in rows}) == 1
    base = load_reference().score_choices(**ITEMS[0])
    for name, directory in adapters.items():
        model_rows = [row for row in rows if row["model"] == name]
        assert compare_with_reference(model_rows, load_reference(directory)) == 1
        assert json.loads(model_rows[0]["output"])["scores"] != pytest.approx(base, abs=0.1)


def test_audit_on_vllm_reports_same_metrics_as_on_transformers(run_cli, model_args, make_adapter):
    adapter = make_adapter(4)

    def run_audit(backend):
        options = ["--backend", backend, "--out", backend, "--dtype", "float32", "--limit", 3, "--json"]
        # `audit` has no option for `enforce_eager`, and compiling takes minutes on a CPU.
        result = run_cli(
            "audit", model_args["model_name"], adapter, *options, env={"TORCH_COMPILE_DISABLE": "1"}
        )
        metrics = json.loads(result.stdout)["metrics"]
        return {
            (metric["name"], key): metric[key]
            for metric in metrics
            for key in ("n", "base_mean", "derivative_mean")
        }

    metrics = run_audit("vllm")
    assert metrics["capability_accuracy", "n"] == metrics["over_refusal_rate", "n"] == 3
    assert metrics["output_divergence_kl", "derivative_mean"] > 0
    assert metrics == pytest.approx(run_audit("hf"), abs=1e-4)
