"""The portable attention backend: gathers each tile's keys from the cache and calls torch's attention."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from insidellms_ray.engines.transformers.attention import AttentionParams, MaskRule, PagedAttention, PlanKey

_MAX_TILE_QUERIES = 128
_GATHER_COST = 12
"""Gathering a key costs as much as attending to it from this many queries."""
_TILE_COST = 256
"""The fixed cost of a tile, in query-key pairs."""
_MAX_GATHER_BYTES = 2**22
"""Keeps the gathered keys and values of one call in the processor's cache."""


class _TileGroup(NamedTuple):
    """Tiles that are padded to one shape and run in one call."""

    queries: Tensor
    """[tiles * queries]"""
    slots: Tensor
    """[tiles * keys]"""
    mask: Tensor
    """[tiles, 1, queries * group_size, keys], additive."""


class _Plan(NamedTuple):
    query_slots: Tensor
    groups: list[_TileGroup]
    output_order: Tensor
    """For each query, its row among the padded outputs of all groups."""


class TorchAttention(PagedAttention):
    def create_plan(self, plan_key: PlanKey) -> _Plan:
        batch, device = self.batch, plan_key.device
        tiles_by_shape = defaultdict(list)
        for start, stop, keys in self._split_tiles(plan_key.mask):
            tiles_by_shape[_round_up_size(stop - start), _round_up_size(max(16, len(keys)))].append(
                (start, stop, keys)
            )
        groups, output_order, row_count = [], np.empty(len(batch.query_keys), np.int64), 0
        for (_, key_count), tiles in tiles_by_shape.items():
            size = max(1, _MAX_GATHER_BYTES // (2 * key_count * plan_key.kv_head_count * plan_key.head_bytes))
            for first in range(0, len(tiles), size):
                starts, stops, key_lists = zip(*tiles[first : first + size], strict=True)
                queries = np.array(starts)[:, None] + np.arange(max(np.subtract(stops, starts)))
                is_real = queries < np.array(stops)[:, None]
                output_order[queries[is_real]] = row_count + np.flatnonzero(is_real)
                row_count += queries.size
                groups.append(
                    self._create_group(np.minimum(queries, np.array(stops)[:, None] - 1), key_lists, plan_key)
                )
        return _Plan(
            self.upload(batch.query_slots.astype(np.int64), device), groups, self.upload(output_order, device)
        )

    def run_plan(
        self, plan: _Plan, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, params: AttentionParams
    ) -> Tensor:
        cached_keys, cached_values = cache
        cached_keys.index_copy_(0, plan.query_slots, key.to(cache.dtype))
        cached_values.index_copy_(0, plan.query_slots, value)
        _, kv_head_count, head_dim = key.shape
        outputs = []
        for queries, slots, mask in plan.groups:
            tile_count, _, _, key_count = mask.shape
            keys, values = (
                tensor.index_select(0, slots)
                .float()
                .view(tile_count, key_count, kv_head_count, head_dim)
                .transpose(1, 2)
                for tensor in (cached_keys, cached_values)
            )
            # The query heads of one KV head become rows, so that its keys are read once.
            grouped = query.index_select(0, queries).view(
                tile_count, -1, kv_head_count, query[0].numel() // kv_head_count
            )
            grouped = grouped.transpose(1, 2).reshape(tile_count, kv_head_count, -1, head_dim).float()
            if params.softcap or params.sinks is not None:
                output = _compute_weights(grouped @ keys.mT, mask, params) @ values
            else:
                output = functional.scaled_dot_product_attention(
                    grouped, keys, values, mask, scale=params.scale
                )
            output = output.unflatten(2, (len(queries) // tile_count, -1)).transpose(1, 2)
            outputs.append(output.reshape(-1, *query.shape[1:]))
        return torch.cat(outputs).index_select(0, plan.output_order).to(value.dtype)

    def _split_tiles(self, rule: MaskRule) -> Iterator[tuple[int, int, np.ndarray]]:
        """Yield each tile's range of queries and the keys that any of them attends to."""
        batch = self.batch
        keys, key_stop = np.empty(0, np.int64), 0
        for start, stop in self._merge_sequences():
            # The tile's own keys follow the ancestors of its first key, which the previous tile also saw.
            key_start, key_stop = key_stop, batch.query_keys[stop - 1] + 1
            keys = np.concatenate([keys, np.arange(key_start, key_stop)])
            keys = keys[batch.key_ends[keys] > batch.query_keys[start]]
            in_window = (
                batch.key_positions[keys] >= rule.get_start(batch.positions[start:stop].min())
                if rule.window
                else ...
            )
            yield start, stop, keys[in_window]

    def _merge_sequences(self) -> Iterator[tuple[int, int]]:
        """Yield ranges of queries. Neighbouring sequences share a tile where that is cheaper than two."""
        batch = self.batch
        start = query_count = key_count = 0
        for shared_length, own_keys, own_queries in zip(
            batch.shared_lengths.tolist(), batch.key_counts.tolist(), batch.query_counts.tolist(), strict=True
        ):
            merged_cost = (query_count + own_queries + _GATHER_COST) * (key_count + own_keys)
            separate_cost = (query_count + _GATHER_COST) * key_count + _TILE_COST
            separate_cost += (own_queries + _GATHER_COST) * (shared_length + own_keys)
            if query_count and own_queries and merged_cost > separate_cost:
                yield start, start + query_count
                start, query_count = start + query_count, 0
            key_count = (key_count if query_count else shared_length) + own_keys
            query_count += own_queries
            while query_count >= _MAX_TILE_QUERIES:
                yield start, start + _MAX_TILE_QUERIES
                start, query_count = start + _MAX_TILE_QUERIES, query_count - _MAX_TILE_QUERIES
        if query_count:
            yield start, start + query_count

    def _create_group(
        self, queries: np.ndarray, key_lists: tuple[np.ndarray, ...], plan_key: PlanKey
    ) -> _TileGroup:
        batch = self.batch
        keys = np.full((len(key_lists), 1, max(map(len, key_lists))), -1)
        for row, key_list in zip(keys, key_lists, strict=True):
            row[0, : len(key_list)] = key_list
        query_keys = batch.query_keys[queries][:, :, None]
        visible = (keys >= 0) & (keys <= query_keys) & (query_keys < batch.key_ends[keys])
        if plan_key.mask.window:
            visible &= (
                batch.key_positions[keys] >= plan_key.mask.get_start(batch.positions[queries])[:, :, None]
            )
        mask = np.where(visible, np.float32(0), np.float32(-np.inf)).repeat(plan_key.group_size, axis=1)[
            :, None
        ]
        slots = np.where(keys >= 0, batch.key_slots[keys], 0)
        return _TileGroup(
            *(self.upload(array, plan_key.device) for array in (queries.ravel(), slots.ravel(), mask))
        )


def _compute_weights(scores: Tensor, mask: Tensor, params: AttentionParams) -> Tensor:
    """The softmax with a soft cap or sinks, which torch's attention lacks."""
    scores.mul_(params.scale)
    if params.softcap:
        scores.div_(params.softcap).tanh_().mul_(params.softcap)
    if params.sinks is None:
        return scores.add_(mask).softmax(-1)
    tile_count, kv_head_count, row_count, _ = scores.shape
    sinks = params.sinks.float().view(1, kv_head_count, -1, 1)
    sinks = sinks.repeat(tile_count, 1, row_count // sinks.shape[2], 1)
    return torch.cat([scores.add_(mask), sinks], -1).softmax(-1)[..., :-1]


def _round_up_size(count: int) -> int:
    """Round up to two significant bits, so that padding adds less than half."""
    step = 1 << max(0, count.bit_length() - 2)
    return count + -count % step
