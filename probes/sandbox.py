"""Run model-written Python code under bubblewrap.

A program can access the interpreter, the system libraries, numpy and an empty temporary directory. It is
limited to one process by a seccomp filter, because RLIMIT_NPROC does not apply to root. The address space limit
therefore bounds the memory of the whole sandbox.
"""

import errno
import json
import os
import platform
import secrets
import shutil
import struct
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from threading import BoundedSemaphore, Event, Thread

import psutil

from insidellms_ray.errors import ConfigError, ItemError

SCRATCH_BYTES = 32 * 2**20
"""Size of the sandbox's /tmp, which also holds stdout and stderr."""
MAX_THREADS = 64
_POLL_INTERVAL = 0.1
_START_MARKER = "started\n"

# The token is written after the last test, so an early exit with status 0 does not pass.
_HARNESS = f"""
import json, os, random, resource, sys, types
job = json.load(sys.stdin)
report = os.dup(2)
output = os.open("/tmp/.output", os.O_RDWR | os.O_CREAT | os.O_APPEND)
for stream in (0, 1, 2):
    os.dup2(output, stream)
for name, limit in job["rlimits"].items():
    resource.setrlimit(getattr(resource, name), (limit, limit))
random.seed(0)
module = sys.modules["solution"] = types.ModuleType("solution")
write, exit_process = os.write, os._exit
write(report, {_START_MARKER.encode()!r})
try:
    exec(compile(job["program"], "solution.py", "exec"), vars(module))
    module.__name__ = "__main__"
    exec(compile(job["tests"], "tests.py", "exec"), vars(module))
    verdict = job["token"]
except BaseException as error:
    verdict = f"{{type(error).__name__}}: {{error}}".removesuffix(": ")[:500]
write(report, verdict.encode(errors="replace"))
exit_process(0)
"""

# Machine name -> (index into the syscall number pairs below, AUDIT_ARCH value).
_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_CLONE, _CLONE3, _CLONE_THREAD = (56, 220), 435, 0x10000
_FORBIDDEN_SYSCALLS = {
    # Calls that create processes or control the sandbox's init process.
    "fork": (57, None),
    "vfork": (58, None),
    "unshare": (272, 97),
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
    # Memory that the address space limit does not count.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    # Resources that namespaces do not isolate: some socket families, and the user's keyrings.
    "socket": (41, 198),
    "io_uring_setup": (425, 425),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
}

_process_slots = BoundedSemaphore(
    len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
)


@dataclass(frozen=True)
class ExecutionResult:
    passed: bool
    error: str | None = None
    timed_out: bool = False


@dataclass(frozen=True)
class Sandbox:
    """Resource limits for a program. `timeout` counts CPU time and sleep, but not time waiting for a core."""

    timeout: float = 10.0
    memory_mb: int = 1024

    def __post_init__(self) -> None:
        if not (isinstance(self.timeout, int | float) and 0 < self.timeout <= 3600):
            raise ConfigError(
                f"`timeout` must be a number of seconds above 0 and at most 3600, not {self.timeout!r}."
            )
        if not (isinstance(self.memory_mb, int) and 64 <= self.memory_mb <= 2**20):
            raise ConfigError(f"`memory_mb` must be an integer from 64 to {2**20}, not {self.memory_mb!r}.")

    def run(self, program: str, tests: str = "") -> ExecutionResult:
        """Import `program`, then run `tests` in its namespace.

        Raise ConfigError if this machine has no sandbox, and ItemError if the sandbox fails to start.
        """
        require_sandbox()
        return self._run_unchecked(program, tests)

    def _run_unchecked(self, program: str, tests: str) -> ExecutionResult:
        token = secrets.token_hex(16)
        rlimits = {
            "RLIMIT_AS": self.memory_mb * 2**20,
            "RLIMIT_CPU": int(self.timeout) + 2,
            "RLIMIT_FSIZE": SCRATCH_BYTES,
            "RLIMIT_NOFILE": 64,
            "RLIMIT_CORE": 0,
        }
        job = {"program": program, "tests": tests, "token": token, "rlimits": rlimits}
        with _process_slots, tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as seccomp_file:
            for file, content in ((stdin, json.dumps(job).encode()), (seccomp_file, _build_seccomp_filter())):
                file.write(content)
                file.seek(0)
            with subprocess.Popen(
                _build_command(seccomp_file.fileno()),
                stdin=stdin,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[seccomp_file.fileno()],
                env={"HOME": "/tmp", "PYTHONHASHSEED": "0", "PYTHONPATH": "/site", "OMP_NUM_THREADS": "1"},
            ) as process:
                try:
                    limit_result = self._monitor_process(process)
                finally:
                    process.kill()
                assert process.stderr is not None
                report = process.stderr.read(2**20).decode(errors="replace")
        _, started, verdict = report.partition(_START_MARKER)
        if limit_result:
            return limit_result
        if not started:
            raise ItemError(f"The sandbox did not start: {report.strip()[-500:] or process.returncode}")
        if verdict == token:
            return ExecutionResult(True)
        return ExecutionResult(
            False, verdict[:500] or f"Exited with status {process.returncode} before the tests ended"
        )

    def _monitor_process(self, process: subprocess.Popen[bytes]) -> ExecutionResult | None:
        """Wait until `process` exits and return None, or return a failure when it exceeds a limit."""
        # `wait(timeout)` polls with growing sleeps, which would slow a short program.
        exited = Event()

        def wait_for_exit() -> None:
            process.wait()
            exited.set()

        Thread(target=wait_for_exit, daemon=True).start()
        program, sleep_seconds = None, 0.0
        while not exited.wait(_POLL_INTERVAL):
            with suppress(psutil.NoSuchProcess, FileNotFoundError, IndexError):
                # bubblewrap's child is the sandbox's init process, whose child is the program.
                program = program or psutil.Process(process.pid).children(recursive=True)[1]
                if program.num_threads() > MAX_THREADS:
                    return ExecutionResult(False, f"More than {MAX_THREADS} threads")
                states = {psutil.Process(thread.id).status() for thread in program.threads()}
                if not states & {psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP}:
                    sleep_seconds += _POLL_INTERVAL
                if sleep_seconds + sum(program.cpu_times()[:2]) > self.timeout:
                    return ExecutionResult(False, f"Timed out after {self.timeout:g} s", timed_out=True)
        return None


