"""The pool of KV blocks: the only code that takes or returns one."""

from engine_wire.status import CacheUse


class BlockPool:
    def __init__(self, num_blocks: int, block_size: int) -> None:
        self._num_blocks = num_blocks
        self._block_size = block_size
        self._tables: dict[str, tuple[int, ...]] = {}
        # Released blocks are reused first, so memory that the load never needed is never touched.
        self._released: list[int] = []
        self._num_touched = 0

    @property
    def num_used(self) -> int:
        return self._num_touched - len(self._released)

    def table(self, owner: str) -> tuple[int, ...]:
        """Immutable, so a plan can hold it without a copy."""
        return self._tables.get(owner, ())

    def reserve(self, owner: str, num_tokens: int, *, keep_free: int = 0) -> bool:
        """Grow a table to hold `num_tokens`, or change nothing and return False."""
        table = self.table(owner)
        missing = -(-num_tokens // self._block_size) - len(table)
        if missing <= 0:
            return True
        if missing + keep_free > self._num_blocks - self.num_used:
            return False
        self._tables[owner] = (*table, *(self._take() for _ in range(missing)))
        return True

    def release(self, owner: str) -> None:
        """Return an owner's blocks. Doing so twice frees nothing twice."""
        self._released.extend(reversed(self._tables.pop(owner, ())))

    def use(self) -> CacheUse:
        return CacheUse(self._block_size, self._num_blocks, self.num_used)

    def _take(self) -> int:
        if self._released:
            return self._released.pop()
        self._num_touched += 1
        return self._num_touched - 1
