"""Who is found guilty, and who never is: the two inquests against models of the ranks and of the engine."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from client.supervisor.dispatcher import Dispatcher
from engine_proc.core.faults.diagnosis import Diagnosis
from engine_proc.core.faults.recovery import Recovery, RecoveryAction, is_canary
from engine_proc.core.faults.stragglers import NUM_STEPS, Stragglers
from engine_proc.core.scheduler.scheduler import Scheduler
from engine_wire.errors import RequestFailedError
from engine_wire.faults.poison_streak import Streak
from engine_wire.messages.client_messages import Abort, Output, Request
from engine_wire.messages.row_results import (
    RowError,
    Sample,
)
from engine_wire.options.config import EngineConfig
from engine_wire.options.sampling_params import SamplingParams
from tests.simulator.test_scheduler import Ranks, add, next_token

CRASH = Diagnosis("rank_dead", (1,), "", 0.1)
KILL = Diagnosis("rank_dead", (1,), "", 0.1, is_from_outside=True)
OUT_OF_MEMORY = Diagnosis("rank_error", (0,), "", 0.1, is_out_of_memory=True)
NUM_TOKENS = 6
CANARIES = [
    Request(f"control-{n}", tuple(range(2000 + 20 * n, 2020 + 20 * n)), SamplingParams(max_tokens=4)) for n in range(3)
]


def undisturbed(prompt):
    tokens = list(prompt)
    for _ in range(NUM_TOKENS):
        tokens.append(next_token(tokens))
    return tokens


class Run:
    """`fault_in(plan)` gives a verdict or None, and `is_bad(row)` says whether a row has NaN."""

    def __init__(
        self, prompts, fault_in, is_bad=lambda row: False, *, loses_cache=False, num_blocks=500, budget=16, n=1
    ):
        self.scheduler = Scheduler(EngineConfig(block_size=4, max_num_batched_tokens=budget), num_blocks)
        self.tokens = {str(number): list(prompt) for number, prompt in enumerate(prompts)}
        self.expected = {request_id: undisturbed(prompt) for request_id, prompt in self.tokens.items()}
        self.guilty, self.actions, self.served = set(), [], []
        self.num_server_faults = 0
        recovery, ranks = Recovery(self.scheduler, self._count_server_fault), Ranks(4)
        recovery.canaries = CANARIES
        for request_id, prompt in self.tokens.items():
            add(self.scheduler, request_id, prompt, max_tokens=NUM_TOKENS, ignore_eos=True, n=n)
        while recovery.has_work and RecoveryAction.GIVE_UP not in self.actions:
            assert len(self.actions) < 1000
            plan = recovery.plan(0, tp=2)
            samples = [
                RowError("NaN") if is_bad(row) else each for row, each in zip(plan.rows, ranks.run(plan), strict=True)
            ]
            if diagnosis := fault_in(plan) or recovery.objection(plan, samples):
                self.actions.append(recovery.abandon(plan, diagnosis))
                if loses_cache:
                    ranks.slots.clear()
                    self.scheduler.lose_cache()
                continue
            outcome = recovery.commit(plan, samples)
            self.served += [output.request_id for output in outcome.outputs]
            for output in outcome.outputs:
                self.tokens[output.request_id] += [output.sample.token_id] * (output.choice == n - 1)
            for request_id in outcome.guilty:
                self.guilty.add(request_id)
                recovery.remove(request_id)

    def _count_server_fault(self):
        self.num_server_faults += 1

    def assert_served_all_but(self, guilty):
        assert self.guilty == set(guilty)
        assert {each for each in self.tokens if self.tokens[each] != self.expected[each]} == self.guilty
        assert self.scheduler.cache.use().used_blocks == 0


@given(
    st.randoms(use_true_random=False),
    st.integers(1, 40),
    st.booleans(),
    st.sampled_from([14, 500]),
    st.sampled_from([1, 3]),
)
def test_exactly_the_poison_requests_are_found(rng, count, loses_cache, num_blocks, n):
    """A poison request is in no other's prefix, and fails only in its last choice."""
    prompts = [[number, *(rng.randrange(1000) for _ in range(rng.randint(0, 26)))] for number in range(count)]
    poison = {
        str(number): (rng.choice([CRASH, KILL, OUT_OF_MEMORY, "NaN"]), rng.randrange(len(prompt) + NUM_TOKENS - 1))
        for number, prompt in enumerate(prompts)
        if rng.random() < 0.15
    }

    def effect(row):
        what, position = poison.get(row.request_id, (None, -1))
        is_shared = position < len(prompts[int(row.request_id)]) - 1 if what else False
        return what if row.start <= position < row.end and (is_shared or row.choice == n - 1) else None

    def fault_in(plan):
        return next((what for what in map(effect, plan.rows) if isinstance(what, Diagnosis)), None)

    run = Run(
        prompts,
        fault_in,
        lambda row: effect(row) == "NaN",
        loses_cache=loses_cache,
        num_blocks=num_blocks,
        budget=64,
        n=n,
    )
    run.assert_served_all_but(poison)


