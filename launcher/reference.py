"""Writes docs/options.md from the declarations: `python -m launcher.reference > docs/options.md`."""

from collections.abc import Callable

import msgspec
from msgspec import inspect

from client.server.config import ServerConfig
from engine_wire.options.config import EngineConfig
from engine_wire.options.fields import Field, fields_of
from engine_wire.options.sampling_params import SamplingParams
from launcher.flags import NOT_FOR_GENERATE, flag_of
from launcher.logs import LogConfig

_UNBOUNDED = 2**31 - 1  # limits this large only keep a number within its type


def render() -> str:
    excepted = ", ".join(f"`{name}`" for name in NOT_FOR_GENERATE)
    parts = [
        "# Options\n",
        "Generated from the declarations by `python -m launcher.reference > docs/options.md`.\n",
        "Flags may be [spelled as in vLLM](vllm.md#spellings), or read from a [YAML file](vllm.md#config-files).\n",
        "## Engine\n",
        "Each flag is also a keyword of `Engine` and `AsyncEngine`: `--max-num-seqs 8` is `max_num_seqs=8`.\n",
        _table(EngineConfig),
        "## Server\n",
        _table(ServerConfig),
        "## Log\n",
        _table(LogConfig),
        "## Sampling\n",
        f"Fields of `SamplingParams` and of a request body. They are flags of `generate` too, except {excepted}.\n",
        _table(SamplingParams, format_name=str),
    ]
    return "\n".join(parts)


def _table(struct: type[msgspec.Struct], format_name: Callable[[str], str] = flag_of) -> str:
    lines = ["| name | values | default | meaning |", "|---|---|---|---|"]
    for field in fields_of(struct):
        names = ", ".join(f"`{name}`" for name in (format_name(field.name), *field.aliases))
        default = "" if field.default in (None, "") else f"`{field.default}`"
        others = ", ".join(f"`{spelling}`" for spelling in field.spellings if spelling)
        values = _values(field) + (f"; also {others}" if others else "")
        lines.append(f"| {names} | {values} | {default} | {field.help} |")
    return "\n".join(lines) + "\n"


def _values(field: Field) -> str:
    match field.kind:
        case inspect.LiteralType(values):
            return ", ".join(f"`{value}`" for value in values)
        case inspect.IntType() | inspect.FloatType() as kind:
            bounds = {">": kind.gt, "≥": kind.ge, "≤": kind.le}
            limits = [f"{sign} {n:,.10g}" for sign, n in bounds.items() if n is not None and abs(n) < _UNBOUNDED]
            return ", ".join(["integer" if isinstance(kind, inspect.IntType) else "number", *limits])
        case inspect.BoolType():
            return "true or false"
        case inspect.VarTupleType(item_type):
            return "list of ids" if isinstance(item_type, inspect.IntType) else "list"
        case inspect.DictType():
            return "object"
        case _:
            return "text"


if __name__ == "__main__":
    print(render(), end="")
