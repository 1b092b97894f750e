"""The HTTP front door: OpenAI routes, probes and incidents, over an AsyncEngine."""
