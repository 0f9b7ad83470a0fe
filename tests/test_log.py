import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import BufferingHandler
from threading import Barrier

import pytest

from oarlock import InputError, OarlockError, log
from oarlock.runtime.child import Child, Exited
from oarlock.storage.location import Location
from oarlock.storage.logfile import logging_to
from support.commands import run, wait_until

NOISY = """
import logging, warnings

def main(parent):
    logging.getLogger("transformers.loading").warning("from a library's logger")
    warnings.warn_explicit("from a library", FutureWarning, "/env/site-packages/torch/a.py", 1)
    warnings.warn_explicit("[W095] from spaCy", UserWarning, "/env/site-packages/spacy/a.py", 1)
    warnings.warn_explicit("from the user", UserWarning, "functions.py", 7)
"""


def lines_of(file):
    return [line.split(" ", 2)[2] for line in file.read().decode().splitlines()]


def test_blocked_work_still_shows_its_name_progress_and_time_left(capsys):
    with log.Reporter() as reporter, log.phase("Reading", 200, "bytes") as shown:
        shown.done = 50
        line = wait_until(lambda: reporter.records)[0].getMessage()
    assert line.startswith("Reading: 25% (50/200 bytes), 0:0") and line.endswith(" left")
    assert capsys.readouterr().err.splitlines()[0] == line


def test_text_from_files_cannot_drive_the_terminal(capsys):
    log.info("label \x1b[2J\r 100%s")
    assert capsys.readouterr().err == "label \\x1b[2J\\x0d 100%s\n"


def test_messages_are_records_of_pythons_logging(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [kept := BufferingHandler(9)])
    log.warning("careful")
    log.debug("hidden")
    assert [(one.name, one.levelname, one.getMessage()) for one in kept.buffer] == [
        ("oarlock", "WARNING", "careful")
    ]


def test_a_program_that_shows_its_own_log_gets_each_message_once():
    script = "import logging, oarlock.log; logging.basicConfig(); oarlock.log.info('once')"
    assert run(sys.executable, "-c", script).stderr == "INFO:oarlock:once\n"


@pytest.mark.parametrize("place", ["{}", "memory://{}"])
def test_a_log_file_has_what_came_before_the_error_and_earlier_calls(tmp_path, place):
    file = Location.of(place.format(tmp_path / "oarlock.log"))
    for number in "12":
        with log.Reporter(), pytest.raises(InputError):
            log.info(f"before {number}")
            with logging_to(file):
                log.warning("during")
                raise InputError("bad")
    assert lines_of(file) == [
        line for number in "12" for line in (f"before {number}", "Warning: during", "Error: bad")
    ]


def test_calls_in_two_threads_keep_their_own_logs(tmp_path):
    together = Barrier(2, timeout=30)

    def call(name):
        with log.Reporter(), logging_to(file := Location.of(tmp_path / name)):
            together.wait()
            log.info(name)
            together.wait()
        return lines_of(file)

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(call, "ab")) == [["a"], ["b"]]


def test_a_log_that_cannot_be_written_stops_no_work(tmp_path, capsys):
    with log.Reporter(), logging_to(Location.of(tmp_path / "nowhere/oarlock.log")):
        log.info("work")
    assert "lacks lines" in capsys.readouterr().err


def test_a_traceback_shows_where_a_hidden_cause_arose_but_not_what_it_said():
    def refuse(secret):
        raise KeyError(secret)

    with pytest.raises(OarlockError) as caught:
        try:
            refuse("hunter" + "2")
        except KeyError:
            raise OarlockError("refused") from None
    text = log.traceback_of(caught.value)
    assert "KeyError behind it" in text and "in refuse" in text and "hunter2" not in text


def test_in_a_child_only_warnings_about_the_users_work_are_warnings(tmp_path, monkeypatch):
    (tmp_path / "noisy.py").write_text(NOISY)
    monkeypatch.syspath_prepend(tmp_path)
    heard = []
    with Child("noisy") as child:
        while not isinstance(message := child.messages.get(timeout=60), Exited):
            heard.append((logging.getLevelName(message.level), message.line.rpartition(": ")[2]))
    assert heard == [
        ("DEBUG", "from a library's logger"),
        ("DEBUG", "from a library"),
        ("WARNING", "[W095] from spaCy"),
        ("WARNING", "from the user"),
    ]


def test_counts_have_the_right_plural():
    assert [log.plural(n, "text", "are") for n in (0, 1, 2000)] == [
        "0 texts are",
        "1 text is",
        "2,000 texts are",
    ]
    assert (log.plural(1, "worker", "join"), log.plural(1, "GPU")) == ("1 worker joins", "1 GPU")
