"""Turns one request's engine outputs into deltas for each choice, and picks the best of `best_of`."""

import math
import statistics
from collections.abc import Iterator

from msgspec.structs import replace

from engine_wire.messages.client_messages import Output, Request

from ..inputs.tokenizer import Tokenizer
from .detokenizer import Detokenizer, token_logprob
from .results import Delta, TokenLogprob


class OutputProcessor:
    def __init__(self, tokenizer: Tokenizer, request: Request, first_index: int) -> None:
        params = request.params
        self.num_unfinished = params.num_engine_choices
        self.num_cached_tokens: int | None = None  # as first reported: a new engine knows nothing of the old cache
        self.prompt_logprobs: list[TokenLogprob | None] | None = None if params.prompt_logprobs is None else [None]
        self._tokenizer = tokenizer
        self._prompt = request.prompt_token_ids
        self._begun: set[int] = set()
        self._detokenizers = [Detokenizer(tokenizer, request, first_index + choice) for choice in range(params.n)]
        # With best_of > n, outputs are buffered until all choices have finished.
        self._held: list[list[Output]] = [[] for _ in range(self.num_unfinished) if self.num_unfinished > params.n]

    def push(self, output: Output) -> Iterator[Delta]:
        self.num_unfinished -= output.finish_reason is not None
        if self.num_cached_tokens is None:
            self.num_cached_tokens = output.num_cached_tokens
        if output.prompt_logprobs:
            assert self.prompt_logprobs is not None
            for position, score in enumerate(output.prompt_logprobs, len(self.prompt_logprobs)):
                self.prompt_logprobs.append(token_logprob(self._tokenizer, self._prompt[position], score))
            return iter(())
        if not self._held:
            return map(self._delta_of, [output])
        self._held[output.choice].append(output)
        return map(self._delta_of, () if self.num_unfinished else self._best())

    def _best(self) -> Iterator[Output]:
        ranked = sorted(self._held, key=_logprob_per_token, reverse=True)
        for choice, outputs in enumerate(ranked[: len(self._detokenizers)]):
            yield from (replace(output, choice=choice) for output in outputs)

    def _delta_of(self, output: Output) -> Delta:
        is_first = output.choice not in self._begun
        self._begun.add(output.choice)
        return self._detokenizers[output.choice].push(output, self.prompt_logprobs if is_first else None)


def _logprob_per_token(outputs: list[Output]) -> float:
    logprobs = [each.sample.logprob for each in outputs if each.sample and each.sample.logprob is not None]
    return statistics.fmean(logprobs or [-math.inf])
