"""Structured output: constraints are compiled to llguidance grammars, and tried in a separate process."""
