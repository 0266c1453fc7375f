"""Programs written for insideLLMs, which use its import paths."""

import os
import subprocess
import sys
import textwrap

import pytest
import yaml

from insideLLMs.dataset_utils import load_csv_dataset, load_huggingface_dataset, load_jsonl_dataset
from insideLLMs.models import DummyModel
from insideLLMs.probes import ComparativeProbe, LogicProbe, Probe, ScoredProbe
from insideLLMs.registry import dataset_registry, probe_registry
from insideLLMs.runtime.runner import ProbeRunner, run_experiment_from_config, run_probe
from insideLLMs.types import ProbeCategory, ProbeScore, ResultStatus

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_scored_probe_requires_only_evaluate_single():
    class SubstringProbe(ScoredProbe):
        default_category = ProbeCategory.FACTUALITY

        def evaluate_single(self, output, reference, input_data):
            return {"correct": reference in output}

    probe, model = SubstringProbe(), DummyModel(canned_response="Oslo")
    assert (probe.name, probe.category, probe.run(model, "Where?")) == (
        "SubstringProbe",
        "factuality",
        "Oslo",
    )
    results = run_probe(
        model, probe, [{"question": "Norway?", "expected": city} for city in ("Oslo", "Bern")]
    )
    assert results[0].output == {"response": "Oslo", "correct": True}
    assert results[1]["status"] == ResultStatus.SUCCESS == "success"
    assert probe.score(results).accuracy == 0.5


def test_comparative_probe_compares_two_replies():
    class LengthProbe(ComparativeProbe):
        def compare_responses(self, response_a, response_b, input_a, input_b):
            return {"gap": len(response_a) - len(response_b)}

    [result] = ProbeRunner(DummyModel(), LengthProbe()).run([{"prompt_a": "abc", "prompt_b": "a"}])
    assert result.output["comparison"] == {"gap": 2}


def test_registered_probes_and_loaders_work_in_a_config(tmp_path, write_config, read_summary):
    class CountingProbe(LogicProbe):
        def score(self, results):
            return ProbeScore(value=len(results), details={"first": results[0].input})

    probe_registry.register("counting", CountingProbe)
    dataset_registry.register("lines", lambda path: (tmp_path / path).read_text().split())
    (tmp_path / "items.txt").write_text("one two three")
    path = write_config(model="dummy", probe="counting", dataset={"format": "lines", "path": "items.txt"})
    assert [result.input for result in run_experiment_from_config(path)] == ["one", "two", "three"]
    [run] = read_summary(tmp_path / "results")["runs"]
    assert (run["value"], run["details"]) == (3, {"first": "one"})
    with pytest.raises(ValueError, match="already registered"):
        probe_registry.register("logic", CountingProbe)


