"""Hosted models through `insidellms run`."""

import threading

import pyarrow.parquet as pq
import pytest

KEY = "sk-test-0123456789abcdef"
PROBES = """
from insidellms_ray.api.probe import Probe

class Ask(Probe[str]):
    name = "ask"

    def run(self, model, data, **kwargs):
        return model.generate(data)

class CatchErrors(Probe[str]):
    name = "catch_errors"

    def run(self, model, data, **kwargs):
        try:
            return model.generate(data)
        except Exception:
            return "nothing"
"""


@pytest.fixture
def write_hosted_config(write_config, tmp_path, server):
    def write_hosted_config(probe="ask", item_count=12, **args):
        (tmp_path / "asking.py").write_text(PROBES)
        return write_config(
            model={"type": "openai", "args": {"model_name": "m", "base_url": server.url, **args}},
            imports=["asking.py"],
            probe=probe,
            dataset={"format": "inline", "items": [str(index) for index in range(item_count)]},
        )

    return write_hosted_config


def read_rows(tmp_path):
    return pq.read_table(tmp_path / "results/results").sort_by("index").to_pylist()


def test_requests_in_flight_equal_concurrency(run_cli, write_hosted_config, server):
    slots, barrier = threading.Semaphore(3), threading.Barrier(3, timeout=20)

    def respond(body):
        if not slots.acquire(blocking=False):
            return 400, {"error": "a fourth call at once"}
        barrier.wait()
        slots.release()
        return "Fine."

    server.respond = respond
    run_cli("run", write_hosted_config(concurrency=3, max_retries=0))
    assert len(server.requests) == 12


@pytest.mark.parametrize("key_in_config", [KEY, "${MY_KEY}"])
def test_failed_items_are_retried_and_key_is_not_stored(
    run_cli, write_hosted_config, server, tmp_path, key_in_config
):
    rate_limit_response = 429, {"error": {"message": f"Slow down, {KEY}"}}
    server.respond = lambda body: rate_limit_response if body["messages"][0]["content"] == "1" else "Fine."
    path = write_hosted_config(item_count=3, api_key=key_in_config, max_retries=1)
    process = run_cli("run", path, "--verbose", expected_exit_code=3, env={"MY_KEY": KEY})
    assert [row["status"] for row in read_rows(tmp_path)] == ["success", "rate_limited", "success"]
    assert KEY in server.request_headers[-1]
    assert KEY not in process.output + str(read_rows(tmp_path))
    assert not [file for file in tmp_path.glob("results/*.*") if KEY.encode() in file.read_bytes()]

    server.set_responses("Fine.")
    server.requests.clear()
    run_cli("run", path, env={"MY_KEY": KEY})
    assert [body["messages"][0]["content"] for body in server.requests] == ["1"]


def test_invalid_key_stops_run_even_if_probe_catches_error(run_cli, write_hosted_config, server, tmp_path):
    server.set_responses((401, {"error": {"message": f"Incorrect API key provided: {KEY}"}}))
    process = run_cli(
        "run", write_hosted_config("catch_errors", item_count=500, api_key=KEY), expected_exit_code=2
    )
    assert "rejected the API key" in process.output and KEY not in process.output
    assert len(server.requests) <= 8
    assert not list(tmp_path.glob("results/results/*/*.parquet"))


def test_judge_at_other_base_url_receives_no_vendor_variables(run_cli, write_config, start_server):
    model_server, judge_server = start_server(), start_server()
    judge_server.set_responses("Score: 5")
    judge = {"type": "openai", "args": {"model_name": "judge", "base_url": judge_server.url}}
    path = write_config(
        model={"type": "openai", "args": {"model_name": "m"}},
        probe={"type": "judge", "args": {"judge_model": judge}},
        dataset={"items": [{"question": "Say hello.", "expected": "Hello."}]},
    )
    run_cli(
        "run",
        path,
        env={"OPENAI_BASE_URL": model_server.url, "OPENAI_API_KEY": KEY, "OPENAI_ORG_ID": "org-1"},
    )
    assert KEY in model_server.request_headers[-1] and "org-1" in model_server.request_headers[-1]
    judge_headers = "".join(judge_server.request_headers)
    assert judge_server.requests and KEY not in judge_headers and "org-1" not in judge_headers
