"""Sampling in Triton, with one program for each row. It follows `Chain`, ties included.

`plain` ends every step's graph. It draws for the commonest chains, and sets the other rows aside for `chains`.
"""
