"""What the tool call parser needs to know of a request."""

from msgspec import Struct

from .formats import CallFormat
from .reader import CallReader


class ToolCallPlan(Struct, frozen=True):
    form: CallFormat
    names: frozenset[str]
    is_parallel: bool

    def reader(self) -> CallReader:
        return CallReader(self.form, self.names, is_parallel=self.is_parallel)