@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize(("diagnosis", "num_faults"), [(CRASH, 1), (CRASH, 2), (KILL, 4)])
def test_a_fault_that_stops_blames_nobody_even_if_it_spares_the_controls(count, diagnosis, num_faults):
    faults = [diagnosis] * num_faults
    run = Run([[n] for n in range(count)], lambda plan: faults.pop() if faults and not is_canary(plan) else None)
    run.assert_served_all_but([])
    assert run.actions == [RecoveryAction.REPLACE] * num_faults


def test_the_newest_of_many_is_found_with_three_faults():
    run = Run([[n] for n in range(16)], lambda plan: CRASH if plan.rows[-1].request_id == "15" else None)
    run.assert_served_all_but(["15"])
    assert len(run.actions) == 3


@pytest.mark.parametrize("is_nan", [False, True])
def test_ranks_that_fail_whatever_they_run_are_reloaded_and_then_given_up(is_nan):
    run = Run([[1], [2]], lambda plan: None if is_nan else CRASH, lambda row: is_nan)
    assert run.actions == [
        *[RecoveryAction.REPLACE] * 3,
        RecoveryAction.RELOAD,
        RecoveryAction.REPLACE,
        RecoveryAction.GIVE_UP,
    ]
    assert not run.guilty


@pytest.mark.parametrize("is_nan", [False, True])
@pytest.mark.parametrize("position", [1, 17, 22])
def test_a_fault_that_spares_the_first_tokens_or_the_prefill_is_the_servers(is_nan, position):
    """A control has a prompt of 20 tokens, in two chunks, and decodes up to position 22."""

    def is_hit(row):
        return row.end > position

    prompts = [[number] * 20 for number in range(20)]
    run = Run(
        prompts,
        lambda plan: CRASH if not is_nan and any(map(is_hit, plan.rows)) else None,
        lambda row: is_nan and is_hit(row),
    )
    assert (run.actions[-3:], run.guilty) == (
        [RecoveryAction.RELOAD, RecoveryAction.REPLACE, RecoveryAction.GIVE_UP],
        set(),
    )
    assert run.num_server_faults


@pytest.mark.parametrize("is_nan", [False, True])
@pytest.mark.parametrize("tokens", [[2000], [2019, 2030]])
def test_poison_tokens_that_some_controls_hold_do_not_end_the_server(is_nan, tokens):
    def is_hit(row):
        return not set(tokens).isdisjoint(row.token_ids)

    run = Run(
        [tokens, [5]],
        lambda plan: CRASH if not is_nan and any(map(is_hit, plan.rows)) else None,
        lambda row: is_nan and is_hit(row),
    )
    run.assert_served_all_but("0")


@pytest.mark.parametrize("is_nan", [False, True])
def test_when_every_request_fails_but_the_controls_the_model_is_reloaded_ever_more_seldom(is_nan):
    def is_hit(row):
        return not row.request_id.startswith("control")

    run = Run(
        [[number] * 30 for number in range(30)],
        lambda plan: CRASH if not is_nan and any(map(is_hit, plan.rows)) else None,
        lambda row: is_nan and is_hit(row),
    )
    run.assert_served_all_but(run.tokens)
    assert run.actions.count(RecoveryAction.RELOAD) == run.num_server_faults == 3, "after 3, 6 and 12 in a row"


