"""Where work runs: clusters, workers, child processes, partitions and groups of ranks."""
