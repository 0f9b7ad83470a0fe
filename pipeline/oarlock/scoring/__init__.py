"""Scores that add up over shards, their uncertainty, and the mistakes behind them."""
