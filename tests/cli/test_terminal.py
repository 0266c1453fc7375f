"""Output and exit codes with narrow locales, closed pipes and unexpected exceptions."""

import json
import os
import subprocess

import pytest

from insidellms_ray import run

PROBES = """
from insidellms_ray import Probe
class PrintingProbe(Probe):
    def run(self, model, data):
        print("\\u2603")
        return True
class FailingSetupProbe(PrintingProbe):
    def __init__(self, api_key):
        self.key = api_key
    def check_setup(self):
        raise RuntimeError(f"{self.key} was rejected")
class FailingItemProbe(PrintingProbe):
    def check_item(self, data):
        data["question"]
"""


@pytest.fixture
def write_probe_config(tmp_path, write_config):
    (tmp_path / "custom.py").write_text(PROBES)
    model = {"type": "dummy", "name": "é☃"}
    return lambda probe: write_config(
        model=model, imports=["custom.py"], probe=probe, dataset={"items": [{"a": 1}]}
    )


@pytest.fixture
def run_with_closed_pipe(tmp_path):
    """Return the exit code of a command whose standard output and standard error have no reader."""
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    yield lambda *args: subprocess.call(
        ["insidellms", *map(str, args)], stdout=write_descriptor, stderr=write_descriptor, cwd=tmp_path
    )
    os.close(write_descriptor)


def test_ascii_locale_does_not_fail_a_run(write_probe_config, run_cli):
    path, environment = write_probe_config("PrintingProbe"), {"PYTHONIOENCODING": "ascii"}
    assert "1.0000" in run_cli("run", path, env=environment).stdout
    assert json.loads(run_cli("run", path, "--json", env=environment).stdout)["runs"][0]["model"] == "é☃"


def test_run_completes_with_closed_pipes(write_probe_config, run_with_closed_pipe, read_summary, tmp_path):
    assert run_with_closed_pipe("run", write_probe_config("PrintingProbe")) == 0
    assert read_summary(tmp_path / "results")["complete"]
    assert run_with_closed_pipe("export", "results", "--output", "-") == 0


@pytest.mark.parametrize(
    ("args", "exit_code"), [(["--help"], 0), (["schema"], 0), (["--unknown"], 2), (["run", "absent.yaml"], 2)]
)
def test_closed_pipes_do_not_change_the_exit_code(run_with_closed_pipe, args, exit_code):
    assert run_with_closed_pipe(*args) == exit_code


def test_closed_pipes_do_not_change_the_result_of_a_gate(run_with_closed_pipe, tmp_path):
    items = [{"question": f"What is {number} + {4 - number}?", "expected": "4"} for number in range(20)]
    for name, reply in (("correct", "4"), ("incorrect", "5")):
        model = {"type": "dummy", "args": {"canned_response": reply}}
        run({"model": model, "probe": "logic", "dataset": {"items": items}}, output_dir=tmp_path / name)
    assert run_with_closed_pipe("diff", "incorrect", "correct", "--fail-on-regressions") == 0
    assert run_with_closed_pipe("diff", "correct", "incorrect", "--fail-on-regressions") == 1


@pytest.mark.parametrize(
    ("command", "exit_code"),
    [
        ("list datasets >&- 2>&-", 0),
        ("schema >/dev/full", 3),
        ("--help >/dev/full", 3),
        ("run x 2>/dev/full", 2),
    ],
)
def test_unwritable_streams_never_exit_with_1(command, exit_code, tmp_path):
    if "/dev/full" in command and not os.path.exists("/dev/full"):
        pytest.skip("/dev/full does not exist")
    assert subprocess.call(f"insidellms {command}", shell=True, cwd=tmp_path) == exit_code


@pytest.mark.parametrize("statement", ["raise SystemExit(1)", "raise SystemExit(0)", "raise GeneratorExit"])
def test_base_exception_in_user_module_is_reported_as_an_error(write_probe_config, tmp_path, statement):
    path = write_probe_config("PrintingProbe")
    (tmp_path / "custom.py").write_text(statement)
    process = subprocess.run(["insidellms", "run", path], capture_output=True, text=True)
    assert process.returncode in (2, 3)
    assert process.stderr.startswith("Error: ")


def test_failing_probe_check_exits_with_2_and_redacts_the_key(write_probe_config, run_cli):
    path = write_probe_config({"type": "FailingSetupProbe", "args": {"api_key": "sk-123456"}})
    output = run_cli("validate", path, expected_exit_code=2).output
    assert "[secret] was rejected" in output and "sk-123456" not in output
    assert (
        "KeyError('question')"
        in run_cli("validate", write_probe_config("FailingItemProbe"), expected_exit_code=2).output
    )
