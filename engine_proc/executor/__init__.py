"""Executors: starting the rank processes, locally or on Ray, and running steps on them."""
