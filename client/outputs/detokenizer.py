"""Incremental detokenizer for one choice. It holds back partial characters and possible stop strings."""

import codecs

from engine_wire.messages.client_messages import Output, Request
from engine_wire.messages.row_results import PromptLogprob, Sample
from engine_wire.text.output_bytes import OutputBytes
from engine_wire.text.stop_matcher import START, stop_matcher
from engine_wire.text.token_table import TokenTable

from ..parsers.events import Reasoning, Text
from ..parsers.reply import ReplyParser, ReplyPlan
from .results import Delta, TokenLogprob


class Detokenizer:
    def __init__(self, table: TokenTable, request: Request, index: int) -> None:
        self._table = table
        self._index = index
        self._params = request.params
        self._output_bytes = OutputBytes(table.vocabulary, request.params)
        self._matcher = stop_matcher(request.params.stop_bytes())
        self._state = START
        self._previous_id: int | None = None
        self._held = bytearray()  # the end of the output, while it could be the start of a stop string
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._parser = ReplyParser(ReplyPlan(reasoning=request.reasoning)) if request.reasoning else None
        # A caller who sets a constraint parses the text, so a thought that precedes the answer stays out of it.
        self._is_answer_only = bool(request.rules.thought and request.rules.thought.delays_grammar)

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

        num_held = len(self._held)
        self._held += piece
        end = len(self._held)
        if stop := output.stop_bytes:
            start = self._held.index(stop, max(0, num_held - len(stop) + 1))  # it ends within the piece
            end, stop_reason = start + len(stop) * params.include_stop_str_in_output, stop.decode()
        elif not output.finish_reason:
            self._state, _ = self._matcher.advance(self._state, piece)
            end -= self._matcher.num_pending_bytes(self._state)
        text = self._decoder.decode(self._held[:end], final=output.finish_reason is not None)
        del self._held[:end]

        token_ids = [sample.token_id for sample in samples]
        logprobs = None
        if params.logprobs is not None:
            logprobs = [token_logprob(self._table, sample.token_id, sample) for sample in samples]
        ending, parts = (output.finish_reason, stop_reason), self._split(text, output)
        text = parts[1] if self._is_answer_only else text
        return Delta(output.request_id, self._index, text, token_ids, logprobs, *ending, prompt_logprobs, *parts)

    def _split(self, text: str, output: Output) -> tuple[str, str]:
        """Return the reasoning and the content in the text."""
        if self._parser is None:
            return "", text
        stop = b"" if self._params.include_stop_str_in_output else output.stop_bytes or b""
        cut_before = None if output.finish_reason == "stop" and not output.stop_bytes else stop.decode()
        pieces = self._parser.push(text, is_last=output.finish_reason is not None, cut_before=cut_before)
        reasoning = "".join(each.text for each in pieces if isinstance(each, Reasoning))
        return reasoning, "".join(each.text for each in pieces if isinstance(each, Text))


def token_logprob(table: TokenTable, token_id: int, result: Sample | PromptLogprob) -> TokenLogprob:
    assert result.logprob is not None
    pieces = table.prompt_token_bytes
    top = tuple(TokenLogprob(each, pieces[each], logprob) for each, logprob in result.top_logprobs)
    token_rank = result.rank if isinstance(result, PromptLogprob) else None
    return TokenLogprob(token_id, pieces[token_id], result.logprob, top, token_rank)
