"""The syntaxes of a call's arguments. Each is written, read into JSON, and constrained to a schema."""
