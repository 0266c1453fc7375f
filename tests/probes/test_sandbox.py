import os
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from insidellms_probes import sandbox
from insidellms_probes.sandbox import Sandbox
from insidellms_ray.errors import ConfigError

pytestmark = pytest.mark.skipif(bool(sandbox.get_unavailable_reason()), reason="bubblewrap is unavailable")


@pytest.mark.parametrize(
    "program",
    [
        "x = 1",
        "print('é' * 100_000)",
        "open('notes.txt', 'w').write('a')\nassert open('/tmp/notes.txt').read() == 'a'",
        "import hashlib, decimal, sqlite3, zlib, os\nopen(os.devnull, 'w').write(hashlib.md5().hexdigest())",
        "import numpy\nassert numpy.eye(3).dot(numpy.ones(3)).sum() == 3",
        "import asyncio\nasyncio.run(asyncio.sleep(0))",
        "from concurrent.futures import ThreadPoolExecutor as P\nassert sum(P(4).map(abs, [-1, -2])) == 3",
        "import dataclasses\n@dataclasses.dataclass\nclass A:\n    x: 'int'",
        "if __name__ == '__main__':\n    input()",
        "import threading, time\nthreading.Thread(target=time.sleep, args=[600]).start()",
    ],
)
def test_ordinary_programs_pass(program):
    assert Sandbox().run(program) == sandbox.ExecutionResult(True)


@pytest.mark.parametrize(
    ("program", "error"),
    [
        ("assert 1 == 2", "AssertionError"),
        ("def f(:", "SyntaxError"),
        ("import sys; sys.exit(0)", "SystemExit"),
        ("import os; os._exit(0)", "status 0 before the tests ended"),
        ("input()", "EOFError"),
        ("x = bytearray(2 * 2**30)", "MemoryError"),
        ("while True: print('x' * 100_000)", "OSError"),
        ("for n in range(40): open(str(n), 'wb').write(bytes(2**20))", "No space left"),
        ("open('/file', 'w')", "Read-only"),
        ("import os; open(os.__file__ + '.new', 'w')", "Read-only"),
        ("import os; os.fork()", "PermissionError"),
        ("import subprocess, sys; subprocess.Popen([sys.executable, '-V'])", "PermissionError"),
        (
            "import threading, time\nthreading.stack_size(2**16)\n"
            "for _ in range(80): threading.Thread(target=time.sleep, args=[9]).start()\ntime.sleep(9)",
            "thread",
        ),
    ],
)
def test_failure_reports_its_error(program, error):
    result = Sandbox().run(program)
    assert not result.passed and error in result.error


@pytest.mark.parametrize("program", ["while True: pass", "import time\nwhile True: time.sleep(0.01)"])
def test_infinite_loop_times_out_and_is_killed(program):
    assert Sandbox(timeout=0.4).run(program).timed_out
    remaining_processes = [
        process
        for process in psutil.process_iter(["cmdline"])
        if sandbox._HARNESS in (process.info["cmdline"] or ())
    ]
    assert not psutil.wait_procs(remaining_processes, timeout=10)[1]


def test_files_and_environment_are_hidden(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "hunter2")
    (tmp_path / "secret").write_text("hunter2")
    paths = [str(tmp_path / "secret"), __file__, "/etc/passwd", "/proc"]
    tests = f"assert not any(map(os.path.exists, {paths!r})) and 'hunter2' not in str(os.environ)"
    assert Sandbox().run("import os", tests).passed


def test_each_program_gets_an_empty_temporary_directory():
    assert all(Sandbox().run("open('once', 'x')").passed for _ in range(2))


def test_loopback_server_is_unreachable():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        assert not Sandbox().run(f"import socket; socket.create_connection({server.getsockname()})").passed
        with pytest.raises(BlockingIOError):
            server.accept()


def test_waiting_for_a_core_is_not_a_timeout(monkeypatch):
    """Eight programs share one core, so the wall-clock time of each exceeds its timeout."""
    monkeypatch.setattr(sandbox, "_process_slots", sandbox.BoundedSemaphore(8))
    program = (
        f"import os, time\nos.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])\n"
        "while time.process_time() < 0.2: pass"
    )
    with ThreadPoolExecutor(8) as pool:
        assert all(result.passed for result in pool.map(Sandbox(timeout=0.6).run, [program] * 8))


def test_missing_bubblewrap_raises_config_error(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sandbox, "get_unavailable_reason", sandbox.get_unavailable_reason.__wrapped__)
    with pytest.raises(ConfigError, match="bubblewrap is not installed"):
        Sandbox().run("x = 1")
