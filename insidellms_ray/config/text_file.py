"""Opening user-supplied text files, with errors that name the file and the cause."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from insidellms_ray.errors import ConfigError, format_suggestion


def require_file(path: Path) -> None:
    """Raise ConfigError unless `path` is a file. The message suggests a file with a similar name."""
    try:
        if path.is_file():
            return
        if path.exists():
            raise ConfigError(f"{path} is not a file. Give the path of a single file.")
        hint = format_suggestion(path.name, [sibling.name for sibling in path.parent.glob("*.*")])
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    raise ConfigError(f"{path} does not exist. {hint if hint.endswith('?') else 'Check the path.'}")


@contextmanager
def open_text_file(path: Path) -> Iterator[TextIO]:
    """Open `path` as UTF-8 with an optional BOM and universal newlines. Read errors become ConfigError."""
    require_file(path)
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"{path} is not UTF-8 text (invalid byte 0x{error.object[error.start]:02x}). "
            'Save it as UTF-8; in Excel, choose "CSV UTF-8".'
        ) from None
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
