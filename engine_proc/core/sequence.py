"""A request inside the engine: its tokens, how many of them the cache holds, and when it ends."""

import msgspec

from engine_wire.client_messages import Output, Request, Vocabulary
from engine_wire.rank_messages import Row, Sample


class Sequence:
    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        params = request.params
        assert params.max_tokens is not None
        self.request = request
        self.request_id = request.request_id
        self.token_ids = list(request.prompt_token_ids)
        # Prefill, decode and recompute are all this count catching up with the tokens.
        self.num_computed_tokens = 0
        self._max_len = len(self.token_ids) + params.max_tokens
        self._sampling = msgspec.structs.replace(params, stop=None)
        self._vocabulary = vocabulary
        self._stops = params.stop_bytes()
        self._tail_len = max(map(len, self._stops), default=0)
        self._tail = b""  # the end of the output, where a stop string may have begun
        self.token_ids += request.output_token_ids
        if self._stops:
            self._tail = b"".join(map(vocabulary.token_bytes.__getitem__, request.output_token_ids))[-self._tail_len :]

    def next_row(self, max_tokens: int, block_ids: tuple[int, ...]) -> Row:
        start = self.num_computed_tokens
        token_ids = tuple(self.token_ids[start : start + max_tokens])
        catches_up = start + len(token_ids) == len(self.token_ids)
        return Row(self.request_id, start, token_ids, block_ids, self._sampling if catches_up else None)

    def append(self, sample: Sample) -> Output:
        self.token_ids.append(sample.token_id)
        if sample.token_id in self._vocabulary.eos_token_ids and not self._sampling.ignore_eos:
            return Output(self.request_id, sample, "stop")
        if self._stops and (stop := self._match_stop(sample.token_id)):
            return Output(self.request_id, sample, "stop", stop)
        return Output(self.request_id, sample, "length" if len(self.token_ids) >= self._max_len else None)

    def _match_stop(self, token_id: int) -> bytes | None:
        """Of the stop strings that this token completes, the one that starts first."""
        text = self._tail + self._vocabulary.token_bytes[token_id]
        self._tail = text[-self._tail_len :]
        return min((stop for stop in self._stops if stop in text), key=text.find, default=None)
