"""The engine's decisions. Nothing here has a socket, a clock or a thread, so tests can drive all of it."""
