"""A rank's step on a GPU: the host queues all of it on one stream, then waits once.

Only device.py calls CUDA. The rest also runs on a CPU, in Triton's interpreter.
"""
