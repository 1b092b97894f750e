"""Output processing: the engine's tokens become text deltas, streams and results."""
