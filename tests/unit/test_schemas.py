"""Schemas as pydantic, zod and MCP servers write them: what is enforced, what is dropped, and what strict rejects."""

import contextlib
import decimal
import enum
import json
import pathlib
import uuid
from typing import Annotated, Literal

import pydantic
import pytest

from client.inputs.grammar.checker_link import GrammarLink, RuleSchema, SchemaGrammar
from client.inputs.grammar.schema_compiler import compile_schemas, cpu_time_s
from client.parsers.tools.formats import HERMES
from client.parsers.tools.grammar import CallGrammar
from engine_wire.errors import InvalidRequestError
from engine_wire.text.grammars import load_tokenizer, new_matcher
from tests.support.checkpoints import tokenizer_and_spec
from tests.support.servers import REAL_MODEL


class Checker:
    def __init__(self, spec):
        self.link, self._tokenizer = GrammarLink(spec), load_tokenizer(spec)

    def schema(self, schema, *, is_strict=False):
        """Return a function that tells whether the grammar allows a text."""
        return self._matcher(self.link.compile("guided_json", json.dumps(schema), is_strict=is_strict))

    def tools(self, **schemas):
        """Return a function that tells whether the grammar allows a call."""
        start, guide = CallGrammar(HERMES, schemas, {}, is_parallel=False).forced()
        allows = self._matcher(self.link.compile("guided_grammar", guide))
        return lambda name, arguments: allows(HERMES.write([(name, arguments)]).removeprefix(start))

    def _matcher(self, grammar):
        def allows(text):
            matcher, token_ids = new_matcher(self._tokenizer, grammar), self._tokenizer.tokenize_str(text)
            return matcher.try_consume_tokens(token_ids) == len(token_ids) and matcher.is_accepting()

        return allows


@pytest.fixture(scope="module")
def checker():
    checker = Checker(tokenizer_and_spec(REAL_MODEL)[1])
    with contextlib.closing(checker.link):
        yield checker


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Pack(pydantic.BaseModel):
    kind: Literal["pack"]
    members: list[Annotated["Cat | Pack", pydantic.Field(discriminator="kind")]]


Side = enum.StrEnum("Side", ["port", "starboard"])
V4, V1 = "6f1c2b7e-3d4a-4b8c-9e0f-1a2b3c4d5e6f", "6f1c2b7e-3d4a-1b8c-9e0f-1a2b3c4d5e6f"
DRAFT_4 = "http://json-schema.org/draft-04/schema#"
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def of(kind):
    return pydantic.TypeAdapter(kind).json_schema()


def record(names, **more):
    return {"type": "object", "propertyNames": names, "additionalProperties": INTEGER} | more


