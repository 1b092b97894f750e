"""Metrics, the status page's history, and logging."""
