"""Compiles JSON schemas to a grammar. Unless a schema is strict, keywords that cannot be enforced are dropped.

This runs in the grammar checker. Some keywords fail only in llguidance, and some only in combination, so they are
found by bisection: halves of the keywords are added for as long as the schema compiles.
"""

import functools
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from engine_wire.errors import InvalidRequestError

from ...parsers.tools.arguments.plain_json import JSON
from ...parsers.tools.arguments.rules import Rules
from ...parsers.tools.formats import FORMATS
from ...parsers.tools.schemas import UnsupportedSchemaError
from .checker_link import RuleSchema, SchemaGrammar
from .schema_rewrites import types_of
from .schema_tree import Keyword, SchemaTree

# Where any whitespace is allowed, a weak model may write nothing else until max_tokens.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NEVER_COMPILES = "undefined_rule"
_UNSATISFIABLE = re.compile(r"at \S+ failed to compile JSON schema: Unsatisfiable|no text satisfies")


class _Rule:
    """A rule of the grammar, with as much of its schema as is still enforced."""

    def __init__(self, name: str, given: RuleSchema) -> None:
        self.name, self.given, self.tree = name, given, SchemaTree(given.schema, is_strict=given.is_strict)
        if given.tool is not None:
            self._require_object()
        for gap in self.tree.gaps:
            if gap.is_mistake and (given.is_strict or given.tool is None):
                raise self.rejection(f"has an invalid {gap}")
            if given.is_strict:
                raise self.unenforceable(gap)
        self.text = self.write()

    def write(self, kept: set[Keyword] | None = None) -> str:
        """Return the rule's text. Only whitespace_flexible is kept of x-guidance; the rest could allow non-JSON."""
        options: Any = self.given.schema.get("x-guidance")
        is_flexible = isinstance(options, dict) and options.get("whitespace_flexible") is True
        options = ({} if is_flexible else _ONE_LINE) | {"coerce_one_of": not self.given.is_strict}
        rules = Rules(self.name, self.tree.write(kept), options, self.given.control_ids)
        syntax = FORMATS[self.given.call_format].arguments if self.given.call_format else JSON
        try:
            return "\n".join([syntax.grammar(rules), *rules.lines])
        except (UnsupportedSchemaError, RecursionError):
            return _NEVER_COMPILES  # so the search finds the keyword, as it finds those that llguidance refuses

    def keep_only_type(self) -> None:
        self.text = self.write({(self.tree.root, "type")})

    def rejection(self, problem: str) -> InvalidRequestError:
        if self.given.tool is None:
            return InvalidRequestError(f"the schema {problem}")
        return InvalidRequestError(f"the tool {self.given.tool!r} {problem}", "tools")

    def unenforceable(self, what: object) -> InvalidRequestError:
        return self.rejection(f"is strict, and {what} cannot be enforced. Remove that, or turn strict off.")

    def _require_object(self) -> None:
        root = self.tree.root
        if (types := types_of(root)) and "object" not in types:
            raise self.rejection(f"has parameters of type {' or '.join(sorted(types))}, and they must be an object")
        root.source, root.keywords["type"] = root.source | {"type": "object"}, "object"


def cpu_time_s() -> float:
    """Return the clock of a search's deadline. On the wall clock, other callers' load would change the grammar."""
    return sum(os.times()[:4])


def compile_schemas(grammar: SchemaGrammar, problem_with: Callable[[str], str], deadline: float) -> str:
    """Return a grammar that compiles. `problem_with` compiles one, and returns the error, if any.

    At the deadline the search ends, and a non-strict schema keeps the keywords known to compile.
    """
    problem_with = functools.cache(problem_with)
    rules = [_Rule(name, given) for name, given in grammar.schemas.items()]

    def whole() -> str:
        return "\n".join([*grammar.rules, *(f"{rule.name}: {rule.text}" for rule in rules)])

    def problem_alone(text: str) -> str:
        return problem_with(f"start: {text}") if cpu_time_s() < deadline else "there is no time left"

    if not problem_with(whole()):
        return whole()
    # Strict and small schemas go first, so that a large loose one cannot use up their time.
    in_order = sorted(rules, key=lambda rule: (not rule.given.is_strict, len(rule.text)))
    for rule, problem in [(rule, problem_alone(rule.text)) for rule in in_order]:
        if problem:
            _loosen(rule, problem, lambda text: not problem_alone(text), deadline)
    loose = sorted((rule for rule in rules if not rule.given.is_strict), key=lambda rule: len(rule.text))
    num_given_up = 1
    while problem_with(whole()):  # each compiles, but not all together
        if not loose:
            raise InvalidRequestError("the schemas are too large together. Send fewer, or turn strict off.")
        for rule in loose[-num_given_up:]:
            rule.keep_only_type()
        del loose[-num_given_up:]
        num_given_up = 2 * num_given_up if cpu_time_s() < deadline else len(loose)
    return whole()


def _loosen(rule: _Rule, problem: str, compiles: Callable[[str], bool], deadline: float) -> None:
    """Drop the keywords that keep the rule from compiling, or reject it."""
    kept = {(rule.tree.root, "type")}

    def rejects(batch: list[Keyword], *, is_known_to_fail: bool = False) -> Iterator[Keyword]:
        if cpu_time_s() >= deadline:
            return
        if not is_known_to_fail and compiles(rule.write(kept.union(batch))):
            kept.update(batch)
        elif len(batch) == 1:
            yield batch[0]
        elif batch:
            first, second = batch[: len(batch) // 2], batch[len(batch) // 2 :]
            yield from rejects(first)
            yield from rejects(second, is_known_to_fail=kept.issuperset(first))

    culprits = map(rule.tree.gap, rejects(rule.tree.keywords(), is_known_to_fail=True))
    # llguidance also fails on a definition that nothing satisfies, though the schema may not need it.
    is_empty = _UNSATISFIABLE.match(problem) and "while processing" not in problem
    if is_empty and (rule.given.is_strict or rule.given.tool is None):
        raise rule.rejection(f"allows no value: with {next(culprits, 'all its keywords')}, no text satisfies it")
    for culprit in culprits:
        if rule.given.is_strict and cpu_time_s() < deadline:
            raise rule.unenforceable(culprit)
    if rule.given.is_strict:
        raise rule.unenforceable("a schema of this size")
    rule.text = rule.write(kept)
