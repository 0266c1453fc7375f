"""Runs the scheduler's steps on the model. Each distinct prefix is computed once, without padding."""

from collections.abc import Generator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from threading import Lock
from typing import Any, cast
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from insidellms_ray.engines.transformers.attention import MaskRule, PagedAttention, PlanKey
from insidellms_ray.engines.transformers.batch import Batch
from insidellms_ray.engines.transformers.cuda_graphs import MAX_GRAPH_TOKENS, CudaGraphs
from insidellms_ray.engines.transformers.decoder import PagedPass
from insidellms_ray.engines.transformers.head import OutputHead
from insidellms_ray.engines.transformers.kv_cache import KVCache, LayerShape
from insidellms_ray.engines.transformers.limits import BatchLimits
from insidellms_ray.engines.transformers.memory import copy_to_device, release_memory
from insidellms_ray.engines.transformers.recurrence import Recurrence, StateLayout, StatePool
from insidellms_ray.engines.transformers.runner import Runner
from insidellms_ray.engines.transformers.sampler import sample_tokens
from insidellms_ray.engines.transformers.scheduler import Scheduler, SequenceSource, Step
from insidellms_ray.engines.transformers.sequence import ScoreSequence, Sequence

_INITIAL_CAPACITY, _GROWTH_FACTOR = 2**16, 4
_runners: "WeakSet[PagedRunner]" = WeakSet()


@dataclass(frozen=True)
class Backend:
    """How a model runs, as found by the checks at load."""

    attention: type[PagedAttention]
    head: OutputHead
    layer_shapes: list[LayerShape]
    masks: list[MaskRule]
    state_layouts: dict[int, StateLayout]
    use_triton: bool = False
    graph_plan_keys: tuple[PlanKey, ...] = ()
    """Empty if the forward pass cannot be captured in a CUDA graph."""


@dataclass(frozen=True)
class _LaunchedStep:
    step: Step
    device_token_ids: Tensor
    token_ids: Tensor
    log_probabilities: Tensor
    copied: torch.cuda.Event | None
    """Marks when `token_ids` and `log_probabilities` have reached the host."""


def _run_decoder(
    model: Any,
    masks: list[MaskRule],
    token_ids: Tensor,
    positions: Tensor,
    attention: PagedAttention,
    recurrence: Recurrence | None = None,
) -> Tensor:
    return PagedPass(positions, masks, attention, recurrence).run_decoder(model, token_ids)


def release_idle_caches() -> None:
    """Free the KV cache of each runner in this process that is not running, such as a judge's."""
    idle_runners = [runner for runner in _runners if runner.kv_cache.layers and runner.running.acquire(False)]
    for runner in idle_runners:
        runner.reset()
        runner.running.release()
    if idle_runners:
        release_memory(collect_garbage=False)


