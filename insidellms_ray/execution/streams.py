"""Standard output and standard error that keep working after their reader exits."""

import io
import os
import sys
from typing import Any, TextIO

_STDOUT_DESCRIPTOR, _STDERR_DESCRIPTOR = 1, 2


def ignore_closed_pipes() -> None:
    """Replace `sys.stdout` and `sys.stderr` with streams that discard output once their pipe is closed.

    A reader such as `head` then neither stops the job nor changes the exit code. Characters that the locale
    cannot encode are escaped. This changes the whole process, so only entry points may call it.
    """
    if sys.stdout is sys.__stdout__:
        sys.stdout = _reopen_stream(sys.stdout, _STDOUT_DESCRIPTOR)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _reopen_stream(sys.stderr, _STDERR_DESCRIPTOR)


class _StandardFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            _redirect_to_null_device(self.fileno())
            # Results that are lost to a full disk are an error. Diagnostics are not.
            if self.fileno() == _STDOUT_DESCRIPTOR and not isinstance(error, ConnectionError):
                raise
            return len(data)


def _reopen_stream(stream: TextIO | None, descriptor: int) -> TextIO:
    if stream is None:  # The process was started with `descriptor` closed, as by `>&-`.
        _redirect_to_null_device(descriptor)
    else:
        stream.flush()
    return io.TextIOWrapper(
        io.BufferedWriter(_StandardFile(descriptor, "w", closefd=False)),
        encoding=getattr(stream, "encoding", "utf-8"),
        errors="backslashreplace",
        line_buffering=getattr(stream, "line_buffering", False) or getattr(stream, "write_through", False),
    )


def _redirect_to_null_device(descriptor: int) -> None:
    null_descriptor = os.open(os.devnull, os.O_WRONLY)
    if null_descriptor != descriptor:
        os.dup2(null_descriptor, descriptor)
        os.close(null_descriptor)
    os.set_inheritable(descriptor, True)
