"""`oarlock preprocess`: a corpus of some files, with any corrections."""

from dataclasses import replace

from oarlock import spec
from oarlock.formats.detect import check_options
from oarlock.formats.record import ReadOptions
from oarlock.model.code import Code
from oarlock.model.loading import TokenizerSpec
from oarlock.preprocess.corrections import with_corrections
from oarlock.preprocess.language import tokenizer_for
from oarlock.preprocess.stage import Reading, make_corpus, scratch_folder
from oarlock.results import CorpusResult
from oarlock.runtime.cluster import Cluster
from oarlock.storage.location import Location


def preprocess(options: spec.Preprocess, cluster: Cluster) -> CorpusResult:
    """Make or update a corpus of files."""
    inputs, output = spec.as_list(options.inputs), Location.of(options.output)
    tokenizer = TokenizerSpec.of(options.config, options.lang, Code.read(options.code))
    if not (options.config or options.lang):
        tokenizer = tokenizer_for(inputs, options.part(ReadOptions), tokenizer.code)
    reading = Reading.of(options, tokenizer, options.no_accel)
    check_options(inputs, reading.options)
    if not options.corrections:
        return make_corpus(inputs, output, reading, cluster)
    with scratch_folder(cluster, output) as work:
        reading, counts = with_corrections(reading, options, inputs, work, cluster)
    return replace(make_corpus(inputs, output, reading, cluster), corrections=counts)
