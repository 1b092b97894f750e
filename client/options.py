"""Builds the EngineConfig from keywords, with the checks that need no file and so come before any download."""

from collections.abc import Mapping
from typing import Any

from engine_wire.errors import InvalidRequestError, StartupError
from engine_wire.options.config import EngineConfig
from engine_wire.options.fields import check_encodable, convert, respelled, suggestion, to_plain

from .parsers.reasoning import check_reasoning_parser
from .parsers.tools import check_tool_call_parser


def engine_config(options: Mapping[str, Any]) -> EngineConfig:
    try:
        values = respelled(to_plain(options), EngineConfig)
        config = convert(values, EngineConfig)
        check_encodable(values)
    except InvalidRequestError as error:
        names = EngineConfig.__struct_fields__
        hint = suggestion(error.param, names) if error.param and error.param not in names else ""
        raise StartupError(f"Invalid option: {error}{'.' * bool(hint)}{hint}") from None
    check_reasoning_parser(config.reasoning_parser)
    check_tool_call_parser(config.tool_call_parser)
    return config
