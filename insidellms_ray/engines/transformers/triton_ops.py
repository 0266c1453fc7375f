"""Triton kernels for sampling, scoring and the element-wise parts of a decoder layer."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096


def sample_rows(logits: Tensor, keys: Tensor, temperatures: Tensor, top_ps: Tensor) -> Tensor:
    """Apply `sampler.sample_row` to each row of float32 `logits`."""
    token_ids = logits.new_empty(len(logits), dtype=torch.int64)
    with torch.cuda.device(logits.get_device()):  # The head of a split model is not on the current GPU.
        sample_kernel[len(logits),](
            logits.contiguous(), logits.amax(-1), keys, temperatures, top_ps, token_ids,
            SIZE=logits.shape[1], BLOCK=_BLOCK, num_warps=16,
        )  # fmt: skip
    return token_ids


@triton.jit
def sample_kernel(
    logits: tl.tensor, maxima: tl.tensor, keys: tl.tensor, temperatures: tl.tensor, top_ps: tl.tensor,
    token_ids: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each pass weighs the tokens that are likelier than the candidate, and draws the next one among them."""
    row = tl.program_id(0)
    logits += row.to(tl.int64) * SIZE
    maximum, key = tl.load(maxima + row), tl.load(keys + row).to(tl.uint32, bitcast=True)
    temperature, top_p = tl.load(temperatures + row), tl.load(top_ps + row)
    floor, max_weight = tl.full([], float("-inf"), tl.float32), tl.zeros([], tl.float32)
    token_id, is_rejected = tl.zeros([], tl.int32), tl.full([], 1, tl.int1)
    while is_rejected:
        weights = tl.zeros([BLOCK], tl.float32)
        best_values, best_ids = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
        for start in range(0, SIZE, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            values = tl.load(logits + ids, mask=ids < SIZE, other=float("-inf"))
            scaled = tl.where(values > floor, (values - maximum) / temperature, float("-inf"))
            hashes = ids.to(tl.uint32) * 0x9E3779B9 + key
            hashes = (hashes ^ (hashes >> 16)) * 0x85EBCA6B
            hashes = (hashes ^ (hashes >> 13)) * 0xC2B2AE35
            noisy = scaled - tl.log(-tl.log(((hashes >> 9).to(tl.float32) + 0.5) / 8388608))
            best_ids = tl.where(noisy > best_values, ids, best_ids)
            best_values = tl.maximum(noisy, best_values)
            weights += tl.exp(scaled)
        weight = tl.sum(weights, 0)
        max_weight = tl.maximum(max_weight, top_p * weight)
        is_rejected = (weight >= max_weight) & (weight > 0)
        if is_rejected:
            token_id = tl.min(tl.where(best_values == tl.max(best_values, 0), best_ids, SIZE - 1), 0)
            floor = tl.maximum(floor, tl.load(logits + token_id))
            is_rejected = top_p < 1
    tl.store(token_ids + row, token_id)


def compute_logsumexp(logits: Tensor) -> Tensor:
    """Return the log-sum-exp of each row of float32 `logits`, in one pass over them."""
    results = logits.new_empty(len(logits))
    with torch.cuda.device(logits.get_device()):
        logsumexp_kernel[len(logits),](
            logits.contiguous(), results, SIZE=logits.shape[1], BLOCK=_BLOCK, num_warps=8
        )
    return results


@triton.jit
def logsumexp_kernel(
    logits: tl.tensor, results: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    logits += tl.program_id(0).to(tl.int64) * SIZE
    maxima, totals = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, SIZE, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        values = tl.load(logits + ids, mask=ids < SIZE, other=float("-inf"))
        new_maxima = tl.maximum(maxima, values)
        totals, maxima = totals * tl.exp(maxima - new_maxima) + tl.exp(values - new_maxima), new_maxima
    maximum = tl.max(maxima, 0)
    tl.store(results + tl.program_id(0), maximum + tl.log(tl.sum(totals * tl.exp(maxima - maximum), 0)))


def apply_gated_silu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`."""
    output = torch.empty_like(gate := gate.contiguous())
    size = gate.shape[-1]
    gated_silu_kernel[gate.numel() // size, triton.cdiv(size, 1024)](
        gate, up.contiguous(), output, SIZE=size, BLOCK=1024
    )
    return output


@triton.jit
def gated_silu_kernel(
    gates: tl.tensor, ups: tl.tensor, outputs: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets, mask = tl.program_id(0) * SIZE + columns, columns < SIZE
    gate, up = (
        tl.load(gates + offsets, mask=mask).to(tl.float32),
        tl.load(ups + offsets, mask=mask).to(tl.float32),
    )
    tl.store(outputs + offsets, (gate * tl.sigmoid(gate) * up).to(outputs.dtype.element_ty), mask=mask)


def apply_rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate `query` and `key`, of shape [1, heads, tokens, head_dim], by `cos` and `sin`, [1, tokens, head_dim]."""
    query, key = (tensor.transpose(1, 2).contiguous() for tensor in (query, key))
    _, token_count, head_count, head_dim = query.shape
    rope_kernel[token_count,](
        query, key, cos.contiguous(), sin.contiguous(), HEADS=head_count, KV_HEADS=key.shape[2], HALF=head_dim // 2,
        PADDED_HEADS=triton.next_power_of_2(head_count), PADDED_HALF=triton.next_power_of_2(head_dim // 2),
    )  # fmt: skip
    return query.transpose(1, 2), key.transpose(1, 2)


@triton.jit
def rope_kernel(
    queries: tl.tensor, keys: tl.tensor, cosines: tl.tensor, sines: tl.tensor, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, HALF: tl.constexpr, PADDED_HEADS: tl.constexpr, PADDED_HALF: tl.constexpr,
) -> None:  # fmt: skip
    """Rotate all heads of one token in place."""
    token, heads, dims = (
        tl.program_id(0),
        tl.arange(0, PADDED_HEADS)[:, None],
        tl.arange(0, PADDED_HALF)[None, :],
    )
    cos = tl.load(cosines + token * 2 * HALF + dims, mask=dims < HALF).to(tl.float32)
    sin = tl.load(sines + token * 2 * HALF + dims, mask=dims < HALF).to(tl.float32)
    _apply_rotary_embedding(
        queries + (token * HEADS + heads) * 2 * HALF + dims, (heads < HEADS) & (dims < HALF), cos, sin, HALF
    )
    _apply_rotary_embedding(
        keys + (token * KV_HEADS + heads) * 2 * HALF + dims,
        (heads < KV_HEADS) & (dims < HALF),
        cos,
        sin,
        HALF,
    )


@triton.jit
def _apply_rotary_embedding(
    pointers: tl.tensor, mask: tl.tensor, cos: tl.tensor, sin: tl.tensor, HALF: tl.constexpr,
) -> None:  # fmt: skip
    first, second = (
        tl.load(pointers, mask=mask).to(tl.float32),
        tl.load(pointers + HALF, mask=mask).to(tl.float32),
    )
    tl.store(pointers, (first * cos - second * sin).to(pointers.dtype.element_ty), mask=mask)
    tl.store(pointers + HALF, (second * cos + first * sin).to(pointers.dtype.element_ty), mask=mask)
