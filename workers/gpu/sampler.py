"""The host's side of sampling on the GPU: orders go up before the step, and tokens come back after it.

The device draws for plain chains. For any other, the row's logits come back with the tokens, and the host draws.
"""

from collections.abc import Callable, Sequence

import torch

from engine_wire.rank_messages import Row, Sample
from engine_wire.sampling_params import SamplingParams
from workers.gpu.mirror import Mirror
from workers.sampling import SequenceSampler, kernel, not_finite, sample_rows
from workers.sampling.chain import uniform

_NO_LOGPROBS = -1
_CHECK_ONLY = (0, 0, 0, 0, _NO_LOGPROBS)


class DeviceSampler:
    """Every rank has all the logits, and takes the rows in its turn."""

    def __init__(self, max_rows: int, vocab_size: int, rank: int, tp: int, place: torch.device) -> None:
        self._vocab_size = vocab_size
        self._rank, self._tp = rank, tp
        self._orders = Mirror((max_rows, kernel.ORDER_WORDS), torch.float64, place)
        self._results = Mirror((max_rows, kernel.RESULT_WORDS), torch.float64, place)
        self._handed = Mirror((-(-max_rows // tp), vocab_size), torch.float32, place)
        self._handed_rows: dict[int, int] = {}  # by row of the step

    def stage(self, rows: Sequence[Row], samplers: Sequence[SequenceSampler], num_padding: int = 0) -> None:
        orders, self._handed_rows = self._orders.host, {}
        orders[: len(rows) + num_padding, 0] = kernel.SKIP
        for index in range(self._rank, len(rows), self._tp):
            if not rows[index].samples:
                orders[index] = _CHECK_ONLY
            elif (request := samplers[index].request).chain.is_plain:
                orders[index] = self._order(rows[index], request.briefing.params)
            else:
                orders[index, :2] = kernel.HAND_OVER, self._handed_rows.setdefault(index, len(self._handed_rows))
        self._orders.upload(len(rows) + num_padding)

    def launch(self, logits: torch.Tensor) -> None:
        """`logits` has a row for each row of the step, whether it samples or not."""
        kernel.sample_rows(logits, self._orders.device, self._results.device, self._handed.device)

    def download(self, rows: Sequence[Row]) -> None:
        self._results.download(len(rows))
        if self._handed_rows:
            self._handed.download(len(self._handed_rows))

    def collect(
        self, rows: Sequence[Row], samplers: Sequence[SequenceSampler], count_work: Callable[[], None]
    ) -> dict[int, Sample | str]:
        """After the wait. NaN anywhere in a chunk reaches its last token's logits, so they are its check too."""
        handed = {index: self._handed.host[place] for index, place in self._handed_rows.items()}
        samples = sample_rows(rows, samplers, handed, count_work)
        for index in range(self._rank, len(rows), self._tp):
            row, result = rows[index], self._results.host[index]
            if index in handed:
                continue
            if (token_id := int(result[0])) == kernel.NOT_FINITE:
                samples[index] = not_finite("output" if row.samples else "hidden state", row)
            elif not row.samples:
                continue
            elif (count := self._num_likeliest(samplers[index].request.briefing.params)) == _NO_LOGPROBS:
                samples[index] = Sample(token_id)
            else:
                pairs = result[2:].reshape(-1, 2)[:count].tolist()
                samples[index] = Sample(token_id, float(result[1]), tuple((int(each), value) for each, value in pairs))
        return samples

    def _order(self, row: Row, params: SamplingParams) -> tuple[float, ...]:
        if params.is_greedy:
            return 0, 0, 0, 0, self._num_likeliest(params)
        assert params.seed is not None
        top_k = params.top_k if params.top_k and params.top_k > 0 else self._vocab_size
        top_p = 1 if params.top_p is None else params.top_p
        point = uniform(params.seed, row.choice, row.end)
        return 1 / (params.temperature or 1), top_k, top_p, point, self._num_likeliest(params)

    def _num_likeliest(self, params: SamplingParams) -> int:
        return _NO_LOGPROBS if params.num_likeliest is None else min(params.num_likeliest, self._vocab_size)
