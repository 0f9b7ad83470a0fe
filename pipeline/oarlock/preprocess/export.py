"""`oarlock export`: a corpus, or any readable files, as one file."""

from oarlock import spec
from oarlock.formats.writers import OutputFile
from oarlock.model.code import Code
from oarlock.model.loading import TokenizerSpec
from oarlock.preprocess.convert import Converter
from oarlock.preprocess.stage import temporary_corpus
from oarlock.results import ExportResult
from oarlock.runtime.cluster import Cluster
from oarlock.storage.location import Location


def export(options: spec.Export, cluster: Cluster) -> ExportResult:
    """Write the data as one file, as `oarlock export` does."""
    file = OutputFile(Location.of(options.output), options.to)
    converter = Converter(TokenizerSpec.of(None, options.lang, Code()))
    with temporary_corpus(options.data, converter, cluster, file.location) as corpus:
        return ExportResult(str(file.location), corpus.docs, file.write_corpus(corpus))
