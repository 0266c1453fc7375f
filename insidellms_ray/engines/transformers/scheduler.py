"""Continuous batching: each step mixes decode tokens with chunks of new prompts."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from insidellms_ray.engines.transformers.batch import Batch, find_indices
from insidellms_ray.engines.transformers.kv_cache import KVCache
from insidellms_ray.engines.transformers.limits import BatchLimits
from insidellms_ray.engines.transformers.prefix_cache import PrefixCache
from insidellms_ray.engines.transformers.sequence import GenerateSequence, Sequence

SequenceSource = Callable[[], Sequence | None]
"""Returns the next sequence to run, or None if there is none at present."""

_DECODE_RESERVATION = 32
"""Slots that a decoding sequence reserves at a time."""


class Output(NamedTuple):
    """The positions from `start` to `stop` of `sequence`, whose logits a step produces."""

    sequence: Sequence
    start: int
    stop: int


@dataclass(frozen=True)
class Step:
    batch: Batch
    scored: list[Output]
    scored_queries: np.ndarray
    """The query index of each position in `scored`."""
    sampled: list[GenerateSequence]
    sample_counts: list[int]
    """Per sampled sequence: 1 plus its number of draft tokens."""
    sampled_queries: np.ndarray


class Scheduler:
    """Runs sequences in arrival order. If the KV cache is full, the newest one is pre-empted and recomputed.

    `grow_cache(slot_count, force)` returns whether it made `slot_count` slots free.
    """

    def __init__(self, kv_cache: KVCache, grow_cache: Callable[[int, bool], bool]) -> None:
        self._kv_cache, self._grow_cache = kv_cache, grow_cache
        self._prefix_cache = PrefixCache(kv_cache)
        self._waiting: deque[Sequence] = deque()
        self._decoding: list[GenerateSequence] = []
        self._prefilling: Sequence | None = None
        """The sequence whose prompt the last step's token budget cut short."""
        self.preemption_count = 0

    def schedule(self, source: SequenceSource, limits: BatchLimits, token_budget: int) -> Step | None:
        """Return the next step, with at most `token_budget` prompt tokens, or None if nothing can run."""
        preemption_count = self.preemption_count
        sampled = self._schedule_decodes(limits)
        sequences: list[Sequence] = [*sampled]
        scored: list[Output] = []
        token_budget -= len(sampled)
        while token_budget > 0 and self.preemption_count == preemption_count:
            if not (
                sequence := self._prefilling or self._admit_sequence(source, limits, is_idle=not sequences)
            ):
                break
            token_count = min(token_budget, len(sequence.token_ids) - sequence.length)
            token_budget -= token_count
            sequence.length += token_count
            sequence.computed_token_count += token_count
            sequences.append(sequence)
            self._prefilling = sequence if sequence.length < len(sequence.token_ids) else None
            output_start = max(sequence.output_start, sequence.step_start)
            if output_start >= sequence.length:
                continue
            if isinstance(sequence, GenerateSequence):
                self._decoding.append(sequence)
                sampled.append(sequence)
            else:
                scored.append(Output(sequence, output_start, sequence.length))
        return self._build_step(sequences, scored, sampled) if sequences else None

    def finish(self, sequence: GenerateSequence) -> None:
        """Stop decoding `sequence`."""
        if sequence in self._waiting:  # It was pre-empted while its last token was in flight.
            self._waiting.remove(sequence)
        else:
            self._decoding.remove(sequence)
            self._prefix_cache.finish(sequence)

    def _schedule_decodes(self, limits: BatchLimits) -> list[GenerateSequence]:
        scheduled = []
        max_draft_count = limits.max_draft_tokens // max(1, len(self._decoding))
        for sequence in self._decoding:  # Pre-emption shortens the list from its end.
            known_length = len(sequence.token_ids)
            if sequence.length < known_length:
                speculative = sequence.propose_draft_tokens(max_draft_count)
            elif known_length + 1 < sequence.max_length:
                speculative = [-1 - sequence.sample_index]
            else:
                continue  # The token in flight is its last.
            length = known_length + len(speculative)
            if length > len(sequence.slots) and not self._extend_decode_slots(sequence):
                break
            sequence.computed_token_count += length - sequence.length
            sequence.speculative_token_ids, sequence.length, sequence.step_start = (
                speculative,
                length,
                sequence.length,
            )
            scheduled.append(sequence)
        return scheduled

    def _extend_decode_slots(self, sequence: GenerateSequence) -> bool:
        """Pre-empt the newest sequences until there is room. Return False if that included `sequence`."""
        count = min(_DECODE_RESERVATION, sequence.max_length - 1 - len(sequence.slots))
        while not self._reclaim_slots(count, force=len(self._decoding) == 1 and not self._prefilling):
            victim = self._prefilling or self._decoding.pop()
            self._prefilling = None
            self._prefix_cache.release(victim)
            self._waiting.appendleft(victim)
            self.preemption_count += 1
            if victim is sequence:
                return False
        sequence.slots = np.concatenate([sequence.slots, self._kv_cache.allocate(count)])
        return True

    def _admit_sequence(self, source: SequenceSource, limits: BatchLimits, is_idle: bool) -> Sequence | None:
        """Return the next sequence with slots for its whole prompt, if it fits."""
        if len(self._decoding) >= min(limits.max_sequences, limits.max_tokens):
            return None
        if not (sequence := self._waiting.popleft() if self._waiting else source()):
            return None
        sequence.speculative_token_ids = []
        if isinstance(sequence, GenerateSequence):
            sequence.output_start = len(sequence.token_ids) - 1
        self._prefix_cache.attach_prefix(sequence)
        count = len(sequence.token_ids) - sequence.length
        headroom = _DECODE_RESERVATION * len(self._decoding)  # Or the next step would pre-empt it.
        if not self._reclaim_slots(count + headroom, force=is_idle and not self._decoding):
            self._prefix_cache.release(sequence)
            self._waiting.appendleft(sequence)
            return None
        sequence.slots = np.concatenate([sequence.slots, self._kv_cache.allocate(count)])
        sequence.slot_key, sequence.shared_prefix = sequence.slots.tobytes(), (None, 0)
        return sequence

    def _reclaim_slots(self, slot_count: int, force: bool) -> bool:
        """Grow the cache, then evict, until `slot_count` slots are free. `force` may exceed the cache's limit."""
        if self._kv_cache.free_count >= slot_count or self._grow_cache(slot_count, False):
            return True
        while self._prefix_cache.evict_oldest():
            if self._kv_cache.free_count >= slot_count:
                return True
        return force and self._grow_cache(slot_count, True)

    def _build_step(
        self, sequences: list[Sequence], scored: list[Output], sampled: list[GenerateSequence]
    ) -> Step:
        batch = Batch.from_sequences(sequences)
        scored_slots = [sequence.slots[start:stop] for sequence, start, stop in scored]
        sampled_slots, sample_counts = [], []
        for index, sequence in enumerate(sampled):
            sequence.sample_index = index
            start = max(sequence.step_start, len(sequence.token_ids) - 1)
            sampled_slots.append(sequence.slots[start : sequence.length])
            sample_counts.append(sequence.length - start)
        queries = find_indices(
            batch.query_slots, np.concatenate([batch.key_slots[:0], *scored_slots, *sampled_slots])
        )
        for scheduled in sequences:
            scheduled.step_start = scheduled.length
        for output in scored:
            # The device runs steps in order, so a later step can already overwrite these slots.
            if output.stop == len(output.sequence.token_ids):
                self._prefix_cache.finish(output.sequence)
        scored_count = len(queries) - sum(sample_counts)
        return Step(batch, scored, queries[:scored_count], sampled, sample_counts, queries[scored_count:])
