"""Parses the text of a flag's value: numbers with suffixes, lists, and objects."""

import argparse
import contextlib
import json
import re
from decimal import Decimal
from typing import Any

_NUMBER = re.compile(r"([+-]?\d{1,30}(?:\.\d{1,30})?(?:e\+?\d{1,2})?)([kmgtKMGT]?)", re.ASCII)
_SWITCH_VALUES = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)
_QUOTED_CHARS = 200


def integer(text: str) -> int:
    """Parse a whole number. As in vLLM, 32k is 32,000 and 32K is 32,768."""
    with contextlib.suppress(ValueError):
        return int(text)
    if match := _NUMBER.fullmatch(text.strip()):
        number, suffix = match.groups()
        value = Decimal(number) * (1024 if suffix.isupper() else 1000) ** " kmgt".index(suffix.lower() or " ")
        if value == int(value):
            return int(value)
    raise _invalid(text, "is not a whole number, such as 4096, 32k (32,000) or 32K (32,768)")


def number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise _invalid(text, "is not a number") from None


def switch(text: str) -> bool:
    try:
        return _SWITCH_VALUES[text.strip().lower()]
    except KeyError:
        raise _invalid(text, "is neither true nor false") from None


def items(text: str, *, is_text: bool) -> list[Any]:
    """Parse one list item, or a JSON list of them."""
    with contextlib.suppress(ValueError, RecursionError):
        if re.match(r'\[\s*"', text) or not is_text:
            return value if isinstance(value := json.loads(text), list) else [value]
    return [text]


def mapping(text: str) -> dict[str, Any]:
    """Parse a JSON object, or comma-separated NAME=VALUE pairs."""
    if (text := text.removeprefix("\ufeff").strip()).startswith("{"):  # "$(cat FILE)" keeps a byte-order mark
        return dict(_json(text))
    pairs = [pair.partition("=") for pair in text.split(",")]
    if not all(name.strip() and value.strip() for name, _, value in pairs):
        raise _invalid(text, "is neither a JSON object nor NAME=VALUE")
    return {name.strip(): untyped(value.strip()) for name, _, value in pairs}


def untyped(text: str) -> Any:
    """Parse the value of a key whose type is not declared. What is not JSON, a size or a Python constant is text."""
    if text.lstrip().startswith(("{", "[")):
        return _json(text)
    for parse in (json.loads, integer, {"True": True, "False": False, "None": None}.__getitem__):
        with contextlib.suppress(ValueError, KeyError, argparse.ArgumentTypeError):
            return parse(text)
    return text


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _invalid(text, f"is not valid JSON ({error}). In a shell, put single quotes around it") from None


def _invalid(text: str, problem: str) -> argparse.ArgumentTypeError:
    return argparse.ArgumentTypeError(f"{text[:_QUOTED_CHARS]!r} {problem}")
