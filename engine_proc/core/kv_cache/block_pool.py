"""A pool of blocks: the only code that changes a reference count.

A block is in exactly one state:

    held      some tables list it
    pending   nobody holds it, but a move that has not been committed reads or writes it
    cached    free, and still found by the key of its content
    blank     free
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator


class BlockPool:
    def __init__(self, num_blocks: int, first_id: int = 0) -> None:
        self.num_blocks = num_blocks
        self.num_holders: dict[int, int] = {}
        self._pinned: set[int] = set()
        self._pending: dict[int, None] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._blank: list[int] = []  # these go first: an untouched block costs no memory yet
        self._untouched = range(first_id, first_id + num_blocks)
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_pending(self) -> int:
        return len(self._pending)

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self.num_holders) - len(self._pending)

    def unheld(self) -> Iterator[int]:
        """Every block that is pending or free, for an audit."""
        for blocks in (self._pending, self._cached, self._blank, self._untouched):
            yield from blocks

    def take(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif self._untouched:
            block, self._untouched = self._untouched[0], self._untouched[1:]
        else:
            block, _ = self._cached.popitem(last=False)
            self.forget(block)
        self.num_holders[block] = 1
        return block

    def share(self, block: int) -> int:
        """Add a holder to a block that is held, or was found by its key."""
        if block in self.num_holders:
            self.num_holders[block] += 1
        else:
            del (self._pending if block in self._pending else self._cached)[block]
            self.num_holders[block] = 1
        return block

    def release(self, block: int) -> None:
        if self.num_holders[block] > 1:
            self.num_holders[block] -= 1
            return
        del self.num_holders[block]
        if block in self._pinned:
            self._pending[block] = None
        else:
            self._free(block)

    def pin(self, block: int) -> None:
        """Keep a block from being taken again, even if its holders release it."""
        self._pinned.add(block)

    def unpin_all(self) -> None:
        for block in self._pending:
            self._free(block)
        self._pinned, self._pending = set(), {}

    def publish(self, block: int, key: bytes) -> None:
        """Let a full block be found. Of two with the same content, the first stays."""
        if self._block_of.setdefault(key, block) == block:
            self._key_of[block] = key

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of these keys, up to the first that is missing."""
        found = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
                break
            found.append(block)
        return found

    def forget(self, block: int) -> None:
        """Take back the key of a block that is in use."""
        if key := self._key_of.pop(block, None):
            del self._block_of[key]

    def _free(self, block: int) -> None:
        if block in self._key_of:
            self._cached[block] = None
        else:
            self._blank.append(block)
