"""Rotary embedding and causal attention over the paged cache.

A layer's cache is [2, kv_heads, blocks, block_size * head_size]. A block of keys is stored as
[head_size, block_size] and a block of values as [block_size, head_size], which makes each the right
operand of a product.

Sizes that are no multiple of 16 are read in whole vectors. The surplus lanes, and lanes past a
sequence's end, may hold anything, NaN included: they are replaced or left behind, never weighted.
"""

import math
from typing import NamedTuple

import numpy as np

from workers.batch import Batch
from workers.kernels import AttentionShape
from workers.kernels.cpu.jit import Array, Floats, Ints, Pointer, address_of, at, fetch, kernel, routine, shift
from workers.kernels.cpu.threads import parallel
from workers.kernels.cpu.tiles import TILE_ROWS, TILE_VECTORS, multiply, multiply_paged
from workers.kernels.cpu.vectors import (
    LANES,
    at_least,
    between,
    exp,
    lane_max,
    lane_sum,
    load,
    splat,
    store,
    store_rounded,
)

_SPAN_QUERIES = 4 * TILE_ROWS  # queries that share one pass over the keys and values
_MIN_TABLE_WIDTH = 64
_VALUES_LEAD = 3  # blocks


class Inputs(NamedTuple):
    spans: Ints  # [spans, 4]: row, first token, its position, number of tokens
    tables: Ints  # [rows, blocks]
    first_heads: Ints  # [kv_heads + 1]: the first query head of each KV head
    angles: Floats  # [tokens, 2, head_size / 2]: cos and sin
    block_size: int


def prepare(shape: AttentionShape, batch: Batch, cos: Floats, sin: Floats) -> Inputs:
    span_tokens = _span_tokens(shape)
    # The width changes seldom, since each needs a tape of its own. Fetching reads a little past a table's end.
    width = 1 << (max(len(row.block_ids) for row in batch.rows) + TILE_VECTORS).bit_length()
    tables = np.zeros((len(batch.rows), max(_MIN_TABLE_WIDTH, width)), np.int64)
    spans, token = [], 0
    for index, row in enumerate(batch.rows):
        tables[index, : len(row.block_ids)] = row.block_ids
        for position in range(row.start, row.end, span_tokens):
            spans.append((index, token + position - row.start, position, min(span_tokens, row.end - position)))
        token += len(row.token_ids)
    angles = np.concatenate([cos, sin], 1).reshape(len(cos), 2, -1)
    return Inputs(np.array(spans, np.int64), tables, np.array(shape.first_heads), angles, shape.block_size)


