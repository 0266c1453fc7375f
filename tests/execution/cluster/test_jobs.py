"""One node with two logical GPUs, and its job server."""

import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest


@pytest.fixture(scope="module")
def cluster(local_cluster):
    with local_cluster(workers=1, cpus=2, gpus=2, dashboard=True) as cluster:
        yield cluster


def run_job_command(cluster, directory, *args):
    command = ["ray", "job", *map(str, args)]
    result = subprocess.run(
        command, cwd=directory, env=cluster.env, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_submitted_job_uses_both_gpus_and_keeps_its_results(cluster, write_fault_config, read_rows, tmp_path):
    model = {"type": "huggingface", "args": {"model_name": "distilbert/distilgpt2", "device": "cpu"}}
    write_fault_config(16, model=model, generation={"max_new_tokens": 4}, execution={"gpus_per_worker": 1})
    submit = ("submit", "--working-dir", ".", "--", "insidellms", "run", "config.yaml")
    output = run_job_command(cluster, tmp_path, *submit)
    [output_directory] = cluster.home_directory.glob("insidellms-results/*/results")
    assert f"Results: {output_directory}" in output
    assert len({row["worker"] for row in read_rows(output_directory, "worker")}) == 2
    assert [row["status"] for row in read_rows(output_directory)] == ["success"] * 16

    (tmp_path / "notes.txt").write_text("A changed upload gets another temporary directory.")
    expected_rows = read_rows(output_directory)
    assert f"Results: {output_directory}" in run_job_command(cluster, tmp_path, *submit)
    assert read_rows(output_directory) == expected_rows


@pytest.mark.slow
def test_stopped_job_keeps_its_rows_and_explains_how_to_resume(
    cluster, write_fault_config, read_rows, wait_until, tmp_path
):
    write_fault_config(2000, args={"delay_seconds": 0.05}, output_dir="../stopped")
    submit = ("submit", "--no-wait", "--submission-id", "slow", "--working-dir", ".")
    run_job_command(cluster, tmp_path, *submit, "--", "insidellms", "run", "config.yaml")
    [output_directory] = wait_until(lambda: list(cluster.home_directory.glob("insidellms-results/*/stopped")))
    row_count = len(wait_until(lambda: read_rows(output_directory)))
    run_job_command(cluster, tmp_path, "stop", "slow")
    assert "Run the same command again" in run_job_command(cluster, tmp_path, "logs", "slow")
    assert row_count <= len(read_rows(output_directory)) < 2000


@pytest.mark.slow
def test_simultaneous_jobs_keep_their_working_directory(cluster, write_fault_config, read_rows, tmp_path):
    script = "import os, sys, insidellms_ray; insidellms_ray.run('config.yaml', output_dir=sys.argv[1]); os.getcwd()"
    write_fault_config(8, model="on_gpu", execution={"workers": 1})
    submit = ("submit", "--working-dir", ".", "--", "python", "-c", script)
    with ThreadPoolExecutor() as executor:
        list(
            executor.map(lambda name: run_job_command(cluster, tmp_path, *submit, name), ["first", "second"])
        )
    for name in ("first", "second"):
        [output_directory] = cluster.home_directory.glob(f"insidellms-results/*/{name}")
        assert [row["status"] for row in read_rows(output_directory)] == ["success"] * 8


def test_three_models_share_two_gpus_and_survive_the_failure_of_a_fourth(
    cluster, write_fault_config, run_cli, read_summary, tmp_path
):
    models = [{"type": "on_gpu", "args": {"canned_response": text}} for text in "abc"]
    failing_model = {
        "type": "failing_load",
        "args": {"counter_path": str(tmp_path / "loads"), "failure_count": 99},
    }
    result = run_cli(
        "run",
        write_fault_config(8, model=None, models=[failing_model, *models]),
        env=cluster.env,
        expected_exit_code=3,
    )
    assert "the weights are corrupt" in result.output
    assert [run["value"] for run in read_summary(tmp_path / "results")["runs"]] == [None, 0.5, 0.5, 0.5]


@pytest.mark.slow
def test_worker_that_crashes_while_loading_is_replaced(
    cluster, write_fault_config, run_cli, read_summary, tmp_path
):
    model = {
        "type": "failing_load",
        "args": {"counter_path": str(tmp_path / "loads"), "failure_count": 1, "failure": "exit"},
    }
    run_cli("run", write_fault_config(4, model=model), env=cluster.env)
    assert read_summary(tmp_path / "results")["runs"][0]["value"] == 0.5


@pytest.mark.slow
def test_model_that_always_crashes_while_loading_stops_without_ray_notices(
    cluster, write_fault_config, run_cli, tmp_path
):
    args = {"counter_path": str(tmp_path / "loads"), "failure_count": 99, "failure": "exit"}
    output = run_cli(
        "run",
        write_fault_config(4, model={"type": "failing_load", "args": args}),
        env=cluster.env,
        expected_exit_code=3,
    ).output
    assert "worker processes crashed" in output and "raylet" not in output


def test_worker_without_gpus_sees_none(cluster, write_fault_config, run_cli, read_rows, tmp_path):
    path = write_fault_config(
        1, {0: {"fault": "read CUDA_VISIBLE_DEVICES"}}, model=None, models=["dummy", "on_gpu"]
    )
    run_cli("run", path, env=cluster.env)
    devices = {json.loads(row["output"])["devices"] for row in read_rows(tmp_path / "results")}
    assert devices in ({"", "0"}, {"", "1"})


def test_wrong_token_is_a_config_error(cluster, write_fault_config, run_cli):
    output = run_cli(
        "run", write_fault_config(1), env={**cluster.env, "RAY_AUTH_TOKEN": "0" * 64}, expected_exit_code=2
    ).output
    assert "RAY_AUTH_TOKEN" in output and "0" * 64 not in output


@pytest.mark.parametrize(("timeout", "message"), [(0, "has 2 GPU"), (1, "could not fit .* after 1 s")])
def test_requesting_more_gpus_than_exist_is_an_error(cluster, write_fault_config, run_cli, timeout, message):
    path = write_fault_config(8, model="on_gpu", execution={"workers": 3, "wait_for_resources": timeout})
    assert re.search(message, run_cli("run", path, env=cluster.env, expected_exit_code=2).output)


def test_only_the_items_that_crash_or_hang_an_actor_fail(
    cluster, write_fault_config, run_cli, read_rows, tmp_path
):
    path = write_fault_config(
        24, {7: {"fault": "exit"}, 20: {"fault": "sleep"}}, model="on_gpu", execution={"item_timeout": 1}
    )
    result = run_cli("run", path, "--json", env=cluster.env, expected_exit_code=3)
    assert json.loads(result.stdout)["runs"][0]["errors"] == 2  # Ray's crash notices stay out of stdout.
    failed = {row["index"]: row["status"] for row in read_rows(tmp_path / "results") if row["error"]}
    assert failed == {7: "error", 20: "timeout"}
    assert len(read_rows(tmp_path / "results")) == 24


def test_killed_actor_and_killed_driver_lose_no_row(
    cluster, write_fault_config, run_cli, read_rows, wait_until, tmp_path
):
    output_directory, args = tmp_path / "results", {"delay_seconds": 0.05}
    command = ["insidellms", "run", write_fault_config(300, args=args, model="on_gpu")]
    with subprocess.Popen(command, env=cluster.env, stderr=subprocess.DEVNULL) as driver:
        try:
            worker_name = wait_until(lambda: read_rows(output_directory, "worker"))[0]["worker"]
            os.kill(int(worker_name.rpartition(":")[2]), 9)
            wait_until(lambda: len(read_rows(output_directory)) > 100)
        finally:
            driver.kill()
    assert len(read_rows(output_directory)) < 300
    run_cli(
        "run", write_fault_config(300, args=args, model="on_gpu", execution={"workers": 1}), env=cluster.env
    )
    assert [(row["index"], row["status"]) for row in read_rows(output_directory)] == [
        (n, "success") for n in range(300)
    ]


@pytest.mark.slow
def test_submitted_job_resumes_a_task_directory_after_a_kill(cluster, read_rows, wait_until, tmp_path):
    files = {
        "tasks/echo.yaml": "task: echo\ncustom_dataset: !function utils.load\ntest_split: test\n"
        "doc_to_text: text\ndoc_to_target: text\nprocess_results: !function utils.grade\n"
        "metric_list: [{metric: even, aggregation: mean, higher_is_better: true}]",
        "tasks/utils.py": "import datasets, os, pathlib\n"
        "def load(**metadata):\n"
        f"    pathlib.Path({str(tmp_path / 'driver.pid')!r}).write_text(str(os.getpid()))\n"
        "    return {'test': datasets.Dataset.from_dict({'text': list(map(str, range(300)))})}\n"
        "def grade(doc, results):\n"
        "    return {'even': int(results[0]) % 2 == 0}",
        "slow_echo.py": "import time\nfrom insidellms_ray.registry import model_registry\n"
        "class SlowEcho:\n"
        "    def generate(self, prompt, **kwargs):\n"
        "        time.sleep(0.05)\n"
        "        return prompt\n"
        "model_registry.register('slow_echo', SlowEcho)",
        "config.yaml": "imports: [slow_echo.py]\nmodel: slow_echo\ninclude_path: [tasks]\nbenchmarks: [echo]\n"
        "output_dir: ../echo\nexecution: {workers: 2}",
    }
    (tmp_path / "tasks").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    command = ("--working-dir", ".", "--", "insidellms", "run", "config.yaml")
    run_job_command(cluster, tmp_path, "submit", "--no-wait", *command)
    [output_directory] = wait_until(lambda: list(cluster.home_directory.glob("insidellms-results/*/echo")))
    wait_until(lambda: read_rows(output_directory))
    os.kill(int((tmp_path / "driver.pid").read_text()), 9)
    stored_rows = read_rows(output_directory, "index", "worker")
    assert len(stored_rows) < 300

    run_job_command(cluster, tmp_path, "submit", *command)
    assert [row["score"] for row in read_rows(output_directory, "score")] == [1, 0] * 150
    final_rows = read_rows(output_directory, "index", "worker")
    assert all(row in final_rows for row in stored_rows)
