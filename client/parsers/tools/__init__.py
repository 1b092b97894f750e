"""Tool calling: the formats, and how calls are prompted, constrained and parsed."""

from .formats import check_tool_call_parser

__all__ = ["check_tool_call_parser"]
