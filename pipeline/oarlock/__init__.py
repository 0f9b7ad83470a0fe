"""From annotation files to a trained, evaluated spaCy model, on a laptop or a cluster.

What is named here is the public interface. Importing it loads none of spaCy, Dask or Prefect.
"""

from oarlock.annotate import annotate
from oarlock.compare import CompareResult, compare
from oarlock.errors import ClusterError, InputError, Interrupted, OarlockError
from oarlock.evaluate import EvaluateResult, evaluate
from oarlock.export import ExportResult, export
from oarlock.map import MapResult, map
from oarlock.preprocess import CorpusResult, preprocess
from oarlock.train import TrainResult, train

__all__ = [
    "ClusterError",
    "CompareResult",
    "CorpusResult",
    "EvaluateResult",
    "ExportResult",
    "InputError",
    "Interrupted",
    "MapResult",
    "OarlockError",
    "TrainResult",
    "annotate",
    "compare",
    "evaluate",
    "export",
    "map",
    "preprocess",
    "train",
]
