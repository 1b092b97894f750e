"""The local executor (`mp`): ranks are child processes on the engine's host."""
