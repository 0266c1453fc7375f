import json
import shutil
import signal
import subprocess
from contextlib import nullcontext
from pathlib import Path

import pytest

import insidellms_ray
from insidellms_ray.api import checkpoints
from insidellms_ray.api.checkpoints import CheckpointSweep
from insidellms_ray.engines.transformers import registry
from insidellms_ray.errors import ConfigError
from insidellms_ray.plan.checkpoints import list_checkpoints
from insidellms_ray.plan.harness import Harness


def run_sweep(config, progress=None):
    return CheckpointSweep(Harness.load(config)).run(progress)


def get_values(results, probe="perplexity"):
    return {run.step: run.value for run in results.runs if run.probe == probe}


def evaluate_alone(training_run, directory):
    config = {key: value for key, value in training_run.config.items() if key != "checkpoints"}
    model = {"type": "huggingface", "args": {"model_name": str(directory), "device": "cpu"}}
    output_directory = training_run.directory.parent / "alone"
    return insidellms_ray.run({**config, "model": model}, output_dir=output_directory).runs[0].value


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or function(*args, **kwargs))
    return calls


@pytest.mark.parametrize(("kind", "expected_load_count"), [("full", 3), ("lora", 1)])
def test_sweep_equals_separate_runs_on_one_worker(
    training_run, monkeypatch, read_summary, kind, expected_load_count
):
    directories = {step: training_run.save(step, kind) for step in (100, 5, 20)}
    expected = {step: evaluate_alone(training_run, directory) for step, directory in directories.items()}
    registries = count_calls(monkeypatch, registry.ModelRegistry, "__init__")
    weight_loads = count_calls(monkeypatch, registry, "load_weights")
    encoder_loads = count_calls(monkeypatch, registry.CheckpointFiles, "load_encoder")

    results = insidellms_ray.run(training_run.config)

    assert [run["step"] for run in read_summary(training_run.config["output_dir"])["runs"]] == [5, 20, 100]
    assert len(set(expected.values())) == 3
    assert get_values(results) == pytest.approx(expected)
    assert (len(registries), len(weight_loads), len(encoder_loads)) == (1, expected_load_count, 1)


def test_deleted_checkpoint_keeps_results_unless_tasks_change(training_run):
    first, _ = training_run.save(1), training_run.save(2, seed=1)
    expected = get_values(run_sweep(training_run.config))
    shutil.rmtree(first)

    results = run_sweep(training_run.config)

    assert get_values(results) == expected
    assert all(run.reused for run in results.runs)
    assert list(get_values(run_sweep({**training_run.config, "max_examples": 2}))) == [2]


def test_restarted_training_drops_later_steps_of_the_previous_one(training_run):
    training_run.save(1), training_run.save(2)
    run_sweep(training_run.config)
    shutil.rmtree(training_run.directory)
    training_run.save(1, seed=7)

    assert [list(get_values(run_sweep(training_run.config))) for _ in range(2)] == [[1], [1]]


def save_with_log(training_run, step, first_loss):
    history = [
        {"eval_loss": step, "step": 0},
        {"loss": first_loss, "step": 1},
        {"loss": 1 / step, "step": step},
    ]
    directory = training_run.save(step, "lora", seed=step + first_loss)
    (directory / "trainer_state.json").write_text(json.dumps({"log_history": history}))


@pytest.mark.parametrize("is_deleted", [True, False])
@pytest.mark.parametrize(("first_loss", "expected_steps"), [(3, [10, 15, 20]), (4, [15])])
def test_only_a_resumed_training_run_continues_the_curve(
    training_run, is_deleted, first_loss, expected_steps
):
    save_with_log(training_run, 10, 3), save_with_log(training_run, 20, 3)
    run_sweep(training_run.config)
    if is_deleted:
        shutil.rmtree(training_run.directory)
    save_with_log(training_run, 15, first_loss)

    assert [list(get_values(run_sweep(training_run.config))) for _ in range(2)] == [expected_steps] * 2


def test_watch_drops_the_steps_of_an_earlier_training_run(training_run, monkeypatch):
    save_with_log(training_run, 20, 3)
    monkeypatch.setattr(checkpoints, "sleep", lambda _: save_with_log(training_run, 10, 4))
    watch = CheckpointSweep(Harness.load(training_run.get_config(watch=True))).iter_results(nullcontext)

    assert [list(get_values(next(watch))) for _ in range(2)] == [[20], [10]]


@pytest.mark.parametrize(("deleted_steps", "expected_steps"), [([1], [2, 3]), ([2], [1, 3]), ([1, 2, 3], [])])
def test_deletion_during_the_job_does_not_stop_other_checkpoints(training_run, deleted_steps, expected_steps):
    directories = {step: training_run.save(step) for step in (1, 2, 3)}

    def delete_checkpoints(*_):
        for step in deleted_steps:
            shutil.rmtree(directories[step], ignore_errors=True)

    results = run_sweep(training_run.config, delete_checkpoints)

    assert list(get_values(results)) == expected_steps
    assert not results.problems()


def test_deletion_during_planning_does_not_stop_other_checkpoints(training_run, monkeypatch):
    first, _ = training_run.save(1), training_run.save(2)
    run_job = checkpoints.run_job
    monkeypatch.setattr(
        checkpoints, "run_job", lambda *args: shutil.rmtree(first, ignore_errors=True) or run_job(*args)
    )

    assert list(get_values(run_sweep(training_run.config))) == [2]


def test_abandoned_checkpoint_is_a_failure_beside_the_other_results(training_run, monkeypatch):
    monkeypatch.setattr(checkpoints, "INCOMPLETE_TIMEOUT_SECONDS", 0)
    training_run.save(1)
    weights = training_run.save(2) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])

    results = run_sweep(training_run.config)

    assert list(get_values(results)) == [1]
    assert "model.safetensors is missing or incomplete" in str(results.failures["run/checkpoint-2"])


