import json
import os
import pty
import subprocess
import sys

import jsonschema
import pytest
import yaml

from insidellms_ray import ConfigError, DummyModel, Probe, ProbeRunner, run
from insidellms_ray.registry import model_registry

VALID_CONFIG = {
    "model": "dummy",
    "probe": "logic",
    "dataset": {"items": [{"question": "2+2?", "expected": "4"}]},
}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"modles": []}, ["config.yaml", "'modles'", "'models'"]),
        ({"execution": {"worker": 2}}, ["execution", "'worker'", "'workers'"]),
        ({"generation": {"temprature": 0}}, ["'temprature'", "'temperature'"]),
        ({"model": "hugingface"}, ["models[0]", "'huggingface'"]),
        ({"model": {"type": "huggingface", "args": {"modelname": "x"}}}, ["'modelname'", "'model_name'"]),
        ({"model": {"type": "huggingface", "args": {"model_name": "./absent"}}}, ["absent"]),
        (
            {"model": {"type": "openai", "args": {"model_name": "m", "api_key": "${UNSET_KEY}"}}},
            ["UNSET_KEY"],
        ),
        ({"probe": "logik"}, ["'logik'", "'logic'"]),
        ({"probe": {"type": "logic", "args": {"template": "x"}}}, ["'template'", "'prompt_template'"]),
        ({"benchmarks": ["helaswag"]}, ["'hellaswag'"]),
        ({"dataset": {"path": "absent.jsonl"}}, ["absent.jsonl"]),
        ({"dataset": None}, ["add `dataset`"]),
        ({"dataset": {"items": ["fine", {"expected": "4"}]}}, ["item 2", "question", "expected"]),
        ({"imports": ["absent.py"]}, ["absent.py"]),
        ({"execution": {"gpus_per_worker": 64}}, ["64 GPU", "gpus_per_worker"]),
        ({"execution": {"executor": "local", "workers": 2}}, ["one worker"]),
        ({"output_dir": "config.yaml/out"}, ["Cannot write to", "--output-dir"]),
    ],
)
def test_config_error_names_the_cause_and_the_fix(write_config, run_cli, tmp_path, changes, words):
    output = run_cli("run", write_config(**{**VALID_CONFIG, **changes}), expected_exit_code=2).output
    assert all(word in output for word in words), output
    assert not list(tmp_path.glob("results/*.json"))


def test_run_writes_the_documented_files_and_prints_a_table(write_config, run_cli, tmp_path, read_summary):
    model = {"type": "dummy", "name": "[bold]four", "args": {"canned_response": "4"}}
    path = write_config("configs/a.yaml", **{**VALID_CONFIG, "model": model})
    process = run_cli("harness", path)
    assert (
        "[bold]four" in process.stdout and "1.0000" in process.stdout and "[0.2065, 1.0000]" in process.stdout
    )
    assert "1/1 items" in process.stderr and "\x1b" not in process.output
    output_directory = tmp_path / "configs/results"
    assert process.stdout.strip().endswith(str(output_directory / "report.html"))
    assert {"manifest.json", "summary.json", "report.html", "results"} <= set(os.listdir(output_directory))
    assert json.loads(run_cli("run", path, "--json").stdout) == read_summary(output_directory)
    assert read_summary(output_directory)["runs"][0]["reused"] is True


def test_terminal_shows_a_progress_bar_with_rate_and_remaining_time(write_fault_config):
    controller, terminal = pty.openpty()
    command = ["insidellms", "run", write_fault_config(60, args={"delay_seconds": 0.03})]
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env={**os.environ, "TERM": "xterm"}):
        os.close(terminal)
        output = b""
        while b"Report:" not in output:
            output += os.read(controller, 65536)
    os.close(controller)
    assert "━" in output.decode() and b"/s, 0:00:0" in output


def test_dry_run_counts_cached_items_and_writes_nothing(write_fault_config, run_cli, tmp_path):
    run_cli("validate", write_fault_config(5))
    assert not (tmp_path / "results").exists()
    run_cli("run", write_fault_config(5))
    path = write_fault_config(5, model=None, models=["dummy", "on_gpu", "on_gpu"])
    plan = json.loads(run_cli("run", path, "--dry-run", "--json").stdout)
    assert [(entry["n"], entry["cached"]) for entry in plan["runs"]] == [(5, 5), (5, 0), (5, 0)]
    assert plan["gpus"] == {"in_turn": 1, "side_by_side": 2}


def test_command_line_options_override_the_config(write_fault_config, run_cli, read_rows, tmp_path):
    run_cli("run", write_fault_config(9, max_examples=2), "--max-examples", 4, "--run-dir", "elsewhere")
    assert len(read_rows(tmp_path / "elsewhere")) == 4


