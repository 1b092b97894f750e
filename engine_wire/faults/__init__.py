"""Fault handling that the client and the engine share: poison-request isolation, incidents and rank progress."""
