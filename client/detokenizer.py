"""From one choice's tokens to text that never has to be taken back."""

import codecs

from client.results import Delta, TokenLogprob
from client.tokenizer import Tokenizer
from engine_wire.client_messages import Output, Request
from engine_wire.rank_messages import Sample


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, request: Request, index: int) -> None:
        self._tokenizer = tokenizer
        self._index = index
        self._wants_logprobs = request.params.logprobs is not None
        self._stops = request.params.stop_bytes()
        self._held = b""  # the end of the output, while it could be the start of a stop string
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, output: Output) -> Delta:
        samples = [output.sample] if output.sample else []
        is_eos = output.finish_reason == "stop" and output.stop_bytes is None
        if output.sample and not is_eos:
            self._held += self._tokenizer.vocabulary.token_bytes[output.sample.token_id]

        if output.stop_bytes:
            end = self._held.index(output.stop_bytes)
        else:
            end = len(self._held) if output.finish_reason else self._start_of_possible_stop()
        text = self._decoder.decode(self._held[:end], final=output.finish_reason is not None)
        self._held = self._held[end:]

        logprobs = [self._logprob(sample) for sample in samples] if self._wants_logprobs else None
        token_ids = [sample.token_id for sample in samples]
        return Delta(output.request_id, self._index, text, token_ids, logprobs, output.finish_reason)

    def _start_of_possible_stop(self) -> int:
        for start in range(len(self._held) if self._stops else 0):
            tail = self._held[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                return start
        return len(self._held)

    def _logprob(self, sample: Sample) -> TokenLogprob:
        assert sample.logprob is not None
        table = self._tokenizer.token_bytes
        top = tuple(TokenLogprob(token_id, table[token_id], logprob) for token_id, logprob in sample.top_logprobs)
        return TokenLogprob(sample.token_id, table[sample.token_id], sample.logprob, top)
