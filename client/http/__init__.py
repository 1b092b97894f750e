"""The HTTP server: the OpenAI-compatible API and the operator's endpoints, over an AsyncEngine."""
