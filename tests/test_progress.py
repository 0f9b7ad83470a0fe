from oarlock import progress
from support.commands import wait_until


def test_blocked_work_still_shows_its_name_progress_and_time_left(capsys):
    lines = []
    with progress.listening(lines.append), progress.phase("Reading", 200, "bytes") as shown:
        shown.done = 50
        wait_until(lambda: lines)
    assert lines[0].startswith("Reading: 25% (50/200 bytes), 0:0") and lines[0].endswith(" left")
    assert capsys.readouterr().err.splitlines() == lines


def test_text_from_files_cannot_drive_the_terminal(capsys):
    progress.say("label \x1b[2J\r")
    assert capsys.readouterr().err == "label \\x1b[2J\\x0d\n"
