"""The formats in which a whole call is a JSON object, with its name inside."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass

from ..reasoning.scanning import may_begin
from .arguments.plain_json import JsonObject
from .call_format import NAME, CallFormat
from .output import Output, quoted
from .scanner import Reading, Scanner

_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*')
_OTHER_HEADS = ('{"arguments":', '{"parameters":', '{"type":"function"')  # of calls whose name does not come first


@dataclass(frozen=True, kw_only=True)
class ObjectFormat(CallFormat):
    """`between` and `end` start with the object's closing brace."""

    head: str = f'{{"name": "{NAME}", "arguments":'
    space: str = " "
    is_prefilled: bool = True

    def read(self, scanner: Scanner, output: Output) -> Reading[bool]:
        """Read one object or several, in a list or not."""
        yield from scanner.accept("[")
        yield from scanner.skip_space()
        is_call = False
        while (yield from scanner.sees("{")):
            if not (is_call := (yield from self._read_object(scanner, output))):
                break
            scanner.claim()
            yield from scanner.skip_space()
            if separator := (yield from scanner.accept(",", ";", "]")):
                scanner.claim()
                if separator == "]":
                    break
                yield from scanner.skip_space()
        return is_call

    def may_begin_call(self, text: str, names: Collection[str]) -> bool:
        start = "".join(text.split()).lstrip("[").rstrip("\ufffd")  # the cut may have split a character
        heads = (*_OTHER_HEADS, *(f'{{"name":"{name}"' for name in names))
        return may_begin(start, heads)

    def _read_object(self, scanner: Scanner, output: Output) -> Reading[bool]:
        call, parts, may_stream = JsonObject(scanner, self.markers), [scanner.take(1)], True
        while call.missing:
            if may_stream and not call.is_in_string and (yield from scanner.sees("{")):
                may_stream = False
                if (head := _HEAD.fullmatch("".join(parts))) and output.may_call(head[1]):
                    yield from self.read_arguments(head[1], scanner, output)
                    yield from _skip_rest(call, scanner)
                    return True
            if not (part := (yield from call.next_part())):
                return False
            parts.append(part)
        return _add_whole("".join(parts), output)


def _skip_rest(call: JsonObject, scanner: Scanner) -> Reading[None]:
    """Skip the rest of a call after its arguments. Models often forget the last brace."""
    yield from scanner.skip_space()
    if (yield from scanner.peek()) in (",", "}"):
        while call.missing and (yield from call.next_part()):
            pass


def _add_whole(text: str, output: Output) -> bool:
    """Parse a complete call whose name is not first, or whose arguments are a string or missing."""
    try:
        call = json.loads(text)
    except (ValueError, RecursionError):
        return False
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
    has_other_keys = arguments is None and not call.keys() <= {"name", "type", "id", "arguments", "parameters"}
    if has_other_keys or not (isinstance(name, str) and output.may_call(name)):
        return False
    arguments = arguments if isinstance(arguments, str) and arguments else quoted(arguments or {})
    output.open_call(name, arguments.encode(errors="replace").decode())  # JSON can spell half of a surrogate pair
    return True
