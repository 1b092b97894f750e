"""Arguments that are a JSON object."""

import json

from ..output import Output, quoted
from ..scanner import Reading, Scanner, all_but
from ..value_types import Signature
from .rules import Rules

_IN_STRING = all_but('"\\')
_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(32)}  # models put raw line breaks in strings


class JsonObject:
    """Follows the nesting of a JSON object whose first brace has been taken."""

    def __init__(self, scanner: Scanner, markers: tuple[str, ...]) -> None:
        self.missing = ["}"]  # the brackets that would close it, the innermost last
        self.is_in_string = self._is_escaped = False
        self._scanner = scanner
        self._markers = markers
        self._plain = all_but({*'"{}[]', *(each[0] for each in markers)})

    def next_part(self) -> Reading[str]:
        """Take some more of it. Return "" at the end of the text, or at a marker outside a string."""
        scanner = self._scanner
        if self.is_in_string:
            if not self._is_escaped and (text := (yield from scanner.take_some(_IN_STRING))):
                return text.translate(_ESCAPES)
            part = scanner.take(len((yield from scanner.peek())))
            self.is_in_string = self._is_escaped or part != '"'
            self._is_escaped = not self._is_escaped and part == "\\"
            return part
        if text := (yield from scanner.take_some(self._plain)):
            return text
        if (yield from scanner.sees_any(self._markers)):
            return ""
        part = scanner.take(1)
        self.is_in_string = part == '"'
        if part in ("{", "["):
            self.missing.append("}" if part == "{" else "]")
        elif part == "}":
            closed = [self.missing.pop()]
            while closed[-1] != "}":
                closed.append(self.missing.pop())
            return "".join(closed)
        elif part == self.missing[-1]:
            self.missing.pop()
        return part


class _Json:
    is_json = True
    first = "{"

    def write(self, arguments: object) -> str:
        return quoted(arguments)

    def read(self, scanner: Scanner, output: Output, signature: Signature, markers: tuple[str, ...]) -> Reading[None]:
        scanner.take(1)
        arguments = JsonObject(scanner, markers)
        while arguments.missing and (part := (yield from arguments.next_part())):
            output.add_arguments(part)
            scanner.claim()
        if arguments.missing and (yield from scanner.sees_any(markers)):  # the call is finished, so close it
            output.add_arguments("".join(reversed(arguments.missing)))

    def grammar(self, rules: Rules) -> str:
        return rules.json(rules.schema)


JSON = _Json()
