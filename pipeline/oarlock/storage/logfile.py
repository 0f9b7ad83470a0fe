"""A call's whole log, added to the end of a file."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from oarlock import log
from oarlock.storage.location import Location
from oarlock.storage.outages import has_given_up
from oarlock.threads import every

UPLOAD_SECONDS = 30.0


@contextmanager
def logging_to(file: Location) -> Iterator[None]:
    """Add the log to a file, with what was logged before the block and any error that ends it."""
    reporter = log.reporter()
    handler = _LogFile(file)
    for record in list(reporter.records):
        handler.handle(record)
    try:
        with reporter.handled_by(handler), every(UPLOAD_SECONDS, handler.upload):
            yield
    except BaseException as error:
        for message in log.account_of(error):
            handler.handle(log.record_of(*message))
        raise
    finally:
        handler.upload()
        if not handler.is_whole:
            log.warning(f"{file} lacks lines that could not be written.")


class _LogFile(logging.Handler):
    """A handler that adds lines to a file. A log that cannot be written stops no work."""

    def __init__(self, file: Location) -> None:
        super().__init__()
        self.is_whole = True
        self._file = file
        # An object store cannot add to a file, so there the whole is written again and again.
        self._lines = [] if file.is_local or not file.exists() else [file.read()]

    def emit(self, record: logging.LogRecord) -> None:
        moment = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.created))
        line = f"{moment} {log.line_of(record)}\n".encode(errors="backslashreplace")
        if not self._file.is_local:
            self._lines.append(line)
            return
        try:
            with open(self._file.path, "ab") as stream:
                stream.write(line)
        except OSError:
            self.is_whole = False

    def upload(self) -> None:
        """Write the whole log to a remote file.

        It tries only once, because the work itself waits for an outage and reports it.
        """
        if not self._file.is_local:
            self.is_whole = False
            if has_given_up():
                return
            with suppress(Exception):
                system, path = self._file.resolve()
                # Unlike this, s3fs's `pipe_file` has no deadline.
                with system.open(path, "wb") as stream:
                    stream.write(b"".join(self._lines))
                self.is_whole = True
