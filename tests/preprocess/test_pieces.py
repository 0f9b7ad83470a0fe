import subprocess
import sys

SCRIPT = """
import sys
import pyarrow as pa
from oarlock.patches.imports import keep_pandas_unloaded

keep_pandas_unloaded()
table = pa.table({"n": [1]})
assert "pandas" not in sys.modules
assert table.to_pandas()["n"].tolist() == [1]
"""


def test_arrow_loads_pandas_only_when_asked_for_a_data_frame():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, timeout=60)
