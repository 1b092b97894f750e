"""Flattens a JSON schema's references and combiners, for the formats in which arguments are not JSON."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

TYPES = frozenset(["null", "boolean", "integer", "number", "string", "array", "object"])
COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
_KINDS = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
# Schemas that are written by hand often have a programming language's names.
_OTHER_NAMES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "list": "array"}
_OTHER_NAMES |= {"dict": "object", "text": "string", "double": "number"}
_MAX_STEPS, _MAX_DEPTH = 4096, 32


class UnsupportedSchemaError(Exception):
    """The schema has too many combinations, or a keyword that the format's grammar cannot enforce."""


@dataclass(frozen=True)
class Case:
    """One way to satisfy a schema: by meeting all of these parts, whose own combiners have been dealt with."""

    parts: tuple[Schema, ...] = ()

    def all(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    @property
    def constants(self) -> list[Any] | None:
        """The values that `const` and `enum` allow, if there is either."""
        lists = [[each] for each in self.all("const")] + [each for each in self.all("enum") if isinstance(each, list)]
        others = [set(map(repr, each)) for each in lists[1:]]
        return [value for value in lists[0] if all(repr(value) in each for each in others)] if lists else None

    @property
    def types(self) -> frozenset[str]:
        """The types that a value may have. With number there is always integer."""
        types = TYPES
        for part in self.parts:
            given = part.get("type")
            names = (str(each).lower() for each in (given if isinstance(given, list) else [given] if given else []))
            if named := TYPES.intersection(_OTHER_NAMES.get(each, each) for each in names):
                types &= _with_integer(named | ({"null"} if part.get("nullable") is True else set()))
        if (constants := self.constants) is not None:
            types &= _with_integer(frozenset(map(kind_of, constants)))
        return types

    @property
    def keys(self) -> list[str]:
        listed = (key for each in self.all("properties") if isinstance(each, dict) for key in each)
        return list(dict.fromkeys([*listed, *self.required]))

    @property
    def required(self) -> list[str]:
        keys = (key for each in self.all("required") if isinstance(each, list) for key in each)
        return [key for key in keys if isinstance(key, str)]

    def of_key(self, key: str | None) -> list[Any]:
        """Return the schemas that a property must meet. None stands for any that is not listed."""
        found = []
        for part in self.parts:
            listed = part["properties"] if isinstance(part.get("properties"), dict) else {}
            found.append(listed.get(key, part.get("additionalProperties", True)))
        return found

    def of_index(self, index: int) -> list[Any]:
        """Return the schemas that an array's item must meet."""
        listed = ((part.get("prefixItems", ()), part.get("items", True)) for part in self.parts)
        return [first[index] if index < len(first) else rest for first, rest in listed]


def cases_of(schemas: Iterable[Any], root: Schema, *, is_one_of_any: bool = True) -> list[Case]:
    """Return the ways to satisfy all of these subschemas of `root`. oneOf counts as anyOf, or else is unsupported."""
    num_steps = 0

    def spend(count: int, depth: int) -> None:
        nonlocal num_steps
        if (num_steps := num_steps + count) > _MAX_STEPS or depth > _MAX_DEPTH:
            raise UnsupportedSchemaError

    def product(factors: Iterable[list[Case]]) -> list[Case]:
        cases = [Case()]
        for factor in factors:
            spend(len(cases) * len(factor) if len(cases) > 1 else 1, 0)
            cases = [Case(tuple({id(p): p for p in a.parts + b.parts}.values())) for a in cases for b in factor]
        return cases

    def expand(schema: Any, depth: int) -> list[Case]:
        spend(1, depth)
        if not isinstance(schema, dict):
            return [] if schema is False else [Case()]
        lists = {name: schema[name] for name in COMBINERS if isinstance(schema.get(name), list)}
        if "oneOf" in lists and not is_one_of_any:
            raise UnsupportedSchemaError
        factors = [[Case((schema,))]] if schema.keys() - COMBINERS else []
        factors += (expand(each, depth + 1) for each in lists.get("allOf", ()))
        if isinstance(reference := schema.get("$ref"), str):
            factors.append(expand(_referent(reference, root), depth + 1))
        for name in ("anyOf", "oneOf"):
            if name in lists:
                factors.append([case for each in lists[name] for case in expand(each, depth + 1)])
        return product(factors)

    return product(expand(each, 0) for each in schemas)


def kind_of(value: object) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _KINDS.get(type(value), "object")


def _with_integer(types: frozenset[str]) -> frozenset[str]:
    return types | {"integer"} if "number" in types else types


def _referent(reference: str, root: Schema) -> Any:
    """Follow a JSON pointer. A reference that leads nowhere allows any value."""
    document, *steps = unquote(reference).split("/")
    found: Any = root if document in ("#", "") else True
    for step in steps:
        children = {str(n): each for n, each in enumerate(found)} if isinstance(found, list) else found
        found = children.get(step.replace("~1", "/").replace("~0", "~"), True) if isinstance(children, dict) else True
    return found
