"""The reply cache, and the repeated execution of users' probes against it.

replies-0.1 was written by version 0.1.0 with `AllRequestTypes`, and is never regenerated.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

from insidellms_ray import (
    ConfigError,
    DummyModel,
    EngineError,
    Model,
    Probe,
    ProbeRunner,
    Results,
    get_finish_reason,
    run,
)
from insidellms_ray.engines.contract import DivergenceRequest, Engine, Reply
from insidellms_ray.execution.request_keys import compute_request_key
from insidellms_ray.registry import model_registry
from insidellms_ray.store import replies

LOAD = "<load>"
model_calls = []
executed_items = []


class CountingModel(DummyModel, Engine):
    """Logs its loads and prompts in `model_calls`. A sampled reply includes its seed."""

    def load(self, placement):
        model_calls.append(LOAD)
        return self

    def run(self, requests):
        for index, request in enumerate(requests):
            model_calls.append(request.prompt)
            text = (
                f"{request.prompt}:{request.seed}" if request.options.get("temperature") else request.prompt
            )
            yield index, Reply(text, request.prompt, finish_reason="length" if text == "long" else "stop")


class CustomModel(Model):
    """Has no fingerprint. Each reply includes the number of the call."""

    def generate(self, prompt, **kwargs):
        if prompt == os.environ.get("FATAL_PROMPT"):
            raise EngineError("the server is gone")
        model_calls.append(prompt)
        return f"{prompt}{len(model_calls)}"


class Echo(Probe[str]):
    def run(self, model, data, **kwargs):
        return model.generate(data, **kwargs)


class EnvironmentGrader(Probe[dict]):
    """Scores each item with $GRADE, and fails on the items in $FAILING after it has called the model."""

    def run(self, model, data):
        executed_items.append(data)
        reply = model.generate(data)
        if data in os.environ.get("FAILING", ""):
            raise ValueError("the grader failed")
        return {"reply": reply, "score": float(os.environ.get("GRADE", 0)), "nan": float("nan")}

    def measure(self, data, output):
        return {"score": output["score"], "nan": output["nan"]}


@pytest.fixture
def get_outputs(tmp_path):
    """Return a function that clears the logs, runs a probe into `tmp_path`, and returns its outputs."""

    def run_probe(probe, items, model=None, run_kwargs=None, **options):
        model_calls.clear()
        executed_items.clear()
        runner = ProbeRunner(model or CountingModel(), probe, output_dir=tmp_path, **options)
        return [result.output for result in runner.run(list(items), **run_kwargs or {})]

    return run_probe


def list_run_directories(output_directory):
    return sorted(path.name for path in (output_directory / "results").iterdir())


def test_smoke_run_regrade_and_other_probe_type_need_no_model(tmp_path):
    items = [{"question": f"Question {index}?", "expected": "yes"} for index in range(15)]

    def run_config(probe, **overrides):
        model_calls.clear()
        config = {"model": "counting", "probe": probe, "dataset": {"items": items}}
        return run(config, output_dir=tmp_path, **overrides).runs[0].n, len(model_calls)

    model_registry.register("counting", CountingModel, overwrite=True)
    assert run_config("exact_match") == (15, 16)
    assert run_config("exact_match", max_examples=1) == (1, 0)
    items = [{**item, "expected": "no"} for item in items]
    assert run_config("exact_match") == (15, 0)
    assert run_config("factuality") == (15, 0)
    assert run_config("exact_match", force=True) == (15, 16)


def test_greedy_reply_matches_at_any_index_seed_and_option_order(get_outputs):
    get_outputs(Echo(), "abc", run_kwargs={"top_k": 1, "max_new_tokens": 5})
    outputs = get_outputs(Echo(), "cdba", run_kwargs={"max_new_tokens": 5, "top_k": 1}, seed=7)
    assert (outputs, model_calls) == (list("cdba"), [LOAD, "d"])
    get_outputs(Echo(), "a", run_kwargs={"top_k": 1, "max_new_tokens": 6})
    assert model_calls == [LOAD, "a"]


def test_sampled_reply_matches_only_with_the_same_seed(get_outputs):
    sampling = {"generation": {"temperature": 1}}
    first = get_outputs(Echo(), "a", **sampling)
    second = get_outputs(Echo(), "aa", **sampling)
    assert (second[0], model_calls) == (first[0], [LOAD, "a"])
    assert second[1] != first[0]
    assert get_outputs(Echo(), "a", seed=1, **sampling) != first


def test_models_do_not_share_replies(get_outputs):
    get_outputs(Echo(), "a")
    get_outputs(Echo(), "a", CountingModel(canned_response="other"))
    assert model_calls == [LOAD, "a"]


def test_cached_reply_keeps_its_finish_reason(get_outputs):
    class FinishReason(Probe[str]):
        def run(self, model, data):
            return get_finish_reason(model.generate(data))

    get_outputs(Echo(), ["long", "short"])
    assert (get_outputs(FinishReason(), ["long", "short"]), model_calls) == (["length", "stop"], [])


def test_judges_in_a_list_use_the_cache(get_outputs):
    class Panel(Probe[str]):
        def __init__(self):
            self.judges = [CountingModel()]

        def run(self, model, data):
            return self.judges[0].generate(data)

    get_outputs(Echo(), "a")
    assert (get_outputs(Panel(), "ab", DummyModel()), model_calls) == (["a", "b"], [LOAD, "b"])


def test_shuffled_lookups_succeed_when_the_worker_keeps_one_page(get_outputs, monkeypatch):
    monkeypatch.setattr(replies, "PAGE_ROWS", 4)
    monkeypatch.setattr(replies, "WORKER_CACHE_BYTES", 0)
    decoded_pages, decode_page = [], replies._decode_page
    monkeypatch.setattr(replies, "_decode_page", lambda page: decoded_pages.append(1) or decode_page(page))
    get_outputs(Echo(), map(str, range(40)), execution={"block_size": 15})
    shuffled = [str(index * 7 % 40) for index in range(40)]
    assert (get_outputs(Echo(), shuffled), model_calls) == (shuffled, [])
    assert len(decoded_pages) > 30


def test_changed_environment_gives_new_scores_and_equal_results_are_stored_once(
    get_outputs, monkeypatch, tmp_path, read_rows
):
    get_outputs(Echo(), "abc")
    run_ids = []
    for grade, is_reused in (("0", False), ("0", True), ("1", False), ("0", True), ("1", True)):
        monkeypatch.setenv("GRADE", grade)
        outputs = get_outputs(EnvironmentGrader(), "abc")
        [score] = Results.open(tmp_path).runs
        assert (outputs[0]["score"], score.value, score.reused) == (int(grade), int(grade), is_reused)
        assert (model_calls, executed_items) == ([], list("abc"))
        run_ids.append(score.run_id)
    assert run_ids[0] == run_ids[1] == run_ids[3] != run_ids[2] == run_ids[4]
    assert (len(list_run_directories(tmp_path)), len(read_rows(tmp_path))) == (3, 9)


def test_retry_and_regrade_use_cached_replies_and_add_no_rows(get_outputs, monkeypatch, tmp_path, read_rows):
    monkeypatch.setenv("FAILING", "b")
    get_outputs(EnvironmentGrader(), "abc")
    monkeypatch.delenv("FAILING")
    get_outputs(EnvironmentGrader(), "abc")
    assert (executed_items, model_calls) == (["b", "a", "c"], [])
    assert [row["status"] for row in read_rows(tmp_path)] == ["success"] * 3


@pytest.mark.parametrize(("model_type", "retry_calls"), [(CountingModel, []), (CustomModel, ["b"])])
def test_run_with_a_permanent_failure_is_regraded(
    get_outputs, monkeypatch, tmp_path, model_type, retry_calls
):
    monkeypatch.setenv("FAILING", "b")
    get_outputs(EnvironmentGrader(), "abc", model_type())
    for grade, directory_count in ((0, 1), (1, 2)):
        monkeypatch.setenv("GRADE", str(grade))
        get_outputs(EnvironmentGrader(), "abc", model_type())
        [score] = Results.open(tmp_path).runs
        assert (score.value, score.errors, score.missing) == (grade, 1, 0)
        assert (sorted(executed_items), model_calls) == (list("abc"), retry_calls)
        assert len(list_run_directories(tmp_path)) == directory_count


def test_unfingerprinted_model_resumes_but_is_called_again_after_a_finished_job(get_outputs, monkeypatch):
    monkeypatch.setenv("FATAL_PROMPT", "c")
    with pytest.raises(EngineError):
        get_outputs(Echo(), "abc", CustomModel())
    monkeypatch.delenv("FATAL_PROMPT")
    assert (get_outputs(Echo(), "abc", CustomModel()), model_calls) == (["a1", "b2", "c1"], ["c"])
    assert (get_outputs(Echo(), "cb", CustomModel(), reuse=True), model_calls) == (["c1", "b2"], [])
    assert get_outputs(Echo(), "abc", CustomModel()) == ["a1", "b2", "c3"]
    assert get_outputs(Echo(), "xxxc", CustomModel(), reuse=True)[-1] == "c3"


def test_repeated_run_gets_its_own_replies_when_another_run_has_different_ones(get_outputs):
    class SecondReply(Probe[str]):
        def run(self, model, data):
            return model.generate("first") and model.generate(data)

    assert get_outputs(Echo(), "a", CustomModel()) == ["a1"]
    assert get_outputs(SecondReply(), "a", CustomModel()) == ["a2"]
    assert (get_outputs(Echo(), "a", CustomModel(), reuse=True), model_calls) == (["a1"], [])


def test_each_repetition_of_a_request_gets_its_own_cached_reply(get_outputs):
    class AskTwice(Probe[list]):
        def run(self, model, data):
            return [model.generate(data), model.generate(data)]

    expected = [["a1", "a2"], ["a3", "a4"]]
    assert get_outputs(AskTwice(), "aa", CustomModel()) == expected
    assert (get_outputs(AskTwice(), "aa", CustomModel(), reuse=True), model_calls) == (expected, [])


@pytest.mark.parametrize("reply", [("a", "tuple"), "half a pair: \ud83d"], ids=["tuple", "surrogate"])
def test_reply_that_the_store_would_alter_is_not_served_from_the_cache(get_outputs, reply):
    class FixedModel(Model):
        def generate(self, prompt):
            return reply

    assert [get_outputs(Echo(), "a", FixedModel(), reuse=True) for _ in range(2)] == [[reply]] * 2


def test_force_calls_the_model_again_and_excludes_reuse(get_outputs, tmp_path):
    get_outputs(Echo(), "ab")
    get_outputs(Echo(), "ab", force=True)
    assert (model_calls, len(list_run_directories(tmp_path))) == ([LOAD, "a", "b"], 1)
    assert not Results.open(tmp_path).runs[0].reused
    with pytest.raises(ConfigError, match="only one"):
        get_outputs(Echo(), "ab", force=True, reuse=True)


class AllRequestTypes(Probe):
    def run(self, model, data):
        return [
            model.generate(data),
            model.generate(data, temperature=0.7, max_new_tokens=5, stop=["\n"]),
            model.chat([{"role": "user", "content": data}], max_new_tokens=9),
            model.loglikelihood(data, [" a", " é"], chat_template=False),
            model.text_loglikelihood(data),
        ]


def test_replies_stored_by_version_0_1_still_match(get_outputs, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("replies-0.1"), tmp_path, dirs_exist_ok=True)
    expected = list(map(json.loads, Results.open(tmp_path).table()["output"].to_pylist()))
    monkeypatch.setattr(DummyModel, "load", lambda self, placement: model_calls.append(LOAD))
    assert get_outputs(AllRequestTypes(), ['it\'s "é"', "two"], DummyModel()) == expected
    assert model_calls == []
    assert compute_request_key("abc", DivergenceRequest("é")) == 9073433940571029676


PLUGIN = """
import os
from insidellms_ray import DummyModel, Probe
from insidellms_ray.registry import model_registry

