"""The corpus: Parquet parts with one row for each document, and a manifest."""