# A schema, values that it allows, and values that its grammar must stop.
IN_FULL = {
    "Path": (of(pathlib.Path), ["/a b"], [1]),
    "bytes": (of(bytes), ["ab"], [1]),
    "SecretStr": (of(pydantic.SecretStr), ["ab"], [1]),
    "UUID4": (of(pydantic.UUID4), [V4], [V1, "a"]),
    "keys of a Literal": (of(dict[Literal["a", "b"], int]), [{}, {"b": 1}], [{"c": 1}, {"a": "x"}]),
    "keys of an Enum": (of(dict[Side, Cat]), [{"port": {"kind": "cat"}}], [{"aft": {"kind": "cat"}}, {"port": 1}]),
    "keys of a union": (record({"anyOf": [{"const": "a"}, {"enum": ["b"]}]}), [{"a": 1, "b": 1}], [{"c": 1}]),
    "keys of paths": (of(dict[pathlib.Path, pydantic.FilePath]), [{"/a": "/b"}], [{"/a": 1}]),
    "OpenAPI's nullable": (INTEGER | {"nullable": True}, [1, None], ["a"]),
    "an id that is no URI": ({"$id": "http://[", "items": INTEGER | {"$id": "http://["}}, [[1]], [["a"]]),
    "an id that is no text": ({"$schema": DRAFT_4, "id": 1, "items": INTEGER | {"id": 2, "$id": "a"}}, [[1]], [["a"]]),
    "keys of UUIDs": (of(dict[uuid.UUID, int]), [{V1: 1}], [{"a": 1}]),
    "a recursive tagged union": (
        of(Pack),
        [{"kind": "pack", "members": [{"kind": "cat"}, {"kind": "pack", "members": []}]}],
        [{"kind": "pack", "members": [{"kind": "dog"}]}],
    ),
    "litellm's reference": ({"items": {"$ref": "/$defs/a"}, "$defs": {"a": INTEGER}}, [[1]], [["a"]]),
    "zod's record": (record(STRING), [{"a": 1}], [{"a": "x"}]),
    "keys with a pattern": (record(STRING | {"pattern": "^x-"}), [{"x-a": 1}], [{"a": 1}, {"x-a": "x"}]),
    "keys with a length": (record({"minLength": 1, "maxLength": 2}), [{"ab": 1}], [{"": 1}, {"abc": 1}]),
    "listed keys beside properties": (
        record({"enum": ["a", "b"]}, properties={"a": STRING, "c": STRING}),
        [{"a": "x", "b": 1}],
        [{"c": "x"}, {"a": 1}],
    ),
    "zod's optional": ({"anyOf": [{"not": {}}, STRING]}, ["a"], [1]),
    "zod's never": ({"properties": {"a": {"not": {}}, "b": {"$ref": "#/properties/a"}}}, [{}], [{"a": 1}, {"b": 1}]),
    "base64": (STRING | {"format": "base64"}, ["YQ=="], ["Y"]),
    "a number's format": (INTEGER | {"format": "uint8"}, [1], ["1"]),
    "annotations": (INTEGER | {"deprecated": True, "x-order": {"not": 1}, "contentSchema": {}}, [1], ["1"]),
    "keywords that say nothing": (
        {"type": "array", "uniqueItems": False, "if": STRING, "not": False, "dependencies": {}, "required": None},
        [[1, 1]],
        [1],
    ),
    "properties named as keywords": ({"properties": {"not": INTEGER, "$ref": STRING}}, [{"not": 1}], [{"$ref": 1}]),
    "a constant that looks like a schema": ({"const": {"not": {}, "format": "a"}}, [{"not": {}, "format": "a"}], [{}]),
    "unevaluatedProperties": ({"properties": {"a": INTEGER}, "unevaluatedProperties": False}, [{"a": 1}], [{"b": 1}]),
    "an old tuple": ({"items": [INTEGER, STRING], "additionalItems": False}, [[1, "a"]], [["a"], [1, "a", 2]]),
    "an anchor": ({"items": {"$ref": "#n"}, "$defs": {"a": INTEGER | {"$anchor": "n"}}}, [[1]], [["a"]]),
    "an unused definition": (INTEGER | {"$defs": {"a": {"uniqueItems": True}}}, [1], ["a"]),
}
# The same, after what strict must name.
IN_PART = {
    "set": ("uniqueItems", of(set[int]), [[1, 2]], [["a"]]),
    "a look-ahead": ("pattern", STRING | {"pattern": r"^(?!-(a|\)))[(?!a-z-]+\b$"}, ["a-b", "(?!a"], ["A"]),
    "a back-reference": ("pattern", STRING | {"pattern": r"^(a)\1$", "maxLength": 2}, ["aa"], ["aaa"]),
    "an unknown format": ("format", STRING | {"format": "colour", "maxLength": 3}, ["red"], ["green"]),
    "options that overlap": ("oneOf", {"oneOf": [INTEGER | {"minimum": 0}, INTEGER | {"maximum": 5}]}, [9], ["a"]),
    "not": ("not", STRING | {"not": {"const": "a"}}, ["b"], [1]),
    "if": ("if", INTEGER | {"if": {"minimum": 5}, "then": {"multipleOf": 2}}, [3, 6], ["a"]),
    "a count of optional properties": (
        "minProperties",
        {"minProperties": 2, "properties": {"a": INTEGER, "b": INTEGER}, "additionalProperties": False},
        [{"a": 1, "b": 2}],
        [{"a": "x", "b": 2}, {"c": 1}],
    ),
    "patterns that overlap": (
        "patternProperties",
        {"patternProperties": {"^a": INTEGER, "b$": INTEGER}, "additionalProperties": False},
        [{"ab": 1}],
        [{"ab": "x"}],
    ),
    "keys with a look-ahead": ("pattern", record({"pattern": "^(?!_)"}), [{"a": 1}], [{"a": "x"}]),
    "a reference to elsewhere": ("$ref", {"type": "array", "items": {"$ref": "other.json"}}, [[1]], [1]),
    "a keyword beside a recursive reference": (
        "maxItems",
        {"$ref": "#/$defs/a", "$defs": {"a": {"type": "array", "items": {"$ref": "#/$defs/a", "maxItems": 1}}}},
        [[[[]]]],
        [[[1]]],
    ),
    "draft 3's required": ("required", {"properties": {"a": INTEGER | {"required": True}}}, [{"a": 1}], [{"a": "x"}]),
    "a bound beyond 64 bits": ("maximum", INTEGER | {"minimum": 0, "maximum": 10**400}, [5], [-1]),
}


