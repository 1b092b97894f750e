"""Structured output: constraints are compiled to llguidance grammars, and validated in a separate process."""
