"""The local Ray that a job starts when it is given no cluster."""

import socket
import subprocess
import sys

import psutil
import pytest

SCRIPT = """
import faulthandler, logging, os, random, resource, signal, sys
from dataclasses import dataclass
from insidellms_ray import Model, Probe, ProbeRunner
from insidellms_ray.execution.partitioner import BlockPartitioner
from formatting import to_uppercase

@dataclass
class Output:
    text: str
    pid: int

class UppercaseModel(Model):
    def generate(self, prompt):
        return to_uppercase(prompt)

class PidProbe(Probe[Output]):
    def run(self, model, data):
        return Output(model.generate(data), os.getpid())

def get_process_state():
    return (
        dict(os.environ), random.getstate(), sys.excepthook, sys.stdout, faulthandler.is_enabled(),
        logging.getLogRecordFactory(), logging.root.level, list(logging.root.handlers),
        signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM),
        resource.getrlimit(resource.RLIMIT_NOFILE),
    )

built_blocks, built_counts, received_signals = [], [], []
iter_blocks = BlockPartitioner.iter_blocks

def record_blocks(self, block_size):
    for block in iter_blocks(self, block_size):
        built_blocks.append(block)
        yield block

BlockPartitioner.iter_blocks = record_blocks
signal.signal(signal.SIGTERM, lambda number, frame: received_signals.append(number))
expected_state = get_process_state()

runner = ProbeRunner(UppercaseModel(), PidProbe(), execution={"workers": 2, "block_size": 1})
results = runner.run(["a", "b"] * 50, progress_callback=lambda *_: built_counts.append(len(built_blocks)))

assert all(type(result.output) is Output and result.output.pid != os.getpid() for result in results), results
assert built_counts[0] < len(built_blocks) == 100, built_counts
assert get_process_state() == expected_state
signal.raise_signal(signal.SIGTERM)
assert received_signals == [signal.SIGTERM]
print(*(result.output.text for result in results[:2]))
"""


def test_four_workers_share_the_job_listen_on_loopback_and_exit(
    write_fault_config, run_cli, read_rows, wait_until, tmp_path
):
    args = {"delay_seconds": 0.1}
    command = ["insidellms", "run", write_fault_config(64, args=args, execution={"workers": 4})]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as driver:
        wait_until(lambda: read_rows(tmp_path / "results"))
        processes = [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(recursive=True)]
        pids = {process.pid for process in processes}
        hosts = {
            connection.laddr.ip
            for connection in psutil.net_connections()
            if connection.status == "LISTEN" and connection.pid in pids
        }
        stderr_lines = driver.stderr.read().splitlines()
    assert driver.returncode == 0
    assert hosts and hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert [line for line in stderr_lines if "item" not in line] == [f"Results go to {tmp_path / 'results'}"]
    wait_until(
        lambda: not any(process.is_running() and process.status() != "zombie" for process in processes), 30
    )
    assert len({row["worker"] for row in read_rows(tmp_path / "results", "worker")}) == 4

    run_cli("run", write_fault_config(64, args=args), "--output-dir", "single")
    assert read_rows(tmp_path / "results") == read_rows(tmp_path / "single")


@pytest.mark.slow
def test_script_without_main_guard_streams_blocks_and_keeps_its_process_state(tmp_path):
    (tmp_path / "formatting.py").write_text("def to_uppercase(text):\n    return text.upper()\n")
    (tmp_path / "script.py").write_text(SCRIPT)
    result = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=300
    )
    assert result.stdout == "A B\n", result.stderr
    assert "Warning" not in result.stderr


def test_no_block_is_queued_behind_a_busy_worker(write_fault_config, run_cli, read_rows, tmp_path):
    path = write_fault_config(
        12,
        {0: {"fault": "wait for the other items", "item_count": 12}},
        execution={"workers": 2, "block_size": 1, "item_timeout": 60},
    )
    run_cli("run", path, env={"FAULT_INJECTION_LOG": str(tmp_path / "log")})
    first, *others = (row["worker"] for row in read_rows(tmp_path / "results", "worker"))
    assert len(others) == 11 and first not in others


@pytest.mark.slow
def test_rounds_that_end_at_the_crash_limit_lose_no_item(write_fault_config, read_rows, tmp_path):
    faults = {index: {"fault": "exit"} for index in (1, 2, 3)}
    path = write_fault_config(20, faults, execution={"executor": "ray", "workers": 1, "block_size": 1})
    script = "from insidellms_ray.execution import pool; pool.MAX_CRASHES = 0; import insidellms_ray.cli as c; c.main()"
    result = subprocess.run(
        [sys.executable, "-c", script, "run", path], capture_output=True, text=True, timeout=300
    )
    assert "Retrying 19 item(s)" in result.stderr, result.stderr
    assert [row["index"] for row in read_rows(tmp_path / "results") if row["status"] == "success"] == [
        0,
        *range(4, 20),
    ]


def test_unreachable_ray_address_is_a_config_error(write_fault_config, run_cli):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused_socket.getsockname()[1]}"
        for value, message in ((address, "does not answer"), (f"http://{address}", "ray job submit")):
            assert (
                message
                in run_cli(
                    "run", write_fault_config(1), env={"RAY_ADDRESS": value}, expected_exit_code=2
                ).output
            )
