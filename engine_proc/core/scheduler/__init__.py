"""Continuous batching: which requests run in each step, and what a committed step does to them."""