def test_requests_that_end_short_of_where_others_fail_do_not_vouch_for_the_server():
    prompts = [[number] * (40 if number % 2 else 3) for number in range(6)]
    run = Run(prompts, lambda plan: None, lambda row: row.end > 30, num_blocks=12)
    run.assert_served_all_but("135")
    assert run.actions == [RecoveryAction.RELOAD]


def test_a_streak_lifts_its_convictions_once_the_fault_is_gone_and_is_later_forgotten():
    lifts = []
    streak = Streak(lambda: lifts.append(True))

    def num_until_doubt():
        count = 1
        while not streak.is_at_limit:
            streak.convict(50)
            streak.pass_request(49)
            count += 1
        streak.doubt()
        return count

    assert [num_until_doubt(), num_until_doubt(), lifts] == [3, 6, []]
    for _ in range(100):
        streak.pass_request(50)
    assert [lifts, streak.is_watching, num_until_doubt()] == [[True], False, 3]


def test_when_every_request_kills_the_engine_but_the_controls_the_convictions_are_lifted():
    refused, sent = set(), []

    def convict(request_id):
        refused.add(request_id)
        dispatcher.fail(request_id, RequestFailedError(""))

    dispatcher = Dispatcher(convict, refused.clear)
    dispatcher.attach(sent.append, CANARIES)
    for request_id in "abcde":
        dispatcher.open(Request(request_id, (1, 2), SamplingParams()), print)
        while request_id in dispatcher.journal:
            if sent[-1] in CANARIES:
                dispatcher.record(Output(sent[-1].request_id, Sample(0), "length"))
            else:
                dispatcher.detach("engine_dead", is_weak=False)
                dispatcher.attach(sent.append, CANARIES)
    assert refused == set("cde")
    for prompt, still_refused in [((1,), set("cde")), ((1, 2), set())]:
        dispatcher.open(Request("f", prompt, SamplingParams()), print)
        dispatcher.record(Output("f", Sample(0), "length"))
        assert refused == still_refused


def test_a_control_that_is_killed_from_outside_lifts_no_conviction():
    faults = [KILL] * 3
    run = Run([[1]], lambda plan: faults.pop() if faults else None)
    run.assert_served_all_but([])
    assert run.num_server_faults == 0


def test_nan_in_two_steps_or_in_the_cache_blames_nobody():
    glitches = [True] * 4
    Run([[1], [2]], lambda plan: None, lambda row: bool(glitches) and glitches.pop()).assert_served_all_but([])

    starts = []

    def reads_a_bad_block(row):
        starts.extend([row.start] if row.request_id == "0" else [])
        return row.start == 3 and starts.count(0) == 1

    Run([[1]], lambda plan: None, reads_a_bad_block).assert_served_all_but([])


def test_a_poison_request_whose_caller_always_hangs_up_uses_up_no_recoveries_and_no_patience():
    scheduler, ranks, hang = Scheduler(EngineConfig(), 10), Ranks(16), Diagnosis("rank_hung", (0,), "", 2.0)
    recovery, dispatcher, sent = Recovery(scheduler), Dispatcher(pytest.fail), []
    recovery.canaries = CANARIES
    dispatcher.attach(sent.append, CANARIES)
    for request_id in "abcdefghij":
        add(scheduler, request_id, [1])
        assert recovery.timeout_multiplier(plan := recovery.plan(0, tp=1)) == 1
        assert recovery.abandon(plan, hang) is RecoveryAction.REPLACE
        recovery.remove(request_id)
        while recovery.has_work:
            recovery.commit(canary := recovery.plan(0, tp=1), ranks.run(canary))

        dispatcher.open(Request(request_id, (1,), SamplingParams()), print)
        dispatcher.detach("engine_dead", is_weak=False)
        dispatcher.abort(request_id)
        dispatcher.attach(sent.append, CANARIES)
        dispatcher.record(Output(sent[-1].request_id, Sample(0), "length"))
        assert dispatcher.isolator.num_fruitless == 0


