"""Outputs that appear whole or not at all: immutable files, a pointer, and a lease."""
