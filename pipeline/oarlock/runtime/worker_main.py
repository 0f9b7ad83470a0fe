"""The main module of a spawned Dask worker, which runs before the worker imports Dask."""

from oarlock.patches.imports import collect_seldom

collect_seldom()
