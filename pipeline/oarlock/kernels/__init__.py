"""Loops that Numba compiles. They check no bounds: their callers size every array."""
