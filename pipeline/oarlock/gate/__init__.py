"""Whether a new model may replace the current one."""
