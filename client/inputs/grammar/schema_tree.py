"""Parses a JSON schema into a graph of keywords that llguidance supports, any of which can be dropped.

References are resolved and annotations are removed. A keyword that llguidance lacks is rewritten with others where
that means the same, and is otherwise listed as a gap.
"""

import contextlib
import reprlib
from collections import deque
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from referencing import Registry
from referencing.exceptions import InvalidAnchor, NoSuchAnchor, PointerToNowhere
from referencing.jsonschema import DRAFT202012, specification_with

from .schema_rewrites import (
    COMBINERS,
    TYPES,
    UNSUPPORTED,
    Node,
    Subschema,
    merge_closed_parts,
    rewrite,
    rewrite_disjoint_one_of,
    types_of,
)

Keyword = tuple[Node, str]

_NUMBER, _SUBSCHEMA = (int, float), (dict, bool)
# The keywords that are read, with the types of their values. Any other, unless it is UNSUPPORTED, is an annotation.
_SHAPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems", "enum", "required"], (list,)),
    **dict.fromkeys(["properties", "patternProperties"], (dict,)),
    **dict.fromkeys(["additionalProperties", "additionalItems", "propertyNames", "unevaluatedProperties"], _SUBSCHEMA),
    **dict.fromkeys(["minItems", "maxItems", "minProperties", "maxProperties", "minLength", "maxLength"], _NUMBER),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"], _NUMBER),
    **dict.fromkeys(["$ref", "pattern", "format"], (str,)),
    "items": (*_SUBSCHEMA, list),
    "type": (str, list),
    "const": (object,),
}
_HOLD_SUBSCHEMAS = {"allOf", "anyOf", "oneOf", "prefixItems", "items"}.union(
    name for name, shape in _SHAPES.items() if shape == _SUBSCHEMA
)
# Each key applies to what its value does not match, so alone it would apply to too much.
_DEPENDS_ON = {"additionalProperties": "properties", "items": "prefixItems"}
_COUNTS = ("minProperties", "maxProperties")
_MAX_PLACE_CHARS = 100


@dataclass(frozen=True)
class Gap:
    """A part of a schema that is not enforced."""

    place: str
    keyword: str
    value: Any
    is_mistake: bool = False  # no validator could apply it either

    def __str__(self) -> str:
        place = self.place if len(self.place) <= _MAX_PLACE_CHARS else f"...{self.place[-_MAX_PLACE_CHARS:]}"
        value = "" if isinstance(self.value, dict | list) else f" ({reprlib.repr(self.value)})"
        return f"{self.keyword}{value} at {place}"


