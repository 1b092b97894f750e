"""A rank's copy of the block tables. Plans carry only what has changed, so they do not grow with the context."""

from msgspec.structs import replace

from engine_wire.messages.rank_messages import Row, StepPlan


class BlockTables:
    """Remembers the rows of the last plan only, so finished sequences need no message."""

    def __init__(self) -> None:
        self._last: dict[tuple[str, int], tuple[int, ...]] = {}

    def complete(self, plan: StepPlan) -> StepPlan:
        """Return the plan with a whole block table in each row."""
        rows = tuple(self._whole(row) if row.num_kept_blocks else row for row in plan.rows)
        self._last = {(row.request_id, row.choice): row.block_ids for row in rows}
        return replace(plan, rows=rows)

    def _whole(self, row: Row) -> Row:
        kept = self._last[row.request_id, row.choice][: row.num_kept_blocks]
        return replace(row, block_ids=kept + row.block_ids, num_kept_blocks=0)
