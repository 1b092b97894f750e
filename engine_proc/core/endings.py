"""When a sequence ends: at an end-of-sequence token, a stop string or its length."""

from typing import NamedTuple

from engine_proc.core.sequence import Sequence
from engine_wire.client_messages import FinishReason, Vocabulary
from engine_wire.sampling_params import SamplingParams


class Ending(NamedTuple):
    reason: FinishReason
    stop_bytes: bytes | None = None


class Endings:
    def __init__(self, params: SamplingParams, vocabulary: Vocabulary) -> None:
        assert params.max_tokens is not None
        self.max_tokens = params.max_tokens
        self.eos_token_ids = frozenset() if params.ignore_eos else vocabulary.eos_token_ids
        self._token_bytes = vocabulary.token_bytes
        self._stops = params.stop_bytes()
        self._tail_len = max(map(len, self._stops), default=0)

    def after(self, sequence: Sequence, token_id: int) -> Ending | None:
        """How the sequence would end with this token."""
        if token_id in self.eos_token_ids:
            return Ending("stop")
        if self._stops and (stop := self._first_stop(sequence.tail, token_id)):
            return Ending("stop", stop)
        return Ending("length") if len(sequence.output) + 1 >= self.max_tokens else None

    def extend(self, sequence: Sequence, token_id: int) -> None:
        sequence.output.append(token_id)
        sequence.num_tokens += 1
        if self._stops:
            sequence.tail = (sequence.tail + self._token_bytes[token_id])[-self._tail_len :]

    def resume(self, sequence: Sequence) -> None:
        """Take up a sequence that has output already."""
        if self._stops:
            sequence.tail = b"".join(map(self._token_bytes.__getitem__, sequence.output))[-self._tail_len :]

    def _first_stop(self, tail: bytes, token_id: int) -> bytes | None:
        """Of the stop strings that this token completes, the one that starts first."""
        text = tail + self._token_bytes[token_id]
        found = (stop for stop in self._stops if text.find(stop, max(0, len(tail) - len(stop))) >= 0)
        return min(found, key=text.find, default=None)
