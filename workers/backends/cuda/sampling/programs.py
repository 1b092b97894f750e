"""A step's chains, written out as the words that the kernel reads."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from engine_wire.options.sampler_settings import CUTOFF_UNIT
from workers.backends.cuda.sampling.chains import HEAD_WORDS
from workers.backends.cuda.sampling.operations import OPERATION_WORDS, Code
from workers.sampling import filters, repetition, shaping
from workers.sampling.candidates import Amounts, Candidates, TokenIds
from workers.sampling.chain import Operation

_AS_GIVEN: dict[Callable[..., Candidates], Code] = {
    shaping.temperature: Code.TEMPERATURE,
    shaping.dynamic_temperature: Code.DYNAMIC_TEMPERATURE,
    shaping.smoothing: Code.SMOOTHING,
    filters.min_p: Code.MIN_P,
    filters.top_a: Code.TOP_A,
    filters.top_nsigma: Code.NSIGMA,
    filters.typical: Code.TYPICAL,
    filters.top_k: Code.TOP_K,
    filters.top_p: Code.TOP_P,
    filters.exclude_top_choices: Code.XTC,
}


class _FullError(Exception):
    pass


class Programs:
    """There is a fixed number of words, so that no request can take memory from the GPU."""

    def __init__(self, words: NDArray[np.float64], max_count: int, vocab_size: int) -> None:
        self._words = words
        self._heads = words[: max_count * HEAD_WORDS].reshape(max_count, HEAD_WORDS)
        self._vocab_size = vocab_size
        self._encoders: dict[Callable[..., Candidates], Callable[..., tuple[float, ...]]] = {
            Candidates.only: lambda token_ids: (Code.KEEP, self._put_set(token_ids)),
            Candidates.without: lambda token_ids: (Code.KEEP, self._put_set(token_ids, inverted=True)),
            Candidates.minus: lambda token_ids, amounts: (Code.MINUS, *self._put_amounts(token_ids, amounts)),
            repetition.repetition_penalty: lambda seen, penalty: (Code.PENALIZE, self._put_set(seen), penalty),
            filters.epsilon: lambda cutoff: (Code.EPSILON, cutoff * CUTOFF_UNIT),
            filters.eta: lambda cutoff: (Code.ETA, cutoff * CUTOFF_UNIT),
            filters.within_surprise: lambda bits: (Code.EPSILON, 2 ** -max(bits, 0.0)),
        }
        self.clear()

    def clear(self) -> None:
        self.count, self.num_words = 0, self._heads.size

    def add(self, index: int, place: int, operations: Iterable[Operation], point: float, num_likeliest: int) -> bool:
        """Return whether there was room."""
        num_words = self.num_words
        try:
            encoded = [(*self._encode(*each), 0, 0)[: OPERATION_WORDS.value] for each in operations]
            start = self._put(np.array(encoded, np.float64).ravel())
        except _FullError:
            self.num_words = num_words
            return False
        self._heads[self.count] = index, place, start, self.num_words, point, num_likeliest
        self.count += 1
        return True

    def _encode(self, function: Callable[..., Candidates], arguments: tuple[float, ...]) -> tuple[float, ...]:
        return (_AS_GIVEN[function], *arguments) if function in _AS_GIVEN else self._encoders[function](*arguments)

    def _put_set(self, token_ids: TokenIds, *, inverted: bool = False) -> int:
        bits = np.full(self._vocab_size + -self._vocab_size % 64, inverted)
        bits[token_ids[token_ids < self._vocab_size]] = not inverted
        return self._words.itemsize * self._put(np.packbits(bits, bitorder="little").view(np.float64))

    def _put_amounts(self, token_ids: TokenIds, amounts: Amounts) -> tuple[int, int]:
        exists = token_ids < self._vocab_size
        pairs = np.concatenate([token_ids[exists], amounts[exists]], dtype=np.float64)
        return self._put(pairs), len(pairs) // 2

    def _put(self, values: NDArray[np.float64]) -> int:
        """Return where they start. They are copied as integers, since a set's bits may spell any NaN."""
        start, end = self.num_words, self.num_words + len(values)
        if end > len(self._words):
            raise _FullError
        self._words[start:end].view(np.int64)[:] = values.view(np.int64)
        self.num_words = end
        return start
