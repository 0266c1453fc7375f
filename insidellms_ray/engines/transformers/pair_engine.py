"""Measures the KL divergence between two models, without moving their logits off the device."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import torch
from torch import Tensor

from insidellms_ray.engines.contract import Answers, DivergenceRequest, Engine, Reply, Request
from insidellms_ray.engines.prompt_encoder import NON_FINITE_MESSAGE, PromptEncoder
from insidellms_ray.engines.transformers.head import compute_divergence
from insidellms_ray.engines.transformers.recovery import run_with_recovery
from insidellms_ray.engines.transformers.registry import ModelRegistry, ModelSource
from insidellms_ray.engines.transformers.runner import Runner
from insidellms_ray.errors import ItemError


class PairEngine(Engine):
    """Answers divergence requests with two models of `registry`."""

    def __init__(self, registry: ModelRegistry, base: ModelSource, derivative: ModelSource) -> None:
        self.registry, self._base, self._derivative = registry, base, derivative

    def load(self) -> tuple[tuple[PromptEncoder, Runner], tuple[PromptEncoder, Runner]]:
        """Return the base and the derivative. The base is used last, so the registry keeps it longest."""
        self.registry.load(self._base)
        derivative = self.registry.load(self._derivative)
        return self.registry.load(self._base), derivative

    def close(self) -> None:
        self.registry.unload(self._base)
        self.registry.unload(self._derivative)

    def run(self, requests: Sequence[Request]) -> Answers:
        (encoder, base), (derivative_encoder, derivative) = self.load()
        # Equal batches on both sides keep the divergence of equal weights at exactly 0.
        base.reset()
        derivative.reset()
        derivative = derivative.clone() if derivative is base else derivative
        window_length = min(encoder.max_length, derivative_encoder.max_length)
        # Rows of a head beyond the tokenizer's last id are padding.
        vocabulary_size = min(
            encoder.token_count, encoder.vocabulary_size, derivative_encoder.vocabulary_size
        )

        jobs, texts = {}, {}
        for index, request in enumerate(requests):
            try:
                if not (
                    isinstance(request, DivergenceRequest) and isinstance(request.text, str) and request.text
                ):
                    raise ItemError("A model pair only answers divergence requests with a non-empty text.")
                if not (token_ids := encoder.encode_raw_text(request.text, vocabulary_size)):
                    raise ItemError("The text has no tokens.")
                jobs[index], texts[index] = token_ids, request.text
            except ItemError as error:
                yield index, error

        @torch.inference_mode()
        def run_jobs(current_jobs: dict[int, list[int]], _: bool) -> Answers:
            ordered = sorted(current_jobs.items(), key=lambda entry: -len(entry[1]))
            windows = [
                ids[start : start + window_length]
                for _, ids in ordered
                for start in range(0, len(ids), window_length)
            ]
            with (
                closing(base.compute_logits(windows)) as first,
                closing(derivative.compute_logits(windows)) as second,
            ):
                chunks, results = _compute_divergences([first, second], vocabulary_size), torch.empty(0, 2)
                for index, token_ids in ordered:
                    while len(results) < len(token_ids):
                        results = torch.cat([results, next(chunks)])
                    (kl, top1), results = results[: len(token_ids)].T, results[len(token_ids) :]
                    value = {
                        "kl": kl.tolist(),
                        "top1": top1.bool().tolist(),
                        "tokens": list(map(encoder.decode_token, token_ids)),
                    }
                    reply = Reply(value, texts[index], len(token_ids), tokens_computed=2 * len(token_ids))
                    yield index, reply if kl.isfinite().all() else ItemError(NON_FINITE_MESSAGE)

        with self.registry.configure_process(base):
            yield from run_with_recovery([base, derivative], run_jobs, jobs, len)


def _compute_divergences(streams: list[Iterator[Tensor]], vocabulary_size: int) -> Iterator[Tensor]:
    """Consume both streams of logits at the same positions, although their chunks may differ in size."""
    chunks = [torch.empty(0), torch.empty(0)]
    while True:
        chunks = [
            chunk if len(chunk) else next(stream) for chunk, stream in zip(chunks, streams, strict=True)
        ]
        row_count = min(map(len, chunks))
        yield compute_divergence(*(chunk[:row_count, :vocabulary_size] for chunk in chunks)).cpu()
        chunks = [chunk[row_count:] for chunk in chunks]
