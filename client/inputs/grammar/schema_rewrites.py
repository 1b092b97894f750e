"""Rewrites the JSON Schema keywords that llguidance lacks into ones that it supports."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeGuard

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
COMBINERS = frozenset(["$ref", "allOf", "anyOf", "oneOf"])
UNSUPPORTED = frozenset(
    ["not", "if", "contains", "uniqueItems", "unevaluatedItems", "$dynamicRef", "$recursiveRef"]
).union(["dependencies", "dependentRequired", "dependentSchemas"])

_BUILT_IN_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_FORMATS_OF_ANY_STRING = ("binary", "password", "path", "file-path", "directory-path")
_UUID = "^{0}{{8}}-{0}{{4}}-{1}{0}{{3}}-{2}{0}{{3}}-{0}{{12}}$"
_HEX = "[0-9a-fA-F]"
_FORMAT_PATTERNS = {
    "uuid": _UUID.format(_HEX, _HEX, _HEX),
    **{f"uuid{version}": _UUID.format(_HEX, version, "[89abAB]") for version in range(1, 9)},
    **dict.fromkeys(["byte", "base64"], "^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"),
}
_REGEX_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
_MAX_MERGED = 2**16  # parts times properties
_MAX_DEPTH = 4  # how far references and options are followed to tell what a subschema allows


@dataclass(eq=False)
class Node:
    """One subschema. Its keywords hold nodes where the source has subschemas or references."""

    place: str  # a JSON pointer, for messages
    source: dict[str, Any] = field(default_factory=dict)
    keywords: dict[str, Any] = field(default_factory=dict)
    rewritten_from: dict[str, str] = field(default_factory=dict)


Subschema = Node | bool


def rewrite(node: Node) -> Iterator[str]:
    """Leave the node with only keywords that llguidance has. Yield those that are no longer enforced in full."""
    _simplify(node)
    keywords = node.keywords
    for name in [each for each in keywords if each in UNSUPPORTED]:
        if not _is_always_true(name, keywords.pop(name), node.source):
            yield name
    for name, is_enforced in _REWRITES.items():
        if name in keywords and not is_enforced(node):
            yield name


def rewrite_disjoint_one_of(node: Node) -> None:
    """Turn a disjoint oneOf into anyOf. llguidance's own check does not follow the $refs that pydantic writes."""
    keywords = node.keywords
    pairs = itertools.combinations(keywords.get("oneOf", ()), 2)
    if "oneOf" in keywords and "anyOf" not in keywords and all(itertools.starmap(_are_disjoint, pairs)):
        node.keywords = {"anyOf" if name == "oneOf" else name: value for name, value in keywords.items()}
        node.rewritten_from["anyOf"] = "oneOf"


def merge_closed_parts(node: Node) -> None:
    """Let each closed object in an allOf have the others' properties, as zod's intersections mean it.

    Read literally, such a schema allows only the properties that all of its parts list.
    """
    parts = node.keywords.get("allOf", [])
    closed = {n: target for n, each in enumerate(parts) if _is_closed(target := _target(each)) and target is not node}
    names = dict.fromkeys((name for each in closed.values() for name in each.keywords["properties"]), True)
    for n, target in closed.items() if len(closed) > 1 and len(closed) * len(names) <= _MAX_MERGED else ():
        if target is not parts[n]:  # elsewhere, the definition stays as it is
            parts[n] = Node(target.place, keywords=dict(target.keywords))
        parts[n].keywords["properties"] = names | target.keywords["properties"]


def _is_closed(schema: Subschema) -> TypeGuard[Node]:
    keywords = schema.keywords if isinstance(schema, Node) else {}
    return keywords.get("additionalProperties") is False and "properties" in keywords


def types_of(schema: Subschema, depth: int = _MAX_DEPTH) -> set[str]:
    """Return the types that a value might have. An integer counts as a number."""
    types = set(TYPES) - {"integer"} if schema else set()
    if isinstance(schema, bool) or not depth:
        return types
    keywords = schema.keywords
    if named := keywords.get("type"):
        types &= {"number" if each == "integer" else each for each in ([named] if isinstance(named, str) else named)}
    if (values := _values_of(schema)) is not None:
        kinds = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
        types &= {kinds.get(type(each), "number") for each in values}
    for part in (keywords.get("$ref", True), *keywords.get("allOf", ())):
        types &= types_of(part, depth - 1)
    for name in keywords.keys() & {"anyOf", "oneOf"}:
        types &= set().union(*(types_of(each, depth - 1) for each in keywords[name]))
    return types


def _simplify(node: Node) -> None:
    """Turn older and degenerate spellings into the current ones."""
    keywords = node.keywords
    rest = keywords.pop("additionalItems", True)
    if isinstance(keywords.get("items"), list):
        keywords["prefixItems"], keywords["items"] = keywords["items"], rest
        node.rewritten_from |= {"prefixItems": "items", "items": "additionalItems"}
    if node.source.get("nullable") is True and isinstance(keywords.get("type"), str):  # OpenAPI's spelling
        keywords["type"] = [keywords["type"], "null"]
    is_referent_allowed = keywords.pop("$ref") if isinstance(keywords.get("$ref"), bool) else True
    if not is_referent_allowed or keywords.get("not") in ({}, True):
        node.keywords = {"enum": []}


