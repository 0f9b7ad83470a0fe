"""A call's whole log, added to the end of a file."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from oarlock import log
from oarlock.storage.location import Location

UPLOAD_SECONDS = 30.0


@contextmanager
def logging_to(file: Location) -> Iterator[None]:
    """The file also gets what was said before the block, and the error that ends it."""
    reporter, handler, over = log.reporter(), _LogFile(file), threading.Event()
    for record in list(reporter.records):
        handler.handle(record)

    def keep_uploading() -> None:
        while not over.wait(UPLOAD_SECONDS):
            handler.upload()

    threading.Thread(target=keep_uploading, daemon=True).start()
    try:
        with reporter.handled_by(handler):
            yield
    except BaseException as error:
        for message in log.account_of(error):
            handler.handle(log.record_of(*message))
        raise
    finally:
        over.set()
        handler.upload()
        if not handler.is_whole:
            log.warning(f"{file} lacks lines that could not be written.")


class _LogFile(logging.Handler):
    """A log that cannot be written stops no work."""

    def __init__(self, file: Location) -> None:
        super().__init__()
        self.is_whole = True
        self._file = file
        self._uploading = threading.Lock()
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
        """In one try: an outage is waited for, and reported, by the work itself."""
        if not self._file.is_local:
            with self._uploading, suppress(Exception):
                self.is_whole = False
                system, path = self._file.resolve()
                system.pipe_file(path, b"".join(self._lines))
                self.is_whole = True
