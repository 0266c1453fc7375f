import signal

import pytest
from typer.testing import CliRunner

from insidellms_ray.cli import main


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    """Run a command in this process, in `tmp_path`. Asserts its exit code, and returns its output."""
    monkeypatch.chdir(tmp_path)
    sigterm_handler = signal.getsignal(signal.SIGTERM)

    def invoke_command(*args, code=0):
        result = CliRunner().invoke(main, list(map(str, args)))
        assert result.exit_code == code, result.output
        return result.output

    yield invoke_command
    signal.signal(signal.SIGTERM, sigterm_handler)


@pytest.fixture
def write_dummy_config(write_config):
    """Write a config for the dummy model with `item_count` items."""

    def write(name="config.yaml", item_count=12, **overrides):
        items = [{"question": f"Item {n}?", "expected": str(4 + n % 2)} for n in range(item_count)]
        defaults = {
            "model": {"type": "dummy", "args": {"canned_response": "4"}},
            "probe": "logic",
            "dataset": {"items": items},
        }
        return write_config(name, **(defaults | overrides))

    return write


@pytest.fixture
def read_tree():
    """Return the content of every file under a directory, by path."""
    return lambda directory: {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
