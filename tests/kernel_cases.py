"""Running either set of kernels on the same numbers."""

import functools
import hashlib
import os

import numpy as np

from engine_wire.rank_messages import Row
from workers.batch import Batch
from workers.checkpoint import NUMPY_DTYPES, Weight
from workers.kernels import AttentionShape

NUM_BLOCKS = 200


@functools.cache
def pool(num_threads):
    from workers.kernels.cpu.threads import start_pool

    return start_pool(num_threads)


def cpu_kernels(dtype, num_threads=2):
    from workers.kernels.cpu.arena import Arena
    from workers.kernels.cpu.backend import CpuKernels

    return CpuKernels(dtype, pool(num_threads), Arena(os.memfd_create("weights"), 2**24), os.memfd_create("cache"))


def numbers(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def weight(dtype, *shape, seed=1):
    return Weight(shape, lambda: (numbers(*shape, seed=seed) / np.sqrt(shape[-1])).astype(NUMPY_DTYPES[dtype]))


def attend(kernels, caches, shape, qkv, chunks, wrap=np.array):
    """Attention over one sequence in scattered blocks, fed in chunks of the given sizes."""
    block_ids = tuple(np.random.default_rng(0).permutation(NUM_BLOCKS).tolist())
    angles = numbers(len(qkv), shape.head_size // 2)
    outputs, start = [], 0
    for size in chunks:
        part = slice(start, start + size)
        batch = Batch.of([Row("a", start, (0,) * size, block_ids[: -(-part.stop // shape.block_size)])])
        inputs = kernels.prepare_attention(shape, batch, np.cos(angles[part]), np.sin(angles[part]))
        outputs.append(kernels.to_host(kernels.attention(wrap(qkv[part]), caches[0], inputs)))
        start += size
    return np.concatenate(outputs)


def qkv_for(shape, num_tokens):
    return numbers(num_tokens, (shape.num_heads + 2 * shape.num_kv_heads) * shape.head_size)


def digest():
    kernels, dtype = cpu_kernels("bfloat16"), "bfloat16"
    matrix = kernels.load_gated_matrix(weight(dtype, 100, 70), weight(dtype, 100, 70, seed=2))
    outputs = [kernels.gated_linear(numbers(rows, 70), matrix) for rows in range(1, 9)]
    outputs += kernels.add_norm(numbers(3, 70), None, numbers(70), 1e-5)
    shape = AttentionShape([0, 0, 0, 1], 80, 16)
    outputs.append(attend(kernels, kernels.allocate_cache(shape, 1, NUM_BLOCKS), shape, qkv_for(shape, 40), [37, 2, 1]))
    return hashlib.sha256(b"".join(each.tobytes() for each in outputs)).hexdigest()