def check(allows, good, bad):
    assert [each for each in good if not allows(json.dumps(each))] == []
    assert [each for each in bad if allows(json.dumps(each))] == []


@pytest.mark.parametrize("is_strict", [False, True])
@pytest.mark.parametrize("name", IN_FULL)
def test_what_can_be_enforced_is(checker, name, is_strict):
    schema, good, bad = IN_FULL[name]
    check(checker.schema(schema, is_strict=is_strict), good, bad)


@pytest.mark.parametrize("name", IN_PART)
def test_the_rest_is_let_go_unless_the_schema_is_strict(checker, name):
    keyword, schema, good, bad = IN_PART[name]
    check(checker.schema(schema), good, bad)
    with pytest.raises(InvalidRequestError, match="cannot be enforced") as refusal:
        checker.schema(schema, is_strict=True)
    assert (f"and {keyword} " in str(refusal.value), refusal.value.param) == (True, "guided_json"), refusal.value


def test_an_intersection_of_closed_objects_has_the_properties_of_both(checker):
    def closed(name):
        return {"type": "object", "properties": {name: INTEGER}, "required": [name], "additionalProperties": False}

    reference = {"$ref": "#/$defs/b"}
    schema = {"prefixItems": [{"allOf": [closed("a"), reference]}, reference], "$defs": {"b": closed("b")}}
    both = {"a": 1, "b": 2}
    bad = [[{"a": 1}], [both | {"b": "x"}], [both | {"c": 3}], [both, both]]
    check(checker.schema(schema), [[both, {"b": 2}]], bad)


def test_a_decimal_is_a_number_or_its_text(checker):
    price = Annotated[decimal.Decimal, pydantic.Field(max_digits=5, decimal_places=2)]
    for kind in (decimal.Decimal, price):
        check(checker.schema(of(kind)), [1.5, "1.50"], [[]])


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"properties": {"a": {"type": "text"}}}, r"invalid type \('text'\) at #/properties/a"),
        ({"items": {"$ref": "#/$defs/lost"}}, r"invalid \$ref \('#/\$defs/lost'\) at #/items"),
        (INTEGER | {"minimum": 2, "maximum": 1}, r"allows no value: with maximum \(1\) at #"),
    ],
)
def test_a_mistake_is_refused_in_an_answers_schema_and_let_go_in_a_loose_tool(checker, schema, words):
    with pytest.raises(InvalidRequestError, match=words):
        checker.schema(schema)
    parameters = {"properties": {"n": INTEGER, "odd": schema}, "required": ["n", "odd"]}
    allows = checker.tools(f=RuleSchema(parameters))
    assert (allows("f", {"n": 1, "odd": 2}), allows("f", {"n": "x", "odd": 2})) == (True, False)


def taking(schema, **options):
    return RuleSchema({"properties": {"a": schema}, "required": ["a"]}, **options)


