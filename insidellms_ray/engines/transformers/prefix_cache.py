"""Finds the cached prefix of a sequence, and decides which finished sequences stay cached."""

from array import array
from bisect import bisect_left, insort
from collections import deque
from operator import attrgetter

import numpy as np

from insidellms_ray.engines.prompt_encoder import count_common_prefix
from insidellms_ray.engines.transformers.kv_cache import KVCache
from insidellms_ray.engines.transformers.sequence import Sequence

_get_token_key = attrgetter("token_key")


class PrefixCache:
    """The sequences that hold slots, sorted by their tokens.

    The list is a prefix trie in depth-first order: the longest match of a new sequence is one of its two
    neighbours, and the reference counts of the KV cache keep a shared prefix alive.
    """

    def __init__(self, kv_cache: KVCache) -> None:
        self._kv_cache = kv_cache
        self._sequences: list[Sequence] = []
        self._chat_turns: deque[Sequence] = deque()
        self._last_finished: deque[Sequence] = deque()

    def attach_prefix(self, sequence: Sequence) -> None:
        """Give `sequence` the slots of its longest usable prefix, and set its `length` and `step_start`."""
        sequence.token_key = array("i", sequence.token_ids).tobytes()
        sequence.length = sequence.step_start = 0
        index = bisect_left(self._sequences, sequence.token_key, key=_get_token_key)
        for neighbour in self._sequences[max(0, index - 1) : index + 1]:
            length = count_common_prefix(neighbour.token_key, sequence.token_key)
            if neighbour.step_start > sequence.output_start:
                # Logits are not cached, so an output position that an earlier step computed runs again.
                length = min(length, sequence.output_start)
            if length > sequence.length:
                sequence.slots, sequence.length = neighbour.slots[:length], length
                sequence.step_start = min(length, neighbour.step_start)
        self._kv_cache.retain(sequence.slots)
        insort(self._sequences, sequence, key=_get_token_key)

    def release(self, sequence: Sequence) -> None:
        """Drop `sequence` and its references to slots."""
        self._remove_sequence(sequence)
        self._kv_cache.release(sequence.slots)
        sequence.slots, sequence.length = np.empty(0, np.int32), 0

    def finish(self, sequence: Sequence) -> None:
        """Keep a chat turn until it is evicted, and any other sequence until the next one finishes.

        Requests run in sorted order, so the last one has the longest prefix in common with the next.
        """
        if sequence.keep_cached:
            self._remove_sequence(sequence)
            sequence.token_key = array("i", sequence.token_ids[: sequence.length]).tobytes()
            insort(self._sequences, sequence, key=_get_token_key)
            self._chat_turns.append(sequence)
        else:
            if self._last_finished:
                self.release(self._last_finished.pop())
            self._last_finished.append(sequence)
        sequence.step_start = sequence.length

    def evict_oldest(self) -> bool:
        """Release the finished sequence that is least recently used. Return False if there is none."""
        candidates = self._chat_turns or self._last_finished
        if not candidates:
            return False
        self.release(candidates.popleft())
        return True

    def _remove_sequence(self, sequence: Sequence) -> None:
        start = bisect_left(self._sequences, sequence.token_key, key=_get_token_key)
        del self._sequences[self._sequences.index(sequence, start)]
