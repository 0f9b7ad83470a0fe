"""A quick look at inputs, so that a plain mistake is reported before a server or cluster starts."""

from contextlib import suppress
from itertools import islice

from oarlock.cluster.pool import Pool
from oarlock.formats.detect import READERS, detect
from oarlock.formats.record import NotAnnotations, Rejected
from oarlock.formats.sources import Source, find_sources
from oarlock.formats.view import View
from oarlock.preprocess.any_data import scratch_folder
from oarlock.preprocess.convert import text_of
from oarlock.preprocess.stage import Reading, make_corpus
from oarlock.preprocess.survey import is_large

MOST_FILES = 20


def glance(inputs: list[str], reading: Reading) -> None:
    small = (source for source in find_sources(inputs) if not is_large(source))
    for source in islice(small, MOST_FILES):
        if not _has_a_record(source, reading):
            # Reading it for real gives the message.
            with Pool(workers=1) as pool, scratch_folder(pool, None) as scratch:
                make_corpus([source.location.url], scratch, reading, pool)


def _has_a_record(source: Source, reading: Reading) -> bool:
    try:
        layout = detect(source, reading.options)
    except NotAnnotations:
        return not source.named
    reader = READERS[layout.format]
    for _, raw in reader.scan(View(source, layout)):
        with suppress(Rejected):
            return bool(text_of(reader.parse(raw, layout), None))
    return False
