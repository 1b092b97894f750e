"""The OpenAI-compatible API: request parsing, routes and response bodies."""