def scratch_shape(shape: AttentionShape, inputs: Inputs) -> tuple[int, int]:
    """What a thread needs: for each query of a span, room for itself, its result and its scores."""
    # An odd number of cache lines, so that rows do not compete for the same sets.
    vectors = 2 * -(-shape.head_size // LANES) + inputs.tables.shape[1] * shape.block_size // LANES + 2 | 1
    return _span_tokens(shape) * shape.group, vectors * LANES


def _span_tokens(shape: AttentionShape) -> int:
    return max(1, _SPAN_QUERIES // shape.group)


@routine
def _rotate(source: Pointer, target: Pointer, angles: Floats, scale: float) -> None:
    half = angles.shape[1]
    for i in range(half):
        low, high = source[i], source[half + i]
        target[i] = (low * angles[0, i] - high * angles[1, i]) * np.float32(scale)
        target[half + i] = (high * angles[0, i] + low * angles[1, i]) * np.float32(scale)


@routine
def _store_span(
    span: int, kv_head: int, rotated: Pointer, qkv: Floats, cache: Array, scales: Floats, inputs: Inputs
) -> None:
    row, first_token, first_position, num_tokens = inputs.spans[span]
    head_size, block_size = 2 * inputs.angles.shape[2], inputs.block_size
    key_head = inputs.first_heads[-1] + kv_head
    key_scale, value_scale = scales[kv_head], scales[cache.shape[1] + kv_head]
    for token in range(first_token, first_token + num_tokens):
        index, slot = divmod(first_position + token - first_token, block_size)
        block = inputs.tables[row, index]
        _rotate(at(qkv, token, key_head * head_size), rotated, inputs.angles[token], 1.0)
        value = at(qkv, token, (key_head + cache.shape[1]) * head_size)
        for i in range(head_size):
            store_rounded(at(cache, 0, kv_head, block, i * block_size + slot), rotated[i] / key_scale)
        for i in range(head_size):
            store_rounded(at(cache, 1, kv_head, block, slot * head_size + i), value[i] / value_scale)


@routine
def _fetch_block(cache: Array, kind: int, kv_head: int, block: int) -> None:
    fetch(address_of(at(cache, kind, kv_head, block)), cache.strides[2])


@parallel
def _store(span: int, thread: int, qkv: Floats, cache: Array, scales: Floats, inputs: Inputs, scratch: Floats) -> None:
    first_block = inputs.tables[inputs.spans[span, 0], inputs.spans[span, 2] // inputs.block_size]
    for kv_head in range(cache.shape[1]):
        _fetch_block(cache, 0, kv_head, first_block)
    for kv_head in range(cache.shape[1]):
        _store_span(span, kv_head, at(scratch, thread), qkv, cache, scales, inputs)


@routine
def _exponentiate(scores: Pointer, visible: tuple[int, int], padded: tuple[int, int]) -> float:
    """Turn the visible scores into softmax numerators, and the padding around them into zeros. Return the sum."""
    start, stop = visible
    top = splat(-math.inf)
    for i in range(start - start % LANES, stop, LANES):
        top = at_least(top, between(start - i, stop - i, load(shift(scores, i)), -math.inf))
    peak, total = lane_max(top), splat(0.0)
    for i in range(padded[0] - padded[0] % LANES, padded[1], LANES):
        weights = between(start - i, stop - i, exp(load(shift(scores, i)) - peak), 0.0)
        store(shift(scores, i), weights)
        total = total + weights
    result: float = lane_sum(total)
    return result


@parallel
def _attend(
    task: int,
    thread: int,
    qkv: Floats,
    cache: Array,
    scales: Floats,
    window: int,
    inputs: Inputs,
    scratches: Floats,
    out: Floats,
) -> None:
    # The last spans see the longest contexts, so they start first.
    span, kv_head = divmod(len(inputs.spans) * cache.shape[1] - 1 - task, cache.shape[1])
    row, first_token, first_position, num_tokens = inputs.spans[span]
    head_size, block_size = 2 * inputs.angles.shape[2], inputs.block_size
    head_vectors, block_vectors = -(-head_size // LANES), -(-block_size // LANES)
    first_head = inputs.first_heads[kv_head]
    group = inputs.first_heads[kv_head + 1] - first_head
    num_queries, length = num_tokens * group, first_position + num_tokens
    reach = window or length
    earliest = max(0, first_position + 1 - reach) // block_size * block_size
    query_scale, value_scale = head_size**-0.5 * scales[kv_head], scales[cache.shape[1] + kv_head]

    table, num_blocks = at(inputs.tables, row, earliest // block_size), -(-(length - earliest) // block_size)
    for index in range(min(TILE_VECTORS, num_blocks)):  # the products fetch the rest
        _fetch_block(cache, 0, kv_head, table[index])

    scratch, stride = scratches[thread], scratches.shape[2]
    sums, scores = head_vectors * LANES, 2 * head_vectors * LANES  # columns of scratch; queries are at 0
    for query in range(num_queries):
        token, head = first_token + query // group, first_head + query % group
        _rotate(at(qkv, token, head * head_size), at(scratch, query), inputs.angles[token], query_scale)

    for lane in range((block_vectors - 1) * LANES, -1, -LANES):  # backwards, so that surplus lanes are overwritten
        keys = (at(cache, 0, kv_head, 0, lane), cache.shape[3], block_size)
        products = (at(scratch, 0, scores + earliest + lane), stride, block_size)
        multiply_paged(products, (at(scratch), stride), keys, table, (num_queries, head_size, num_blocks))

    for index in range(min(_VALUES_LEAD, num_blocks)):
        _fetch_block(cache, 1, kv_head, table[index])
    for query in range(num_queries):  # each query's total takes the place of the query
        end = first_position + query // group + 1
        scratch[query, 0] = _exponentiate(at(scratch, query, scores), (max(0, end - reach), end), (earliest, length))

    for index, start in enumerate(range(earliest, length, block_size)):
        values = (at(cache, 1, kv_head, table[index]), LANES, head_size)
        later = at(cache, 1, kv_head, table[index + _VALUES_LEAD])
        shape = (num_queries, min(block_size, length - start), head_vectors)
        weights = (at(scratch, 0, scores + start), stride)
        multiply((at(scratch, 0, sums), stride), weights, values, shape, index > 0, later)

    for query in range(num_queries):
        target = at(out, first_token + query // group, (first_head + query % group) * head_size)
        source, total = at(scratch, query, sums), scratch[query, 0] / value_scale
        for i in range(head_size):
            target[i] = source[i] / total


@kernel
def attention(
    pool: Ints,
    qkv: Floats,
    cache: Array,
    scales: Floats,
    window: int,
    scratch: Floats,
    out: Floats,
    spans: Ints,
    tables: Ints,
    first_heads: Ints,
    angles: Floats,
    block_size: int,
) -> None:
    """The fields of Inputs arrive one by one, because Numba is slow to inspect a tuple."""
    inputs = Inputs(spans, tables, first_heads, angles, block_size)
    _store(pool, len(spans), qkv, cache, scales, inputs, scratch)
    _attend(pool, len(spans) * cache.shape[1], qkv, cache, scales, window, inputs, scratch, out)
