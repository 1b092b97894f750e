"""What a syntax for arguments must provide."""

from typing import Protocol

from ..output import Output
from ..scanner import Reading, Scanner
from ..value_types import Signature
from .rules import Rules


class ArgumentSyntax(Protocol):
    @property
    def is_json(self) -> bool:
        """Whether the model's text is the JSON that the caller gets."""

    @property
    def first(self) -> str:
        """The text that arguments start with."""

    def write(self, arguments: object) -> str:
        """Write arguments. Those of an earlier call that was cut short are a string."""

    def read(self, scanner: Scanner, output: Output, signature: Signature, markers: tuple[str, ...]) -> Reading[None]:
        """Read from `first` on, and add all JSON after the opening brace. The format's `markers` end broken markup."""

    def grammar(self, rules: Rules) -> str:
        """Return Lark for the arguments that meet `rules.schema`, or raise UnsupportedSchemaError."""