def test_watch_waits_for_complete_files_and_keeps_rotated_steps(training_run, monkeypatch):
    config = {**training_run.get_config(watch=True, base=str(training_run.base_directory)), "model": "dummy"}
    written = {}

    def start_second_checkpoint():
        path = training_run.save(2, "lora") / "adapter_model.safetensors"
        written[path] = path.read_bytes()
        path.write_bytes(written[path][:-10])
        shutil.rmtree(training_run.directory / "checkpoint-1")

    def stop_watch():
        raise KeyboardInterrupt

    events = [
        lambda: training_run.save(1, "lora"),
        start_second_checkpoint,
        lambda: [path.write_bytes(content) for path, content in written.items()],
        stop_watch,
    ]
    monkeypatch.setattr(checkpoints, "sleep", lambda _: events.pop(0)())

    first, second = CheckpointSweep(Harness.load(config)).iter_results(nullcontext)

    assert list(get_values(first)) == [None, 0, 1]
    assert list(get_values(second)) == [None, 0, 1, 2]
    assert [run.step for run in second.runs if not run.reused] == [2, 2]
    assert get_values(second)[0] == pytest.approx(evaluate_alone(training_run, training_run.base_directory))
    assert [value > 0 for value in get_values(second, "divergence").values()] == [True, True]
    assert not second.problems()


def test_checkpoint_without_tokenizer_uses_that_of_the_run(training_run):
    expected = evaluate_alone(training_run, training_run.save(1))
    shutil.rmtree(training_run.directory)
    training_run.save(1, with_tokenizer=False)
    with pytest.raises(ConfigError, match="has no tokenizer"):
        run_sweep(training_run.config)

    training_run.tokenizer.save_pretrained(training_run.directory)

    assert get_values(run_sweep(training_run.config)) == {1: pytest.approx(expected)}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "There are no checkpoints in"),
        ({"watch": True, "args": {"dtype": "float33"}}, "Unknown dtype"),
        ({"watch": True, "base": "./missing"}, "no model directory"),
        ({"args": {"model_name": "a"}}, "remove `model_name`"),
    ],
)
def test_invalid_section_is_rejected_before_any_wait(training_run, keys, message):
    with pytest.raises(ConfigError, match=message):
        run_sweep(training_run.get_config(**keys))


def test_list_checkpoints_reads_the_layouts_of_training_tools(training_run, tmp_path):
    expected = {
        3: "checkpoint-3",
        20: "global_step_20/actor/huggingface",
        30: "global_step30_hf",
        40: "step-000040",
        100: "100",
    }
    for name in (*expected.values(), "tmp-checkpoint-7", "checkpoint-final", "epoch_1", "runs"):
        shutil.copytree(training_run.base_directory, tmp_path / "layouts" / name)
    (tmp_path / "layouts/global_step30").mkdir()
    (tmp_path / "layouts/checkpoint-9").touch()

    found = list_checkpoints(tmp_path / "layouts")

    assert [(entry.step, entry.path) for entry in found] == [
        (step, tmp_path / "layouts" / name) for step, name in expected.items()
    ]
    assert not any(entry.find_defect() for entry in found)


def test_missing_shard_is_a_defect(training_run):
    training_run.base.save_pretrained(training_run.directory / "checkpoint-1", max_shard_size="10KB")
    assert not list_checkpoints(training_run.directory)[0].find_defect()
    shard = max((training_run.directory / "checkpoint-1").glob("model-*"))
    shard.unlink()

    assert shard.name in list_checkpoints(training_run.directory)[0].find_defect()


@pytest.mark.slow
@pytest.mark.ray
def test_watch_command_on_ray_exits_with_zero_when_stopped(training_run, write_config, wait_until, tmp_path):
    config = {key: value for key, value in training_run.config.items() if key != "checkpoints"}
    path = write_config(**config, execution={"workers": 2})
    expected = {step: evaluate_alone(training_run, training_run.save(step)) for step in (1, 2)}
    log_path = tmp_path / "log"
    command = ["insidellms", "run", path, "--checkpoints", training_run.directory, "--watch"]
    with log_path.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            wait_until(lambda: "Press Ctrl-C" in log_path.read_text().partition("Report:")[2], 600)
        finally:
            process.send_signal(signal.SIGTERM)

    assert process.returncode == 0, log_path.read_text()
    runs = json.loads((tmp_path / "results/summary.json").read_text())["runs"]
    assert {run["step"]: run["value"] for run in runs} == pytest.approx(expected)


@pytest.mark.slow
def test_example_trains_watches_and_gates(tmp_path, read_summary):
    script = Path(__file__).parents[2] / "examples/training/run.sh"

    process = subprocess.run([script, tmp_path], capture_output=True, text=True, timeout=1800)

    assert process.returncode == 0, process.stdout + process.stderr
    assert "The perplexity gate exited with 1." in process.stdout
    scores = {
        run["step"]: run["value"]
        for run in read_summary(tmp_path / "results")["runs"]
        if run["probe"] == "routing"
    }
    assert scores[30] > scores[0] + 0.3


def test_watch_that_is_interrupted_after_its_last_item_writes_its_results(training_run):
    training_run.save(1)

    def interrupt_when_complete(completed_count, total_count):
        if completed_count == total_count and not signals:
            signals.append(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)

    signals = []
    results = run_sweep(training_run.get_config(watch=True), interrupt_when_complete)

    assert (list(get_values(results)), signals) == ([1], [signal.SIGINT])
    assert results.directory.exists("report.html")
