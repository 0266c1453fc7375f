"""Runs padded batches, for any architecture that transformers supports."""

import inspect
from collections.abc import Generator, Iterator
from copy import copy
from enum import Enum, auto
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from insidellms_ray.engines.transformers.head import compute_log_probabilities
from insidellms_ray.engines.transformers.limits import BatchLimits
from insidellms_ray.engines.transformers.memory import get_available_bytes
from insidellms_ray.engines.transformers.runner import Runner
from insidellms_ray.engines.transformers.sampler import sample_tokens
from insidellms_ray.engines.transformers.scheduler import SequenceSource
from insidellms_ray.engines.transformers.sequence import GenerateSequence, ScoreSequence, Sequence

_SORT_WINDOW = 8192
"""Sequences that are sorted by length together."""


def get_rope_threshold(config: Any) -> float:
    """Return the length above which rotary frequencies depend on the longest sequence of a batch."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    threshold = float("inf")
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if parameters.get("rope_type") == "longrope":
            threshold = min(threshold, parameters["original_max_position_embeddings"])
        elif "dynamic" in parameters.get("rope_type", ""):
            threshold = min(threshold, config.max_position_embeddings)
    return threshold


class Decoding(Enum):
    LEFT_PADDED = auto()
    ONE_PROMPT = auto()
    """For a model that cannot ignore left padding."""
    UNCACHED = auto()
    """A whole forward pass for each token, for a model whose `generate` fails or differs from one."""


class PaddedRunner(Runner):
    """Scores with right padding, which a causal model cannot see even if it ignores attention masks."""

    def __init__(self, model: Any, limits: BatchLimits, max_length: int, decoding: Decoding) -> None:
        super().__init__(model, limits)
        self._rope_threshold = get_rope_threshold(model.config)
        self._max_length = min(max_length, self._rope_threshold)
        self._decoding = decoding
        self._accepts_logits_to_keep = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._token_bytes = 0
        for config in model.config.get_text_config().per_layer_config:
            head_count = getattr(config, "num_attention_heads", None) or 1
            kv_head_count = getattr(config, "num_key_value_heads", None) or head_count
            self._token_bytes += 2 * config.hidden_size * kv_head_count // head_count * model.dtype.itemsize

    def clone(self) -> "PaddedRunner":
        return copy(self)

    @torch.inference_mode()
    def run(self, source: SequenceSource) -> Generator[list[Sequence], None, None]:
        unfinished: list[Sequence] = []  # Reasoning raised their `max_length` after their batch had started.
        while sequences := unfinished or list(islice(iter(source, None), _SORT_WINDOW)):
            sequences.sort(key=lambda sequence: -len(sequence.token_ids))
            yield from self._score_sequences([item for item in sequences if isinstance(item, ScoreSequence)])
            cache_bytes = get_available_bytes(self.model.device, 0) * min(1, self.limits.cache_fraction)
            batch: list[GenerateSequence] = []
            for sequence in (item for item in sequences if isinstance(item, GenerateSequence)):
                if batch and not self._can_join(batch, sequence, cache_bytes):
                    yield self._generate_batch(batch)
                    batch = []
                batch.append(sequence)
            if batch:
                yield self._generate_batch(batch)
            unfinished = [
                item for item in sequences if isinstance(item, GenerateSequence) and not item.finished
            ]

    @torch.inference_mode()
    def compute_logits(self, token_lists: list[list[int]]) -> Generator[Tensor, None, None]:
        for batch in self._split_batches(token_lists):
            for token_ids, logits in zip(batch, self._run_forward(batch, 0), strict=True):
                yield logits[: len(token_ids)]

    def _score_sequences(self, sequences: list[ScoreSequence]) -> Iterator[list[Sequence]]:
        by_input: dict[tuple[int, ...], list[ScoreSequence]] = {}  # Choices of one token have the same input.
        for sequence in sequences:
            by_input.setdefault(tuple(sequence.token_ids), []).append(sequence)
        for batch in self._split_batches(list(by_input)):
            members = [sequence for token_ids in batch for sequence in by_input[token_ids]]
            first = min(sequence.output_start for sequence in members)
            for token_ids, logits in zip(batch, self._run_forward(batch, first), strict=True):
                by_input[token_ids][0].computed_token_count = len(token_ids)
                for sequence in by_input[token_ids]:
                    rows = logits[sequence.output_start - first : len(token_ids) - first]
                    targets = np.array(sequence.span.token_ids[sequence.span.start :])
                    scores = compute_log_probabilities(
                        rows, np.arange(len(rows)), targets, with_greedy=sequence.with_greedy
                    )
                    sequence.add_scores(scores.tolist())
            yield [*members]

    def _split_batches(self, token_lists: list[Any]) -> Iterator[list[Any]]:
        batch, width = list[Any](), 0
        for token_ids in token_lists:
            width = max(width, len(token_ids))
            fits = (len(batch) + 1) * width <= min(self.limits.max_tokens, 4 * self.limits.max_logit_rows)
            if batch and not (
                fits and len(batch) < self.limits.max_sequences and width <= self._rope_threshold
            ):
                yield batch
                batch, width = [], len(token_ids)
            batch.append(token_ids)
        if batch:
            yield batch

    def _run_forward(self, batch: list[Any], first_position: int) -> Tensor:
        """Return the logits from `first_position` on."""
        width = max(map(len, batch))
        input_ids = torch.tensor(
            [[*row, *[0] * (width - len(row))] for row in batch], device=self.model.device
        )
        self._prepare_model(width)
        options = {"logits_to_keep": width - first_position} if self._accepts_logits_to_keep else {}
        return self.model(input_ids=input_ids, use_cache=False, **options).logits[:, first_position - width :]

    def _prepare_model(self, length: int) -> None:
        self.activate_adapter()
        if length >= self._rope_threshold:
            # Dynamic RoPE keeps the frequencies of the longest sequence so far until it meets a short one.
            self.model(
                input_ids=torch.zeros(1, 1, dtype=torch.long, device=self.model.device), use_cache=False
            )

    def _can_join(
        self, batch: list[GenerateSequence], sequence: GenerateSequence, cache_bytes: float
    ) -> bool:
        width, row_count = len(batch[0].token_ids), len(batch) + 1
        # Finished rows keep growing until the whole batch is finished.
        max_length = width + max(member.max_length - len(member.token_ids) for member in (*batch, sequence))
        return (
            self._decoding is Decoding.LEFT_PADDED
            and max_length <= self._max_length
            and row_count <= min(self.limits.max_sequences, self.limits.max_logit_rows)
            and row_count * width <= 8 * self.limits.max_tokens
            and row_count * max_length * self._token_bytes <= cache_bytes
        )

    def _generate_batch(self, batch: list[GenerateSequence]) -> list[Sequence]:
        """transformers runs the loop, since only it knows every kind of cache. Our sampler chooses the tokens."""
        if self._decoding is Decoding.UNCACHED:
            (sequence,) = batch
            while not sequence.finished:
                length = len(sequence.token_ids)
                logits = self._run_forward([sequence.token_ids], length - 1)[0]
                sequence.computed_token_count += length
                sequence.append_tokens(sample_tokens(logits, batch, [length]).tolist())
            return [sequence]
        active_rows = list(range(len(batch)))

        def force_sampled_tokens(_: Tensor, logits: Tensor) -> Tensor:
            sequences = [batch[row] for row in active_rows]
            token_ids = sample_tokens(
                logits[active_rows], sequences, [len(item.token_ids) for item in sequences]
            )
            for sequence, token_id in zip(sequences, token_ids.tolist(), strict=True):
                sequence.computed_token_count = len(sequence.token_ids)
                sequence.append_tokens([token_id])
            scores = torch.zeros_like(logits)
            scores[active_rows, token_ids] = 1
            active_rows[:] = [row for row in active_rows if not batch[row].finished]
            return scores

        def is_finished(input_ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.full((len(input_ids),), not active_rows, device=input_ids.device)

        input_ids, attention_mask = pad_left([sequence.token_ids for sequence in batch], self.model.device)
        max_new_tokens = max(sequence.max_length - len(sequence.token_ids) for sequence in batch)
        self._prepare_model(input_ids.shape[1] + max_new_tokens)
        self.model.generate(
            input_ids=input_ids,
            attention_mask=attention_mask,
            generation_config=GenerationConfig(do_sample=False, max_new_tokens=max_new_tokens),
            logits_processor=LogitsProcessorList([force_sampled_tokens]),
            stopping_criteria=StoppingCriteriaList([is_finished]),
        )
        return [sequence for sequence in batch if sequence.finished]


def pad_left(token_lists: list[list[int]], device: torch.device) -> Tensor:
    """Return [2, rows, width]: the padded token ids and their attention mask."""
    width = max(map(len, token_lists))
    input_ids = [[0] * (width - len(row)) + row for row in token_lists]
    attention_mask = [[0] * (width - len(row)) + [1] * len(row) for row in token_lists]
    return torch.tensor([input_ids, attention_mask], device=device)
