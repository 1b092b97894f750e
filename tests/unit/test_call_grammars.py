"""Under a format's grammar, whatever a model writes is read as calls that meet their schemas."""

import json
import random

import jsonschema
import pytest

from client.inputs.grammar.checker_link import RuleSchema
from client.parsers.tools.formats import FORMATS
from engine_wire.errors import InvalidRequestError
from tests.support.marks import slow
from tests.support.tool_calls import constrained, read

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer", "minimum": 3, "maximum": 20}, {"type": "null"}
NODE = {"properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, NULL]}}, "additionalProperties": False}
# For each property: its schema, values that it allows, and values that it does not.
VALUES = {
    "text": (STRING, ["", "a\n <b>\n", "12", "null"], []),
    "short": (STRING | {"minLength": 2, "maxLength": 3}, ["ab", "é\n\n"], ["a", "abcd"]),
    "code": (STRING | {"pattern": r"^\d{2}$|^x/"}, ["12", "x/yz"], ["123", "ax/"]),
    "day": (STRING | {"format": "date"}, ["2024-02-29"], ["2024-02-30", "today"]),
    "count": (INTEGER, [3, 20], [2, 21, 3.5, "three", None]),
    "flag": ({"type": "boolean"}, [True, False], [0, None]),
    "maybe": ({"anyOf": [STRING | {"maxLength": 4}, NULL]}, [None, "nul", "true"], ["longer"]),
    "either": ({"anyOf": [STRING, INTEGER]}, [12, "12 apples", "many"], [2]),
    "choice": ({"enum": ["1", "on", 2, True]}, ["1", "on", 2, True], ["of", 3, False]),
    "list": ({"type": "array", "items": INTEGER, "minItems": 1, "maxItems": 2}, [[3], [3, 4]], [[], [1], [3, 3, 3]]),
    "pair": (
        {"type": "array", "prefixItems": [STRING, NULL], "items": False},
        [[], ["a", None]],
        [[1], ["a", None, 1]],
    ),
    "some": ({"anyOf": [STRING, {"type": "array", "items": NULL}]}, ["a", [None]], [[1]]),
    "map": ({"type": "object", "additionalProperties": INTEGER}, [{}, {"a": 3, "é /b": 4}], [{"a": "b"}]),
    "node": ({"$ref": "#/$defs/node"}, [{"next": {"next": None}}], [{"next": 1}, {"other": None}]),
}
SCHEMAS = {
    "get": {
        "type": "object",
        "properties": {key: schema for key, (schema, _, _) in VALUES.items()},
        "$defs": {"node": NODE | {"type": "object"}},
    },
    "get_two": {"properties": {"a": INTEGER, "b": NULL, "c": NULL}, "required": ["a", "b"]},
    "union": {"anyOf": [{"properties": {k: INTEGER}, "required": [k], "additionalProperties": False} for k in "ab"]},
    "open": {"properties": {"a": INTEGER}, "additionalProperties": {"type": "boolean"}},
    "none": {"properties": {}},
}
NOT_JSON = ["qwen3_coder", "glm47", "gemma4", "deepseek_v32"]
QUICK = [(name, True) for name in NOT_JSON]
SETUPS = [*QUICK, *slow(*((n, has) for n in FORMATS for has in (True, False) if (n, has) not in QUICK))]


def scraps_of(form):
    syntax = form.arguments
    closer = getattr(syntax, "pad", "") + getattr(syntax, "closer", getattr(syntax, "quote", '"'))
    return [*[closer] * 6, *form.markers, syntax.first, "null", "None", "true", "12", "2", *'\n "[]{}<,:>']


@pytest.mark.parametrize(("name", "has_tokens"), SETUPS)
def test_the_grammar_allows_the_arguments_that_the_schema_does_and_no_others(name, has_tokens):
    model = constrained(FORMATS[name], has_tokens=has_tokens)
    start = model.forced(SCHEMAS)

    def allows(tool, **arguments):
        return model.allows(start, model.form.write([(tool, arguments)]))

    for key, (_, right, wrong) in VALUES.items():
        assert [each for each in right + wrong if allows("get", **{key: each})] == right, key
    assert allows("get") and allows("none") and allows("get_two", a=3, b=None) and allows("open", a=3, z=True)
    assert allows("union", a=3) and allows("union", b=3) and not allows("union", a=3, b=3)
    assert not (allows("get", other=1) or allows("get_two", a=3, c=None) or allows("open", a=True) or allows("other"))
    assert allows("get_two", c=None, b=None, a=3) != model.form.arguments.is_json


@pytest.mark.parametrize(("name", "has_tokens"), SETUPS)
def test_a_random_walk_is_read_as_valid_calls(name, has_tokens):
    model, rng = constrained(FORMATS[name], has_tokens=has_tokens), random.Random(0)
    checker = jsonschema.FormatChecker(["date"])

    def counts(start, num_walks, begun=""):
        for _ in range(num_walks):
            text = model.random_text(start, rng, scraps_of(model.form), begun)
            content, calls = read(model.form, [text], SCHEMAS)
            assert content == begun.partition(model.form.marker)[0], text
            for tool, arguments in calls:
                jsonschema.Draft202012Validator(SCHEMAS[tool], format_checker=checker).validate(json.loads(arguments))
            yield len(calls)

    found = set(counts(model.forced(SCHEMAS), 12))
    assert (min(found), max(found) > 1) == (1, not model.form.is_single)
    assert set(counts(model.forced({"get": SCHEMAS["get"]}, is_parallel=False), 8)) == {1}
    if model.form.needs_marker and not model.form.answer_begin:
        assert min(counts(model.compile(model.grammar(SCHEMAS).optional(None)), 2, f"So{model.form.marker}"))


@pytest.mark.parametrize(("name", "has_tokens"), SETUPS)
def test_an_optional_call_is_constrained_and_an_answer_may_come_instead(name, has_tokens):
    model = constrained(form := FORMATS[name], has_tokens=has_tokens)
    grammar = model.grammar({"get_two": SCHEMAS["get_two"]})
    free, seven = (model.compile(grammar.optional(each)) for each in (None, RuleSchema({"const": 7})))
    right, wrong = (form.write([("get_two", {"a": each, "b": None})]) for each in (3, 2))
    texts = [right, wrong, form.answer_begin + "7", form.answer_begin + "No <call>.\n"]
    assert [model.allows(free, each) for each in texts] == [True, False, True, True]
    assert [model.allows(seven, each) for each in texts] == [True, False, True, False]
    for opener in form.openers[1:]:  # which the parser takes without the marker
        assert not (opener in wrong and model.allows(free, wrong[wrong.index(opener) :]))


def test_gpt_oss_may_name_the_recipient_after_the_channel():
    model = constrained(FORMATS["openai"], has_tokens=True)
    text = "<|channel|>commentary to=functions.none <|constrain|>json<|message|>{}"
    assert model.allows(model.forced(SCHEMAS), text)


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("date-time", "2000-02-29T23:59:00.5+01:00", "1900-02-29T23:59:00Z"),
        ("time", "08:30:00Z", "24:30:00Z"),
        ("duration", "P1Y2MT3H", "PT"),
        ("email", "a.b+c@example.com", "a@"),
        ("hostname", "a-b.example.com", "a-.com"),
        ("ipv4", "192.0.2.255", "192.0.2.256"),
        ("ipv6", "2001:db8::1", "1::2::3"),
        ("uri", "https://example.com/a%20b?c=[d]#e", "no scheme"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
    ],
)
def test_a_bare_string_has_its_format(name, right, wrong):
    model = constrained(FORMATS["glm47"], has_tokens=True)
    start = model.forced({"f": {"properties": {"a": STRING | {"format": name}}}})
    assert [model.allows(start, model.form.write([("f", {"a": each})])) for each in (right, wrong)] == [True, False]


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4"])
def test_what_cannot_be_enforced_is_dropped_or_if_strict_named(name):
    model = constrained(FORMATS[name], has_tokens=True)
    schemas = {"f": {"properties": {"a": INTEGER}, "minProperties": 1}}
    start = model.forced(schemas, is_strict=False)
    assert [model.allows(start, model.form.write([("f", {"a": each})])) for each in (3, 2)] == [True, False]
    with pytest.raises(InvalidRequestError, match=r"'f' is strict, and minProperties \(1\) at # cannot be enforced"):
        model.forced(schemas)


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4"])
def test_a_tool_may_have_more_arguments_than_a_rule_has_bits(name):
    model, arguments = constrained(FORMATS[name], has_tokens=True), {f"key{n}": None for n in range(70)}
    start = model.forced({"f": {"properties": dict.fromkeys(arguments, NULL), "required": list(arguments)}})
    assert model.allows(start, model.form.write([("f", arguments)]))
    for key in ("key63", "key69"):
        assert not model.allows(start, model.form.write([("f", {k: None for k in arguments if k != key})]))
