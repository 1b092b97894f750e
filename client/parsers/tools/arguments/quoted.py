"""Arguments like JSON, but with bare keys, and strings that a token quotes and nothing escapes: {city:"Oslo"}."""

import re
from dataclasses import dataclass

from ..lark import without
from ..output import Output, quoted
from ..scanner import MAX_GAP_CHARS, SPACE, Reading, Scanner, all_but
from ..schemas import TYPES, Case, UnsupportedSchemaError
from ..value_types import Signature, ValueType
from .rules import Rules
from .strings import string_regex

_BRACKETS = {"{": "}", "[": "]"}
_SEPARATORS = re.compile(r"[\s,]+")
_BARE_KEY = all_but(":,{}<")
_BARE_VALUE = all_but(',}]<"')
_IN_JSON_STRING = all_but('"\\')
_NO_STRING = ValueType(TYPES - {"string"})


@dataclass(frozen=True)
class Quoted:
    quote: str
    is_json = False
    first = "{"

    def write(self, arguments: object) -> str:
        match arguments:
            case str():
                return f"{self.quote}{arguments}{self.quote}"
            case dict():
                return "{" + ",".join(f"{key}:{self.write(each)}" for key, each in arguments.items()) + "}"
            case list():
                return f"[{','.join(map(self.write, arguments))}]"
        return quoted(arguments)

    def read(self, scanner: Scanner, output: Output, signature: Signature, markers: tuple[str, ...]) -> Reading[None]:
        """Whatever the model writes, the result is JSON."""
        scanner.take(1)
        missing, separator = ["}"], ""
        while missing:
            yield from scanner.take_all(_SEPARATORS)
            ahead = yield from scanner.peek()
            if not ahead or (yield from scanner.sees_any(markers)):
                break
            if ahead in _BRACKETS.values():
                scanner.take(1)
                output.add_arguments(missing.pop())
                separator = ", "
                continue
            output.add_arguments(separator)
            value_type = _NO_STRING
            if missing[-1] == "}":
                key = yield from self._read_key(scanner)
                output.add_arguments(f"{quoted(key)}: ")
                value_type = signature.listed.get(key, _NO_STRING) if len(missing) == 1 else _NO_STRING
            if bracket := (yield from scanner.accept(*_BRACKETS)):
                output.add_arguments(bracket)
                missing.append(_BRACKETS[bracket])
            elif (yield from scanner.accept(self.quote)):
                yield from self._read_string(scanner, output, markers)
            else:
                output.add_arguments((yield from _read_bare(scanner, value_type, markers)))
            separator = "" if bracket else ", "
        scanner.claim()
        output.add_arguments("".join(reversed(missing)))

    def _read_key(self, scanner: Scanner) -> Reading[str]:
        if (yield from scanner.accept(self.quote)):
            key = yield from scanner.take_all(all_but(self.quote[0]))
            yield from scanner.accept(self.quote)
        else:
            key = (yield from scanner.take_all(_BARE_KEY)).strip().strip('"')
        yield from scanner.expect(":")
        yield from scanner.skip_space()
        return key

    def _read_string(self, scanner: Scanner, output: Output, markers: tuple[str, ...]) -> Reading[None]:
        """A string may hold the quote's text, so that ends it only if what follows could come after a value."""
        output.add_arguments('"')
        plain = all_but(self.quote[0])
        while (yield from scanner.peek()):
            if (yield from scanner.accept(self.quote)):
                gap = len((yield from scanner.look_ahead(SPACE, 0, MAX_GAP_CHARS)))
                if (yield from scanner.sees_any((*",}]", *markers), gap)) or not (yield from scanner.peek(gap)):
                    break
                output.add_to_string(self.quote)
            else:
                output.add_to_string((yield from scanner.take_some(plain)) or scanner.take(1))
            scanner.claim()
        output.add_arguments('"')

    def grammar(self, rules: Rules) -> str:
        return rules.any_of([self._value(rules, rules.cases([rules.schema]))])

    def _value(self, rules: Rules, cases: list[Case]) -> str | None:
        def options() -> list[str | None]:
            found = [rules.json_of(cases, TYPES - {"string", "array", "object"})]
            if texts := [f"({regex})" for case in cases if (regex := string_regex(case))]:
                string = rules.text_until(f"({' | '.join(texts)}) & {without([self.quote])}", self.quote)
                found.append(f"{rules.literal(self.quote)} {string}")
            found += (self._array(rules, case) for case in cases if "array" in case.types)
            return found + [self._object(rules, case) for case in cases if "object" in case.types]

        return rules.shared(cases, options)

    def _object(self, rules: Rules, case: Case) -> str | None:
        def entry(key: str, cases: list[Case]) -> str | None:
            return (value := self._value(rules, cases)) and f"{rules.text_until(key, ':')} {value}"

        return (members := rules.members(case, entry, '","')) and f'"{{" {members} "}}"'

    def _array(self, rules: Rules, case: Case) -> str | None:
        if case.constants is not None:
            raise UnsupportedSchemaError
        least, most = int(max(case.all("minItems"), default=0)), min(case.all("maxItems"), default=None)
        num_listed = max([1, *map(len, case.all("prefixItems"))])

        def item(index: int) -> str | None:
            if most is not None and index >= most:
                return None
            return self._value(rules, rules.cases(case.of_index(index)))

        items: str | None = "" if least <= num_listed else None  # from some index on. None means that none will do.
        if rest := item(num_listed):
            items = f'("," {rest}){{{max(0, least - num_listed)},{"" if most is None else int(most) - num_listed}}}'
        for index in reversed(range(num_listed)):
            one, is_optional = item(index), index >= least
            if one and items is not None:
                comma = '","' if index else ""
                items = rules.add(f"({comma} {one} {items}){'?' if is_optional else ''}")
            else:
                items = "" if is_optional else None
        return None if items is None else f'"[" {items} "]"'


def _read_bare(scanner: Scanner, value_type: ValueType, markers: tuple[str, ...]) -> Reading[str]:
    """Read a number or a word. Models also leave out quotes, or use JSON's."""
    parts, is_in_string = [], False
    while ahead := (yield from scanner.peek()):
        if not is_in_string and (ahead in ",}]" or (yield from scanner.sees_any(markers))):
            break
        parts.append(
            (yield from scanner.take_some(_IN_JSON_STRING if is_in_string else _BARE_VALUE)) or scanner.take(1)
        )
        if is_in_string and ahead == "\\":
            parts.append(scanner.take(len((yield from scanner.peek()))))
        elif ahead == '"':
            is_in_string = len(parts) == 1
    text = "".join(parts).strip() or "null"
    return (_NO_STRING if text[0] == '"' else value_type).to_json(text, has_python_words=True)
