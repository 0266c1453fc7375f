"""The interface between the engine and the two ways to run a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import Any

from torch import Tensor

from insidellms_ray.engines.transformers.limits import BatchLimits
from insidellms_ray.engines.transformers.scheduler import SequenceSource
from insidellms_ray.engines.transformers.sequence import Sequence


class Runner(ABC):
    """Every runner gives the results of a plain forward pass over each sequence alone."""

    def __init__(self, model: Any, limits: BatchLimits) -> None:
        self.model = model
        self.limits = limits
        self.activate_adapter: Callable[[], None] = lambda: None
        """Called before each forward pass, since runners with different LoRAs may share `model`."""

    @abstractmethod
    def run(self, source: SequenceSource) -> Generator[list[Sequence], None, None]:
        """Run until `source` is empty and nothing is in progress. After each step, yield what it finished."""

    @abstractmethod
    def compute_logits(self, token_lists: list[list[int]]) -> Generator[Tensor, None, None]:
        """Yield the logits of every position of every list, in order, in chunks of [positions, vocabulary]."""

    @abstractmethod
    def clone(self) -> "Runner":
        """Return a runner of the same model with a KV cache of its own."""

    def reset(self) -> None:  # noqa: B027
        """Drop the sequences in progress, and free the KV cache."""
