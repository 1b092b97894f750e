"""The engine process: it schedules steps, supervises the ranks, and does no tensor or text work."""
