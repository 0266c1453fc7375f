"""Allows one driver at a time to write to an output directory."""

import re
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count

from insidellms_ray.errors import ConfigError
from insidellms_ray.store.directory import OutputDirectory

HEARTBEAT_SECONDS = 3.0
MAX_MISSED_HEARTBEATS = 5
_LEASE_NAME = re.compile(r"[0-9a-f]{32}")


@contextmanager
def acquire_lock(directory: OutputDirectory) -> Iterator[None]:
    """Lock `directory`. Raises ConfigError if it is not writable, or if a running driver holds the lock."""
    with ExitStack() as stack:
        if not directory.in_memory:
            with directory.translate_setup_errors():
                stack.enter_context((_acquire_file_lock if directory.is_local else _acquire_lease)(directory))
                directory.delete_temporary_files()
        yield


def _create_locked_error(directory: OutputDirectory) -> ConfigError:
    return ConfigError(
        f"Another run is writing to {directory.location}. Wait for it, or choose another --output-dir."
    )


@contextmanager
def _acquire_file_lock(directory: OutputDirectory) -> Iterator[None]:
    """Take a file lock, which the operating system releases even if the process is killed."""
    from filelock import FileLock, Timeout

    if directory.exists(".lock") and directory.read(".lock"):  # Ours is empty, and locking can truncate it.
        raise ConfigError(
            f"{directory.get_display_path('.lock')} was not written by insidellms-ray. Choose another --output-dir."
        )
    lock = FileLock(directory.get_path(".lock"), blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise _create_locked_error(directory) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _acquire_lease(directory: OutputDirectory) -> Iterator[None]:
    """Lock a directory in an object store: write a lease object, then check for the leases of other drivers.

    Listings are strongly consistent, so at least one of two drivers sees the other. A lease whose heartbeat
    counter stops changing belongs to a killed driver. Comparing counters needs no synchronised clocks.
    """
    own_lease, released = f".leases/{uuid.uuid4().hex}", threading.Event()

    def send_heartbeats() -> None:
        for heartbeat in count(1):
            if released.wait(HEARTBEAT_SECONDS):
                return
            with suppress(OSError):  # The next commit reports a persistent outage.
                directory.write(own_lease, str(heartbeat))

    def read_other_leases() -> dict[str, bytes]:
        heartbeats = {}
        names = {f".leases/{name}" for name in directory.list_names(".leases") if _LEASE_NAME.fullmatch(name)}
        for name in names - {own_lease}:
            with suppress(FileNotFoundError):
                heartbeats[name] = directory.read(name)
        return heartbeats

    directory.write(own_lease, "0")
    heartbeat_thread = threading.Thread(target=send_heartbeats, daemon=True)
    heartbeat_thread.start()
    try:
        if initial_leases := read_other_leases():
            for _ in range(MAX_MISSED_HEARTBEATS):
                time.sleep(HEARTBEAT_SECONDS)
                if any(
                    initial_leases.get(name, value) != value for name, value in read_other_leases().items()
                ):
                    raise _create_locked_error(directory)
            for name in initial_leases:
                directory.delete(name)
        yield
    finally:
        released.set()
        heartbeat_thread.join()
        with suppress(OSError):
            directory.delete(own_lease)