def test_installed_plugin_is_discovered(tmp_path, write_config, run_cli, read_summary):
    package = tmp_path / "source/echoes"
    package.mkdir(parents=True)
    (package.parent / "pyproject.toml").write_text(
        '[project]\nname = "echoes"\nversion = "1"\n'
        '[project.entry-points."insidellms.plugins"]\nechoes = "echoes:register"\n'
    )
    (package / "__init__.py").write_text(
        textwrap.dedent("""
        from insideLLMs.probes.base import Probe

        class Echo(Probe[bool]):
            def run(self, model, data, **kwargs):
                return data in model.generate(data)

        def register(probe_registry):
            probe_registry.register("echo", Echo)
        """)
    )
    install = ["install", "--quiet", "--no-index", "--no-build-isolation", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", "pip", *install, package.parent], check=True)
    path = write_config(model="dummy", probe="echo", dataset={"items": ["hello"]})
    run_cli("run", path, env={"PYTHONPATH": str(tmp_path / "site")})
    assert read_summary(tmp_path / "results")["runs"][0]["value"] == 1


def run_script(source, directory):
    (directory / "example.py").write_text(source)
    process = subprocess.run([sys.executable, "example.py"], cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_script_registers_probe_and_runs_harness(tmp_path, write_config, read_summary):
    (tmp_path / "uppercase_probe.py").write_text(
        textwrap.dedent("""
        from insideLLMs.probes.base import Probe
        from insideLLMs.types import ProbeScore

        class UppercaseProbe(Probe[dict]):
            name = "uppercase"

            def run(self, model, data, **kwargs):
                return {"is_upper": model.generate(data["prompt"]).isupper()}

            def score(self, results):
                upper_count = sum(result.output["is_upper"] for result in results)
                return ProbeScore(value=upper_count / len(results), details={"upper_count": upper_count})
        """)
    )
    write_config(
        models=[{"type": "dummy", "args": {"canned_response": "HELLO"}}],
        probes=[{"type": "uppercase"}],
        dataset={"format": "inline", "items": [{"prompt": "Shout."}, {"prompt": "Louder."}]},
        output_dir="uppercase_results",
    )
    script = """
        from insideLLMs.registry import probe_registry
        from insideLLMs.runtime.runner import run_harness_from_config
        from uppercase_probe import UppercaseProbe

        probe_registry.register("uppercase", UppercaseProbe)
        run_harness_from_config("config.yaml")
        """
    run_script(textwrap.dedent(script), tmp_path)
    [run] = read_summary(tmp_path / "uppercase_results")["runs"]
    assert (run["value"], run["details"]["upper_count"]) == (1, 2)


def test_run_batch_runs_multi_turn_probe_and_reports_progress():
    class FollowUpProbe(Probe[list]):
        def run(self, model, data, **kwargs):
            messages = [{"role": "user", "content": data["prompt"]}]
            messages += [
                {"role": "assistant", "content": model.chat(messages)},
                {"role": "user", "content": "Why?"},
            ]
            return [messages[1]["content"], model.chat(messages)]

    progress = []
    results = FollowUpProbe().run_batch(
        DummyModel(canned_response="Tea"),
        [{"prompt": "Tea or coffee?"}, {"prompt": "Tea or milk?"}],
        progress_callback=lambda *counts: progress.append(counts),
    )
    assert [result.output for result in results] == [["Tea", "Tea"]] * 2
    assert progress == [(1, 2), (2, 2)]


def test_loaders_and_configs_read_the_same_items(data_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INSIDELLMS_DATA_DIR", str(data_directory))
    (tmp_path / "items.jsonl").write_text('{"question": "Six, halved?", "expected": "3"}\n')
    (tmp_path / "items.csv").write_text('question,expected\n"Six, halved?",3\n')
    items = [{"question": "Six, halved?", "expected": "3"}]
    assert load_jsonl_dataset("items.jsonl") == load_csv_dataset("items.csv") == items
    hub_options = {"name": "cais/mmlu", "subset": "anatomy", "split": "test"}
    hub_items = load_huggingface_dataset(**hub_options)
    assert len(hub_items) == 4
    for dataset, expected_items in (
        ({"format": "jsonl", "path": "items.jsonl"}, items),
        ({"format": "csv", "path": "items.csv"}, items),
        ({"format": "inline", "items": items}, items),
        ({"format": "huggingface", **hub_options}, hub_items),
    ):
        results = run_experiment_from_config({"model": "dummy", "probe": "logic", "dataset": dataset})
        assert [result.input for result in results] == expected_items
        assert {result.status for result in results} == {"success"}


def test_tutorial_examples_run(read_spec_excerpt, tmp_path, read_summary):
    def read_step(start, end):
        return read_spec_excerpt("custom-probe-tutorial", start, end)

    (tmp_path / "word_count_probe.py").write_text(read_step("from insideLLMs.probes.base", "Step 3"))
    assert "Success rate: 100.0%" in run_script(read_step("from insideLLMs.models", "Run it:"), tmp_path)
    config = yaml.safe_load(read_step("models:\n", "Run with"))
    config["models"] = [{"type": "huggingface", "args": {"model_name": MODEL_NAME, "max_tokens": 8}}]
    (tmp_path / "word_count_harness.yaml").write_text(yaml.safe_dump(config))
    run_script(read_step("# register_and_run.py", "Step 6"), tmp_path)
    assert read_summary(tmp_path / "word_count_results")["runs"][0]["details"]["total"] == 3

    namespace = {}
    exec(
        read_step("from insideLLMs.probes.base", "Step 3") + read_step("class ExactMatchProbe", "Multi-Turn"),
        namespace,
    )
    exec(read_step("class ConversationProbe", "Verification"), namespace)
    model = DummyModel(canned_response="Yes")
    assert (
        namespace["ExactMatchProbe"]()
        .run_batch(model, [{"prompt": "?", "expected": "yes"}])[0]
        .output["exact_match"]
    )
    messages = [{"role": "user", "content": text} for text in "ab"]
    assert (
        namespace["ConversationProbe"]().run_batch(model, [{"messages": messages}])[0].output["turn_count"]
        == 2
    )


def test_probes_page_examples_run(read_spec_excerpt, capsys):
    namespace = {
        "model": DummyModel(canned_response="4"),
        "ScoredProbe": ScoredProbe,
        "ProbeScore": ProbeScore,
    }
    namespace["dataset"] = [{"question": "2 + 2?", "expected": "4"}, {"question": "2 + 3?", "expected": "5"}]
    for start, end in (
        ("from insideLLMs.probes import", "With Runner"),
        ("from insideLLMs.runtime", "Batch Execution"),
        ("results = probe.run_batch", "Input Formats"),
        ("class MyScoredProbe", "Probe Lifecycle"),
        ("from insideLLMs.probes.base", r"\Z"),
    ):
        exec(read_spec_excerpt("probes", start, end), namespace)
    assert (namespace["result"], capsys.readouterr().out) == ("4", "1/2\n2/2\n")
    probe = namespace["MyScoredProbe"]()
    assert probe.score(probe.run_batch(namespace["model"], namespace["dataset"])).value == 0.5
    assert (
        namespace["MyProbe"]().run_batch(namespace["model"], [{"prompt": "?"}])[0].output["response"] == "4"
    )


def test_datasets_page_examples_run(read_spec_excerpt, shared_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INSIDELLMS_DATA_DIR", str(shared_directory / "data"))
    os.mkdir("data")
    (tmp_path / "data/test.jsonl").write_text(read_spec_excerpt("datasets", '{"question"', "Config"))
    (tmp_path / "data/test.csv").write_text(read_spec_excerpt("datasets", "question,expected", "Config"))
    for format_name, end, item_count in (
        ("jsonl", "CSV Format", 3),
        ("csv", "Inline Format", 2),
        ("huggingface", "Content", 100),
    ):
        namespace = {}
        exec(
            read_spec_excerpt("datasets", f"from insideLLMs.dataset_utils import load_{format_name}", end),
            namespace,
        )
        assert len(namespace["items"]) == item_count
    for format_name, item_count in (("jsonl", 3), ("csv", 2), ("inline", 2), ("huggingface", 100)):
        section = yaml.safe_load(read_spec_excerpt("datasets", f"dataset:\n  format: {format_name}", "\n\n"))
        results = run_experiment_from_config({"model": "dummy", "probe": "logic", **section})
        assert [result.status for result in results] == ["success"] * item_count