@cache
def get_unavailable_reason() -> str | None:
    """Return the reason why the sandbox cannot run on this machine, or None if it can."""
    if sys.platform != "linux" or platform.machine() not in _ARCHITECTURES:
        return "the sandbox needs Linux on x86-64 or AArch64"
    if shutil.which("bwrap") is None:
        return "bubblewrap is not installed (`apt install bubblewrap`)"
    try:
        failure = Sandbox()._run_unchecked("", "").error
    except (ItemError, OSError) as error:
        failure = str(error)
    return failure and f"bubblewrap needs version 0.7 or later and permission for user namespaces ({failure})"


def require_sandbox() -> None:
    """Raise ConfigError if the sandbox cannot run on this machine."""
    if reason := get_unavailable_reason():
        raise ConfigError(
            f"Model-written code runs only in a sandbox, and {platform.node()} has none: {reason}."
        )


def _build_command(seccomp_fd: int) -> list[str]:
    python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    prefix = Path(sys.base_prefix).resolve()
    system = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache"]
    mounts = {str(path): str(path) for path in [*system, prefix / "lib", prefix / sys.platlibdir, python]}
    if (numpy := find_spec("numpy")) and numpy.origin:
        site = Path(numpy.origin).parent.parent
        mounts |= {str(site / name): f"/site/{name}" for name in ("numpy", "numpy.libs")}
    return [
        shutil.which("bwrap") or "bwrap",
        *("--unshare-all", "--unshare-user", "--uid", "65534", "--gid", "65534", "--hostname", "sandbox"),
        *("--cap-drop", "ALL", "--die-with-parent", "--new-session", "--seccomp", str(seccomp_fd)),
        *("--size", str(SCRATCH_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"),
        *(part for mount in mounts.items() for part in ("--ro-bind-try", *mount)),
        *("--symlink", "/tmp/.null", "/dev/null", "--remount-ro", "/"),
        *(python, "-S", "-B", "-X", "utf8", "-c", _HARNESS),
    ]


def _build_seccomp_filter() -> bytes:
    """Return a classic BPF program. An instruction is (opcode, jump if true, jump if false, operand)."""
    column, architecture = _ARCHITECTURES[platform.machine()]
    load, equal, at_least, has_bit, return_value = 0x20, 0x15, 0x35, 0x45, 0x06
    allow, deny = (return_value, 0, 0, 0x7FFF0000), (return_value, 0, 0, 0x50000 | errno.EPERM)
    program = [(load, 0, 0, 4), (equal, 1, 0, architecture), deny]
    program += [(load, 0, 0, 0), (at_least, 0, 1, 0x40000000), deny]  # Deny x32 ABI syscalls.
    for numbers in _FORBIDDEN_SYSCALLS.values():
        if (number := numbers[column]) is not None:
            program += [(equal, 0, 1, number), deny]
    # seccomp cannot inspect clone3's flags. On ENOSYS, libc falls back to clone.
    program += [(equal, 0, 1, _CLONE3), (return_value, 0, 0, 0x50000 | errno.ENOSYS)]
    program += [(equal, 0, 3, _CLONE[column]), (load, 0, 0, 16), (has_bit, 1, 0, _CLONE_THREAD), deny, allow]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
