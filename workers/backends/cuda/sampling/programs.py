"""Encodes a step's sampler chains as programs for the chain kernel: lists of opcodes and their arguments."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine_wire.options.sampler_settings import SAMPLERS
from workers.backends.cuda.sampling.chains import HEADER_WORDS
from workers.backends.cuda.sampling.operations import OPERATION_WORDS, Opcode
from workers.sampling import operations
from workers.sampling.candidates import Amounts, Candidates, TokenIds
from workers.sampling.chain import Operation
from workers.sampling.thoughts import allow_offers

_OPCODES = {
    getattr(operations, each.name): Opcode[each.name.upper()]
    for each in SAMPLERS
    if hasattr(operations, each.name) and each.on_gpu != "host"
}


class _UnfitError(Exception):
    """The buffer is full, or an operation has no device form."""


class Programs:
    """The programs of one step. The buffer has a fixed size, so that no request can exhaust GPU memory."""

    def __init__(self, words: NDArray[np.float64], max_count: int, vocab_size: int) -> None:
        self._words = words
        self._headers = words[: max_count * HEADER_WORDS].reshape(max_count, HEADER_WORDS)
        self._vocab_size = vocab_size
        self.clear()

    def clear(self) -> None:
        self.count, self.num_words = 0, self._headers.size

    def add(self, index: int, saved_at: int, chain: Iterable[Operation], point: float, num_top: int) -> bool:
        """Append one row's program, and return whether it fitted."""
        num_words = self.num_words
        try:
            encoded = [(*self._encode(*each), 0, 0)[: OPERATION_WORDS.value] for each in chain]
            start = self._put(np.array(encoded, np.float64).ravel())
        except _UnfitError:
            self.num_words = num_words
            return False
        self._headers[self.count] = index, saved_at, start, self.num_words, point, num_top
        self.count += 1
        return True

    def _encode(self, function: Callable[..., Candidates], arguments: tuple[Any, ...]) -> tuple[float, ...]:
        if function is allow_offers:  # which is needed for a draw or two before and after a thought
            raise _UnfitError
        if function is Candidates.minus:
            return Opcode.MINUS, *self._put_amounts(*arguments)
        if function in (Candidates.only, Candidates.without):
            return Opcode.KEEP, self._put_set(*arguments, inverted=function is Candidates.without)
        return _OPCODES[function], *(self._put_set(x) if isinstance(x, np.ndarray) else x for x in arguments)

    def _put_set(self, token_ids: TokenIds, *, inverted: bool = False) -> int:
        bits = np.full(self._vocab_size + -self._vocab_size % 64, inverted)
        bits[token_ids[token_ids < self._vocab_size]] = not inverted
        return self._words.itemsize * self._put(np.packbits(bits, bitorder="little").view(np.float64))

    def _put_amounts(self, token_ids: TokenIds, amounts: Amounts) -> tuple[int, int]:
        exists = token_ids < self._vocab_size
        pairs = np.concatenate([token_ids[exists], amounts[exists]], dtype=np.float64)
        return self._put(pairs), len(pairs) // 2

    def _put(self, values: NDArray[np.float64]) -> int:
        """Append the values, and return their offset. Copy them as integers: a set's bits may spell any NaN."""
        start, end = self.num_words, self.num_words + len(values)
        if end > len(self._words):
            raise _UnfitError
        self._words[start:end].view(np.int64)[:] = values.view(np.int64)
        self.num_words = end
        return start
