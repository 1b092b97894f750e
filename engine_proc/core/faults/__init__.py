"""Fault detection, diagnosis and the choice of a recovery action, for the ranks."""