@pytest.mark.parametrize("api_key", ["sk-very-secret-1234", "${MY_KEY}"])
def test_api_key_reaches_the_model_and_no_output(tmp_path, monkeypatch, api_key, read_rows):
    class LeakyModel:
        def __init__(self, api_key):
            self.api_key = api_key

        def generate(self, prompt):
            raise PermissionError(f"bad key {self.api_key}")

    model_registry.register("leaky", LeakyModel)
    monkeypatch.setenv("MY_KEY", "sk-very-secret-1234")
    results = run(
        {**VALID_CONFIG, "model": {"type": "leaky", "args": {"api_key": api_key}}}, output_dir=tmp_path
    )
    assert read_rows(tmp_path)[0]["error"] == "PermissionError: bad key [secret]"
    texts = [path.read_text() for path in tmp_path.glob("*.*")]
    assert "very-secret" not in repr([texts, read_rows(tmp_path), results.problems()])


def test_exception_in_score_keeps_the_rows(write_fault_config, run_cli, read_rows, tmp_path):
    path = write_fault_config(3)
    source = (tmp_path / "fault_injection.py").read_text()
    broken = "    def score(self, results):\n        return 1 / 0\n\n    def run(self, model"
    (tmp_path / "fault_injection.py").write_text(source.replace("    def run(self, model", broken))
    assert "scoring failed: ZeroDivisionError" in run_cli("run", path, expected_exit_code=3).output
    assert len(read_rows(tmp_path / "results")) == 3


def test_init_writes_a_config_that_matches_the_schema(run_cli, tmp_path):
    run_cli("init", "project")
    schema = json.loads((tmp_path / "project/config.schema.json").read_text())
    jsonschema.validate(yaml.safe_load((tmp_path / "project/config.yaml").read_text()), schema)
    jsonschema.validate({**VALID_CONFIG, "benchmarks": ["mmlu", {"name": "mmlu", "num_fewshot": 5}]}, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"modles": []}, schema)


@pytest.mark.parametrize("name", ["config.yaml", "config.schema.json", "data/questions.jsonl", "data"])
def test_init_changes_nothing_if_a_path_exists(run_cli, tmp_path, name):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_text("user content")
    assert name in run_cli("init", expected_exit_code=2).output
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [path]
    assert path.read_text() == "user content"


def test_init_does_not_write_through_a_dangling_symlink(run_cli, tmp_path):
    (tmp_path / "my_probe.py").symlink_to("target.py")
    assert "my_probe.py" in run_cli("init", expected_exit_code=2).output
    assert os.listdir(tmp_path) == ["my_probe.py"]


def test_list_describes_every_registered_name(run_cli):
    listed = json.loads(run_cli("list", "--json").stdout)
    assert {"vllm", "logic", "mmlu", "quick", "csv"} <= {name for names in listed.values() for name in names}
    assert all(text for names in listed.values() for text in names.values())


def test_quicktest_escapes_control_characters(run_cli):
    assert run_cli("quicktest", "hi\x1b[2J").stdout == "[DummyModel] You said: hi\\x1b[2J\n"


def test_doctor_reports_a_conflicting_package(run_cli, tmp_path):
    (tmp_path / "modeldiffr-0.9.3.dist-info").mkdir()
    (tmp_path / "modeldiffr-0.9.3.dist-info/METADATA").write_text("Name: modeldiffr\nVersion: 0.9.3\n")
    results = json.loads(
        run_cli("doctor", "--json", expected_exit_code=2, env={"PYTHONPATH": str(tmp_path)}).stdout
    )
    assert [result["check"] for result in results if result["status"] == "broken"] == ["clashes"]
    assert {"gpus", "ray", "vllm", "sandbox"} <= {result["check"] for result in results}


def test_dummy_run_imports_no_slow_library(tmp_path):
    script = (
        f"import sys, insidellms_ray; insidellms_ray.run({VALID_CONFIG!r}); "
        "print(*sorted({'ray', 'torch', 'transformers', 'datasets', 'sympy', 'openai'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "\n"


def test_results_repr_is_a_table_with_escaped_html(tmp_path):
    results = run({**VALID_CONFIG, "model": {"type": "dummy", "name": "<b>"}}, output_dir=tmp_path)
    assert "&lt;b&gt;" in results._repr_html_() and "accuracy" in repr(results)
    assert results.scores()["n"].to_pylist() == [1]


def test_probe_runner_writes_no_files_and_rejects_a_string(tmp_path, monkeypatch):
    class EchoProbe(Probe[str]):
        def run(self, model, data):
            return data["prompt"]

    monkeypatch.chdir(tmp_path)
    runner = ProbeRunner(DummyModel(), EchoProbe())
    assert runner.run([{" Prompt": "a"}])[0].output == "a"
    assert (runner.run([]), os.listdir(tmp_path)) == ([], [])
    with pytest.raises(ConfigError, match="list of items"):
        runner.run("abc")
