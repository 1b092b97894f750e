"""Regular expressions for the strings that a schema allows, as they are: with no quotes and no escapes.

llguidance knows these keywords only for strings in JSON.
"""

import re

from ..lark import ANY_TEXT, one_of
from ..schemas import Case

_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:[0-9]{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_MINUTE})"
_CLOCK_SPAN = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_DAY_SPAN = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_GROUP = "[0-9a-fA-F]{1,4}"
_ATOM = "[A-Za-z0-9!#$%&'*+=?^_`{|}~-]+"


def _groups(most: int) -> str:
    return f"(?:{_GROUP}(?::{_GROUP}){{0,{most - 1}}})?" if most else ""


_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_DAY_SPAN}(?:{_CLOCK_SPAN})?|{_CLOCK_SPAN}|[0-9]+W)",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "email": rf"{_ATOM}(?:\.{_ATOM})*@{_LABEL}(?:\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "ipv6": "|".join([f"{_GROUP}(?::{_GROUP}){{7}}", *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8))]),
    "uuid": "-".join(f"[0-9a-fA-F]{{{count}}}" for count in (8, 4, 4, 4, 12)),
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:(?:[A-Za-z0-9._~:/?#@!$&'()*+,;=\[\]-]|%[0-9a-fA-F]{2})*",
}
_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def string_regex(case: Case) -> str | None:
    """Return a terminal's body in Lark, or None if the case allows no string."""
    least, most = int(max(case.all("minLength"), default=0)), min(case.all("maxLength"), default=None)
    if "string" not in case.types or (most is not None and most < least):
        return None
    patterns = [*map(_whole_match, case.all("pattern")), *(_FORMATS[each] for each in case.all("format"))]
    if least or most is not None:
        patterns.append(f"(?s:.{{{least},{'' if most is None else int(most)}}})")
    regexes = list(map(_in_lark, patterns))
    if (constants := case.constants) is not None:
        regexes.append(one_of(each for each in constants if isinstance(each, str)))
    return " & ".join(regexes) or ANY_TEXT


def _in_lark(pattern: str) -> str:
    from llguidance import regex_to_lark  # only the grammar checker gets here

    return f"/{regex_to_lark(pattern, 'dw') or '.{0}'}/"


def _whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in the string, unless it is anchored."""
    branches: list[list[str]] = [[]]
    depth = 0
    for part in _PATTERN_PART.findall(pattern):
        depth += (part == "(") - (part == ")")
        if part == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(part)
    written = []
    for parts in branches:
        starts, ends = parts[:1] == ["^"], parts[-1:] == ["$"]
        body = "".join(parts[starts : len(parts) - ends])
        written.append(f"{'' if starts else '(?s:.*)'}(?:{body}){'' if ends else '(?s:.*)'}")
    return "|".join(written)
