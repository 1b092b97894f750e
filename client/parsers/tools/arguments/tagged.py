"""Arguments as tags around bare values, which are not escaped: <parameter=city>Oslo</parameter>."""

from collections.abc import Iterator

from ..lark import ANY_TEXT, one_of, without
from ..output import Output, quoted
from ..scanner import Reading, Scanner
from ..schemas import TYPES, Case
from ..value_types import Signature, ValueType
from .bare_value import KEY, BareValue, Tags
from .rules import Rules
from .strings import string_regex

_WORDS: dict[str, list[bool | None]] = {"null": [None], "boolean": [True, False]}
# How the text starts that is read as a value of each type.
_LOOKALIKES = {"array": r"/\[(?s:.*)/", "object": r"/\{(?s:.*)/"}
_NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"


class Tagged(Tags):
    is_json = False

    def write(self, arguments: object) -> str:
        if not isinstance(arguments, dict):
            return f"{arguments}{self.gap}"
        entries = []
        for key, value in arguments.items():
            after, text = (self.after_key, value) if isinstance(value, str) else (self._after_json_key, quoted(value))
            entries.append(f"{self.first}{key}{after}{self.pad}{text}{self.pad}{self.closer}{self.gap}")
        return "".join(entries)

    @property
    def _after_json_key(self) -> str:
        return self.after_json_key or self.after_key

    def read(self, scanner: Scanner, output: Output, signature: Signature, markers: tuple[str, ...]) -> Reading[None]:
        unused, separator = set(signature.listed), ""
        while (yield from scanner.accept(self.first)):
            key = (yield from scanner.take_all(KEY)).strip()
            if (value_type := (yield from self._read_type(scanner, signature.type_of(key)))) is None:
                while scanner.cut_off:  # the markup is not broken, only cut short
                    yield
                output.add_arguments("}")
                output.add_content(scanner.claim())
                return
            unused.discard(key)
            output.add_arguments(f"{separator}{quoted(key)}: ")
            yield from BareValue(self, scanner, markers, unused).read(output, value_type)
            yield from scanner.skip_space()
            separator = ", "
        output.add_arguments("}")

    def _read_type(self, scanner: Scanner, in_schema: ValueType) -> Reading[ValueType | None]:
        """Read the markup between a key and its value. Return None if something else comes."""
        if not self.after_json_key:
            return in_schema if (yield from scanner.expect(self.after_key)) else None
        found = yield from scanner.accept(self.after_key, self.after_json_key)
        types = {self.after_key: frozenset(["string"]), self.after_json_key: TYPES - {"string"}}
        return ValueType(types[found]) if found else None

    def grammar(self, rules: Rules) -> str:
        def entry(key: str, cases: list[Case]) -> str | None:
            options = [
                f"{rules.text_until(key, after + self.pad)} {value}" for after, value in self._values(rules, cases)
            ]
            first, gap = rules.literal(self.first), rules.literal(self.gap)
            return f"{first} ({' | '.join(options)}) {gap}" if options else None

        members = rules.any_of(rules.members(case, entry, "") for case in rules.cases([rules.schema]))
        # DeepSeek's templates leave an empty line where there are no arguments.
        return f"{rules.literal(self.gap)}? {members}" if self.after_json_key else members

    def _values(self, rules: Rules, cases: list[Case]) -> Iterator[tuple[str, str]]:
        """Yield the ways to write a value: the markup after its key, and Lark for the rest up to the closer."""
        end, types = self.pad + self.closer, {name for case in cases for name in case.types}
        texts = [f"({regex})" for case in cases if (regex := self._string(case, types))]
        in_json = types - {"string"}
        if not self.after_json_key:  # a greedy lexer would take these for the start of a string
            in_json -= _WORDS.keys()
            allowed = [each for case in cases for each in _words_of(case)]
            texts += [one_of(self._spellings(allowed))] if allowed else []
        if texts:
            yield self.after_key, rules.text_until(" | ".join(texts), end)
        if value := rules.json_of(cases, in_json):
            yield self._after_json_key, f"{value} {rules.literal(end)}"

    def _string(self, case: Case, types: set[str]) -> str | None:
        """Return a regex for the strings of a case that `read` gives back, if values may have these types."""
        if not (regex := string_regex(case)):
            return None
        regex += f" & {without([self.closer, *([self.pad + self.first] if self.pad else [])])}"
        if self.after_json_key or case.constants is not None:
            return regex
        lookalikes = [_LOOKALIKES[each] for each in sorted(types & _LOOKALIKES.keys())]
        if words := [each for name in sorted(types & _WORDS.keys()) for each in _WORDS[name]]:
            lookalikes.append(one_of(self._spellings(words)))
        if "integer" in types:
            after = one_of([*"\t\r\n", self.closer[0]])
            lookalikes += [f'{_NUMBER} " "* ({after} {ANY_TEXT})?']
        return f"{regex} & ~({' | '.join(lookalikes)})" if lookalikes else regex

    def _spellings(self, values: list[bool | None]) -> list[str]:
        return [*map(quoted, values), *(str(each) for each in values if self.has_python_words)]


def _words_of(case: Case) -> list[bool | None]:
    words = [each for name in sorted(case.types & _WORDS.keys()) for each in _WORDS[name]]
    return [word for word in words if case.constants is None or any(word is each for each in case.constants)]
