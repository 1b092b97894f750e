"""Reasoning parsers: they take a model's thoughts out of its reply. formats.py has the markers of each family."""

from .formats import check_reasoning_parser

__all__ = ["check_reasoning_parser"]
