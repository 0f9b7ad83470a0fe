import shutil
import sys
from pathlib import Path

import pytest

import oarlock
from support.commands import run

SCRIPT = """
import numba
from oarlock.accel.shared import masks
kernel = masks.fill_mask.compiled
print(kernel.stats.cache_path, sum(kernel.stats.cache_hits.values()), repr(numba.config.CACHE_DIR))
"""


@pytest.mark.slow
def test_kernels_are_kept_in_the_users_cache_folder_for_the_next_process(tmp_path):
    env = {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path), "NUMBA_CACHE_DIR": ""}
    for hits in "01":
        ended = run(sys.executable, "-c", SCRIPT, env=env)
        assert ("Compiling the faster code" in ended.stderr) == (hits == "0")
        folder, *rest = ended.stdout.split()
        assert folder.startswith(str(tmp_path)) and rest == [hits, "''"]


@pytest.mark.slow
def test_a_change_in_another_file_of_kernels_has_them_compiled_again(tmp_path):
    copy = shutil.copytree(Path(oarlock.__file__).parent, tmp_path / "oarlock")
    env = {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(tmp_path)}
    hits = []
    for change in ("", "", "# A later version.\n"):
        with open(copy / "accel/cpu/vectors.py", "a") as file:
            file.write(change)
        hits.append(run(sys.executable, "-c", SCRIPT, env=env).stdout.split()[1])
    assert hits == ["0", "1", "0"]