class LoadOnce(DummyModel):
    def load(self, placement):
        assert "NO_LOAD" not in os.environ
        return super().load(placement)

class Suffix(Probe):
    name = "suffix"

    def run(self, model, data):
        from helpers.grading import grade

        return {"score": grade(model.generate(data))}

model_registry.register("load_once", LoadOnce, overwrite=True)
"""


@pytest.mark.parametrize("executor", ["local", pytest.param("ray", marks=pytest.mark.ray)])
def test_worker_processes_read_the_cache_through_the_driver(executor, tmp_path, write_config, run_cli):
    def run_command(*options, executor="local", **env):
        config = write_config(
            model="load_once",
            imports=["plugin.py"],
            probe="suffix",
            dataset={"items": [str(index) for index in range(300)]},
            execution={"executor": executor},
        )
        return json.loads(run_cli("run", config, "--json", *options, env=env).stdout)["runs"][0]

    (tmp_path / "plugin.py").write_text(PLUGIN)
    (tmp_path / "helpers").mkdir()
    (tmp_path / "helpers/grading.py").write_text("def grade(reply):\n    return 0\n")
    assert run_command()["value"] == 0
    # The probe shares a file with the model, whose identity must not change.
    (tmp_path / "plugin.py").write_text(PLUGIN.replace('"score": ', '"score": 1 + '))
    (tmp_path / "helpers/grading.py").write_text("def grade(reply):\n    return reply.endswith('7')\n")
    assert run_command(executor=executor, NO_LOAD="1")["value"] == pytest.approx(1.1)
    if executor == "local":
        for options, expected in (((), (0, 300, 300)), (("--force",), (0, 0, 0))):
            plan = run_command("--dry-run", *options)
            assert (plan["stored"], plan["cached"], plan["cached_replies"]) == expected
