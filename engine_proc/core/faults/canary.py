"""One run of a control on the ranks: its prefill in chunks, then a few decode steps.

It bypasses the scheduler and writes to blocks outside the pool, so it displaces no request. Its output is fixed in
advance instead of sampled, so that it cannot wander into the token that a poison request failed on.
"""

from engine_proc.core.scheduler.group import sampling_metadata_of
from engine_wire.messages.client_messages import Request
from engine_wire.messages.rank_messages import Row


class CanaryRun:
    def __init__(self, request: Request, first_block: int, block_size: int) -> None:
        prompt, num_decodes = request.prompt_token_ids, request.params.max_tokens or 1
        self.request_id = request.request_id
        self.prompt = prompt
        self.metadata = sampling_metadata_of(request, eos_token_ids=frozenset())
        self._token_ids = prompt + prompt[len(prompt) // 2 :][: num_decodes - 1]
        self._block_ids = tuple(range(first_block, first_block - (-len(self._token_ids) // block_size)))
        self._num_computed_tokens = 0

    def next_rows(self, max_tokens: int, num_samplers: int) -> tuple[Row, ...]:
        """A decode has a row for each of `num_samplers`, since rank i samples row i and each must show that it can."""
        start, prefill_end = self._num_computed_tokens, len(self.prompt) - 1
        if start < prefill_end:
            chunk = self._token_ids[start : min(start + max_tokens, prefill_end)]
            return (Row(self.request_id, start, chunk, self._block_ids),)
        output = self._token_ids[len(self.prompt) : start + 1] if self.metadata.reads_history else ()
        row = Row(self.request_id, start, (self._token_ids[start],), self._block_ids, samples=True, output=output)
        return (row,) * min(num_samplers, max_tokens)

    def is_last(self, row: Row) -> bool:
        return row.end == len(self._token_ids)

    def advance(self, row: Row) -> None:
        self._num_computed_tokens = row.end
