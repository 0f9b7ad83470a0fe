"""The kernels that walk whole models, beside NumPy."""

import os
import subprocess
import sys

import numpy
import pytest

from oarlock.accel.cpu import embedding
from oarlock.accel.shared import adam


@pytest.mark.parametrize("seed", range(20))
def test_draining_sums_its_columns_in_order(seed):
    draw = numpy.random.default_rng(seed)
    table = draw.normal(size=(draw.integers(2, 6), draw.integers(1, 9000))).astype("float32")
    start, stop = sorted(draw.integers(0, table.shape[1] + 1, 2))
    expected, mine = table.copy(), slice(start, stop)
    expected[-1, mine] = sum(table[:-1, mine])
    expected[:-1, mine] = 0
    adam.drain(table, start, stop)
    numpy.testing.assert_array_equal(table, expected)


@pytest.mark.parametrize("rows", [0, 1, 2, 500])
def test_equal_rows_get_one_number(rows):
    draw = numpy.random.default_rng(rows)
    table = draw.choice(numpy.array([0, 1, 1_000_003, 2**64 - 1], "uint64"), (rows, 3))
    words = embedding.Words(*table.shape)
    numbers = numpy.concatenate([words.numbers_of(some) for some in (table[:9], table[9:])])
    assert words.count == len(numpy.unique(table, axis=0))
    numpy.testing.assert_array_equal(words.features[numbers], table)


@pytest.mark.slow
def test_kernels_work_where_no_folder_takes_their_cache(tmp_path):
    (tmp_path / "file").touch()
    nowhere = {
        "NUMBA_CACHE_DIR": str(tmp_path / "file/cache"),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    script = "from oarlock.accel.shared.masks import *; print(fill_mask.compiled.stats.cache_path)"
    said = subprocess.check_output([sys.executable, "-c", script], env={**os.environ, **nowhere})
    assert said.strip() == b"None"
