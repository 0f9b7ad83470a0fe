"""`oarlock export`: a corpus, or any readable files, as one file."""

from oarlock import spec
from oarlock.formats.record import ReadOptions
from oarlock.formats.writers import OutputFile
from oarlock.model.code import Code
from oarlock.model.loading import TokenizerSpec
from oarlock.preprocess.convert import Converter
from oarlock.preprocess.language import tokenizer_for
from oarlock.preprocess.stage import temporary_corpus
from oarlock.results import ExportResult
from oarlock.runtime.cluster import Cluster
from oarlock.storage.location import Location


def export(options: spec.Export, cluster: Cluster) -> ExportResult:
    """Write the data as one file, as `oarlock export` does."""
    file = OutputFile(Location.of(options.output), options.to)
    if options.lang:
        converter = Converter(TokenizerSpec(options.lang))
    else:
        converter = Converter(tokenizer_for(spec.as_list(options.data), ReadOptions(), Code()))
    with temporary_corpus(options.data, converter, cluster, file.location) as corpus:
        left_out = file.write_corpus(corpus)
    return ExportResult(str(file.location), corpus.docs, list(left_out), left_out)
