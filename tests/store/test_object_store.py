"""Output to a real S3 server on loopback."""

import pytest
from moto.server import ThreadedMotoServer
from pyarrow.fs import S3FileSystem

from insidellms_ray import ConfigError, Results
from insidellms_ray.store import lock
from insidellms_ray.store.directory import OutputDirectory

SECRET = "hunter2hunter2"


@pytest.fixture
def bucket(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    variables = {
        "ENDPOINT_URL": endpoint,
        "ACCESS_KEY_ID": "id",
        "SECRET_ACCESS_KEY": SECRET,
        "REGION": "us-east-1",
    }
    for name, value in {**variables, "EC2_METADATA_DISABLED": "true"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    S3FileSystem(endpoint_override=endpoint, region="us-east-1", allow_bucket_creation=True).create_dir(
        "evals"
    )
    yield f"s3://id:{SECRET}@evals/sweep?region=us-east-1&scheme=http&endpoint_override={endpoint[7:]}"
    server.stop()


def test_a_run_resumes_and_opens_from_a_bucket(bucket, write_fault_config, run_cli):
    path = write_fault_config(20, {7: {"fault": "fail"}}, output_dir=bucket)
    run_cli("run", path, expected_exit_code=3)
    output = run_cli("run", path, env={"FAULT_INJECTION_DISABLED": "1"}).output
    assert "s3://evals/sweep/report.html" in output
    results = Results.open(bucket)
    assert results.table()["index"].to_pylist() == list(range(20))
    assert (results.runs[0].value, results.runs[0].errors) == (0.5, 0)
    assert SECRET not in output + results.directory.read("manifest.json").decode()


def test_an_active_lease_blocks_a_driver_and_an_expired_one_does_not(bucket, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.2)
    directory = OutputDirectory(bucket.replace("/sweep", "/leased"))
    with (
        lock.acquire_lock(directory),
        pytest.raises(ConfigError, match="Another run"),
        lock.acquire_lock(directory),
    ):
        pass
    directory.write(f".leases/{'a' * 32}", "7")
    with lock.acquire_lock(directory):
        assert "a" * 32 not in directory.list_names(".leases")


def test_a_bucket_that_does_not_exist_is_refused_before_any_work(bucket, write_fault_config, run_cli):
    path = write_fault_config(2, output_dir=bucket.replace("@evals", "@absent"))
    for command in ("run", "validate"):
        assert "Cannot write to s3://absent/sweep" in run_cli(command, path, expected_exit_code=2).output
