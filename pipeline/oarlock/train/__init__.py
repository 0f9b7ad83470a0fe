"""Training as the client sees it: the output folder, reuse or resume, and groups of ranks."""
