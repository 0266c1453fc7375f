"""Restores process-wide state after a job, for callers such as training scripts."""

import logging
import os
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import numpy as np


@contextmanager
def preserve_process_state() -> Iterator[None]:
    """On exit, restore the global random states, environment variables, `sys.path` and logger levels.

    Probes, config `imports` and libraries all run in the caller's process, and any of them may change those.
    """
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        stack.callback(_restore_environment, dict(os.environ))
        stack.callback(sys.path.__setitem__, slice(None), list(sys.path))
        loggers = [logging.root, *logging.root.manager.loggerDict.values()]
        levels = {logger: logger.level for logger in loggers if isinstance(logger, logging.Logger)}
        stack.callback(_restore_logger_levels, levels)
        yield


def _restore_environment(variables: Mapping[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables.items() - os.environ.items())


def _restore_logger_levels(levels: Mapping[logging.Logger, int]) -> None:
    for logger, level in levels.items():
        if logger.level != level:
            logger.setLevel(level)
