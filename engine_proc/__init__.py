"""The engine process: it schedules steps, watches the ranks, and does no tensor or text work."""
