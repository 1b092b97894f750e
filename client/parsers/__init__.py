"""Parsers that extract structure, such as tool calls, from generated text."""
