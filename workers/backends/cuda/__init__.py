"""The CUDA backend. The host queues a whole step on one stream, then waits once.

Only device.py calls CUDA. The rest also runs on a CPU, in Triton's interpreter.
"""
