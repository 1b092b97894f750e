"""Continuous batching, one transaction per step:

    plan = scheduler.plan(epoch)
    scheduler.commit(plan, samples)     # or scheduler.abandon(plan)

Only `commit` advances a request. `plan` reserves blocks, and may preempt. Neither is undone by
`abandon`: a preempted sequence recomputes from its first token, so nothing needs the old content of
a block that a plan writes, however much of the plan has run.

Sequences are served in order of arrival, and the newest gives way when the cache is full. The cache
holds any one request, so the oldest always advances.
"""

from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping

from engine_proc.core.blocks import BlockPool
from engine_proc.core.sequence import Sequence
from engine_wire.client_messages import Output
from engine_wire.config import EngineConfig
from engine_wire.rank_messages import Row, Sample, StepPlan
from engine_wire.status import RequestCounts


class Scheduler:
    def __init__(self, config: EngineConfig, num_blocks: int, num_steps: int = 0, num_preemptions: int = 0) -> None:
        self.blocks = BlockPool(num_blocks, config.block_size)
        self.num_steps = num_steps
        self._config = config
        self._running: dict[str, Sequence] = {}
        self._waiting: OrderedDict[str, Sequence] = OrderedDict()
        self._num_preemptions = num_preemptions
        self._open_plan: StepPlan | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._running or self._waiting)

    @property
    def max_rows(self) -> int:
        return min(self._config.max_num_seqs, self._config.max_num_batched_tokens)

    def counts(self) -> RequestCounts:
        return RequestCounts(len(self._running), len(self._waiting), preemptions=self._num_preemptions)

    def find(self, request_id: str) -> Sequence | None:
        return self._running.get(request_id) or self._waiting.get(request_id)

    def prompt_of(self, request_id: str) -> tuple[int, ...]:
        return self._running[request_id].request.prompt_token_ids

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence.request_id] = sequence

    def remove(self, request_id: str) -> None:
        """Forget a request, if it is still here."""
        assert self._open_plan is None, "requests leave between steps"
        self._running.pop(request_id, None)
        self._waiting.pop(request_id, None)
        self.blocks.release(request_id)

    def lose_cache(self) -> None:
        """The blocks keep their owners, but no longer hold anything."""
        for request_id in self._running:
            self.recompute(request_id)

    def recompute(self, request_id: str) -> None:
        self._running[request_id].num_computed_tokens = 0

    def resize(self, num_blocks: int) -> None:
        """Start over with an empty cache of another size."""
        while self._running:
            self._preempt_newest()
        self.blocks = BlockPool(num_blocks, self._config.block_size)

    def plan(self, epoch: int, *, only: Collection[str] = (), max_tokens: int | None = None) -> StepPlan:
        """`only` names requests of an abandoned plan, which hold the blocks that they need."""
        assert self._open_plan is None, "the last plan is still open"
        rows: list[Row] = []
        budget = max_tokens or self._config.max_num_batched_tokens
        candidates = (self._running[request_id] for request_id in only) if only else self._candidates(max_tokens)
        while budget and (sequence := next(candidates, None)):
            rows.append(sequence.next_row(budget, self.blocks.table(sequence.request_id)))
            budget -= len(rows[-1].token_ids)
        self._open_plan = StepPlan(epoch, self.num_steps + 1, tuple(rows))
        return self._open_plan

    def commit(self, plan: StepPlan, samples: Mapping[int, Sample | str]) -> tuple[Output, ...]:
        """Apply a step's result. A row whose result is an error stays where it was, and so runs again."""
        self._close(plan)
        self.num_steps = plan.step
        outputs = []
        for index, row in enumerate(plan.rows):
            sequence, sample = self._running[row.request_id], samples.get(index)
            if isinstance(sample, str):
                continue
            sequence.num_computed_tokens = row.end
            if row.sampling is not None:
                assert sample is not None
                outputs.append(sequence.append(sample))
                if outputs[-1].finish_reason:
                    self.remove(row.request_id)
        return tuple(outputs)

    def abandon(self, plan: StepPlan) -> None:
        """Drop a step that failed. The next plan does its work again."""
        self._close(plan)

    def _close(self, plan: StepPlan) -> None:
        assert plan is self._open_plan, "not the open plan"
        self._open_plan = None

    def _candidates(self, max_tokens: int | None) -> Iterator[Sequence]:
        """Decodes come first. If steps are kept too small to hold them all, sequences take turns instead."""
        self._make_room()
        running = list(self._running.values())
        if max_tokens and max_tokens <= len(running):
            first = self.num_steps * max_tokens % len(running)
            yield from running[first:] + running[:first]
        else:
            yield from sorted(running, key=lambda each: len(each.token_ids) - each.num_computed_tokens > 1)
        yield from iter(self._admit, None)

    def _make_room(self) -> None:
        for request_id, sequence in list(self._running.items()):
            while request_id in self._running and not self.blocks.reserve(request_id, len(sequence.token_ids)):
                self._preempt_newest()

    def _preempt_newest(self) -> None:
        request_id, sequence = self._running.popitem()
        self.blocks.release(request_id)
        sequence.num_computed_tokens = 0
        self._waiting[request_id] = sequence
        self._waiting.move_to_end(request_id, last=False)
        self._num_preemptions += 1

    def _admit(self) -> Sequence | None:
        """Start the oldest waiting sequence if all its tokens fit, with a spare block for each running one.

        Without the spare blocks, its prefill would often be thrown away a step later.
        """
        if not self._waiting or len(self._running) >= self._config.max_num_seqs:
            return None
        request_id, sequence = next(iter(self._waiting.items()))
        if not self.blocks.reserve(request_id, len(sequence.token_ids), keep_free=len(self._running)):
            return None
        self._running[request_id] = self._waiting.pop(request_id)
        return sequence
