"""The output head. Scores come from float32 logits: rounded to 16 bits, the choices of an item often tie."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from insidellms_ray.engines.transformers.linear import create_linear, is_plain_linear, is_quantized
from insidellms_ray.engines.transformers.memory import copy_to_device

_CPU_CHUNK_ELEMENTS = 2**19
"""Logits that are reduced at once, so that they stay in the processor's cache."""


def use_float32_head(model: Any) -> None:
    """Make the head of a 16-bit `model` return float32 logits."""
    head = model.get_output_embeddings()
    if head is None or model.dtype == torch.float32 or is_quantized(head):
        return
    if type(head) is nn.Linear and head.weight.is_cuda:

        def run_head(hidden_states: Tensor) -> Tensor:
            inputs = hidden_states.flatten(0, -2).to(head.weight)
            logits = torch.mm(inputs, head.weight.T, out_dtype=torch.float32).view(
                *hidden_states.shape[:-1], -1
            )
            return logits if head.bias is None else logits.add_(head.bias)

        head.forward = run_head
        return
    for module in head.modules():  # New parameters, since the weight may be tied to the embeddings.
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(parameter.float(), requires_grad=False))
    head.register_forward_pre_hook(lambda _, inputs: inputs[0].float())


class OutputHead:
    """Turns final hidden states into logits, with the scale or soft cap that the model's config declares."""

    def __init__(self, model: Any) -> None:
        config, head = model.config.get_text_config(), model.get_output_embeddings()
        self._scale = (getattr(config, "logit_scale", None) or 1) / (
            getattr(config, "logits_scaling", None) or 1
        )
        self._softcap = getattr(config, "final_logit_softcapping", None)
        self._rounded_head: nn.Linear | None = None
        if is_plain_linear(head) and head.weight.is_cpu:
            # A float32 head would double the time here, so only the scored tokens' logits are recomputed.
            self._rounded_head = head if model.dtype != torch.float32 else None
            self._project = create_linear(head.weight, head.bias)
        else:
            use_float32_head(model)
            self._project = head

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self._transform_logits(self._project(hidden_states))

    def score_tokens(
        self,
        hidden_states: Tensor,
        rows: np.ndarray,
        token_ids: np.ndarray,
        use_triton: bool,
        with_greedy: bool = False,
    ) -> Tensor:
        """Return the float32 log-probability of `token_ids[i]` after row `rows[i]`. `rows` must be sorted."""
        logits, exact_logits = self.compute_logits(hidden_states), None
        if head := self._rounded_head:
            exact_logits = (hidden_states[rows].float() * head.weight[token_ids].float()).sum(-1)
            exact_logits = self._transform_logits(
                exact_logits + (0 if head.bias is None else head.bias[token_ids])
            )
        return compute_log_probabilities(logits, rows, token_ids, exact_logits, use_triton, with_greedy)

    def _transform_logits(self, logits: Tensor) -> Tensor:
        if self._scale != 1:
            logits = logits.float().mul_(self._scale)
        return logits.float().div_(self._softcap).tanh_().mul_(self._softcap) if self._softcap else logits


def compute_log_probabilities(
    logits: Tensor,
    rows: np.ndarray,
    token_ids: np.ndarray,
    exact_logits: Tensor | None = None,
    use_triton: bool = False,
    with_greedy: bool = False,
) -> Tensor:
    """Return the log-softmax of `logits` at `(rows[i], token_ids[i])`, which `exact_logits[i]` replaces if given.

    `with_greedy` adds a second column, which is 1 where the token is the likeliest of its row.
    """
    row_indices, column_indices = copy_to_device(np.stack([rows, token_ids]), logits.device)
    if with_greedy:
        is_likeliest = logits.max(-1).indices[row_indices] == column_indices
        scores = compute_log_probabilities(logits, rows, token_ids, exact_logits, use_triton)
        return torch.stack([scores, is_likeliest.float()], dim=1)
    if use_triton:
        from insidellms_ray.engines.transformers.triton_ops import compute_logsumexp

        return logits[row_indices, column_indices] - compute_logsumexp(logits)[row_indices]
    chunk_size, results = _get_chunk_size(logits), []
    for start in range(0, len(logits), chunk_size):
        chunk = logits[start : start + chunk_size].float()
        part = slice(*np.searchsorted(rows, [start, start + chunk_size]))
        indices = row_indices[part] - start, column_indices[part]
        if exact_logits is not None:
            chunk[indices] = exact_logits[part]
        results.append(chunk.log_softmax(-1)[indices])
    return torch.cat(results)


def compute_divergence(base_logits: Tensor, derivative_logits: Tensor) -> Tensor:
    """Return [rows, 2]: KL(base ‖ derivative) in nats, and 1 where the likeliest tokens agree."""
    chunk_size, results = _get_chunk_size(base_logits), []
    for base, derivative in zip(
        base_logits.split(chunk_size), derivative_logits.split(chunk_size), strict=True
    ):
        p, q = base.float().log_softmax(-1), derivative.to(base.device).float().log_softmax(-1)
        agrees = p.max(-1).indices == q.max(-1).indices
        terms = (p - q).mul_(p.exp()).masked_fill_(p == -torch.inf, 0)
        results.append(torch.stack([terms.sum(-1).clamp_(min=0), agrees.float()], dim=1))
    return torch.cat(results)


def _get_chunk_size(logits: Tensor) -> int:
    return max(1, _CPU_CHUNK_ELEMENTS * (1 if logits.is_cpu else 2**7) // logits.shape[-1])
