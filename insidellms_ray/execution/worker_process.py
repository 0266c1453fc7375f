"""Runs a worker in a child process, which is replaced when it crashes."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from multiprocessing.connection import Connection, Pipe

import pyarrow as pa

from insidellms_ray.errors import ConfigError, EngineError
from insidellms_ray.execution.blocks import BlockResult
from insidellms_ray.execution.cache_channel import connect_to_page_server, start_page_server
from insidellms_ray.execution.executor import Round, RoundAbortedError
from insidellms_ray.execution.serialization import deserialize_assignment
from insidellms_ray.execution.streams import ignore_closed_pipes
from insidellms_ray.execution.watchdog import Watchdog
from insidellms_ray.execution.worker import Worker

_CHILD_SCRIPT = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import serve_blocks; serve_blocks()"
_SHUTDOWN_TIMEOUT_SECONDS = 30


def run_in_child_process(round_: Round, serialized_assignment: bytes) -> Generator[BlockResult]:
    """Yield the rows of `round_`, starting a new child for the next block after each crash."""
    child, crash_count = round_.idle_workers.acquire(), 0
    try:
        for block_id, block in enumerate(round_.blocks):
            child = child or _ChildProcess(round_, serialized_assignment)
            round_.started_block_ids.add(block_id)
            try:
                yield from child.run_block(block)
            except EOFError, ConnectionError:
                child.kill()
                child, crash_count = None, crash_count + 1
                if crash_count == round_.max_crashes:
                    return
        if child:
            finished_child, child = child, None
            round_.idle_workers.release(finished_child, round_.assignment)
    finally:
        if child:
            child.kill()


class _ChildProcess:
    """Started with `subprocess`, because `multiprocessing` would run the user's script a second time."""

    def __init__(self, round_: Round, serialized_assignment: bytes) -> None:
        """Start the process, and wait until it has loaded its models."""
        execution = round_.assignment.execution
        self._connection, child_connection = Pipe()
        with child_connection, start_page_server(round_.read_cache_page) as cache_connection:
            file_descriptors = [child_connection.fileno(), cache_connection.fileno()]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _CHILD_SCRIPT, *map(str, file_descriptors), *sys.path],
                pass_fds=file_descriptors,
                env={**os.environ, "CUDA_VISIBLE_DEVICES": ""} if execution.gpus_per_worker == 0 else None,
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,
                start_new_session=True,
            )
        try:
            self._connection.send_bytes(serialized_assignment)
            self._receive_block_result()
        except BaseException as error:
            exit_status = self.kill()
            if isinstance(error, EOFError | ConnectionError):
                raise RoundAbortedError(
                    f"the worker process crashed or hung while loading its model ({exit_status}, "
                    f"stall_timeout={execution.stall_timeout:g} s)"
                ) from None
            raise

    def run_block(self, block: pa.Table) -> Iterator[BlockResult]:
        self._connection.send(block)
        while True:
            yield (block_result := self._receive_block_result())
            if block_result.is_last:
                return

    def close(self) -> None:
        """Ask the worker to close its engines and exit, and then kill what is left."""
        try:
            with suppress(ConnectionError, subprocess.TimeoutExpired):
                self._connection.send(None)
                self._process.wait(_SHUTDOWN_TIMEOUT_SECONDS)
        finally:
            self.kill()

    def kill(self) -> str:
        """Kill the process and its descendants. Return a description of its exit status."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        exit_code = self._process.wait()
        self._connection.close()
        return signal.Signals(-exit_code).name if exit_code < 0 else f"exit code {exit_code}"

    def _receive_block_result(self) -> BlockResult:
        if isinstance(message := self._connection.recv(), Exception):
            raise message
        return message


def serve_blocks() -> None:
    """Run blocks from the driver until it sends None. This is the child's entry point."""
    connection, messages = Connection(int(sys.argv[1])), queue.SimpleQueue[bytes]()
    os.set_inheritable(connection.fileno(), False)
    ignore_closed_pipes()
    sys.stdout = sys.stderr  # stderr is line-buffered.

    def receive_until_driver_exits() -> None:
        with suppress(EOFError, ConnectionError):
            while True:
                messages.put(connection.recv_bytes())
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=receive_until_driver_exits, daemon=True).start()
    with suppress(ConnectionError):
        try:
            assignment = deserialize_assignment(messages.get())
            watchdog = Watchdog(assignment.execution, exits_process=True)
            with closing(Worker(assignment, connect_to_page_server(int(sys.argv[2])), watchdog)) as worker:
                worker.load_models()
                connection.send(BlockResult())
                while (block := pickle.loads(messages.get())) is not None:
                    for block_result in worker.run_block(block):
                        connection.send(block_result)
        except (ConfigError, EngineError) as error:
            connection.send(error)
