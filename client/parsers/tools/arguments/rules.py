"""Builds the Lark rules for one tool's arguments, from parts that every syntax needs."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

from ..lark import Lark, one_of
from ..schemas import COMBINERS, Case, Schema, UnsupportedSchemaError, cases_of

Entry = Callable[[str, list[Case]], str | None]  # makes a property's Lark from its key's regex and its value's cases

_DEFINITION = re.compile(r'"\$ref": "#/\$defs/(\d+)"')
_WORD = r"""[^\s\x00-\x1f:,{}\[\]<>"]+"""  # without what ends a key in any syntax
_ANY_KEY = f"/{_WORD}( {_WORD})*/"
_NUM_BITS = 64  # in the parameter of a rule
_NOT_ENFORCED = ("patternProperties", "minProperties", "maxProperties")


class Rules:
    def __init__(self, name: str, schema: Schema, options: Mapping[str, Any], control_ids: Mapping[str, int]) -> None:
        """`schema` comes from SchemaTree.write, and `options` are llguidance's. Rules are named after `name`."""
        self.schema = schema
        self._name = name
        self._options = options
        self._lark = Lark(control_ids)
        self._known: dict[object, str | None] = {}
        self._num_names = 0

    @property
    def lines(self) -> list[str]:
        return self._lark.rules

    def literal(self, text: str) -> str:
        return self._lark.literal(text)

    def text_until(self, regex: str, markup: str) -> str:
        if not (known := self._known.get((regex, markup))):
            known = self._known[regex, markup] = self._lark.text_until(self._new_name(), regex, markup)
        return known

    def add(self, body: str) -> str:
        """Add a rule, and return its name."""
        self.lines.append(f"{(name := self._new_name())}: {body}")
        return name

    def shared(self, cases: list[Case], options: Callable[[], list[str | None]]) -> str | None:
        """Return the one rule for these cases, which its options may refer to, or None if it has no options."""
        key = tuple(tuple(map(id, case.parts)) for case in cases)
        if key not in self._known:
            self._known[key] = name = self._new_name()
            if body := " | ".join(filter(None, options())):
                self.lines.append(f"{name}: {body}")
            else:
                self._known[key] = None
        return self._known[key]

    def any_of(self, options: Iterable[str | None]) -> str:
        if not (body := " | ".join(filter(None, options))):
            raise UnsupportedSchemaError
        return f"({body})"

    def cases(self, schemas: Iterable[Any]) -> list[Case]:
        return cases_of(schemas, self.schema, is_one_of_any=self._options["coerce_one_of"])

    def json(self, schema: Schema) -> str:
        return f"%json {json.dumps(schema | {'x-guidance': self._options})}"

    def json_of(self, cases: list[Case], types: Set[str]) -> str | None:
        """Return a rule for the values of these types that the cases allow, as JSON, or None if there are none."""
        options = [_restricted(case, sorted(case.types & types)) for case in cases if case.types & types]
        if not options:
            return None
        definitions: Schema = {}
        unread = _DEFINITION.findall(json.dumps(options))
        while unread:
            if (number := unread.pop()) not in definitions:
                definitions[number] = self.schema.get("$defs", {}).get(number, True)
                unread += _DEFINITION.findall(json.dumps(definitions[number]))
        body = self.json({"anyOf": options, "$defs": definitions})
        if body not in self._known:
            self._known[body] = self.add(body)
        return self._known[body]

    def members(self, case: Case, entry: Entry, separator: str) -> str | None:
        """Return a rule for an object's properties, or None if no object will do.

        They may come in any order, since templates differ in that. A bit records that a listed one has come.
        """
        if case.constants is not None or any(map(case.all, _NOT_ENFORCED)):
            raise UnsupportedSchemaError
        required, keys = set(case.required), case.keys
        entries = {key: entry(one_of([key]), self.cases(case.of_key(key))) for key in keys}
        if not all(entries[key] for key in required):
            return None
        listed = sorted(filter(entries.get, keys), key=lambda key: key not in required)
        other = entry(f"{_ANY_KEY} & ~{one_of(keys)}" if keys else _ANY_KEY, self.cases(case.of_key(None)))
        if not listed:
            return self.add(f"({other} ({separator} {other})*)?" if other else '""')

        name, count = self._new_name(), min(len(listed), _NUM_BITS)
        options = [
            f"{self.add(str(entries[k]))} {name}_more::set_bit({n}) %if bit_clear({n})"
            for n, k in enumerate(listed[:count])
        ]
        options += [f"{self.add(other)} {name}_more::_"] if other else []
        # Those for which there is no bit come last, in their order.
        last = " ".join(f"({separator} {entries[key]}){'' if key in required else '?'}" for key in listed[count:])
        may_end = f" %if is_ones([0:{min(len(required), count)}])" if required else ""
        may_go_on = "" if other else f" %if not(is_ones([0:{count}]))"
        self.lines.append(f"{name}::_ : {' | '.join(options)}")
        ending = self.add(last) if last else '""'
        self.lines.append(f"{name}_more::_ : {ending}{may_end} | {separator} {name}::_{may_go_on}")
        return self.add(f"{name}::0" if required else f'{name}::0 | ""')

    def _new_name(self) -> str:
        self._num_names += 1
        return f"{self._name}_{self._num_names}"


def _restricted(case: Case, types: list[str]) -> Schema:
    parts = [{k: v for k, v in part.items() if k not in (*COMBINERS, "$defs")} for part in case.parts]
    return {"allOf": [*parts, {"type": types}]} if len(parts) > 1 else dict(*parts, type=types)
