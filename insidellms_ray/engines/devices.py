"""The accelerators that torch can use."""

import torch

from insidellms_ray.engines.contract import Placement
from insidellms_ray.errors import ConfigError


def list_accelerators() -> list[str]:
    """Return the name of each accelerator that torch sees."""
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return names or ["Apple silicon"] * torch.backends.mps.is_available()


def require_gpus(placement: Placement) -> None:
    """Raise ConfigError if torch sees fewer GPUs than `placement` assigns to this worker."""
    if not placement.gpus:
        return
    # `device_count` asks NVML, which also lists GPUs that the CUDA runtime cannot initialise.
    visible_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if visible_count < placement.gpus:
        raise ConfigError(
            f"This worker was assigned {placement.gpus:g} GPU(s), but torch {torch.__version__} sees "
            f"{visible_count}. Check the NVIDIA driver, CUDA_VISIBLE_DEVICES and LD_LIBRARY_PATH on the worker, "
            "or set execution.gpus_per_worker to 0 to run on the CPU."
        )
