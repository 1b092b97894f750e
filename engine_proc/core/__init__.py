"""Scheduling, KV cache management and fault policy. With no socket, clock or thread, all of it can be simulated."""
