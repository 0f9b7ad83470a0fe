"""Groups of child processes on Dask workers, which start, report and end together."""