def test_loose_tools_change_nothing_for_their_neighbours(checker):
    odd = {f"odd{n}": taking(each[1]) for n, each in enumerate(IN_PART.values())}
    code = STRING | {"pattern": "^[A-Z]{2}$"}
    allows = checker.tools(
        strict=taking(code, is_strict=True), **odd, never=RuleSchema({"not": {}}), loose=taking(code)
    )
    for name in ("strict", "loose"):
        assert [allows(name, each) for each in ({"a": "AB"}, {"a": "ab"}, {}, {"a": "AB", "b": 1})] == [1, 0, 0, 0]
    assert allows("odd0", {"a": [1]})


@pytest.mark.slow
def test_a_loose_tool_that_stalls_the_compiler_fails_no_other(checker):
    chain = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}]} for n in range(10_000)} | {"10000": INTEGER}
    deep = RuleSchema({"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": chain})
    allows = checker.tools(deep=deep, plain=taking(INTEGER, is_strict=True))
    assert [allows("deep", {"a": 1}), allows("plain", {"a": 1}), allows("plain", {"a": "x"})] == [True, True, False]


def test_a_refusal_names_the_tool_and_the_property(checker):
    with pytest.raises(InvalidRequestError) as refusal:
        checker.tools(fine=taking(of(set[int])), mail=taking(STRING | {"pattern": r"(a)\1"}, is_strict=True))
    assert (refusal.value.param, str(refusal.value)) == (
        "tools",
        r"tools cannot be compiled: the tool 'mail' is strict, and pattern ('(a)\\1') at #/properties/a cannot be "
        "enforced. Remove that, or turn strict off.",
    )


@pytest.mark.parametrize("root", [{}, {"type": ["object", "null"]}, {"anyOf": [STRING, {"type": "object"}]}], ids=str)
def test_arguments_are_an_object_whatever_else_the_root_allows(checker, root):
    allows = checker.tools(f=RuleSchema(root))
    assert [allows("f", each) for each in ({"a": 1}, None, "a")] == [True, False, False]


@pytest.mark.parametrize("root", [{"$ref": "#/$defs/a", "$defs": {"a": STRING}}, of(int | str), {"const": []}], ids=str)
def test_a_root_that_cannot_be_an_object_is_refused(checker, root):
    with pytest.raises(InvalidRequestError, match=r"the tool 'f' has parameters of type .* must be an object"):
        checker.tools(f=RuleSchema(root))


def test_a_schema_may_free_its_whitespace_and_change_no_other_option(checker):
    pair = {"type": "array", "items": INTEGER}
    assert not checker.schema(pair)("[1,\n2]")
    assert checker.schema(pair | {"x-guidance": {"whitespace_flexible": True}})("[1,\n2]")
    options = {"x-guidance": {"item_separator": "</tool_call>", "whitespace_pattern": "x", "lenient": True}}
    assert [checker.schema(pair | options)(each) for each in ("[1, 2]", "[1</tool_call>2]", "[x1]")] == [1, 0, 0]
    with pytest.raises(InvalidRequestError, match="oneOf"):
        checker.schema(IN_PART["options that overlap"][1] | options, is_strict=True)


def test_when_tools_are_too_large_together_the_largest_loose_one_gives_way():
    def enum_of(name, count, is_strict=False):
        return RuleSchema({"properties": {"a": {"enum": [name] * count}}}, is_strict, name)

    def compiled(**schemas):
        grammar = SchemaGrammar([], schemas)
        return compile_schemas(grammar, lambda text: "too large" * (len(text) > 2000), cpu_time_s() + 60)

    grammar = compiled(a=enum_of("small", 1), b=enum_of("large", 100), c=enum_of("exact", 120, is_strict=True))
    assert [name in grammar for name in ("small", "large", "exact")] == [True, False, True]
    with pytest.raises(InvalidRequestError, match="too large together"):
        compiled(b=enum_of("large", 100, is_strict=True), c=enum_of("exact", 120, is_strict=True))
