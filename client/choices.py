"""From the outputs of one request to the deltas of its choices."""

import math
import statistics
from collections.abc import Iterator

from msgspec.structs import replace

from client.detokenizer import Detokenizer
from client.results import Delta
from client.tokenizer import Tokenizer
from engine_wire.client_messages import Output, Request


class ChoiceReader:
    def __init__(self, tokenizer: Tokenizer, request: Request, first_index: int) -> None:
        params = request.params
        self.num_unfinished = params.num_engine_choices
        self.num_cached_tokens: int | None = None  # as first reported: a new engine knows nothing of the old cache
        self._detokenizers = [Detokenizer(tokenizer, request, first_index + choice) for choice in range(params.n)]
        # With more choices than are wanted, nothing can be passed on until all have ended.
        self._held: list[list[Output]] = [[] for _ in range(self.num_unfinished) if self.num_unfinished > params.n]

    def push(self, output: Output) -> Iterator[Delta]:
        self.num_unfinished -= output.finish_reason is not None
        if self.num_cached_tokens is None:
            self.num_cached_tokens = output.num_cached_tokens
        if not self._held:
            return map(self._delta_of, [output])
        self._held[output.choice].append(output)
        return map(self._delta_of, () if self.num_unfinished else self._best())

    def _best(self) -> Iterator[Output]:
        ranked = sorted(self._held, key=_logprob_per_token, reverse=True)
        for choice, outputs in enumerate(ranked[: len(self._detokenizers)]):
            yield from (replace(output, choice=choice) for output in outputs)

    def _delta_of(self, output: Output) -> Delta:
        return self._detokenizers[output.choice].push(output)


def _logprob_per_token(outputs: list[Output]) -> float:
    logprobs = [each.sample.logprob for each in outputs if each.sample and each.sample.logprob is not None]
    return statistics.fmean(logprobs or [-math.inf])
