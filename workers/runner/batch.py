"""The input batch of the host backend: a step's rows as flat arrays, built once for all layers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engine_wire.messages.rank_messages import Row


@dataclass
class Batch:
    rows: Sequence[Row]
    token_ids: NDArray[np.int64]  # [tokens], row after row
    positions: NDArray[np.int64]  # [tokens]
    sampled_tokens: list[int]  # the last token of each row that samples

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Batch":
        token_ids: list[int] = []
        positions: list[int] = []
        sampled_tokens = []
        for row in rows:
            token_ids += row.token_ids
            positions += range(row.start, row.end)
            if row.do_sample:
                sampled_tokens.append(len(token_ids) - 1)
        return cls(rows, np.array(token_ids, np.int64), np.array(positions, np.int64), sampled_tokens)