class PagedRunner(Runner):
    """`model` must use the attention function of `decoder.py`."""

    def __init__(self, model: Any, limits: BatchLimits, backend: Backend) -> None:
        super().__init__(model, limits)
        self.backend, self.kv_cache = backend, KVCache(backend.layer_shapes)
        self.running = Lock()
        self.overlap_steps = model.device.type == "cuda"
        """Whether a step is launched before the results of the previous one are read."""
        self._is_first_use = True
        self.reset()
        _runners.add(self)

    def clone(self) -> "PagedRunner":
        runner = PagedRunner(self.model, self.limits, self.backend)
        runner.activate_adapter = self.activate_adapter
        return runner

    def reset(self) -> None:
        self.kv_cache.clear()
        self.scheduler = Scheduler(self.kv_cache, self._grow_cache)
        self.state_pool = StatePool(self.backend.state_layouts)
        self._graphs: CudaGraphs | None = None
        self._is_cache_at_limit = False

    @torch.inference_mode()
    def run(self, source: SequenceSource) -> Generator[list[Sequence], None, None]:
        with self.running:
            in_flight: _LaunchedStep | None = None
            while True:
                # An idle GPU waits while the first step is tokenised, so that step is small.
                token_budget = self.limits.max_tokens // (4 if self.overlap_steps and not in_flight else 1)
                step = self.scheduler.schedule(source, self.limits, max(1, token_budget))
                launched = self._launch_step(step, in_flight) if step else None
                if not (launched or in_flight):
                    return
                ready, in_flight = (in_flight, launched) if self.overlap_steps else (launched, None)
                yield self._read_results(ready) if ready else []

    @torch.inference_mode()
    def compute_logits(self, token_lists: list[list[int]]) -> Generator[Tensor, None, None]:
        source = partial(next, (Sequence(0, token_ids, 0) for token_ids in token_lists), None)
        with self.running:
            while step := self.scheduler.schedule(source, self.limits, self.limits.max_tokens):
                hidden_states = self._run_batch(step.batch, None)
                hidden_states = hidden_states[copy_to_device(step.scored_queries, hidden_states.device)]
                for chunk in hidden_states.split(self.limits.max_logit_rows):
                    yield self.backend.head.compute_logits(chunk)

    def _run_batch(self, batch: Batch, previous_token_ids: Tensor | None) -> Tensor:
        self.activate_adapter()
        token_ids, positions = copy_to_device(
            np.array([batch.token_ids, batch.positions], np.int64), self.model.device
        )
        if previous_token_ids is not None and len(previous_token_ids):
            sampled = previous_token_ids.to(token_ids.device)[(-1 - token_ids).clamp_(min=0)]
            token_ids = torch.where(token_ids < 0, sampled, token_ids).clamp_(min=0)
        run_decoder = partial(_run_decoder, self.model, self.backend.masks)
        create_attention = partial(self.backend.attention, batch, self.kv_cache)
        if not self.backend.graph_plan_keys or len(token_ids) > MAX_GRAPH_TOKENS:
            has_states = bool(self.backend.state_layouts)
            recurrence = (
                Recurrence(batch, self.kv_cache, self.state_pool, self.limits) if has_states else None
            )
            return run_decoder(token_ids, positions, create_attention(copy_to_device), recurrence)
        if not self._graphs:
            self._graphs = CudaGraphs(run_decoder, list(self.backend.graph_plan_keys), self.kv_cache.capacity)
        return self._graphs.run(token_ids, positions, create_attention)

    def _launch_step(self, step: Step, previous: _LaunchedStep | None) -> _LaunchedStep:
        """Queue all device work of `step` without waiting for any."""
        hidden_states = self._run_batch(step.batch, previous.device_token_ids if previous else None)
        token_ids, log_probabilities = (
            self._sample_tokens(step, hidden_states),
            self._score_tokens(step, hidden_states),
        )
        if not hidden_states.is_cuda:
            return _LaunchedStep(step, token_ids, token_ids, log_probabilities, None)
        host_tensors = [tensor.to("cpu", non_blocking=True) for tensor in (token_ids, log_probabilities)]
        copied = torch.cuda.current_stream(
            (token_ids if step.sampled else log_probabilities).device
        ).record_event()
        return _LaunchedStep(step, token_ids, host_tensors[0], host_tensors[1], copied)

    def _sample_tokens(self, step: Step, hidden_states: Tensor) -> Tensor:
        sequences = step.sampled
        if len(step.sampled_queries) > len(sequences):
            sequences = [
                item for item, count in zip(sequences, step.sample_counts, strict=True) for _ in range(count)
            ]
        chunks = []
        for start in range(0, len(sequences), self.limits.max_logit_rows):
            rows = slice(start, start + self.limits.max_logit_rows)
            queries = step.sampled_queries[rows]
            logits = self.backend.head.compute_logits(
                hidden_states[copy_to_device(queries, hidden_states.device)]
            )
            positions = (step.batch.positions[queries] + 1).tolist()
            chunks.append(sample_tokens(logits, sequences[rows], positions, self.backend.use_triton))
        return torch.cat(chunks) if chunks else hidden_states.new_empty(0, dtype=torch.int64)

    def _score_tokens(self, step: Step, hidden_states: Tensor) -> Tensor:
        """Return the log-probability of each scored token. A query that several choices share runs once."""
        if not step.scored:
            return hidden_states.new_empty(0, dtype=torch.float32)
        targets = [
            cast(ScoreSequence, item).span.token_ids[start + 1 : stop + 1]
            for item, start, stop in step.scored
        ]
        order = np.argsort(step.scored_queries, kind="stable")
        token_ids = np.array([token_id for target in targets for token_id in target])[order]
        queries, rows = np.unique(step.scored_queries[order], return_inverse=True)
        with_greedy = any(cast(ScoreSequence, item).with_greedy for item, _, _ in step.scored)
        chunks, chunk_size = [], self.limits.max_logit_rows
        for start in range(0, len(queries), chunk_size):
            part = slice(*np.searchsorted(rows, [start, start + chunk_size]))
            states = hidden_states[copy_to_device(queries[start : start + chunk_size], hidden_states.device)]
            chunks.append(
                self.backend.head.score_tokens(
                    states, rows[part] - start, token_ids[part], self.backend.use_triton, with_greedy
                )
            )
        return torch.cat(chunks)[copy_to_device(np.argsort(order), chunks[0].device)]

    def _read_results(self, launched: _LaunchedStep) -> list[Sequence]:
        """Wait for `launched`, update its sequences, and return those that are finished."""
        if launched.copied:
            launched.copied.synchronize()
        step, finished = launched.step, list[Sequence]()
        log_probabilities, offset = launched.log_probabilities.tolist(), 0
        for scored, start, stop in step.scored:
            cast(ScoreSequence, scored).add_scores(log_probabilities[offset : offset + stop - start])
            offset += stop - start
            if stop == len(scored.token_ids):
                finished.append(scored)
        token_ids = launched.token_ids.tolist()
        for sequence, (start, stop) in zip(
            step.sampled, pairwise(accumulate(step.sample_counts, initial=0)), strict=True
        ):
            if sequence.finished:  # It stopped while this step was in flight.
                continue
            sequence.append_tokens(token_ids[start:stop])
            if sequence.finished:
                self.scheduler.finish(sequence)
                finished.append(sequence)
        return finished

    def _grow_cache(self, slot_count: int, force: bool) -> bool:
        cache = self.kv_cache
        required_capacity = cache.capacity - cache.free_count + slot_count
        capacity = required_capacity if force else 0
        if not self._is_cache_at_limit:
            target_capacity = max(_INITIAL_CAPACITY, _GROWTH_FACTOR * cache.capacity, required_capacity)
            if self._is_first_use or cache.get_max_capacity(self.limits.cache_fraction) < target_capacity:
                self._is_first_use = False
                release_idle_caches()
            capacity = max(capacity, min(target_capacity, cache.get_max_capacity(self.limits.cache_fraction)))
            self._is_cache_at_limit = capacity < target_capacity
        if capacity > cache.capacity:
            if self._graphs:
                torch.cuda.synchronize(self.model.device)  # A graph must outlive its replay.
                self._graphs = None
            cache.grow(capacity)
        return cache.free_count >= slot_count
