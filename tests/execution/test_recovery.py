"""Recovery from faults on one machine without Ray."""

import os
import re
import signal
import subprocess
import threading
from dataclasses import replace

import psutil
import pytest

from insidellms_ray import DummyModel, Probe, ProbeRunner
from insidellms_ray.errors import EngineError
from insidellms_ray.execution.local import LocalExecutor


class Echo(Probe[str]):
    def run(self, model, data):
        return model.generate(str(data))


@pytest.mark.parametrize(("fault", "status"), [("exit", "error"), ("sleep", "timeout")])
def test_only_the_item_that_crashes_or_hangs_fails(
    write_fault_config, run_cli, read_rows, tmp_path, fault, status
):
    result = run_cli(
        "run",
        write_fault_config(40, {7: {"fault": fault}}, execution={"item_timeout": 1}),
        expected_exit_code=3,
    )
    assert "1 of 40 items failed. Item 7" in result.output
    expected = [status if index == 7 else "success" for index in range(40)]
    assert [row["status"] for row in read_rows(tmp_path / "results")] == expected


def test_twenty_crashing_items_give_twenty_item_errors(write_fault_config, run_cli, read_rows, tmp_path):
    run_cli(
        "run", write_fault_config(24, {index: {"fault": "exit"} for index in range(20)}), expected_exit_code=3
    )
    assert [row["status"] for row in read_rows(tmp_path / "results")] == ["error"] * 20 + ["success"] * 4


@pytest.fixture
def simulate_crashes(monkeypatch):
    """Make the executor lose each block that has one of the given indices, without the cost of a process."""
    run_round, crashed_blocks = LocalExecutor.run_round, []

    def install(crashing_indices):
        def iter_surviving_blocks(round_):
            crash_count = 0
            for block_id, block in enumerate(round_.blocks):
                round_.started_block_ids.add(block_id)
                if crashing_indices.isdisjoint(block["index"].to_pylist()):
                    yield block
                    continue
                crashed_blocks.append(block)
                crash_count += 1
                if crash_count == round_.max_crashes:
                    return

        def run_with_crashes(executor, round_):
            blocks = iter_surviving_blocks(round_)
            return run_round(executor, replace(round_, blocks=blocks, started_block_ids=set()))

        monkeypatch.setattr(LocalExecutor, "run_round", run_with_crashes)
        return crashed_blocks

    return install


@pytest.mark.parametrize(
    ("item_count", "crashing_indices", "block_size"),
    [(200, range(200), None), (600, range(200), 4), (1000, range(0, 1000, 5), None)],
)
def test_two_hundred_crashing_items_give_two_hundred_item_errors(
    simulate_crashes, item_count, crashing_indices, block_size
):
    crashed_blocks = simulate_crashes(set(crashing_indices))
    results = ProbeRunner(DummyModel(), Echo(), execution={"block_size": block_size}).run(range(item_count))
    assert [index for index, result in enumerate(results) if result.error] == list(crashing_indices)
    assert len(results) == item_count and len(crashed_blocks) < 3 * 200


def test_model_that_crashes_on_every_item_stops_after_a_sample(simulate_crashes):
    crashed_blocks = simulate_crashes(set(range(5000)))
    with pytest.raises(EngineError, match="each of 32 randomly chosen items crashed"):
        ProbeRunner(DummyModel(), Echo()).run(range(5000))
    assert len(crashed_blocks) < 50


def test_stall_timeout_from_python_stops_an_item_that_holds_the_gil():
    class Backtracking(Probe[bool]):
        def run(self, model, data):
            return bool(re.match(r"(a+)+b", data))

    runner = ProbeRunner(DummyModel(), Backtracking(), execution={"stall_timeout": 2, "block_size": 1})
    first, second, third = runner.run(["ab", "a" * 64, "b"])
    assert (first.output, third.output) == (True, False)
    assert "Item 1" in second.error and "stall_timeout=2 s" in second.error