@pytest.mark.parametrize(("diagnosis", "most_faults"), [(OUT_OF_MEMORY, 2), (CRASH, 6)])
def test_steps_that_fail_by_their_size_get_smaller(diagnosis, most_faults):
    run = Run([[n] for n in range(12)], lambda plan: diagnosis if len(plan.rows) > 8 else None)
    run.assert_served_all_but([])
    assert len(run.actions) <= most_faults
    assert len(set(run.served[-18:])) == 12, "they take turns"


@pytest.mark.parametrize(
    ("tp", "culprits", "is_from_outside", "shrinks"),
    [
        (3, [0, 0], False, True),
        (1, [0, 0], False, False),
        (3, [0, 1, 0], False, False),
        (3, [2, 2, 2], True, True),
    ],
)
def test_a_rank_is_done_without_when_it_keeps_failing_to_start(tp, culprits, is_from_outside, shrinks):
    recovery = Recovery(Scheduler(EngineConfig(), 1))
    *first, last = [
        recovery.fail_start(Diagnosis("rank_dead", (rank,), "", 0, is_from_outside), tp) for rank in culprits
    ]
    assert (set(first), last) == (
        {RecoveryAction.REPLACE},
        RecoveryAction.SHRINK if shrinks else RecoveryAction.REPLACE,
    )


@given(st.randoms(use_true_random=False), st.integers(1, 20))
def test_exactly_the_requests_that_kill_engines_are_found(rng, count):
    """Messages lag, the last ones are lost with the engine, and requests keep arriving."""
    received = {str(number): [] for number in range(count)}
    poison = {request_id: rng.randrange(NUM_TOKENS) for request_id in received if rng.random() < 0.2}
    dispatcher = Dispatcher(lambda guilty: dispatcher.fail(guilty, RequestFailedError("")))
    arrivals, commands, outputs, running = list(received), [], [], {}
    dispatcher.attach(commands.append, CANARIES)
    for _ in range(5000):
        if arrivals and rng.random() < 0.5:
            request_id = arrivals.pop()
            dispatcher.open(
                Request(request_id, (1,), SamplingParams(max_tokens=NUM_TOKENS)), received[request_id].append
            )
        while commands:
            if isinstance(command := commands.pop(0), Abort):
                running.pop(command.request_id, None)
                outputs.append(Output(command.request_id, finish_reason="abort"))
            else:
                running[command.request_id] = list(range(len(command.unfinished.get(0, ())), command.params.max_tokens))
        if any(left[0] == poison.get(request_id) for request_id, left in running.items()):
            del outputs[rng.randint(0, len(outputs)) :], commands[:]
            for output in outputs:
                dispatcher.record(output)
            dispatcher.detach("engine_dead", is_weak=False)
            assert not dispatcher.isolator.is_hopeless
            commands, outputs, running = [], [], {}
            dispatcher.attach(commands.append, CANARIES)
            continue
        for request_id, left in list(running.items()):
            outputs.append(Output(request_id, Sample(left.pop(0)), None if left else "length"))
            if not left:
                del running[request_id]
        while outputs and rng.random() < 0.95:
            dispatcher.record(outputs.pop(0))
        if not arrivals and not dispatcher.journal:
            break
    for request_id, events in received.items():
        tokens = [event.sample.token_id for event in events if isinstance(event, Output)]
        assert tokens == list(range(len(tokens) if request_id in poison else NUM_TOKENS))
        assert isinstance(events[-1], RequestFailedError) == (request_id in poison)


def test_engines_that_die_late_in_every_control_blame_no_request_and_are_given_up():
    server_faults, sent = [], []
    dispatcher = Dispatcher(pytest.fail, lambda: server_faults.append(True))
    dispatcher.open(Request("a", (1,), SamplingParams()), print)
    for _ in range(6):
        assert not dispatcher.isolator.is_hopeless
        dispatcher.attach(sent.append, CANARIES)
        if sent[-1] in CANARIES:
            dispatcher.isolator.pass_step()
            dispatcher.record(Output(sent[-1].request_id, Sample(0)))
        dispatcher.detach("engine_dead", is_weak=False)
    assert dispatcher.isolator.is_hopeless
    assert (sent[2:], len(server_faults)) == ([*CANARIES, CANARIES[0]], 4)


