"""Serializes engine start-up among the workers that share one GPU."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from insidellms_ray.engines.contract import Placement


@contextmanager
def lock_shared_gpu(placement: Placement) -> Iterator[None]:
    """Hold a per-GPU file lock if `placement` is a fraction of a GPU.

    vLLM sizes its KV cache from the change in free GPU memory while it starts, so an engine that starts at
    the same time corrupts the measurement. The operating system releases the lock if the process dies.
    """
    if not 0 < placement.gpus < 1:
        yield
        return
    import fcntl  # Not available on Windows.

    device = quote(os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0], safe="")
    with Path(tempfile.gettempdir(), f"insidellms-{os.getuid()}-gpu-{device}.lock").open("a") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        yield