def _is_always_true(name: str, value: Any, schema: dict[str, Any]) -> bool:
    match name:
        case "not":
            return value is False
        case "if":
            return all(schema.get(branch, True) in (True, {}) for branch in ("then", "else"))
        case "contains":
            return schema.get("minContains") == 0 and "maxContains" not in schema
        case "uniqueItems":
            return not value or schema.get("maxItems") in (0, 1)
        case "unevaluatedItems":
            return value in (True, {}) or isinstance(schema.get("items"), dict | bool)
        case "dependencies" | "dependentRequired" | "dependentSchemas" if isinstance(value, dict):
            required = schema["required"] if isinstance(schema.get("required"), list) else []
            return all(
                all(name in required for name in each) if isinstance(each, list) else each in (True, {})
                for each in value.values()
            )
    return False


def _rewrite_unevaluated_properties(node: Node) -> bool:
    rest, keywords = node.keywords.pop("unevaluatedProperties"), node.keywords
    if rest is True or "additionalProperties" in keywords:
        return True
    if not (COMBINERS | {"if", "dependentSchemas"}).isdisjoint(node.source):  # they may evaluate more properties
        return False
    keywords["additionalProperties"], node.rewritten_from["additionalProperties"] = rest, "unevaluatedProperties"
    return True


def _rewrite_property_names(node: Node) -> bool:
    """Turn a list of names into `properties`, and a pattern into `patternProperties`."""
    keywords, names = node.keywords, _target(node.keywords.pop("propertyNames"))
    rules = {"enum": []} if names is False else {} if names is True else dict(names.keywords)
    if rules.get("type") == "string":
        del rules["type"]
    if rules.get("format") in _FORMATS_OF_ANY_STRING:
        del rules["format"]
    if not rules:
        return True
    if "patternProperties" in keywords:
        return False
    listed, rest = keywords.get("properties", {}), keywords.get("additionalProperties", True)
    rest = rest if isinstance(rest, bool) else Node(node.place, keywords={"$ref": rest})  # it is written once
    if (values := _values_of(Node(node.place, keywords=rules))) is not None:
        allowed = dict.fromkeys((each for each in values if isinstance(each, str)), rest)
        added = {"properties": {name: listed.get(name, rest) for name in (*listed, *allowed) if name in allowed}}
        is_exact = len(rules) == 1
    elif (found := _pattern_of_names(rules)) and not listed:
        added, is_exact = {"patternProperties": {found[0]: rest}}, found[1]
    else:
        return False
    keywords |= added | {"additionalProperties": False}
    node.rewritten_from |= dict.fromkeys(added, "propertyNames")
    return is_exact


def _pattern_of_names(rules: dict[str, Any]) -> tuple[str, bool] | None:
    """Return a pattern that every name must match, and whether it is exact."""
    if "pattern" in rules:
        return rules["pattern"], len(rules) == 1
    if pattern := _FORMAT_PATTERNS.get(rules.get("format", "")):
        return pattern, len(rules) == 1
    if lengths := rules.keys() & {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$", len(rules) == len(lengths)
    return None


def _rewrite_pattern(node: Node) -> bool:
    """Remove look-arounds and word boundaries. The pattern still matches all that it did."""
    pattern, kept, depth = node.keywords["pattern"], [], 0
    for token in _REGEX_TOKEN.findall(pattern):
        if depth or token.startswith("(?"):
            depth += token.startswith("(") - (token == ")")
        elif token not in (r"\b", r"\B"):
            kept.append(token)
    node.keywords["pattern"] = "".join(kept)
    return bool(node.keywords["pattern"] == pattern)


def _rewrite_format(node: Node) -> bool:
    keywords = node.keywords
    if keywords["format"] in _BUILT_IN_FORMATS:
        return True
    name = keywords.pop("format")
    if name in _FORMAT_PATTERNS:
        keywords["allOf"] = [*keywords.get("allOf", ()), Node(node.place, keywords={"pattern": _FORMAT_PATTERNS[name]})]
    return name in _FORMAT_PATTERNS or name in _FORMATS_OF_ANY_STRING or "string" not in types_of(node)


def _are_disjoint(first: Subschema, second: Subschema, depth: int = 2) -> bool:
    """Return whether types, constants or a required property prove that no value satisfies both."""
    shared = types_of(first) & types_of(second)
    first, second = _target(first), _target(second)
    if not shared or isinstance(first, bool) or isinstance(second, bool):
        return not shared
    if (ours := _values_of(first)) is not None and (theirs := _values_of(second)) is not None:
        return not any(each in theirs for each in ours)
    if shared != {"object"} or not depth:
        return False
    one, other = (each.keywords.get("properties", {}) for each in (first, second))
    required = (name for each in (first, second) for name in each.keywords.get("required", ()) if isinstance(name, str))
    return any(_are_disjoint(one.get(name, True), other.get(name, True), depth - 1) for name in required)


def _values_of(node: Node) -> list[Any] | None:
    """Return the values listed by a const, an enum or a union of those."""
    if node.keywords.keys() != {"anyOf"}:
        return _listed_values(node)
    options = [_listed_values(_target(each)) for each in node.keywords["anyOf"]]
    return None if None in options else [value for each in options for value in each or ()]


def _listed_values(schema: Subschema) -> list[Any] | None:
    keywords = schema.keywords if isinstance(schema, Node) else {}
    return [keywords["const"]] if "const" in keywords else keywords.get("enum")


def _target(schema: Subschema) -> Subschema:
    """Resolve a bare $ref."""
    for _ in range(_MAX_DEPTH):
        if isinstance(schema, Node) and schema.keywords.keys() == {"$ref"}:
            schema = schema.keywords["$ref"]
    return schema


_REWRITES = {
    "unevaluatedProperties": _rewrite_unevaluated_properties,
    "propertyNames": _rewrite_property_names,
    "pattern": _rewrite_pattern,
    "format": _rewrite_format,
}
