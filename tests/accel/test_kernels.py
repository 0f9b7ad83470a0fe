"""The kernels that walk whole models, beside NumPy."""

import os
import subprocess
import sys

import numpy
import pytest

from oarlock.accel.cpu import embedding, matrices
from oarlock.accel.shared import adam


@pytest.mark.parametrize("seed", range(20))
def test_draining_sums_its_columns_in_order(seed):
    draw = numpy.random.default_rng(seed)
    table = draw.normal(size=(draw.integers(3, 7), draw.integers(1, 50_000))).astype("float32")
    start, stop = sorted(draw.integers(0, table.shape[1] + 1, 2))
    expected, mine = table.copy(), slice(start, stop)
    expected[-1, mine] = sum(table[:-1, mine])
    expected[:-1, mine] = 0
    adam.drain(table, start, stop)
    numpy.testing.assert_array_equal(table, expected)


@pytest.mark.parametrize("seed", range(40))
def test_a_product_is_numpys(seed):
    draw = numpy.random.default_rng(seed)
    rows, depth, columns = draw.choice([1, 31, 32, 33, 47, 64, 96, 130, 289, 385, 800], 3)
    trans1, trans2 = bool(seed & 1), bool(seed & 2)
    x, y = (
        draw.normal(size=shape).astype("float32") for shape in ((rows, depth), (depth, columns))
    )
    given = x.T.copy() if trans1 else x, y.T.copy() if trans2 else y
    around = numpy.full((rows + 2, columns), numpy.nan, "float32")
    out = around[1:-1] if seed & 4 else None
    found = matrices.Matrices(use_blis=False).gemm(*given, out=out, trans1=trans1, trans2=trans2)
    numpy.testing.assert_allclose(found, x.astype(float) @ y, atol=2e-4)
    assert out is None or (found is out and numpy.isnan(around[[0, -1]]).all())


def test_matrices_that_do_not_fit_are_refused():
    square = numpy.ones((40, 40), "float32")
    with pytest.raises(ValueError, match="not aligned"):
        matrices.Matrices(use_blis=False).gemm(square, square[:35])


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
