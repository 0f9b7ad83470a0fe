"""From annotation files to a trained, evaluated spaCy model, on a laptop or a cluster.

What is named here is the public interface. Importing it loads none of spaCy, Dask or Prefect.
"""

from importlib import import_module as _import_module

# A package's first import sets its name here, so that must come before the function of that name.
for _package in ("audit", "drift", "evaluate", "preprocess", "run", "train", "tune"):
    _import_module(f"{__name__}.{_package}")

from oarlock.api import (
    annotate,
    audit,
    compare,
    drift,
    evaluate,
    export,
    map,
    preprocess,
    promote,
    run,
    train,
    tune,
)
from oarlock.errors import ClusterError, GateFailed, InputError, Interrupted, OarlockError
from oarlock.results import (
    AuditResult,
    CompareResult,
    CorpusResult,
    DecisionResult,
    DriftResult,
    EvaluateResult,
    ExportResult,
    MapResult,
    RunResult,
    TrainResult,
    TuneResult,
)

__all__ = [
    "AuditResult",
    "ClusterError",
    "CompareResult",
    "CorpusResult",
    "DecisionResult",
    "DriftResult",
    "EvaluateResult",
    "ExportResult",
    "GateFailed",
    "InputError",
    "Interrupted",
    "MapResult",
    "OarlockError",
    "RunResult",
    "TrainResult",
    "TuneResult",
    "annotate",
    "audit",
    "compare",
    "drift",
    "evaluate",
    "export",
    "map",
    "preprocess",
    "promote",
    "run",
    "train",
    "tune",
]
