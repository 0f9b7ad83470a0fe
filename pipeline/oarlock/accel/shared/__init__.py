"""Accelerators that serve both devices, and what the others have in common."""
