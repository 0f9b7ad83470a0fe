"""Work cut into partitions that size themselves, and run inline or as Dask tasks."""
