"""Finding out whether a request caused a fault, and which one. It has no I/O and no clock.

The engine holds an inquest when its ranks fail, and the client when the engine does:

1. After one fault, the same requests run again. If they pass, nobody is blamed.
2. After a second, they run in parts: the newest request by itself, and then halves of the rest.
3. From then on a control follows each fault: an ordinary request that no caller sent.
4. A request is guilty if it then fails alone, and the control after that passes.
5. A control that fails puts the server at fault. The evidence against every request is void, and nothing but
   controls runs, a different one each time, until one passes whole.

Every fault splits a part or adds to the case against one request, so an inquest always ends. Faults
that no step or whole control interrupts are counted, and after too many the caller gives up.
"""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence

from engine_wire.faults.canary import CANARY_PREFIX

MAX_FRUITLESS_RECOVERIES = 5
_PROOF = 3


class FaultIsolator:
    def __init__(self, *, newest_first: bool, on_server_fault: Callable[[], None]) -> None:
        self.needs_canary = False
        self.num_failed_canaries = 0
        self.num_fruitless = 0  # faults since anything last passed
        self._newest_first = newest_first
        self._on_server_fault = on_server_fault
        self._parts: deque[dict[str, None]] = deque()  # ordered sets of suspects, oldest first; none is empty
        self._num_faults = 0  # with requests running, since there last were no suspects
        self._last_symptom: Hashable = None
        self._evidence: Counter[str] = Counter()
        self._accused: list[str] = []

    @property
    def is_open(self) -> bool:
        return self.needs_canary or bool(self._parts)

    @property
    def is_probing(self) -> bool:
        """More is needed than to run the same requests again."""
        return self.needs_canary or self._num_faults > 1

    @property
    def is_hopeless(self) -> bool:
        return self.num_fruitless > MAX_FRUITLESS_RECOVERIES

    @property
    def has_accused(self) -> bool:
        return bool(self._accused)

    @property
    def suspects(self) -> list[str]:
        """Those to run next, once no control is needed."""
        return list(self._parts[0]) if self._parts else []

    def fail(self, running: Sequence[str], symptom: Hashable, *, is_weak: bool = False) -> None:
        """Record a fault with these requests running, oldest first.

        A fault that `is_weak` evidence, or whose symptom differs from the last one's, may well have
        another cause than the request. It takes three of those to prove what one other would.
        """
        self.num_fruitless += 1
        if not running:
            self.needs_canary = self.needs_canary or not self._parts
        elif running[0].startswith(CANARY_PREFIX) and self.needs_canary:
            self.num_failed_canaries += 1
            self._accused.clear()
            self._evidence.clear()
            if not is_weak:
                self._on_server_fault()
        else:
            self._num_faults += 1
            self.needs_canary = self._num_faults > 1
            if len(running) == 1 and self._num_faults > 2:
                self._evidence[running[0]] += 1 if is_weak or symptom != self._last_symptom else _PROOF
                if self._evidence[running[0]] >= _PROOF:
                    self.accuse(running[0])
            self._last_symptom = symptom
            self._requeue(running)

    def accuse(self, request_id: str) -> None:
        """It is guilty if the next control passes."""
        self._accused.append(request_id)
        self.needs_canary = True

    def pass_canary(self) -> list[str]:
        """Return the requests that are now known to be guilty."""
        guilty, self._accused = self._accused, []
        self.needs_canary = False
        self.pass_step()
        for request_id in guilty:
            self.clear(request_id)
        return guilty

    def pass_step(self) -> None:
        """Part of a control does not count, or one that always fails near its end would be tried for ever."""
        if not self.needs_canary:
            self.num_fruitless = 0

    def clear(self, request_id: str) -> None:
        """A request has got past the place where it failed, or is gone."""
        if request_id in self._accused:
            self._accused.remove(request_id)
        for part in self._parts:
            part.pop(request_id, None)
        self._parts = deque(filter(None, self._parts))
        if not self._parts:
            # If the suspects have only hung up, nothing has yet shown that the recovery worked.
            self.needs_canary |= self.num_fruitless > 0
            self._num_faults = 0
            self._evidence.clear()

    def _requeue(self, failed: Sequence[str]) -> None:
        num_older = 0 if self._num_faults == 1 else len(failed) - 1 if self._num_faults == 2 else len(failed) // 2
        older, newer = dict.fromkeys(failed[:num_older]), dict.fromkeys(failed[num_older:])
        others = [{each: None for each in part if each not in older and each not in newer} for part in self._parts]
        self._parts = deque(filter(None, [newer, older, *others] if self._newest_first else [older, newer, *others]))