@pytest.mark.parametrize("method", ["load", "generate"])
def test_stall_timeout_applies_in_the_driver_process(method):
    released = threading.Event()  # It cannot be pickled, so the worker has to run in this process.

    def hang(self, *args, **kwargs):
        released.wait()

    model = type("HangingModel", (DummyModel,), {method: hang})()
    try:
        with pytest.raises(EngineError, match=r"no progress for 0.5 s.*stall_timeout"):
            ProbeRunner(model, Echo(), execution={"stall_timeout": 0.5}).run(["a"])
    finally:
        released.set()


def test_zero_gpus_per_worker_hides_the_gpus(write_fault_config, run_cli, read_rows, tmp_path):
    path = write_fault_config(
        1, {0: {"fault": "read CUDA_VISIBLE_DEVICES"}}, execution={"gpus_per_worker": 0}
    )
    run_cli("run", path, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert read_rows(tmp_path / "results", "output") == [{"output": '{"devices":""}'}]


def test_failed_items_are_reported_and_retried_before_the_others_are_regraded(
    write_fault_config, run_cli, read_rows, read_summary, tmp_path
):
    items = {n: {"fault": "fail"} for n in (0, 2)}
    result = run_cli("run", write_fault_config(10, items), expected_exit_code=3)
    assert "0.6250" in result.stdout and "0.5000 with those as 0" in result.stdout
    run_cli("run", write_fault_config(10, items, error_budget=0.2, output_dir="within-budget"))
    run_cli(
        "run",
        write_fault_config(10, items),
        env={"FAULT_INJECTION_DISABLED": "1", "FAULT_INJECTION_LOG": str(tmp_path / "log")},
    )
    assert (tmp_path / "log").read_text().split() == list("0213456789")
    assert [row["index"] for row in read_rows(tmp_path / "results")] == list(range(10))
    assert read_summary(tmp_path / "results")["runs"][0]["value"] == 0.5


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_killed_driver_leaves_no_process_and_resumes(
    write_fault_config, run_cli, read_rows, wait_until, tmp_path, signal_number
):
    path, output_directory = write_fault_config(150, args={"delay_seconds": 0.02}), tmp_path / "results"
    with subprocess.Popen(["insidellms", "run", path], stderr=subprocess.DEVNULL) as driver:
        wait_until(lambda: read_rows(output_directory))
        children = psutil.Process(driver.pid).children(recursive=True)
        os.kill(driver.pid, signal_number)
    wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children), 30)
    stored = {row["index"] for row in read_rows(output_directory)}
    assert children and len(stored) < 150

    run_cli(
        "run",
        write_fault_config(150, args={"delay_seconds": 0.02}, execution={"block_size": 7}),
        env={"FAULT_INJECTION_LOG": "log"},
    )
    assert set(map(int, (tmp_path / "log").read_text().split())) == set(range(150)) - stored
    assert [row["output"] for row in read_rows(output_directory)] == [
        f'{{"reply":"[DummyModel] You said: item {n}","score":{n % 2}}}' for n in range(150)
    ]


@pytest.mark.parametrize("failure", ["raise", "exit"])
def test_failed_model_load_is_retried(write_fault_config, run_cli, read_summary, tmp_path, failure):
    model = {
        "type": "failing_load",
        "args": {"counter_path": str(tmp_path / "loads"), "failure_count": 1, "failure": failure},
    }
    run_cli("run", write_fault_config(4, model=model))
    assert read_summary(tmp_path / "results")["runs"][0]["value"] == 0.5


@pytest.mark.parametrize(
    ("failure", "message"), [("raise", "the weights are corrupt"), ("exit", "exit code 9")]
)
def test_model_that_never_loads_reports_the_cause_and_other_models_finish(
    write_fault_config, run_cli, read_summary, tmp_path, failure, message
):
    model = {
        "type": "failing_load",
        "args": {"counter_path": str(tmp_path / "loads"), "failure_count": 99, "failure": failure},
    }
    assert (
        message
        in run_cli(
            "run", write_fault_config(4, model=None, models=[model, "dummy"]), expected_exit_code=3
        ).output
    )
    runs = read_summary(tmp_path / "results")["runs"]
    assert [(run["value"], run["missing"]) for run in runs] == [(None, 4), (0.5, 0)]
    assert (tmp_path / "loads").read_text() == "xx"
