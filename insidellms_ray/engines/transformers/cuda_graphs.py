"""Replays the decoder's kernels from CUDA graphs, since launching them takes longer than a small step."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from insidellms_ray.engines.transformers.attention import PagedAttention, PlanKey, Upload
from insidellms_ray.engines.transformers.memory import copy_to_device

MAX_GRAPH_TOKENS = 2048
CAPTURE_AFTER = 2
"""Steps of one size that run eagerly before it is captured. They also compile its kernels."""

Forward = Callable[[Tensor, Tensor, PagedAttention], Tensor]
"""Maps token ids and positions to hidden states."""


@dataclass
class _StaticBuffers:
    """Device arrays at fixed addresses. A step fills them in the order in which its plans upload."""

    capacity: int
    buffers: list[Tensor] = field(default_factory=list)
    next_index: int = 0

    def upload(self, array: np.ndarray, device: torch.device) -> Tensor:
        if len(array) > self.capacity:
            raise OverflowError(f"{len(array)} values exceed the buffer capacity of {self.capacity}.")
        if self.next_index == len(self.buffers):
            self.buffers.append(torch.zeros(self.capacity, dtype=torch.int32, device=device))
        buffer = self.buffers[self.next_index]
        self.next_index += 1
        buffer[: len(array)].copy_(torch.from_numpy(array).pin_memory(), non_blocking=True)
        return buffer


class CudaGraphs:
    """One graph for each padded token count. They are valid until the KV cache is reallocated."""

    def __init__(self, forward: Forward, plan_keys: list[PlanKey], cache_capacity: int) -> None:
        self._forward, self._plan_keys = forward, plan_keys
        self._device = plan_keys[0].device
        self._metadata = _StaticBuffers(max(cache_capacity, 2**16))
        self._inputs = torch.zeros(2, MAX_GRAPH_TOKENS, dtype=torch.int64, device=self._device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._step_counts: Counter[int] = Counter()
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(self._device)

    def run(
        self, token_ids: Tensor, positions: Tensor, create_attention: Callable[[Upload], PagedAttention]
    ) -> Tensor:
        """Return the hidden states, which the next call overwrites. Rows beyond `token_ids` are padding."""
        attention, self._metadata.next_index = create_attention(self._metadata.upload), 0
        try:
            attention.plans = {plan_key: attention.create_plan(plan_key) for plan_key in self._plan_keys}
        except OverflowError:
            return self._forward(token_ids, positions, create_attention(copy_to_device))
        token_count = len(token_ids)
        size = token_count + -token_count % max(8, 1 << max(0, token_count.bit_length() - 3))
        self._inputs[0, :token_count], self._inputs[1, :token_count] = token_ids, positions
        self._step_counts[size] += 1
        if self._step_counts[size] <= CAPTURE_AFTER:
            return self._forward(self._inputs[0, :size], self._inputs[1, :size], attention)
        if size not in self._graphs:
            self._graphs[size] = self._capture_graph(size, attention)
        graph, hidden_states = self._graphs[size]
        graph.replay()
        return hidden_states

    def _capture_graph(self, size: int, attention: PagedAttention) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        """`torch.cuda.graph` would also wait for the device and empty the allocator's cache."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            torch.cuda.current_blas_handle()  # cuBLAS cannot create its handle during a capture.
            # Probes run on other threads, and may use CUDA meanwhile.
            graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
            try:
                hidden_states = self._forward(self._inputs[0, :size], self._inputs[1, :size], attention)
            finally:
                graph.capture_end()
        return graph, hidden_states
