"""Counting poison requests in a row, which hint at a server fault that the canaries do not trigger.

Such a fault may need a long context, or a token that most callers send. So a streak ends only when some sequence has
finished at a length at which one of the poison requests failed.
"""

from collections.abc import Callable

_FIRST_LIMIT = 3
_FINISHES_TO_RESET_LIMIT = 100


class PoisonStreak:
    def __init__(self, lift_quarantine: Callable[[], None]) -> None:
        self._lift_quarantine = lift_quarantine
        self._length = 0
        self._limit = _FIRST_LIMIT  # doubles when reached, so that a stream of real poison causes few reloads
        self._num_finishes_to_reset = 0
        self._failed_at = 0  # the lowest position at which a request of this streak failed
        self._is_server_doubted = False

    def check(self) -> int:
        """Return the streak's length if one more poison request reaches the limit, and start a new streak. Else 0.

        Later requests stay in quarantine only until that streak ends, which shows the server's fault to be gone.
        """
        if (length := self._length + 1) < self._limit:
            return 0
        self._length, self._limit, self._is_server_doubted = 0, 2 * self._limit, True
        self._num_finishes_to_reset = _FINISHES_TO_RESET_LIMIT
        return length

    def on_poison(self, position: int) -> None:
        self._length += 1
        self._failed_at = min(position, self._failed_at or position)

    def on_finished(self, length: int) -> None:
        if length < self._failed_at:
            return
        if self._is_server_doubted:
            self._lift_quarantine()
        self._length, self._failed_at, self._is_server_doubted = 0, 0, False
        self._num_finishes_to_reset = max(0, self._num_finishes_to_reset - 1)
        if not self._num_finishes_to_reset:
            self._limit = _FIRST_LIMIT
