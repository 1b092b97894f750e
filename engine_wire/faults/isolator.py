"""Fault isolation: the state machine that finds out whether a request caused a fault, and which one.

The engine runs one for faults of the ranks, and the client one for losses of the engine. Each reports events (`on_*`)
and runs what the isolator names: a `canary`, some `suspects`, or everything. It has no I/O and no clock.

1. After one fault, the same requests run again. A suspect is cleared once it computes past where it failed.
2. After a second, the suspects are bisected: the newest runs apart from the rest, and later groups are halved.
3. From then on a canary follows each fault. That is an ordinary request which no caller sent.
4. A request that then fails alone is accused. If the next canary passes, it is a poison request.
5. A canary that fails puts the server at fault. All evidence against requests is dropped, and only canaries run, a
   different one each time, until one passes.

Every fault splits a group or adds evidence against one request, so isolation always ends.
"""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Mapping, Sequence

from engine_wire.faults.poison_streak import PoisonStreak
from engine_wire.messages.client_messages import Request

MAX_FAILED_RECOVERIES = 5
_EVIDENCE_TO_ACCUSE = 3  # evidence that accuses a request: one clear fault, or three weak ones

Positions = Mapping[int, int]  # by choice, a number of tokens


class FaultIsolator:
    def __init__(self, *, newest_first: bool, lift_quarantine: Callable[[], None]) -> None:
        """`newest_first` orders the halves. `lift_quarantine` is called when the server itself may be at fault."""
        self.canaries: Sequence[Request] = ()
        self.needs_canary = False
        self.num_consecutive_faults = 0  # faults since a step or a whole canary last passed
        self.failed_at: dict[str, dict[int, int]] = {}  # by suspect and choice: the position that it must compute
        self._newest_first = newest_first
        self._lift_quarantine = lift_quarantine
        self._streak = PoisonStreak(lift_quarantine)
        self._suspect_groups: deque[dict[str, None]] = (
            deque()
        )  # the suspects, as non-empty ordered sets that run one by one
        self._num_faults = 0  # with requests running, since there last were no suspects
        self._num_failed_canaries = 0
        self._last_symptom: Hashable = None
        self._evidence: Counter[str] = Counter()
        self._accused: dict[str, int] = {}  # the position at which each failed

    @property
    def is_active(self) -> bool:
        """Whether there are suspects, or a canary is due."""
        return self.needs_canary or bool(self._suspect_groups)

    @property
    def is_restricting(self) -> bool:
        """Whether only a canary or some suspects may run, because a plain retry was not enough."""
        return self.needs_canary or self._num_faults > 1

    @property
    def should_give_up(self) -> bool:
        return self.num_consecutive_faults > MAX_FAILED_RECOVERIES

    @property
    def needs_finishes(self) -> bool:
        """Whether `on_finished` matters, which it does only after a poison request."""
        return self._streak.needs_finishes

    @property
    def canary(self) -> Request | None:
        """The canary that must run next, if any."""
        is_due = self.needs_canary and self.canaries
        return self.canaries[self._num_failed_canaries % len(self.canaries)] if is_due else None

    @property
    def suspects(self) -> list[str]:
        """The suspects to run next, once no canary is due."""
        return list(self._suspect_groups[0]) if self._suspect_groups else []

    def on_fault(self, running: Mapping[str, Positions], symptom: Hashable, *, is_weak_evidence: bool) -> None:
        """Record a fault while these requests, oldest first, were computing up to these positions.

        The `symptom` is the fault's kind, with any ranks that are blamed. A fault is weak evidence if it looks like a
        signal from outside, or if its symptom differs from the last one's.
        """
        self.num_consecutive_faults += 1
        if not running:
            self.needs_canary = self.needs_canary or not self._suspect_groups
            return
        for request_id, positions in running.items():
            known = self.failed_at.setdefault(request_id, {})
            known |= {choice: max(position, known.get(choice, 0)) for choice, position in positions.items()}
        self._num_faults += 1
        self.needs_canary = self._num_faults > 1
        if len(running) == 1 and self._num_faults > 2:
            [request_id] = running
            self._evidence[request_id] += (
                1 if is_weak_evidence or symptom != self._last_symptom else _EVIDENCE_TO_ACCUSE
            )
            if self._evidence[request_id] >= _EVIDENCE_TO_ACCUSE:
                self.accuse(request_id, max(self.failed_at[request_id].values()))
        self._last_symptom = symptom
        self._bisect(list(running))

    def on_canary_fault(self, *, is_weak_evidence: bool) -> None:
        self.num_consecutive_faults += 1
        self._num_failed_canaries += 1
        self._accused.clear()
        self._evidence.clear()
        if not is_weak_evidence:
            self._lift_quarantine()

    def on_canary_passed(self) -> list[str]:
        """Return the requests that are now known to be poison. The caller must fail them."""
        poison, self._accused = self._accused, {}
        self.needs_canary, self.num_consecutive_faults = False, 0
        for request_id, position in poison.items():
            self._streak.on_poison(position)
            self.clear(request_id)
        return list(poison)

    def on_step_passed(self) -> None:
        """A canary's own steps do not count, or one that always fails near its end would be retried for ever."""
        if not self.needs_canary:
            self.num_consecutive_faults = 0

    def on_progress(self, request_id: str, choice: int, position: int) -> None:
        """Record that a choice has computed `position` tokens. A suspect is cleared when all its choices are past."""
        positions = self.failed_at.get(request_id, {})
        if choice in positions and position >= positions[choice]:
            del positions[choice]
            if not positions:
                self.clear(request_id)

    def on_finished(self, length: int) -> None:
        """Record that a sequence has finished normally, after computing `length` tokens."""
        self._streak.on_finished(length)

    def accuse(self, request_id: str, position: int) -> None:
        """Mark a request as poison if the next canary passes."""
        self._accused[request_id] = position
        self.needs_canary = True

    def take_long_streak(self) -> int:
        """If the accused would make the poison streak too long to believe, reset it and return its length. Else 0."""
        return self._streak.take_if_too_long() if self._accused else 0

    def clear(self, request_id: str) -> None:
        """Stop suspecting a request, because it has passed or has left."""
        self._accused.pop(request_id, None)
        self.failed_at.pop(request_id, None)
        for group in self._suspect_groups:
            group.pop(request_id, None)
        self._suspect_groups = deque(filter(None, self._suspect_groups))
        if not self._suspect_groups:
            # If the suspects were only aborted, nothing has yet shown that the recovery worked.
            self.needs_canary |= self.num_consecutive_faults > 0
            self._num_faults = 0
            self._evidence.clear()

    def _bisect(self, failed: Sequence[str]) -> None:
        num_older = 0 if self._num_faults == 1 else len(failed) - 1 if self._num_faults == 2 else len(failed) // 2
        older, newer = dict.fromkeys(failed[:num_older]), dict.fromkeys(failed[num_older:])
        others = [
            {each: None for each in group if each not in older and each not in newer} for group in self._suspect_groups
        ]
        self._suspect_groups = deque(
            filter(None, [newer, older, *others] if self._newest_first else [older, newer, *others])
        )
