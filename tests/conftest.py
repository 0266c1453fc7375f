"""Fixtures for all tests, and the assignment of tests to pytest-xdist workers."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.dataset
import pytest
import yaml

ROOT = Path(__file__).parent.parent

# The kernel tests run Triton's interpreter on CPU tensors. Triton reads this variable when it is imported.
os.environ.setdefault("TRITON_INTERPRET", "1")

# The workers already occupy the cores. torch reads this variable when it is imported, also in subprocesses.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"


def uses_ray(item):
    return bool(
        item.get_closest_marker("ray")
        or "local_cluster" in item.fixturenames
        or item.path.parent == ROOT / "tests/execution/cluster"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Group the tests for `--dist loadgroup`, which runs each group on one worker.

    The Ray tests form one group, so two clusters never compete for the cores. It is the longest group, so it
    starts first. The other tests are grouped by file, so a module-scoped fixture is created once.
    """
    items.sort(key=uses_ray, reverse=True)
    for item in items:
        group_name = "ray" if uses_ray(item) else f"{item.path.parent.name}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group_name))


@pytest.fixture(scope="session", autouse=True)
def temporary_home(tmp_path_factory):
    """Set a temporary HOME with ray_bootstrap_config.yaml, without which Ray queries cloud metadata addresses."""
    home_directory = tmp_path_factory.mktemp("home")
    (home_directory / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")))
        patch.setenv("HOME", str(home_directory))
        patch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        for name in ("RAY_ADDRESS", "INSIDELLMS_DATA_DIR", "INSIDELLMS_RESULTS_DIR", "XDG_CACHE_HOME"):
            patch.delenv(name, raising=False)
        yield home_directory


@pytest.fixture(scope="session")
def data_directory():
    """Return a directory for `--data-dir` with a few rows of each built-in benchmark."""
    return ROOT / "tests/data"


@pytest.fixture(scope="session")
def shared_directory():
    """Return the directory of real benchmark rows and reference values, which is outside the repository."""
    directory = ROOT.parent / "shared"
    if not (directory / "data").is_dir():
        pytest.skip("../shared does not exist")
    return directory


@pytest.fixture
def write_config(tmp_path):
    """Return a function that writes its keyword arguments to a YAML file and returns the path."""

    def write_yaml(name="config.yaml", **config):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(yaml.safe_dump(config))
        return path

    return write_yaml


@pytest.fixture
def run_cli(tmp_path):
    """Return a function that runs `insidellms` in a subprocess and asserts its exit code."""

    def run_command(*args, expected_exit_code=0, env=None, cwd=tmp_path):
        process = subprocess.run(
            ["insidellms", *map(str, args)],
            capture_output=True,
            text=True,
            cwd=cwd,
            env={**os.environ, **(env or {})},
            timeout=900,
        )
        process.output = process.stdout + process.stderr
        assert process.returncode == expected_exit_code, process.output
        assert "Traceback" not in process.output, process.output
        return process

    return run_command


@pytest.fixture(scope="session")
def read_rows():
    """Return a function that reads an output directory's rows with pyarrow, sorted by model, probe and index."""

    def read_parquet_rows(output_directory, *columns):
        if not any(Path(output_directory).glob("results/*/*.parquet")):
            return []
        table = pyarrow.dataset.dataset(Path(output_directory) / "results", partitioning="hive").to_table()
        table = table.sort_by([("model", "ascending"), ("probe", "ascending"), ("index", "ascending")])
        table = table.select(columns) if columns else table.drop_columns(["latency_ms", "worker"])
        return table.to_pylist()

    return read_parquet_rows


@pytest.fixture(scope="session")
def read_summary():
    """Return a function that parses an output directory's summary.json."""
    return lambda output_directory: json.loads((Path(output_directory) / "summary.json").read_text())


@pytest.fixture(scope="session")
def wait_until():
    """Return a function that polls `condition` and returns its first truthy value."""

    def poll_condition(condition, timeout=180):
        deadline = time.monotonic() + timeout
        while not (value := condition()):
            assert time.monotonic() < deadline, f"The condition was still false after {timeout} s."
            time.sleep(0.05)
        return value

    return poll_condition


@pytest.fixture
def write_fault_config(tmp_path, write_config):
    """Return a function that writes a config with the fault injection probe and `item_count` items.

    `faults` maps an item's index to the additional fields that request a fault.
    """
    shutil.copy(ROOT / "tests/fault_injection.py", tmp_path)

    def write_fault_injection_config(item_count, faults=None, args=None, **config):
        items = [{"index": index, **(faults or {}).get(index, {})} for index in range(item_count)]
        (tmp_path / "items.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
        defaults = {"model": "dummy", "imports": ["fault_injection.py"], "dataset": {"path": "items.jsonl"}}
        return write_config(
            **{**defaults, "probe": {"type": "fault_injection", "args": args or {}}, **config}
        )

    return write_fault_injection_config


@pytest.fixture(scope="session")
def local_cluster():
    """Return the class LocalCluster."""
    return runpy.run_path(str(ROOT / "cluster/local_cluster.py"))["LocalCluster"]


@pytest.fixture
def read_spec_excerpt(shared_directory):
    """Return a function that reads a specification from the text `start` up to the regular expression `end`."""

    def read_excerpt(document, start, end=r"\Z"):
        text = (shared_directory / "spec" / f"{document}.txt").read_text()
        return re.search(f"{re.escape(start)}.*?(?={end})", text, re.DOTALL)[0]

    return read_excerpt
