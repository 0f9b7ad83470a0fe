"""The config that a training follows: loaded or generated, and checked against the data."""
