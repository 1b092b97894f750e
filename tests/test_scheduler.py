"""The core, against a model of the ranks that tracks what every cache slot holds."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine_proc.core.scheduler import Scheduler
from engine_proc.core.sequence import Sequence
from engine_wire.client_messages import Request, Vocabulary
from engine_wire.config import EngineConfig
from engine_wire.rank_messages import Sample
from engine_wire.sampling_params import SamplingParams

VOCABULARY = Vocabulary((b"a", b"b", b"ab", b"", b"c"), frozenset([3]))


def sequence(request_id, prompt, **params):
    return Sequence(Request(request_id, tuple(prompt), SamplingParams(**params)), VOCABULARY)


def next_token(context):
    return hash(tuple(context)) % 1000


class Ranks:
    def __init__(self, block_size):
        self.block_size = block_size
        self.slots = {}

    def run(self, rows):
        def slot(row, position):
            return row.block_ids[position // self.block_size], position % self.block_size

        for row in rows:
            self.slots |= {slot(row, row.start + i): token for i, token in enumerate(row.token_ids)}
        contexts = [[self.slots[slot(row, position)] for position in range(row.end)] for row in rows]
        return {i: Sample(next_token(contexts[i])) for i, row in enumerate(rows) if row.sampling}


@given(st.randoms(use_true_random=False), st.integers(1, 5), st.integers(1, 40), st.integers(1, 6))
def test_every_request_gets_its_own_tokens_through_aborts_preemption_and_abandoned_steps(rng, block_size, budget, seqs):
    config = EngineConfig(block_size=block_size, max_num_batched_tokens=budget, max_num_seqs=seqs)
    scheduler, ranks = Scheduler(config, num_blocks=-(-30 // block_size)), Ranks(block_size)
    arrivals = [
        (str(i), [rng.randrange(1000) for _ in range(rng.randint(1, 15))], rng.randint(1, 15)) for i in range(8)
    ]
    tokens, unfinished, mishaps = {}, {}, 20

    for _ in range(2000):
        if arrivals and rng.random() < 0.5:
            request_id, prompt, max_tokens = arrivals.pop()
            scheduler.add(sequence(request_id, prompt, max_tokens=max_tokens, ignore_eos=True))
            tokens[request_id], unfinished[request_id] = list(prompt), len(prompt) + max_tokens
        if tokens and rng.random() < 0.03:
            scheduler.remove(aborted := rng.choice(sorted(tokens)))
            unfinished.pop(aborted, None)
        assert scheduler.has_work == bool(unfinished)
        if not unfinished:
            break
        plan = scheduler.plan(0)
        blocks = [block for row in plan.rows for block in row.block_ids]
        assert 0 < sum(len(row.token_ids) for row in plan.rows) <= budget
        assert len(plan.rows) <= seqs
        assert len(set(blocks)) == len(blocks) <= scheduler.blocks.num_used <= -(-30 // block_size)
        if mishaps and rng.random() < 0.2:
            mishaps -= 1
            ranks.run(plan.rows[: rng.randint(0, len(plan.rows))])
            scheduler.abandon(plan)
            continue
        for output in scheduler.commit(plan, ranks.run(plan.rows)):
            own = tokens[output.request_id]
            assert output.sample.token_id == next_token(own)
            own.append(output.sample.token_id)
            assert (output.finish_reason == "length") == (len(own) == unfinished[output.request_id])
            if output.finish_reason:
                del unfinished[output.request_id]
    assert not unfinished
    assert scheduler.blocks.num_used == 0


def test_a_long_prompt_is_chunked_beside_running_streams():
    scheduler, ranks = Scheduler(EngineConfig(max_num_batched_tokens=10), 100), Ranks(16)
    scheduler.add(sequence("short", [1], ignore_eos=True))
    scheduler.add(sequence("long", range(25), ignore_eos=True))
    shapes = []
    for _ in range(4):
        plan = scheduler.plan(0)
        shapes.append([len(row.token_ids) for row in plan.rows])
        scheduler.commit(plan, ranks.run(plan.rows))
    assert shapes == [[1, 9], [1, 9], [1, 7], [1, 1]]


def test_an_abandoned_step_is_planned_again_unchanged():
    scheduler = Scheduler(EngineConfig(), 10)
    scheduler.add(sequence("a", [1, 2, 3]))
    scheduler.abandon(first := scheduler.plan(0))
    assert scheduler.plan(0) == first


def test_a_row_that_fails_stays_where_it_was():
    scheduler = Scheduler(EngineConfig(), 10)
    scheduler.add(sequence("bad", [1]))
    scheduler.add(sequence("good", [1]))
    [output] = scheduler.commit(scheduler.plan(0), {0: "not finite", 1: Sample(0)})
    assert output.request_id == "good"
    assert [(row.request_id, row.start) for row in scheduler.plan(0).rows] == [("bad", 0), ("good", 1)]


def test_a_request_that_is_sent_again_remembers_half_a_stop_string_and_its_length():
    request = Request("a", (1,), SamplingParams(stop="bc", max_tokens=3), output_token_ids=(0, 2))
    assert Sequence(request, VOCABULARY).append(Sample(4)).stop_bytes == b"bc"
    assert Sequence(request, VOCABULARY).append(Sample(0)).finish_reason == "length"


@pytest.mark.parametrize(
    ("params", "tokens", "ending"),
    [
        ({}, [0, 3], ("stop", None)),
        ({"ignore_eos": True, "max_tokens": 3}, [3, 3, 3], ("length", None)),
        ({"stop": "bc"}, [0, 2, 4], ("stop", b"bc")),
        ({"stop": ["b", "ca"]}, [4, 2], ("stop", b"ca")),
        ({"stop": ["", "c"], "max_tokens": 2}, [0, 4], ("stop", b"c")),
    ],
)
def test_how_a_sequence_ends(params, tokens, ending):
    subject = sequence("a", [1, 4], **params)
    outputs = [subject.append(Sample(token)) for token in tokens]
    assert [(each.finish_reason, each.stop_bytes) for each in outputs] == [(None, None)] * (len(tokens) - 1) + [ending]
