"""One simulated life of a server: the real scheduler, recovery policy and journal, and everything going wrong."""

import dataclasses
import random
from collections import Counter, defaultdict

from msgspec.structs import replace

from client.supervisor.journal import Journal
from engine_proc.core.faults.diagnosis import Diagnosis
from engine_proc.core.faults.recovery import Recovery, RecoveryAction, is_canary
from engine_proc.core.scheduler.group import GroupStatus
from engine_proc.core.scheduler.scheduler import Scheduler
from engine_wire.faults.canary import num_canary_blocks
from engine_wire.messages.client_messages import Output, Request
from engine_wire.messages.rank_messages import Row, StepPlan
from engine_wire.messages.row_results import (
    Deferred,
    PromptLogprob,
    Sampled,
)
from tests.simulator.audit import Fairness, audit_blocks, audit_plan
from tests.simulator.oracle import Answer, answer_of, scores_of
from tests.simulator.ranks import VOCABULARY, Ranks
from tests.simulator.workload import (
    CANARY,
    Defect,
    Machine,
    Poison,
    random_defect,
    random_machine,
    random_poison,
    random_requests,
)

_KILL = Diagnosis("rank_dead", (0,), "", 0.0, is_from_outside=True)
_CRASH = Diagnosis("rank_dead", (0,), "", 0.0)
_MAX_FAULTS_IN_AN_INQUEST = 4  # more could rightly convict a request
_MAX_MISHAPS = 40
_MAX_STEPS = 50_000


class ViolationError(AssertionError):
    pass


def simulate(seed: int) -> Counter[str]:
    """Return how often each kind of event happened."""
    try:
        return _simulate(random.Random(seed))
    except Exception as error:
        raise ViolationError(f"seed {seed}: {type(error).__name__}: {error}") from error


def _simulate(rng: random.Random) -> Counter[str]:
    machine = random_machine(rng)
    requests = random_requests(rng, machine, rng.randint(2, 16))
    # Faults by chance, on top of those of a poison request, could rightly convict anyone.
    poison = random_poison(rng, requests) if rng.random() < 0.2 else {}
    mishap_rate = 0 if poison else rng.choice([0, 0.02, 0.02, 0.2])
    server = Server(machine, rng, mishap_rate, poison, None if poison or mishap_rate else random_defect(rng))
    server.serve(requests, arrival_rate=rng.choice([0.1, 0.5, 0.9]), abort_rate=rng.choice([0, 0.002, 0.01]))

    plain = replace(machine.config, enable_prefix_caching=False, max_num_batched_tokens=512)
    for request in requests:
        alone = Server(dataclasses.replace(machine, config=plain, num_swap_blocks=0), rng)
        alone.serve([request])
        answer = server.answers[request.request_id]
        assert alone.answers[request.request_id] == answer_of(request, machine), f"{request} is wrong even alone"
        scores = server.scores[request.request_id]
        num_due = len(scores) if request.request_id in server.aborted else None
        assert scores == scores_of(request)[:num_due], f"request {request.request_id} has wrong scores"
        for choice, expected in alone.answers[request.request_id].items():
            found = answer[choice]
            if request.request_id in server.aborted:
                expected = expected[: len(found)]
            assert found == expected, f"request {request.request_id} differs from when it runs alone"
    return server.events


