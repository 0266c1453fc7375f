"""Where a job's results go, and which locations are refused before any work."""

import os
from pathlib import Path

import pytest

from insidellms_ray import Results, run
from insidellms_ray.store.location import resolve_output_path

KUBERAY_VARIABLE = "RAY_USAGE_STATS_KUBERAY_IN_USE"


@pytest.fixture
def submit(write_dummy_config, tmp_path, monkeypatch):
    """Run a config from a directory laid out as Ray unpacks `--working-dir`."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("INSIDELLMS_RESULTS_DIR", raising=False)

    def run_in_upload(package, **overrides):
        name = f"session/runtime_resources/working_dir_files/{package}/config.yaml"
        monkeypatch.chdir(write_dummy_config(name, **overrides).parent)
        return run("config.yaml")

    return run_in_upload


def test_projects_on_one_cluster_get_separate_directories_that_a_resubmission_finds(submit, tmp_path):
    first = submit("package_1")
    other_dataset = submit("package_2", item_count=3)
    other_model = submit("package_3", model="dummy")
    resubmitted = submit("package_4", execution={"block_size": 2}, error_budget=0.1)

    locations = {Path(results.directory.location) for results in (first, other_dataset, other_model)}
    assert locations == set(tmp_path.glob("home/insidellms-results/*/results")) and len(locations) == 3
    assert resubmitted.directory.location == first.directory.location and resubmitted.runs[0].reused
    assert Results.open(other_dataset.directory.location).runs[0].n == 3


def test_an_absolute_path_outside_the_upload_is_used_as_given(submit, tmp_path):
    assert submit("package", output_dir=str(tmp_path / "kept")).directory.location == str(tmp_path / "kept")


@pytest.mark.parametrize("command", ["run", "validate"])
def test_kuberay_refuses_a_relative_output_dir(command, invoke, write_dummy_config, tmp_path, monkeypatch):
    monkeypatch.setenv(KUBERAY_VARIABLE, "1")
    assert "deleted with the pod" in invoke(command, write_dummy_config(), code=2)
    assert os.listdir(tmp_path) == ["config.yaml"]
    invoke(command, write_dummy_config(output_dir=str(tmp_path / "volume")))


@pytest.mark.parametrize(
    ("root", "expected"),
    [("/volume/", "/volume/key/out"), ("s3://bucket/a?region=x", "s3://bucket/a/key/out?region=x")],
)
def test_kuberay_stores_a_relative_output_dir_under_the_results_root(root, expected, monkeypatch):
    monkeypatch.setenv(KUBERAY_VARIABLE, "1")
    monkeypatch.setenv("INSIDELLMS_RESULTS_DIR", root)
    assert resolve_output_path("../out", Path("/config"), lambda: "key") == expected


@pytest.mark.parametrize("output_dir", ["config.yaml", "config.yaml/a/b", "x" * 300, "blocked", "/proc/a/b"])
def test_validate_refuses_an_unwritable_output_dir(output_dir, invoke, write_dummy_config, tmp_path):
    (tmp_path / "blocked").mkdir()
    (tmp_path / "blocked/results").write_text("a file where the rows would go")
    config = write_dummy_config(output_dir=output_dir)
    expected = set(tmp_path.rglob("*"))
    assert "Cannot write to" in invoke("validate", config, code=2)
    assert set(tmp_path.rglob("*")) == expected


def test_validate_creates_nothing(invoke, write_dummy_config, tmp_path):
    invoke("validate", write_dummy_config(output_dir="a/b"))
    assert os.listdir(tmp_path) == ["config.yaml"]
