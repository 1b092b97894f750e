"""Convictions in a row, which hint at a fault of the server that spares the controls. It has no I/O and no clock.

Such a fault may need a long context, or a word that most callers send. So a streak ends only when some request has
ended well at a length at which one of the convicted had failed.
"""

from collections.abc import Callable

_FIRST_LIMIT = 3
_PASSES_TO_FORGET = 100


class Streak:
    def __init__(self, lift_convictions: Callable[[], None]) -> None:
        self.length = 0
        self._lift_convictions = lift_convictions
        self._limit = _FIRST_LIMIT  # it doubles each time, so that a stream of poison requests causes few reloads
        self._num_passes_to_forget = 0
        self._failed_at: int | None = None  # the least length at which one of the convicted failed
        self._is_doubted = False

    @property
    def is_watching(self) -> bool:
        """Whether `pass_request` would change anything."""
        return self._failed_at is not None or self._num_passes_to_forget > 0

    @property
    def is_at_limit(self) -> bool:
        """Whether the next conviction should cast doubt on the server."""
        return self.length + 1 >= self._limit

    def doubt(self) -> None:
        """Convictions from here on hold only until the streak ends, since that shows the fault to be gone."""
        self.length, self._limit, self._is_doubted = 0, 2 * self._limit, True
        self._num_passes_to_forget = _PASSES_TO_FORGET

    def convict(self, failed_at: int) -> None:
        self.length += 1
        self._failed_at = failed_at if self._failed_at is None else min(failed_at, self._failed_at)

    def pass_request(self, length: int) -> None:
        """A request has ended well, after computing this many tokens."""
        if self._failed_at is not None and length < self._failed_at:
            return
        if self._is_doubted:
            self._lift_convictions()
        self.length, self._failed_at, self._is_doubted = 0, None, False
        self._num_passes_to_forget = max(0, self._num_passes_to_forget - 1)
        if not self._num_passes_to_forget:
            self._limit = _FIRST_LIMIT
