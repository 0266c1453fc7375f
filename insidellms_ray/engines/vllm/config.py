"""The settings that a vLLM engine starts with."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from insidellms_ray.engines.checkpoint_files import CheckpointFiles

MaxLoRARank = Literal[64, 128, 256, 320, 512]
"""Values of vLLM's `max_lora_rank`. Starting at 64 lets most adapters share one engine."""


@dataclass(frozen=True)
class VLLMConfig:
    files: CheckpointFiles
    engine_args: Mapping[str, Any]
    """The user's arguments for vLLM's `AsyncEngineArgs`."""
    max_lora_rank: MaxLoRARank | None
    """None if the model has no adapter."""


@dataclass(frozen=True)
class RuntimeConfig:
    """The settings that a worker derives from the checkpoint and from its placement."""

    model_config: VLLMConfig
    max_model_len: int
    gpus: float
    tensor_parallel_size: int
    lora_target_modules: list[str] | None
    has_quantized_weights: bool
    has_quantized_head: bool
