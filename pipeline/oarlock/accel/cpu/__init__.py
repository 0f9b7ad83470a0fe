"""Faster paths on a CPU."""
