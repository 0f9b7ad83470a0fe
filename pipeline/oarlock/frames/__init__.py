"""Data frames and other objects in memory, where the functions otherwise take paths."""
