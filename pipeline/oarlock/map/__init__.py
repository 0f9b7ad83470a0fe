"""The user's own batch function over a table, with only as many workers as pay."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from oarlock.preprocess import PathLike

if TYPE_CHECKING:
    import pyarrow as pa
    from distributed import Client


@dataclass(frozen=True)
class MapResult:
    output: str
    rows: int
    """Rows written."""
    rejected: list[dict[str, Any]]
    """Input rows that crashed a worker's process twice, and were left out."""
    reason: str
    """Why workers were, or were not, used."""


def map(
    fn: Callable[["pa.RecordBatch"], Any],
    source: "pa.Table | PathLike | Sequence[PathLike]",
    output: PathLike,
    *,
    batch_size: int = 1000,
    version: str | None = None,
    workers: int | None = None,
    client: "Client | None" = None,
) -> MapResult:
    """Call `fn` on record batches of a table or of Parquet files, and write its results in order.

    `fn` returns a record batch, a table, a dict of columns, or None to drop the batch. Oarlock
    cannot tell when a function has changed, so a rerun over Parquet files reuses finished rows
    only if both runs give the same `version`.
    """
    from oarlock.cluster.pool import Pool
    from oarlock.map.stage import run_map
    from oarlock.storage.location import Location

    with Pool(client, workers) as pool:
        return run_map(fn, source, Location.of(output), batch_size, version, pool)