def test_a_suspect_goes_to_the_engine_only_when_the_others_have_left_it():
    dispatcher, sent = Dispatcher(pytest.fail), []
    for request_id in ("old", "new"):
        dispatcher.open(Request(request_id, (1,), SamplingParams()), print)
    for _ in range(2):
        dispatcher.attach(sent.append, CANARIES)
        dispatcher.detach("engine_dead", is_weak=False)
    dispatcher.attach(sent.append, CANARIES)
    dispatcher.record(Output(sent[-1].request_id, Sample(0), "length"))  # the control
    dispatcher.record(Output("old", Sample(0)))
    assert sent[-1] == Abort("old")
    dispatcher.record(Output("old", finish_reason="abort"))
    assert [request.request_id for request in dispatcher.detach("engine_dead", is_weak=False)] == ["new"]


def test_a_suspect_of_the_engine_is_cleared_only_when_each_of_its_choices_has_moved():
    dispatcher = Dispatcher(pytest.fail)
    dispatcher.attach(print, CANARIES)
    dispatcher.open(Request("a", (1,), SamplingParams(n=2)), print)
    dispatcher.detach("engine_dead", is_weak=False)
    dispatcher.attach(print, CANARIES)
    dispatcher.record(Output("a", Sample(0), choice=0))
    assert dispatcher.isolator.suspects == ["a"]
    dispatcher.record(Output("a", Sample(0), choice=1))
    assert not dispatcher.isolator.is_open


@pytest.mark.parametrize(
    ("lengths", "is_guilty"), [([500, 498, 500, 499], True), ([0] * 3, True), ([500, 100, 300, 40, 200, 100], False)]
)
def test_a_search_is_held_to_blame_only_for_engines_that_die_at_one_length_of_it(lengths, is_guilty):
    guilty, sent = [], []
    dispatcher = Dispatcher(guilty.append)
    dispatcher.open(Request("a", (1,), SamplingParams(n=2, use_beam_search=True)), print)
    dispatcher.attach(sent.append, CANARIES)
    for length in lengths:
        assert not guilty
        for reached in range(1, length + 1):
            dispatcher.record(Output("a", search_length=reached))
        assert is_guilty or not dispatcher.isolator.is_open, "it holds nobody up"
        dispatcher.detach("engine_dead", is_weak=False)
        dispatcher.attach(sent.append, CANARIES)
        if dispatcher.isolator.needs_canary:
            dispatcher.record(Output(sent[-1].request_id, Sample(0), "length"))
    assert guilty == ["a"] * is_guilty


def test_moves_that_keep_failing_are_blamed_on_no_request():
    faults = [CRASH] * 4
    run = Run([[1, 2]], lambda plan: faults.pop() if plan.block_copies and faults else None, n=2)
    run.assert_served_all_but([])
    assert run.actions[-1] is RecoveryAction.RELOAD


@pytest.mark.parametrize(
    ("shares", "busy_s_at", "late"),
    [
        ([1, 1, 1], lambda step: [0.01, 0.1, 0.01], [(1,)]),
        ([1, 1], lambda step: [0.1, 0.01], [(0,)]),
        ([4, 1], lambda step: [0.1, 0.02], []),
        ([1, 1], lambda step: [0.001, 0.0001], []),
        ([1, 1], lambda step: [0.1 if step % NUM_STEPS else 0.01, 0.01], []),
        ([1], lambda step: [5.0], []),
    ],
)
def test_a_straggler_is_late_beyond_its_share_for_many_steps(shares, busy_s_at, late):
    stragglers = Stragglers(shares)
    assert [diagnosis.ranks for step in range(100) if (diagnosis := stragglers.observe(busy_s_at(step)))] == late
