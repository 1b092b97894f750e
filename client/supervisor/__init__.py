"""Supervision of the engine process: a lost engine is replaced, and its requests resume from the journal."""