class Server:
    def __init__(
        self,
        machine: Machine,
        rng: random.Random,
        mishap_rate: float = 0.0,
        poison: dict[str, Poison] | None = None,
        defect: Defect | None = None,
    ) -> None:
        self.answers: dict[str, Answer] = defaultdict(lambda: defaultdict(list))
        self.scores: dict[str, list[PromptLogprob]] = defaultdict(list)
        self.aborted: set[str] = set()
        self.events: Counter[str] = Counter()
        self._machine = machine
        self._rng = rng
        self._mishap_rate = mishap_rate
        self._poison = poison or {}
        self._defect = defect
        self._journal = Journal()
        self._failed_rows: Counter[str] = Counter()
        self._start_engine()

    def serve(self, requests: list[Request], arrival_rate: float = 1.0, abort_rate: float = 0.0) -> None:
        rng, arrivals = self._rng, requests[::-1]
        while arrivals or self._recovery.has_work:
            while arrivals and rng.random() < arrival_rate:
                self._admit(arrivals.pop())
            for group in list(self._scheduler.groups.values()):
                if rng.random() < abort_rate * (4 if group.status is GroupStatus.SWAPPED else 1):
                    self._abort(group.request_id)
            if self._is_mishap(0.1):
                self.events["lost engines"] += 1
                if rng.random() < 0.3:  # the new one finds less memory
                    self._machine = dataclasses.replace(self._machine, num_blocks=-(-self._machine.num_blocks * 2 // 3))
                self._start_engine()
            if self._is_mishap(0.1):
                self._fault(None)
            if self._recovery.has_work:
                self._step()
            audit_blocks(self._scheduler)
            assert list(self._journal) == list(self._scheduler.groups), "client and engine disagree on who has ended"
            assert self.events["steps"] < _MAX_STEPS, "it does not end"
        assert self._scheduler.cache.use().used_blocks == 0, "blocks are held when idle"

    def _start_engine(self) -> None:
        machine = self._machine
        self._scheduler = Scheduler(machine.config, machine.num_blocks, machine.num_swap_blocks)
        self._recovery = Recovery(self._scheduler, lambda: self.events.update(["server faults"]))
        self._recovery.canaries = [CANARY]
        self._fairness, self._epoch, self._num_faults = Fairness(), 0, 0
        num_blocks = machine.num_blocks + num_canary_blocks(machine.config.block_size)
        self._ranks = Ranks(machine.config.block_size, num_blocks, machine.num_swap_blocks, machine.slots_per_image)
        for request_id in self._journal:
            self._scheduler.add(self._journal.resumed(request_id), VOCABULARY)

    def _admit(self, request: Request) -> None:
        self._journal.open(request, lambda event: None)
        self._scheduler.add(request, VOCABULARY)
        self._fairness.gained(self._scheduler.groups[request.request_id].priority_key)

    def _abort(self, request_id: str) -> None:
        self.events[f"aborts while {self._scheduler.groups[request_id].status.name.lower()}"] += 1
        self.aborted.add(request_id)
        self._journal.end(request_id, "abort")
        self._recovery.remove(request_id)
        self._fairness = Fairness()

    def _step(self) -> None:
        busy = {group.adapter for group in self._scheduler.groups.values() if group.status is GroupStatus.RUNNING}
        plan = self._plan()
        poisoned = [index for index, row in enumerate(plan.rows) if self._is_poisoned(row)]
        has_swaps = any(
            max(block_copy.source, block_copy.target) > self._machine.num_blocks for block_copy in plan.block_copies
        )
        is_unlucky = (
            self._is_mishap(25 if has_swaps else 3 if plan.block_copies else 1)
            and self._num_faults < _MAX_FAULTS_IN_AN_INQUEST
        )
        if is_unlucky or any(self._poison[plan.rows[index].request_id].crashes for index in poisoned):
            self.events["abandoned steps with moves" if plan.block_copies else "abandoned steps"] += 1
            self._ranks.crash(plan, self._rng)
            self._fault(plan)
            return
        defective = [index for index, row in enumerate(plan.rows) if self._is_defective(row)]
        if defective and self._defect and self._defect.crashes:
            self._ranks.crash(plan, self._rng)
            self._fault(plan, _CRASH)
            return
        samples = self._ranks.run(plan, self._truth, poisoned or defective or self._failing_rows(plan))
        if diagnosis := self._recovery.objection(plan, samples):
            self._fault(plan, diagnosis)
            return
        for index, row in enumerate(() if is_canary(plan) else plan.rows):
            is_constrained = self._scheduler.groups[row.request_id].request.rules.grammar
            if is_constrained and isinstance(sampled := samples[index], Sampled) and self._is_mishap(10):
                self.events["rows put off"] += 1
                samples[index] = Deferred(prompt_logprobs=sampled.prompt_logprobs)
            self._fairness.gained(self._scheduler.groups[row.request_id].priority_key)
        first = self._first_in_rank(busy)
        outcome = self._recovery.commit(plan, samples)
        is_passed_over = first in self._scheduler.groups and all(row.request_id != first for row in plan.rows)
        self._fairness.stepped(first if is_passed_over else None)
        for request_id in outcome.guilty:
            assert request_id in self._poison, f"request {request_id} is innocent"
            self.events["convictions"] += 1
            self._abort(request_id)
        self._num_faults *= self._recovery.is_open
        ended_unrun = {output.request_id for output in outcome.outputs} - {row.request_id for row in plan.rows}
        self.events["searches cut short"] += len(ended_unrun)
        for output in outcome.outputs:
            self._receive(output)

    def _first_in_rank(self, busy_adapters: set[int | None]) -> str | None:
        """Unless suspects go first, a step is so small that sequences take turns, or other adapters have all slots."""
        groups = self._scheduler.groups.values()
        num_seqs = sum(group.num_seqs for group in groups if group.status is GroupStatus.RUNNING)
        if self._recovery.is_open or num_seqs > (
            self._recovery.max_tokens or self._machine.config.max_num_batched_tokens
        ):
            return None
        oldest_first = list(self._journal)
        first = min(oldest_first, key=lambda each: self._scheduler.groups[each].request.params.priority)
        adapter = self._scheduler.groups[first].adapter
        has_to_wait = adapter is not None and len(busy_adapters - {None, adapter}) >= self._machine.config.max_loras
        self.events["waits for a slot"] += has_to_wait
        return None if has_to_wait else first

    def _is_poisoned(self, row: Row) -> bool:
        poison = self._poison.get(row.request_id)
        return bool(poison and row.samples and (row.choice, row.end) == (poison.choice, poison.end))

    def _is_defective(self, row: Row) -> bool:
        return bool(self._defect and self.events["steps"] > self._defect.first_step and row.end > self._defect.position)

    def _plan(self) -> StepPlan:
        scheduler = self._scheduler
        running = [group for group in scheduler.groups.values() if group.status is GroupStatus.RUNNING]
        if self._recovery.is_open:
            self._fairness = Fairness()  # suspects go first, whatever their rank
        plan = self._recovery.plan(self._epoch, tp=1)
        audit_plan(scheduler, plan, self._machine.config)
        audit_blocks(scheduler)
        for group in running:
            if group.status is not GroupStatus.RUNNING:
                self._fairness.preempted(group.priority_key)
                kind = "swaps" if group.status is GroupStatus.SWAPPED else "recomputes"
                self.events[f"{kind} of {'groups' if group.num_seqs > 1 else 'singles'}"] += 1
                self.events[f"{kind} with cross-attention"] += group.request.num_image_slots > 0
        for row in plan.rows:
            self.events["images stored"] += not row.token_ids
            self.events["chunks that end in an image"] += any(
                row.token_ids and row.end < image.position + image.num_slots for image in row.images
            )
            self.events["images encoded again for their rest"] += any(each.position < row.start for each in row.images)
        self.events["steps"] += 1
        self.events["controls"] += is_canary(plan)
        self.events["copies"] += sum(
            max(block_copy.source, block_copy.target) < self._machine.num_blocks for block_copy in plan.block_copies
        )
        return plan

    def _fault(self, plan: StepPlan | None, diagnosis: Diagnosis = _KILL) -> None:
        if plan is None and self._num_faults >= _MAX_FAULTS_IN_AN_INQUEST:
            return
        self._num_faults += 1
        self._epoch += 1
        action = self._recovery.abandon(plan, diagnosis)
        assert action is not RecoveryAction.GIVE_UP, "it gave up"
        if action is RecoveryAction.RELOAD and self._defect:
            self.events["defects mended"] += 1
            self._defect = None
        keeps_cache = action is RecoveryAction.REPLACE and self._rng.random() < 0.8
        self._ranks.replace(keeps_cache=keeps_cache)
        if not keeps_cache:
            self.events["lost caches"] += 1
            self._scheduler.lose_cache()

    def _failing_rows(self, plan: StepPlan) -> list[int]:
        """Twice at most for one request: a third time could rightly convict it."""
        if not plan.rows or is_canary(plan) or not self._is_mishap(1):
            return []
        request_id = self._rng.choice(plan.rows).request_id
        if self._failed_rows[request_id] == 2:
            return []
        self._failed_rows[request_id] += 1
        self.events["failed rows"] += 1
        own = [index for index, row in enumerate(plan.rows) if row.request_id == request_id]
        return self._rng.sample(own, self._rng.randint(1, len(own)))

    def _is_mishap(self, weight: float) -> bool:
        """They cease in the end, or a long search might start over for ever."""
        is_due = self.events["mishaps"] < _MAX_MISHAPS and self._rng.random() < weight * self._mishap_rate
        self.events["mishaps"] += is_due
        return is_due

    def _truth(self, row: Row) -> tuple[Request, tuple[int, ...]]:
        """A choice's tokens are those that the client has received. Only the engine knows a beam's."""
        if row.request_id not in self._journal:
            prompt = CANARY.prompt_token_ids
            return CANARY, (prompt + prompt[len(prompt) // 2 :])[: row.end]
        request = self._journal.resumed(row.request_id)
        if request.params.use_beam_search:
            [beam] = (each for each in self._scheduler.groups[row.request_id].sequences if each.choice == row.choice)
            output = tuple(beam.output)
        else:
            output = request.unfinished[row.choice]
        token_ids = (request.prompt_token_ids + output)[: max(row.end, 0)]
        assert token_ids[row.start :] == row.token_ids, f"wrong tokens: {row}"
        return request, token_ids

    def _receive(self, output: Output) -> None:
        assert output.request_id in self._journal, f"output after the end: {output}"
        if output.outgrown_blocks:
            assert output.outgrown_blocks < self._journal.resumed(output.request_id).num_cache_blocks, (
                "the client let in choices that do not fit"
            )
            self.events["requests that no longer fit"] += 1
            self.aborted.add(output.request_id)
        elif output.prompt_scores:
            assert not self.answers[output.request_id], f"scores after tokens: {output}"
            self.scores[output.request_id] += output.prompt_scores
            self.events["scored chunks"] += 1
        elif not output.search_length:
            so_far = self.answers[output.request_id][output.choice]
            assert not (so_far and so_far[-1].finish_reason), f"a choice ends twice: {output}"
            params = self._journal.resumed(output.request_id).params
            assert output.sample or params.use_beam_search or not params.max_tokens, "a choice is cut short"
            so_far.append(replace(output, num_cached_tokens=0, state=None))
        self._journal.record(output)
        self.events["prefix hits"] += output.request_id not in self._journal and output.num_cached_tokens > 0
