"""Connects to a Ray cluster or starts a local one, and undoes Ray's changes to the caller's process."""

import faulthandler
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any, TextIO

from insidellms_ray.diagnostics.verbosity import is_verbose
from insidellms_ray.errors import ConfigError

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_CONNECT_TIMEOUT_SECONDS = 10


def _get_cluster_address() -> str | None:
    address = os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


def _set_ray_variables() -> None:
    """Set defaults for Ray's environment variables. It reads some on import and some in `ray.init`."""
    # Under `uv run`, Ray would upload the working directory and start workers through uv.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    if not is_verbose():
        os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    if not _get_cluster_address():
        # Despite its name, this selects single-machine mode on any platform: every port is on loopback.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"


@contextmanager
def _preserve_hooks() -> Iterator[None]:
    """On exit, restore the interpreter hooks and signal handlers that Ray replaces.

    The Python API restores environment variables and logger levels, in `preserve_process_state`.
    """
    excepthook, record_factory = sys.excepthook, logging.getLogRecordFactory()
    had_faulthandler, handlers = faulthandler.is_enabled(), _get_signal_handlers()
    try:
        yield
    finally:
        sys.excepthook = excepthook
        logging.setLogRecordFactory(record_factory)
        if not had_faulthandler:
            faulthandler.disable()
        # Ray's SIGTERM handler would exit before the last rows are committed.
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _get_signal_handlers() -> dict[int, Any]:
    """Return the handlers that this thread is able to set again."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    return {number: handler for number in _SIGNALS if (handler := signal.getsignal(number)) is not None}


_set_ray_variables()
with _preserve_hooks():
    import ray


@contextmanager
def connect_to_ray() -> Iterator[None]:
    """Connect to RAY_ADDRESS, or else start a local Ray, for the duration of the body.

    A connection that the caller already has is used as it is. `address="auto"` is never passed, because it
    selects the most recently started cluster on this machine.
    """
    if ray.is_initialized():
        yield
        return
    if address := _get_cluster_address():
        _check_address(address)
    with ExitStack() as stack:
        if sys.platform != "win32":
            import resource

            stack.callback(
                resource.setrlimit, resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)
            )
        ray_threads: set[threading.Thread] = set()
        if not is_verbose():
            stack.enter_context(redirect_stdout(_ThreadFilteredStream(sys.stdout, ray_threads)))
        stack.callback(_shut_down_ray, ray_threads)
        existing_threads = threading.enumerate()
        _initialize_ray(address)
        ray_threads.update(thread for thread in threading.enumerate() if thread not in existing_threads)
        yield


def _initialize_ray(address: str | None) -> None:
    _set_ray_variables()
    with ExitStack() as stack:
        if not address:
            stack.enter_context(_defer_signals())
        stack.enter_context(_preserve_hooks())
        if not is_verbose():
            stack.enter_context(_discard_stderr())
        try:
            ray.init(
                address or "local",
                include_dashboard=None if address else False,
                log_to_driver=is_verbose(),
                logging_level=logging.INFO if is_verbose() else logging.ERROR,
            )
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise ConfigError(
                f"Cannot connect to Ray at {address or 'this machine'}: {error} Check RAY_ADDRESS, and the "
                "token in RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token."
            ) from None


def _shut_down_ray(muted_threads: set[threading.Thread]) -> None:
    muted_threads.add(
        threading.current_thread()
    )  # `ray.shutdown` prints the repeated notices that it held back.
    with _preserve_hooks():  # Ray's C++ library resets the SIGTERM handler to the default.
        ray.shutdown()


def _check_address(address: str) -> None:
    """Raise ConfigError if nothing listens at `address`, which Ray would retry for many minutes."""
    if "://" in address:
        raise ConfigError(
            f"RAY_ADDRESS is {address}, but a driver must run on the cluster. Use "
            "`ray job submit --working-dir . -- insidellms ...`, or unset RAY_ADDRESS to run here."
        )
    host, _, port = address.rpartition(":")
    try:
        if port.isdigit():
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise ConfigError(
            f"Ray does not answer at {address}: {error}. Correct RAY_ADDRESS, or unset it."
        ) from None


@contextmanager
def _defer_signals() -> Iterator[None]:
    """Deliver SIGINT and SIGTERM after the body: a node that is interrupted while starting orphans its agents."""
    handlers, received = _get_signal_handlers(), list[int]()
    for number in handlers:
        signal.signal(number, lambda number, _: received.append(number))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    for number in received:
        signal.raise_signal(number)


@contextmanager
def _discard_stderr() -> Iterator[None]:
    """Redirect file descriptor 2, where Ray's C++ library prints its settings at any log level."""
    stderr_fd = os.dup(2)
    try:
        with open(os.devnull, "w") as null_file:
            os.dup2(null_file.fileno(), 2)
        yield
    finally:
        os.dup2(stderr_fd, 2)
        os.close(stderr_fd)


class _ThreadFilteredStream:
    """A text stream that discards writes from `muted_threads`.

    Even with `log_to_driver=False`, a Ray thread prints each worker death to stdout, which would corrupt `--json`.
    """

    def __init__(self, stream: TextIO, muted_threads: Collection[threading.Thread]) -> None:
        self._stream, self._muted_threads = stream, muted_threads

    def write(self, text: str) -> int:
        return len(text) if threading.current_thread() in self._muted_threads else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
