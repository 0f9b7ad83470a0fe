"""Loops that Numba compiles. They check no bounds: their callers size every array."""

LINE = 16
"""Floats in a cache line."""
