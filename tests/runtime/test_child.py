from oarlock.runtime.child import Child, Exited

UNREADABLE = """
import time

class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)

def main(parent):
    parent.send(Unreadable())
    time.sleep(60)
"""


def test_a_message_that_cannot_be_read_ends_the_wait_for_it(tmp_path, monkeypatch):
    (tmp_path / "unreadable.py").write_text(UNREADABLE)
    monkeypatch.syspath_prepend(tmp_path)
    with Child("unreadable") as child:
        heard = child.messages.get(timeout=30)
    assert isinstance(heard, Exited) and "cannot be read" in str(heard)
