"""Lark grammars for llguidance that constrain tool calls to the tools' schemas."""

import json
import re
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from ...inputs.grammar.checker_link import RuleSchema, SchemaGrammar
from .formats import CallFormat

Schema = dict[str, Any]

_ANY_TEXT = r"/(.|\n)*/"
_MAY_ADD_PROPERTIES = {"allOf", "anyOf", "oneOf", "$ref", "if", "dependencies", "dependentSchemas"}.union(
    ["patternProperties", "propertyNames", "unevaluatedProperties"]
)


class CallGrammar:
    """Makes values for guided_grammar. The grammar checker compiles the schemas in them."""

    def __init__(
        self, form: CallFormat, schemas: Mapping[str, RuleSchema], control_ids: Mapping[str, int], *, is_parallel: bool
    ) -> None:
        """`control_ids` has the tokens that a grammar can name only by id, except end-of-sequence tokens."""
        self._form = form
        self._schemas = schemas
        self._control_ids = control_ids
        self._more = f"({self._literal(form.between)} call)*" if is_parallel else ""

    def named(self) -> tuple[str, str]:
        """Force one call of the only tool. Return the text to append to the prompt, and the grammar of the rest."""
        form, [name] = self._form, self._schemas
        rest = f"{self._literal(form.space)} arguments_0 {self._literal(form.tail + form.end)}"
        return form.begin + form.head % name, self._with_calls(f"start: {rest}")

    def required(self) -> tuple[str, str]:
        """Force at least one call. Return the same pair as `named`."""
        return self._form.begin, self._with_calls("start: calls")

    def optional(self, answer: RuleSchema | None) -> str:
        """Allow calls, or else a response: JSON that follows `answer`, or any text if that is None."""
        form = self._form
        marker, after_marker = self._literal(form.marker), self._literal(form.begin.removeprefix(form.marker))
        opening = f"{marker} {after_marker}" if form.needs_marker else f"({marker})?"
        if answer is not None:
            return self._with_calls(f"start: {opening} calls | answer", answer=answer)
        if not form.needs_marker:
            like_a_call = rf'/[\s\[]*/ ("{{" | {json.dumps(form.marker)}) {_ANY_TEXT}'
            return self._with_calls(f"start: {opening} calls | TEXT", f"TEXT: {_ANY_TEXT} & ~({like_a_call})")
        others = ",".join(str(each) for token, each in self._control_ids.items() if token != form.marker)
        lead = f"lead: TEXT {marker}" if form.marker in self._control_ids else f"lead[lazy]: TEXT {marker}"
        thoughts = f"(TEXT <[{others}]>)*" if others else ""  # such as <think>
        return self._with_calls(f"start: {thoughts} (TEXT | lead {after_marker} calls)", lead, f"TEXT: {_ANY_TEXT}")

    def _with_calls(self, *rules: str, **schemas: RuleSchema) -> str:
        form, numbered = self._form, list(enumerate(self._schemas.items()))
        options = (f"{self._literal(form.head % name + form.space)} arguments_{n}" for n, (name, _) in numbered)
        calls = f"calls: call {self._more} {self._literal(form.end)}"
        call = f"call: ({' | '.join(options)}) {self._literal(form.tail)}"
        for n, (name, given) in numbered:
            schemas[f"arguments_{n}"] = replace(given, schema=_as_arguments(given.schema), tool=name)
        return SchemaGrammar([*rules, calls, call], schemas).as_guide()

    def _literal(self, text: str) -> str:
        parts = filter(None, re.split(f"({'|'.join(map(re.escape, self._form.markers))})", text))
        return " ".join(f"<[{self._control_ids[p]}]>" if p in self._control_ids else json.dumps(p) for p in parts)


def _as_arguments(schema: Schema) -> Schema:
    """Forbid additional properties unless the schema allows them: a function takes only the arguments it lists."""
    listed, required = schema.get("properties"), schema.get("required") or []
    is_complete = isinstance(listed, dict) and isinstance(required, list) and all(str(n) in listed for n in required)
    closed = {"additionalProperties": False} if is_complete and _MAY_ADD_PROPERTIES.isdisjoint(schema) else {}
    return closed | schema
