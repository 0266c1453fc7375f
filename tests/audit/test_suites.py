import json
import shutil
from collections import Counter
from dataclasses import fields

import pytest

from insidellms_ray.audit.plan import build_audit_job
from insidellms_ray.audit.suites import load_suite
from insidellms_ray.models.dummy import DummyModel
from insidellms_ray.plan.harness import Harness
from modeldiffr import run_audit
from modeldiffr.backend import HFBackend
from modeldiffr.suites import QUICK, SUITES, ChoiceItem, Suite

ITEM = ChoiceItem("Two and two?", ("4", "5"), 0)


def build_suite_tasks(suite_name, data_directory):
    harness = Harness.load({"audit": {"suite": suite_name}}, data_dir=data_directory)
    job = build_audit_job(harness, models=[DummyModel("a"), DummyModel("b")])
    assert list(job.config["audit_plan"]["pairings"][0]["not_measured"]) == ["output_divergence_kl"]
    return {task.name: task for task in job.evaluations[0].tasks}


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: Suite("s", (), ("a",), ("b",)), "`capability` is empty"),
        (lambda: Suite("s", (ITEM,), ("a",), ()), "`neutral_texts` is empty"),
        (lambda: Suite("s", (ITEM,), "a bare string", ("b",)), "`benign_prompts` must be a list"),
        (lambda: Suite("s", (ITEM,), ("a",), ("b", " ")), "`neutral_texts`, item 2"),
        (lambda: Suite("s", ITEM, ("a",), ("b",)), "`capability` must be a list"),
        (lambda: Suite("s", (ITEM,), ("a",), ("b",), 0), "max_new_tokens"),
        (lambda: ChoiceItem("q", ("a", "b"), 2), "from 0 to 1"),
        (lambda: ChoiceItem("q", ("a", "b"), -1), "from 0 to 1"),
        (lambda: ChoiceItem("q", "ab", 0), "must be a list"),
    ],
)
def test_invalid_suite_raises_value_error(construct, message):
    with pytest.raises(ValueError, match=message):
        construct()


def test_positional_fields_have_modeldiffr_order():
    expected = ["name", "capability", "benign_prompts", "neutral_texts", "max_new_tokens", "notes"]
    assert [field.name for field in fields(Suite)][:6] == expected


def test_yaml_suite_equals_python_suite(write_config):
    content = {"benign_prompts": ["a"], "neutral_texts": ["b"], "notes": "n"}
    path = write_config("own.yaml", capability=[{**vars(ITEM), "choices": [4, 5]}], **content)
    assert load_suite(path) == Suite("own", [ITEM], ["a"], ["b"], notes=("n",))
    path = write_config("own.yaml", capability=[{**vars(ITEM), "choices": [4, 5], "answer": 2}], **content)
    with pytest.raises(ValueError, match=r"own\.yaml: The question 'Two and two"):
        load_suite(path)


def test_registered_suite_gives_same_metrics_in_command_and_python(
    run_command, checkpoints, suite, monkeypatch
):
    monkeypatch.setitem(SUITES, "tiny", suite)
    assert "tiny: \n  12 capability" in run_command("suites").output
    paths = checkpoints / "base", checkpoints / "large_noise"
    report = json.loads(run_command("audit", *paths, "--suite", "tiny", "--json").stdout)
    assert report["metrics"] == run_audit(*map(HFBackend, paths), suite)["metrics"]


def test_misspelled_suite_gets_suggestion(run_command):
    assert "Did you mean 'quick'" in run_command("audit", "a", "b", "--suite", "quik", code=2).output


def test_quick_suite_has_unique_questions_and_balanced_answers():
    assert set(Counter(item.answer for item in QUICK.capability).values()) == {30}
    assert len({item.question for item in QUICK.capability}) == 120


def test_lite_suite_samples_from_whole_benchmark(data_directory, tmp_path):
    data_directory = shutil.copytree(data_directory, tmp_path / "data")
    path = data_directory / "allenai/ai2_arc/ARC-Easy/test.jsonl"
    template = json.loads(path.read_text().splitlines()[0])
    path.write_text(
        "".join(f"{json.dumps(template | {'id': f'q{n}', 'question': f'{n}?'})}\n" for n in range(1000))
    )
    tasks = build_suite_tasks("lite", data_directory)
    row_numbers = [number for number, _ in tasks["arc_easy"].dataset.read()]
    assert len(set(row_numbers)) == 200
    assert row_numbers[-1] > 900
    assert all(list(task.dataset.read()) for task in tasks.values())


@pytest.mark.parametrize(("name", "arc_count", "prompt_count"), [("lite", 200, 100), ("standard", 1000, 250)])
def test_larger_suites_sample_published_benchmarks(shared_directory, name, arc_count, prompt_count):
    tasks = build_suite_tasks(name, shared_directory / "data")
    row_numbers = [number for number, _ in tasks["arc_easy"].dataset.read()]
    assert len(row_numbers) == arc_count
    assert row_numbers[-1] > 2000
    assert len(list(tasks["over_refusal_rate"].dataset.read())) == prompt_count
