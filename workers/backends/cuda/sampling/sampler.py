"""The host's side of sampling on the GPU.

Orders for plain chains go up before the step. The other chains are written out while the GPU runs the model, and
queued behind it. A row whose chain needs sorting, or finds no room, comes back as logits, and the host draws.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from engine_wire.messages.rank_messages import Row
from engine_wire.messages.row_results import (
    RowResult,
    Sample,
    Sampled,
)
from engine_wire.options.sampling_params import SamplingParams
from workers.backends.cuda.mirror import Mirror
from workers.backends.cuda.sampling import chains, plain
from workers.backends.cuda.sampling.programs import Programs
from workers.sampling.chain import SamplingContext, uniform
from workers.sampling.sampler import RequestSampler, SequenceSampler, contained, not_finite, within_budget

_NO_LOGPROBS = -1
_CHECK_ONLY = (0, 0, 0, 0, _NO_LOGPROBS)
_PROGRAM_WORDS = 2**21  # for all rows of a step: a thousand sets of tokens, from a vocabulary of 128,000


class DeviceSampler:
    """Every rank has all the logits, and takes the rows in its turn."""

    def __init__(self, max_rows: int, vocab_size: int, rank: int, tp: int, place: torch.device) -> None:
        self._vocab_size = vocab_size
        self._rank, self._tp = rank, tp
        max_own = -(-max_rows // tp)
        self._orders = Mirror((max_rows, plain.ORDER_WORDS), torch.float64, place)
        self._results = Mirror((max_rows, plain.RESULT_WORDS), torch.float64, place)
        self._aside = Mirror((max_own, vocab_size), torch.float32, place)
        self._scratch = torch.empty_like(self._aside.device)
        self._words = Mirror((max_own * chains.HEAD_WORDS + _PROGRAM_WORDS,), torch.float64, place)
        self._programs = Programs(self._words.host, max_own, vocab_size)
        # By row of the step. A row that has been put off is in none of them.
        self._places_aside: dict[int, int] = {}
        self._drawn: list[int] = []
        self._for_host: dict[int, SamplingContext] = {}
        self._refused: dict[int, RowResult] = {}

    def warm_up(self) -> None:
        """Compile the kernel that no graph holds."""
        self._programs.clear()
        self._programs.add(0, 0, (), chains.GREEDY, _NO_LOGPROBS)
        self._run_programs()

    def stage(self, rows: Sequence[Row], samplers: Sequence[SequenceSampler], num_padding: int = 0) -> None:
        orders = self._orders.host
        self._places_aside, self._drawn, self._for_host, self._refused = {}, [], {}, {}
        orders[: len(rows) + num_padding, 0] = plain.SKIP
        for index in range(self._rank, len(rows), self._tp):
            if not rows[index].samples:
                orders[index] = _CHECK_ONLY
            elif (request := samplers[index].request).chain.is_plain:
                orders[index] = self._order(rows[index], request.metadata.params)
                self._drawn.append(index)
            else:
                place = self._places_aside[index] = len(self._places_aside)
                orders[index] = plain.SET_ASIDE, place, 0, 0, _NO_LOGPROBS
        self._orders.upload(len(rows) + num_padding)

    def launch(self, logits: torch.Tensor) -> None:
        """`logits` has a row for each row of the step, whether it samples or not. A graph may capture this."""
        plain.sample_rows(logits, self._orders.device, self._results.device, self._aside.device)

    def finish(self, rows: Sequence[Row], samplers: Sequence[SequenceSampler], count_work: Callable[[], None]) -> None:
        """Queue the chains of the rows that were set aside, and the copies back to the host."""
        self._programs.clear()
        for index in within_budget(samplers, self._places_aside):
            assign = functools.partial(self._assign, index, rows[index], samplers[index], count_work)
            if (refusal := contained(assign)) is not None:
                self._refused[index] = refusal
            count_work()
        if self._programs.count:
            self._run_programs()
        for index in self._for_host:
            self._aside.download(self._places_aside[index] + 1, start=self._places_aside[index])
        self._results.download(len(rows))

    def collect(
        self, rows: Sequence[Row], samplers: Sequence[SequenceSampler], count_work: Callable[[], None]
    ) -> dict[int, RowResult]:
        """After the wait. NaN anywhere in a chunk reaches its last token's logits, so they are its check too."""
        failed = {
            index: not_finite("output" if rows[index].samples else "hidden state", rows[index])
            for index in range(self._rank, len(rows), self._tp)
            if self._results.host[index, 0] == plain.NOT_FINITE
        }
        samples: dict[int, RowResult] = {}
        for index, context in self._for_host.items():
            if index not in failed:
                logits = self._aside.host[self._places_aside[index]]
                samples[index] = contained(functools.partial(samplers[index].request.chain.sample, logits, context))
                count_work()
        for index in self._drawn:
            if index not in failed:
                samples[index] = self._read_result(index, rows[index], samplers[index].request)
        return samples | self._refused | failed

    def _order(self, row: Row, params: SamplingParams) -> tuple[float, ...]:
        if params.is_greedy:
            return 0, 0, 0, 0, self._num_likeliest(params)
        top_k = params.top_k if params.top_k and params.top_k > 0 else self._vocab_size
        top_p = 1 if params.top_p is None else params.top_p
        point = _point(params, row.choice, row.end)
        return 1 / (params.temperature or 1), top_k, top_p, point, self._num_likeliest(params)

    def _assign(self, index: int, row: Row, sampler: SequenceSampler, count_work: Callable[[], None]) -> None:
        """The host keeps the turn, so that a constraint's mask is computed, and charged for, once."""
        request, context = sampler.request, sampler.context(row, count_work)
        if not request.chain.needs_sorting and self._add_program(index, request, context):
            self._drawn.append(index)
        else:
            self._for_host[index] = context

    def _add_program(self, index: int, request: RequestSampler, context: SamplingContext) -> bool:
        params, operations = request.metadata.params, request.chain.operations(context)
        point = chains.GREEDY if params.is_greedy else _point(params, context.choice, context.position)
        return self._programs.add(index, self._places_aside[index], operations, point, self._num_likeliest(params))

    def _run_programs(self) -> None:
        self._words.upload(self._programs.num_words)
        buffers = self._words.device, self._aside.device, self._scratch, self._results.device
        chains.run_programs(self._programs.count, *buffers)

    def _read_result(self, index: int, row: Row, request: RequestSampler) -> Sampled:
        result = self._results.host[index]
        token_id, state = int(result[0]), request.chain.state_after(row.state, float(result[-1]) / math.log(2))
        if (count := self._num_likeliest(request.metadata.params)) == _NO_LOGPROBS:
            return Sampled(Sample(token_id), state)
        pairs = result[2 : 2 + 2 * count].reshape(-1, 2).tolist()
        return Sampled(Sample(token_id, float(result[1]), tuple((int(each), value) for each, value in pairs)), state)

    def _num_likeliest(self, params: SamplingParams) -> int:
        return _NO_LOGPROBS if params.num_likeliest is None else min(params.num_likeliest, self._vocab_size)


def _point(params: SamplingParams, choice: int, position: int) -> float:
    assert params.seed is not None
    return uniform(params.seed, choice, position)
