"""A model's predictions: their confidence, `annotate` for files and frames, and `--pick`."""
