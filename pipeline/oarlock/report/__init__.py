"""The HTML pages of `run`, `tune`, `evaluate` and `audit`, and their tables and charts."""
