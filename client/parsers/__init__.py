"""Parsers of generated text, such as tool calls."""
