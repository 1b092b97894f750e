"""A request's constraint on one rank: its compiled grammar, and for each choice a matcher and the job for its mask."""

import time
from collections.abc import Callable
from concurrent.futures import Future

from llguidance import LLMatcher

from engine_wire.messages.rank_messages import Row
from engine_wire.text.thoughts import ThoughtRules
from workers.sampling.candidates import TokenIds
from workers.sampling.grammar import Consume, GrammarMatcher, Grammars, tokens_in
from workers.sampling.thoughts import AnswerMatcher


class MaskJob(Future[bytearray | None]):
    """Computes the mask after one output, compiling the grammar first if need be. It can run on any thread."""

    def __init__(self, constraint: "Constraint", choice: int, output: TokenIds) -> None:
        super().__init__()
        self.constraint, self.choice, self.output = constraint, choice, output
        self.cpu_s = 0.0

    def run(self, consume: Consume) -> None:
        if not self.set_running_or_notify_cancel():
            return
        start_s = time.thread_time()
        try:
            mask = self.constraint.matcher(self.choice).mask_after(self.output, consume)
        except BaseException as error:  # a panic in Rust is no Exception
            self.set_exception(error)
        else:
            self.cpu_s = time.thread_time() - start_s
            self.set_result(mask)

    def run_in_step(self, count_work: Callable[[], None]) -> None:
        """Run on the step's own thread, where the watchdog sees a hang."""

        def consume(matcher: LLMatcher, token_id: int) -> None:
            matcher.consume_token(token_id)
            count_work()

        self.run(consume)


class Constraint:
    """Its matchers share a lexer, so only one of its jobs may run at a time."""

    def __init__(
        self,
        grammar: str,
        eos_token_ids: frozenset[int],
        grammars: Grammars | None,
        thought: ThoughtRules | None = None,
    ) -> None:
        self.grammar = grammar
        self._thought = thought if thought and thought.delays_grammar else None
        self.jobs: dict[int, MaskJob] = {}  # the latest of each choice
        self._eos_token_ids = eos_token_ids
        self._grammars = grammars
        self._start: LLMatcher | None = None
        self._matchers: dict[int, GrammarMatcher | AnswerMatcher] = {}
        self._first_rows: dict[int, tuple[int, bool]] = {}  # by choice: where it first sampled, and if as a retry

    @property
    def is_compiled(self) -> bool:
        return self._start is not None

    def meet(self, row: Row) -> None:
        """Take note of a row that is to sample, whichever rank owns it."""
        self._first_rows.setdefault(row.choice, (row.end, row.is_retry))

    def may_have_failed_ranks(self, row: Row) -> bool:
        """Whether the row's mask was asked of earlier ranks, which never gave it."""
        return self._first_rows[row.choice] == (row.end, True)

    def job_for(self, choice: int, output: TokenIds) -> MaskJob | None:
        job = self.jobs.get(choice)
        is_current = job and (job.output is output or job.output.tobytes() == output.tobytes())
        return job if is_current else None

    def new_job(self, choice: int, output: TokenIds) -> MaskJob:
        if outdated := self.jobs.get(choice):
            outdated.cancel()
        job = self.jobs[choice] = MaskJob(self, choice, output)
        return job

    def allowed(self, choice: int, output: TokenIds, count_work: Callable[[], None]) -> TokenIds | None:
        """Return the tokens that may follow `output`, or None inside a thought, or raise what its job raised."""
        if (job := self.job_for(choice, output)) is None:
            (job := self.new_job(choice, output)).run_in_step(count_work)
        if job.exception():
            del self.jobs[choice]  # so that a rerun tries again
        return None if (mask := job.result()) is None else tokens_in(mask)

    def matcher(self, choice: int) -> GrammarMatcher | AnswerMatcher:
        if self._start is None:
            assert self._grammars is not None
            self._start = self._grammars.compile(self.grammar)
        if choice not in self._matchers:
            matcher = GrammarMatcher(self._start, self._eos_token_ids)
            self._matchers[choice] = AnswerMatcher(matcher, self._thought) if self._thought else matcher
        return self._matchers[choice]

    def cancel(self) -> None:
        """Cancel the jobs that have not begun. Dropping them breaks a cycle, so the matchers are freed at once."""
        while self.jobs:
            self.jobs.popitem()[1].cancel()
