"""Run the `insidellms` command in a subprocess and measure it. The benchmark scripts import this module."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

COMMAND = str(Path(sys.executable).with_name("insidellms"))
WORKLOADS = str(Path(__file__).with_name("workloads.py"))


@dataclass(frozen=True)
class RunMeasurement:
    """`seconds` is the command's wall-clock time, and `peak_bytes` is the driver's peak resident memory."""

    seconds: float
    peak_bytes: int
    output_directory: Path

    def sum_run_field(self, field: str) -> float:
        """Return the sum of `field` over the `runs` entries of summary.json."""
        runs = json.loads((self.output_directory / "summary.json").read_text())["runs"]
        return sum(run[field] for run in runs)

    def read_rows(self, *columns: str) -> pa.Table:
        return pq.read_table(self.output_directory / "results", columns=["index", *columns]).sort_by("index")


@contextlib.contextmanager
def use_temporary_home() -> Iterator[Path]:
    """Yield a temporary directory that is also HOME, and restore the environment afterwards.

    It contains ray_bootstrap_config.yaml, without which Ray queries cloud metadata addresses.
    """
    original_environment = dict(os.environ)
    with tempfile.TemporaryDirectory() as directory:
        (Path(directory) / "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
        os.environ["HOME"] = directory
        try:
            yield Path(directory)
        finally:
            os.environ.clear()
            os.environ.update(original_environment)


def write_config(parent_directory: Path, **config: Any) -> Path:
    """Write `config` to a new subdirectory, so that its run reuses no stored result, and return its path."""
    path = Path(tempfile.mkdtemp(dir=parent_directory)) / "config.yaml"
    path.write_text(yaml.safe_dump(config))
    return path


def write_items(path: Path, count: int) -> dict[str, str]:
    """Write `count` addition questions for the logic probe, and return the config's `dataset` section."""
    with path.open("w") as file:
        file.writelines(f'{{"question": "What is {n} + 1?", "expected": "{n + 1}"}}\n' for n in range(count))
    return {"path": str(path)}


def measure_command(*command: object, **popen_options: Any) -> tuple[float, int]:
    """Return the wall-clock seconds of `command`, and the peak resident bytes of its process, sampled at 10 Hz."""
    start_time, peak_bytes = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(list(map(str, command)), stdout=log, stderr=log, **popen_options)
        while True:
            with contextlib.suppress(psutil.Error):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
            with contextlib.suppress(psutil.TimeoutExpired):
                exit_code = process.wait(0.1)
                break
        if exit_code:
            log.seek(0)
            raise subprocess.SubprocessError(f"{command} exited with code {exit_code}:\n{log.read()[-3000:]}")
    return time.perf_counter() - start_time, peak_bytes


def run_config(config_path: Path, executable: str | Path = COMMAND) -> RunMeasurement:
    return RunMeasurement(*measure_command(executable, "run", config_path), config_path.with_name("results"))
