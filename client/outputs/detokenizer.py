"""Incremental detokenizer for one choice. It holds back partial characters and possible stop strings."""

import codecs

from engine_wire.messages.client_messages import Output, Request
from engine_wire.messages.row_results import PromptLogprob, Sample
from engine_wire.text.output_bytes import OutputBytes, first_stop

from ..inputs.tokenizer import Tokenizer
from .results import Delta, TokenLogprob


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, request: Request, index: int) -> None:
        self._tokenizer = tokenizer
        self._index = index
        self._params = request.params
        self._output_bytes = OutputBytes(tokenizer.vocabulary, request.params)
        self._stops = request.params.stop_bytes()
        self._previous_id: int | None = None
        self._held = b""  # the end of the output, while it could be the start of a stop string
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, output: Output, prompt_logprobs: list[TokenLogprob | None] | None = None) -> Delta:
        samples, params = [output.sample] if output.sample else [], self._params
        stop_reason: str | int | None = None
        piece = b""
        if output.sample:
            token_id = output.sample.token_id
            is_last_token = output.finish_reason == "stop" and output.stop_bytes is None
            if not is_last_token or params.include_stop_str_in_output:
                piece = self._output_bytes.piece(self._previous_id, token_id)
            if is_last_token and token_id in (params.stop_token_ids or ()):
                stop_reason = token_id
            self._previous_id = token_id

        found = first_stop([output.stop_bytes], self._held, piece) if output.stop_bytes else None
        self._held += piece
        if found:
            end, stop_reason = found[0] + len(found[1]) * params.include_stop_str_in_output, found[1].decode()
        else:
            end = len(self._held) if output.finish_reason else self._start_of_possible_stop()
        text = self._decoder.decode(self._held[:end], final=output.finish_reason is not None)
        self._held = self._held[end:]

        token_ids = [sample.token_id for sample in samples]
        logprobs = None
        if params.logprobs is not None:
            logprobs = [token_logprob(self._tokenizer, sample.token_id, sample) for sample in samples]
        reason = output.finish_reason
        return Delta(output.request_id, self._index, text, token_ids, logprobs, reason, stop_reason, prompt_logprobs)

    def _start_of_possible_stop(self) -> int:
        for start in range(len(self._held) if self._stops else 0):
            tail = self._held[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                return start
        return len(self._held)


def token_logprob(tokenizer: Tokenizer, token_id: int, result: Sample | PromptLogprob) -> TokenLogprob:
    assert result.logprob is not None
    table = tokenizer.prompt_token_bytes
    top = tuple(TokenLogprob(each, table[each], logprob) for each, logprob in result.top_logprobs)
    token_rank = result.rank if isinstance(result, PromptLogprob) else None
    return TokenLogprob(token_id, table[token_id], result.logprob, top, token_rank)