class SchemaTree:
    def __init__(self, schema: dict[str, Any], *, is_strict: bool, only: Container[str] | None = None) -> None:
        """With `only`, all other keywords are skipped."""
        self._only = only
        self.gaps: list[Gap] = []
        schema = {name: each for name, each in schema.items() if name not in ("$id", "id") or isinstance(each, str)}
        self.root = Node("#", schema)
        self._nodes = {id(schema): self.root}  # breadth first
        self._draft = specification_with(str(schema.get("$schema")), default=DRAFT202012)
        # The registry has no way to retrieve, so a reference never leaves the schema.
        resolver = Registry().resolver_with_root(self._draft.create_resource(schema))
        self._unread: deque[tuple[Node, Any]] = deque([(self.root, resolver)])
        while self._unread:
            self._read(*self._unread.popleft())
        for node in self._nodes.values():
            self.gaps += (self.gap((node, name)) for name in rewrite(node))
        for node in self._nodes.values():  # in a loose schema, any oneOf is taken as anyOf
            (rewrite_disjoint_one_of if is_strict else merge_closed_parts)(node)

    def gap(self, keyword: Keyword) -> Gap:
        """Describe a dropped keyword as the caller wrote it."""
        node, name = keyword
        name = node.rewritten_from.get(name, name)
        return Gap(node.place, name, node.source.get(name))

    def keywords(self) -> list[Keyword]:
        """Return all keywords, the most important first: outer before inner.

        llguidance cannot merge a recursive reference with sibling keywords, nor count optional properties. Those
        come last, so that they are the ones dropped.
        """

        def is_beside_combiner(keyword: Keyword) -> bool:
            node, name = keyword
            is_root_type = keyword == (self.root, "type")
            return name not in COMBINERS and not COMBINERS.isdisjoint(node.keywords) and not is_root_type

        found = [
            (node, name)
            for node in self._nodes.values()
            for name in sorted(node.keywords, key=lambda name: name in _DEPENDS_ON)
        ]
        return sorted(found, key=lambda each: (each[1] in _COUNTS, is_beside_combiner(each)))

    def write(self, kept: Container[Keyword] | None = None) -> dict[str, Any]:
        """Return the schema with only these keywords, or all. Dropping one never forbids a value that was allowed."""
        targets: list[Node] = []
        numbers: dict[Node, int] = {}

        def refer(target: Node) -> str:
            if numbers.setdefault(target, len(targets)) == len(targets):
                targets.append(target)
            return f"#/$defs/{numbers[target]}"

        def write(value: Any) -> Any:
            if isinstance(value, Node):
                keywords = _kept_keywords(value, kept) if kept is not None else value.keywords
                return {name: _written(name, each, write, refer) for name, each in keywords.items()}
            return list(map(write, value)) if isinstance(value, list) else value

        root = write(self.root)
        definitions = {str(number): write(target) for number, target in enumerate(targets)}  # the list grows
        return dict(root, **{"$defs": definitions} if definitions else {})

    def _read(self, node: Node, resolver: Any) -> None:
        for name, value in node.source.items():
            place = f"{node.place}/{name}"
            if self._only is not None and name not in self._only:
                continue
            if name in UNSUPPORTED and value is not None:
                node.keywords[name] = value
            elif name not in _SHAPES or (value is None and name != "const"):
                continue
            elif not issubclass(type(value), _SHAPES[name]):
                if value:  # some languages write an empty object as []
                    self.gaps.append(Gap(node.place, name, value))
            elif name == "type" and not all(each in TYPES for each in ([value] if isinstance(value, str) else value)):
                self.gaps.append(Gap(node.place, name, value, is_mistake=True))
            elif name == "$ref":
                self._read_reference(node, value, resolver)
            elif name in ("properties", "patternProperties"):
                node.keywords[name] = {key: self._node(each, f"{place}/{key}", resolver) for key, each in value.items()}
            elif name not in _HOLD_SUBSCHEMAS:
                node.keywords[name] = value
            elif isinstance(value, list):
                node.keywords[name] = [self._node(each, f"{place}/{n}", resolver) for n, each in enumerate(value)]
            else:
                node.keywords[name] = self._node(value, place, resolver)

    def _read_reference(self, node: Node, reference: str, resolver: Any) -> None:
        is_bare_pointer = reference.startswith(("/$defs/", "/definitions/"))  # litellm leaves out the #
        try:
            found = resolver.lookup("#" * is_bare_pointer + reference)
        except Exception as error:  # a malformed schema makes the resolver raise all kinds
            is_dangling = isinstance(error, PointerToNowhere | NoSuchAnchor | InvalidAnchor)
            self.gaps.append(Gap(node.place, "$ref", reference, is_dangling))
        else:
            node.keywords["$ref"] = self._node(found.contents, reference, found.resolver, is_entered=True)

    def _node(self, schema: Any, place: str, resolver: Any, *, is_entered: bool = False) -> Subschema:
        """Return a subschema's node. Its keywords are read later, so that a long chain of $refs needs no recursion."""
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            self.gaps.append(Gap(place, "the subschema", schema))
            return True
        if not schema or schema.get("not") in ({}, True):
            return not schema
        if id(schema) not in self._nodes:
            if not is_entered and isinstance(schema.get("$id", schema.get("id")), str):
                with contextlib.suppress(ValueError, AttributeError):  # an id that is no URI names nothing
                    resolver = resolver.in_subresource(self._draft.create_resource(schema))
            self._nodes[id(schema)] = Node(place, schema)
            self._unread.append((self._nodes[id(schema)], resolver))
        return self._nodes[id(schema)]


def root_types(schema: dict[str, Any]) -> set[str]:
    """Return the types that a value of this schema might have. It reads only what decides that."""
    return types_of(SchemaTree(schema, is_strict=False, only={"type", "enum", "const", *COMBINERS}).root)


def _kept_keywords(node: Node, kept: Container[Keyword]) -> dict[str, Any]:
    """Keep all keywords of a node that a rewrite made, which has no source."""
    keywords = {name: value for name, value in node.keywords.items() if not node.source or (node, name) in kept}
    for name, needed in _DEPENDS_ON.items():
        if needed in node.keywords and needed not in keywords:
            keywords.pop(name, None)
    if "additionalProperties" in keywords and "patternProperties" in node.keywords.keys() - keywords.keys():
        options = [*node.keywords["patternProperties"].values(), keywords["additionalProperties"]]
        keywords["additionalProperties"] = Node(node.place, keywords={"anyOf": options})
    return keywords


def _written(name: str, value: Any, write: Callable[[Any], Any], refer: Callable[[Node], str]) -> Any:
    if name == "$ref":
        return refer(value)
    if name in ("properties", "patternProperties"):
        return {key: write(each) for key, each in value.items()}
    return write(value) if name in _HOLD_SUBSCHEMAS else value
