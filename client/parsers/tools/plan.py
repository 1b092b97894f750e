"""What the tool call parser needs to know of a request."""

from collections.abc import Mapping
from typing import Self

from msgspec import Struct

from engine_wire.text.thoughts import ReasoningFormat

from ..reasoning.formats import THINK
from .call_format import CallFormat
from .formats import FORMATS
from .output import Output
from .reader import CallReader
from .schemas import Schema
from .value_types import Signature


class ToolCallPlan(Struct, frozen=True):
    format_name: str
    signatures: dict[str, Signature]  # of the tools that may be called
    is_parallel: bool
    first_number: int = 0  # of the reply's first call, among those of the conversation

    @classmethod
    def of(cls, form: CallFormat, schemas: Mapping[str, Schema], *, is_parallel: bool, first_number: int = 0) -> Self:
        is_typed = form.arguments.is_json
        signatures = {name: Signature() if is_typed else Signature.of(each) for name, each in schemas.items()}
        return cls(form.name, signatures, is_parallel, first_number)

    @property
    def form(self) -> CallFormat:
        return FORMATS[self.format_name]

    def reader(self, thoughts: ReasoningFormat = THINK) -> CallReader:
        output = Output(self.signatures, lambda name, index: self.form.new_id(name, self.first_number + index))
        return CallReader(self.form, output, thoughts, is_parallel=self.is_parallel)
