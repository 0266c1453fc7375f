"""The environment variable that enables library logs, progress bars and tracebacks. Workers inherit it."""

import os

VERBOSE_VARIABLE = "INSIDELLMS_VERBOSE"


def is_verbose() -> bool:
    return os.environ.get(VERBOSE_VARIABLE) == "1"
