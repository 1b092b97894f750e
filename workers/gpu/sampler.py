"""The host's side of sampling on the GPU: orders go up before the step, and tokens come back after it."""

from collections.abc import Sequence

import torch

from engine_wire.rank_messages import Row, Sample
from workers.gpu.mirror import Mirror
from workers.sampling import MIN_TEMPERATURE, kernel, not_finite, uniform

_NO_LOGPROBS = -1


class DeviceSampler:
    """Every rank has all the logits, and takes the rows in its turn."""

    def __init__(self, max_rows: int, vocab_size: int, rank: int, tp: int, place: torch.device) -> None:
        self._vocab_size = vocab_size
        self._rank, self._tp = rank, tp
        self._orders = Mirror((max_rows, kernel.ORDER_WORDS), torch.float64, place)
        self._results = Mirror((max_rows, kernel.RESULT_WORDS), torch.float64, place)

    def stage(self, rows: Sequence[Row], num_padding: int = 0) -> None:
        orders = self._orders.host
        orders[: len(rows) + num_padding, 0] = kernel.SKIP
        for index in range(self._rank, len(rows), self._tp):
            orders[index] = self._order(rows[index])
        self._orders.upload(len(rows) + num_padding)

    def launch(self, logits: torch.Tensor) -> None:
        """`logits` has a row for each row of the step, whether it samples or not."""
        kernel.sample_rows(logits, self._orders.device, self._results.device)

    def download(self, rows: Sequence[Row]) -> None:
        self._results.download(len(rows))

    def collect(self, rows: Sequence[Row]) -> dict[int, Sample | str]:
        """After the wait. NaN anywhere in a chunk reaches its last token's logits, so they are its check too."""
        samples: dict[int, Sample | str] = {}
        for index in range(self._rank, len(rows), self._tp):
            row, result = rows[index], self._results.host[index]
            token_id = int(result[0])
            if token_id == kernel.NOT_FINITE:
                samples[index] = not_finite("output" if row.sampling else "hidden state", row)
            elif row.sampling and row.sampling.num_likeliest is None:
                samples[index] = Sample(token_id)
            elif row.sampling:
                pairs = result[2:].reshape(-1, 2)[: self._num_likeliest(row)].tolist()
                samples[index] = Sample(token_id, float(result[1]), tuple((int(each), value) for each, value in pairs))
        return samples

    def _order(self, row: Row) -> tuple[float, ...]:
        params = row.sampling
        if params is None or params.temperature < MIN_TEMPERATURE:
            return 0, 0, 0, 0, self._num_likeliest(row)
        assert params.seed is not None
        top_k = params.top_k if params.top_k > 0 else self._vocab_size
        point = uniform(params.seed, row.choice, row.end)
        return 1 / params.temperature, top_k, params.top_p, point, self._num_likeliest(row)

    def _num_likeliest(self, row: Row) -> int:
        count = row.sampling.num_likeliest if row.sampling else None
        return _NO_LOGPROBS if count is None else min(count, self._vocab_size)
