"""Sums and messages between ranks, each with a deadline."""
