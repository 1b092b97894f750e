"""Lark grammars for llguidance that constrain tool calls to the tools' schemas."""

from collections.abc import Mapping

from msgspec.structs import replace

from ...inputs.grammar.checker_link import RuleSchema, SchemaGrammar
from .call_format import NAME, NUMBER, CallFormat
from .lark import ANY_TEXT, Lark, one_of, without
from .schemas import Schema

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
        self._own_ids = {token: control_ids[token] for token in form.tokens if token in control_ids}
        self._other_ids = [each for token, each in control_ids.items() if token not in form.tokens]
        self._is_parallel = is_parallel and not form.is_single

    def forced(self, *, is_named: bool = False, may_prefill: bool = True) -> tuple[str, str]:
        """Force calls, or one call of the only tool. Return text to append to the prompt, and the rest's grammar."""
        form, lark = self._form, Lark(self._own_ids)
        if not (may_prefill and form.is_prefilled):
            return "", self._guide(lark, self._whole_calls(lark), is_parallel=self._is_parallel and not is_named)
        if not is_named:
            return form.begin, self._guide(lark, "calls_0", is_parallel=self._is_parallel)
        [name] = self._schemas
        rest = f"{lark.literal(form.space)} arguments_0 {lark.literal(form.end)}"
        return form.begin + form.opening(name), self._guide(lark, rest, is_parallel=False)

    def optional(self, answer: RuleSchema | None) -> str:
        """Allow calls, or else a response: JSON that follows `answer`, or any text if that is None."""
        form, lark = self._form, Lark(self._own_ids)
        calls, answer_begin = self._whole_calls(lark), lark.literal(form.answer_begin)
        if answer is not None:
            return self._guide(lark, f"{calls} | {answer_begin} answer", is_parallel=self._is_parallel, answer=answer)
        text = without(form.openers)
        if not form.needs_marker:
            text += rf' & ~(/[\s\[]*/ "{{" {ANY_TEXT})'
        lark.rules.append(f"TEXT: {text}")
        others = f"(TEXT <[{','.join(map(str, self._other_ids))}]>)*" if self._other_ids else ""  # such as <think>
        if form.answer_begin or not form.needs_marker:
            return self._guide(lark, f"{calls} | {answer_begin} {others} TEXT", is_parallel=self._is_parallel)
        starts = (form.begin[form.begin.index(opener) :] for opener in form.openers)  # models skip outer openers
        leads = " | ".join(lark.text_until(f"lead_{n}", "TEXT", start) for n, start in enumerate(starts))
        return self._guide(lark, f"{others} (TEXT | ({leads}) calls_0)", is_parallel=self._is_parallel)

    def _whole_calls(self, lark: Lark) -> str:
        """Match calls from their very start."""
        form = self._form
        options = [f"{lark.literal(each.begin)} calls_{n}" for n, each in enumerate((form, *form.variants))]
        if form.marker not in form.begin and not form.variants:
            options.append(f"{lark.literal(form.marker + form.begin)} calls_0")
        return f"{one_of([form.before]) + '?' if form.before else ''} ({' | '.join(options)})"

    def _guide(self, lark: Lark, start: str, *, is_parallel: bool, **schemas: RuleSchema) -> str:
        for v, form in enumerate((self._form, *self._form.variants)):
            more = f"({lark.literal(form.between)} call_{v})*" if is_parallel else ""
            lark.rules.append(f"calls_{v}: call_{v} {more} {lark.literal(form.end)}")
            heads = (_head(lark, form, name) for name in self._schemas)
            lark.rules.append(f"call_{v}: {' | '.join(f'{head} arguments_{n}' for n, head in enumerate(heads))}")
        for n, (name, given) in enumerate(self._schemas.items()):
            schemas[f"arguments_{n}"] = replace(
                given,
                schema=_as_arguments(given.schema),
                tool=name,
                call_format=self._form.name,
                control_ids=self._own_ids,
            )
        return SchemaGrammar([f"start: {start}", *lark.rules], schemas).as_guide()


def _head(lark: Lark, form: CallFormat, name: str) -> str:
    parts = (form.head + form.space).replace(NAME, name).split(NUMBER)
    return " /[0-9]{1,6}/ ".join(map(lark.literal, parts))


def _as_arguments(schema: Schema) -> Schema:
    """Forbid additional properties unless the schema allows them: a function takes only the arguments it lists."""
    listed, required = schema.get("properties"), schema.get("required") or []
    is_complete = isinstance(listed, dict) and isinstance(required, list) and all(str(n) in listed for n in required)
    closed = {"additionalProperties": False} if is_complete and _MAY_ADD_PROPERTIES.isdisjoint(schema) else {}
    return closed | schema
