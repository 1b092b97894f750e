"""The ranks. As in a transformer, what a slot holds depends on every token up to its own, and on nothing else."""

import math
import random
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from engine_wire.block_tables import BlockTables
from engine_wire.client_messages import Vocabulary
from engine_wire.rank_messages import Row, Sample, Score, StepPlan
from engine_wire.sampling_params import SamplingParams
from workers.sampling import Samplers, SequenceSampler

VOCABULARY = Vocabulary((b"a", b"b", b"ab", b"", b"c", b"d", b"ca", b"e"), frozenset([3]))
_GARBAGE = None

# What a row should find in each slot of its sequence.
Truth = Callable[[Row], list[int]]


def contents(params: SamplingParams, token_ids: Sequence[int]) -> list[int]:
    """The salt and the adapter are mixed in, so that a hit across them reads as wrong."""
    value = hash((len(params.cache_salt or ""), int(params.adapter or -9)))
    return [value := hash((value, token_id)) for token_id in token_ids]


def sample_from(content: int, params: SamplingParams, choice: int, state: float | None = None) -> Sample:
    # Few weights, so that there are ties. Ends of sequence are rarer, so that some searches get long.
    weights = [1 + (content >> 5 * token_id & (3 if token_id == 3 else 15)) ** 2 for token_id in range(8)]
    total = sum(weights)
    likeliest = sorted(((token_id, math.log(w / total)) for token_id, w in enumerate(weights)), key=lambda x: -x[1])
    place = hash((content, params.seed, choice, state or 0)) % 8 if params.temperature else 0
    state = (state or 0) + place if params.mirostat_mode else None
    if params.num_likeliest is None:
        return Sample(likeliest[place][0], sampler_state=state)
    return Sample(*likeliest[place], tuple(likeliest[: params.num_likeliest]), state)


def score_from(content: int, next_token_id: int) -> Score:
    return Score(-(content % 1000), next_token_id)


def _check_history(sampler: SequenceSampler, row: Row, expected: list[int]) -> None:
    if sampler.request.briefing.reads_history:
        history = [*sampler.request.prompt.tolist(), *sampler.output.tolist()]
        params = SamplingParams(adapter=None if row.adapter is None else str(row.adapter))
        either = [contents(replace(params, cache_salt=salt), history) for salt in (None, "salt")]
        assert expected in either, f"wrong history: {row}"


class Ranks:
    def __init__(self, block_size: int, num_blocks: int, num_swap_blocks: int) -> None:
        self._block_size = block_size
        self._num_blocks = num_blocks
        self._blocks: list[list[int | None]] = [[_GARBAGE] * block_size for _ in range(num_blocks + num_swap_blocks)]
        self._tables, self._samplers = BlockTables(), Samplers()

    def replace(self, *, keeps_cache: bool) -> None:
        self._tables, self._samplers = BlockTables(), Samplers()
        for block in () if keeps_cache else self._blocks:
            block[:] = [_GARBAGE] * self._block_size

    def run(
        self, plan: StepPlan, truth: Truth, failing_rows: Sequence[int] = ()
    ) -> tuple[dict[int, Sample | str], dict[int, list[Score]]]:
        """A failing row leaves garbage where it writes."""
        rows, blocks = self._tables.complete(plan).rows, self._blocks
        for move in plan.moves:
            blocks[move.target] = list(blocks[move.source])
        expected = list(map(truth, rows))
        for index, row in enumerate(rows):
            assert row.token_ids, "an empty row"
            self._write(row, [_GARBAGE] * row.end if index in failing_rows else expected[index])
        samples: dict[int, Sample | str] = dict.fromkeys(failing_rows, "not finite")
        scores = {}
        for index, (row, sampler) in enumerate(zip(rows, self._samplers.follow(plan), strict=True)):
            if index not in failing_rows:
                found = [slot for block in row.block_ids for slot in blocks[block]][: row.end]
                assert found == expected[index], f"wrong read: {row}"
                briefing = sampler.request.briefing
                if row.samples:
                    _check_history(sampler, row, expected[index])
                    samples[index] = sample_from(expected[index][-1], briefing.params, row.choice, row.sampler_state)
                if row.scored:
                    assert row.start <= row.scored[0] < row.scored[1] <= row.end, f"it has no such logits: {row}"
                    prompt = briefing.prompt_token_ids
                    scores[index] = [score_from(expected[index][at], prompt[at + 1]) for at in range(*row.scored)]
        return samples, scores

    def crash(self, plan: StepPlan, rng: random.Random) -> None:
        """Get part of the way through a step, and leave garbage in whatever was being written."""
        rows, blocks = self._tables.complete(plan).rows, self._blocks
        num_moves = rng.choice([len(plan.moves), rng.randint(0, len(plan.moves))])
        for move in plan.moves[:num_moves]:
            blocks[move.target] = list(blocks[move.source])
        if num_moves < len(plan.moves):
            blocks[plan.moves[num_moves].target] = [_GARBAGE] * self._block_size
            return
        for row in rows:
            if rng.random() < 0.8:
                self._write(row, [_GARBAGE] * row.end)

    def _write(self, row: Row, values: Sequence[int | None]) -> None:
        assert max(row.block_ids) < self._num_blocks, f"a row in swap space: {row}"
        for position in range(row.start, row.end):
            index, slot = divmod(position, self._block_size)
            self._blocks[row.block_ids[index]][slot] = values[position]
