"""Faster paths."""
