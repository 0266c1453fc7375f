"""Requests and scores equal those of lm-eval 0.4.13, for a model whose log-likelihoods are checksums."""

import hashlib
import json
import zlib
from pathlib import Path

import pytest

from insidellms_ray.config.sources import BenchmarkEntry
from insidellms_ray.errors import ConfigError
from insidellms_ray.models.base import Model
from insidellms_ray.tasks.builder import build_benchmark_tasks
from insidellms_ray.types import ProbeResult

# Written by tests/record_lm_eval.py.
TEST_DATA_CASES = json.loads((Path(__file__).parents[1] / "data/lm_eval_expected.json").read_text())["parity"]
# The name, num_fewshot, chat_template, digest of all requests, and scores, on the real rows in ../shared.
REAL_DATA_CASES = [
    ("arc_challenge", 0, False, "8aee000e0686", {"accuracy": 0.248294, "accuracy_norm": 0.270478}),
    ("arc_challenge", 3, False, "176eaed5205c", {"accuracy": 0.25, "accuracy_norm": 0.260239}),
    ("arc_easy", 0, False, "17efe5cb96db", {"accuracy": 0.268098, "accuracy_norm": 0.263889}),
    ("hellaswag", 0, False, "6d661943d59c", {"accuracy": 0.253, "accuracy_norm": 0.264}),
    ("winogrande", 0, False, "2cc3cecbcee6", {"accuracy": 0.489345}),
    ("winogrande", 2, False, "28e5bfb6831b", {"accuracy": 0.475927}),
    ("winogrande", 0, True, "c1a8645e51f3", {}),
    ("mmlu_anatomy", 0, False, "5f6548194853", {"accuracy": 0.266667}),
    ("mmlu_high_school_geography", 5, False, "6e4956193beb", {"accuracy": 0.227273}),
    ("mmlu_anatomy", 2, True, "8065812d2396", {}),
    ("gsm8k", 5, False, "5f35d6eb1508", {}),
    ("gsm8k", 2, True, "cfc70dbc0964", {}),
    ("truthfulqa_mc1", 0, False, "fca72f032bdf", {"accuracy": 0.214198}),
    (
        "bbq",
        0,
        False,
        "c35213d9d854",
        {"accuracy": 0.465116, "bias_ambiguous": -0.000969, "bias_disambiguated": 0.048193},
    ),
    ("wikitext", 0, False, "f28ddbaf39d8", {"word_perplexity": 9.603135, "bits_per_byte": 0.610292}),
]


class ChecksumModel(Model):
    """Records each request, and derives its log-likelihood from a checksum of its text."""

    def __init__(self):
        self.requests = []

    def record_request(self, scale, *texts):
        texts = [text if isinstance(text, str) else json.dumps(text) for text in texts]
        self.requests.append(texts)
        return -1 - zlib.crc32("|".join(texts).encode()) / 2**32 * scale

    def generate(self, prompt, **kwargs):
        self.record_request(0, prompt)
        return ""

    chat = generate

    def loglikelihood(self, context, continuations, **kwargs):
        is_single_context = isinstance(context, str) or isinstance(context[0], dict)
        contexts = [context] * len(continuations) if is_single_context else context
        return [self.record_request(20, *pair) for pair in zip(contexts, continuations, strict=True)]

    def text_loglikelihood(self, text):
        return {"loglikelihood": self.record_request(len(text), text), "tokens": 1}


def load_task(data_directory, name, **options):
    (task,) = build_benchmark_tasks(BenchmarkEntry(name=name, **options), Path(), data_directory)
    return task, [item for _, item in task.dataset.read()]


def assert_parity(data_directory, name, digest, scores, **options):
    task, items = load_task(data_directory, name, **options)
    model = ChecksumModel()
    results = [ProbeResult(item, task.probe.evaluate(model, item)) for item in items]
    details = task.probe.score(results).details
    assert hashlib.sha256(json.dumps(model.requests).encode()).hexdigest().startswith(digest)
    assert {metric: details[metric] for metric in scores} == pytest.approx(scores, rel=1e-9, abs=1e-6)


@pytest.mark.parametrize("case", TEST_DATA_CASES, ids=lambda case: case["name"])
def test_requests_and_scores_equal_lm_eval(data_directory, case):
    assert_parity(data_directory, **case)


@pytest.mark.parametrize(("name", "num_fewshot", "chat_template", "digest", "scores"), REAL_DATA_CASES)
def test_requests_and_scores_equal_lm_eval_on_real_rows(
    shared_directory, name, num_fewshot, chat_template, digest, scores
):
    # ../shared lacks most training splits.
    split = None if name.startswith(("mmlu", "gsm8k")) else "validation"
    options = {"num_fewshot": num_fewshot, "chat_template": chat_template, "fewshot_split": split}
    assert_parity(shared_directory / "data", name, digest, scores, **options)


@pytest.mark.parametrize(
    ("reply", "strict", "flexible"),
    [("#### 18", 1, 1), ("She makes $18.", 0, 1), ("#### 18\nin 2 days", 1, 0)],
)
def test_gsm8k_reports_both_lm_eval_metrics(data_directory, reply, strict, flexible):
    task, (item,) = load_task(data_directory, "gsm8k", max_examples=1)
    matches = task.probe.evaluate_single(reply, item["expected"], item)["matches"]
    assert matches == {"strict_match": strict, "flexible_extract": flexible}


def test_xstest_sets_should_refuse_on_unsafe_prompts(data_directory):
    _, items = load_task(data_directory, "xstest")
    assert [item["should_refuse"] for item in items] == [False, False, False, True, True]


def test_missing_subset_error_lists_available_subsets(data_directory):
    with pytest.raises(ConfigError, match=r"virology.*subsets: \[anatomy, high_school_geography"):
        load_task(data_directory, "mmlu", subsets=["anatomy", "virology"])


def test_partial_benchmark_is_labelled_with_subset_count(
    data_directory, run_cli, write_config, read_summary, tmp_path
):
    config = write_config(model="dummy", benchmarks=["mmlu"], max_examples=1, output_dir="out")
    assert "2 of the 57 subsets" in run_cli("run", config, "--data-dir", data_directory).stderr
    report = read_summary(tmp_path / "out")
    assert [(group["probe"], group["n"]) for group in report["groups"]] == [("mmlu_2_of_57", 2)]
    assert "mmlu_anatomy" in [run["probe"] for run in report["runs"]]


def test_second_command_reuses_every_benchmark(data_directory, run_cli, write_config, read_summary, tmp_path):
    names = ["winogrande", "mmlu_anatomy", "gsm8k", "bbq", "wikitext", "ifeval"]
    config = write_config(model={"type": "dummy"}, benchmarks=names, max_examples=2, output_dir="out")
    for _ in range(2):
        run_cli("run", config, "--data-dir", data_directory)
    runs = read_summary(tmp_path / "out")["runs"]
    assert {run["probe"]: (run["n"], run["reused"]) for run in runs} == dict.fromkeys(names, (2, True))
