"""Processes: Dask clusters that are started or joined, child processes, and their threads."""
