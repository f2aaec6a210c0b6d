"""Row norms from one pass, over the whole range of each type."""

import jax
import numpy as np
import pytest
import reference as ref

from hilbert_head._core.precision import norm_error
from hilbert_head._core.rows import Rows

_TOP = float(np.finfo("float32").max)


def norms_of(x, axis=0):
    """In float64, from the scales and the scaled norms."""
    x = np.moveaxis(x, 0, axis)
    found = jax.jit(Rows.of(x, axis, None, None, [x]).scaled_norms)(x)
    scale, norms = (ref.wide(y).reshape(-1, 1) for y in found)
    return norms / scale


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_real_rows_of_every_size(dtype, axis):
    x = ref.unit(ref.widened(4096)) * np.geomspace(2e-37, 5e33, 1024)[:, None]
    x = np.where(np.abs(x) < 1.2e-38, 0, x).astype(dtype)  # A CPU takes the rest for zero.
    wanted = ref.lengths(x)
    np.testing.assert_allclose(norms_of(x, axis), wanted, rtol=norm_error(4096, "float32") / 2)


def test_one_large_entry_among_many_that_the_second_sum_loses():
    x = np.tile(np.geomspace(1e-6, 1e-3, 64, dtype="float32")[:, None], 16384)
    x[:, 0] = 2.001
    np.testing.assert_allclose(norms_of(x), ref.lengths(x), rtol=norm_error(16384, x.dtype) / 2)


def test_a_row_beyond_the_range_is_never_underrated_or_taken_for_an_infinite_one():
    x = np.float32([[1e34, 0, 0], [_TOP] * 3, [1, np.inf, 0], [1, np.nan, 0], [0, 0, 0]])
    found = norms_of(x)
    assert (ref.finite(found[:2]) >= ref.lengths(x[:2])).all()
    np.testing.assert_array_equal(found[2:, 0], [np.nan, np.nan, 0])


def test_float64():
    x = ref.unit(ref.gpt2()) * np.geomspace(1e-290, 1e250, 1024)[:, None]
    with jax.enable_x64(True):
        found = norms_of(x)
    np.testing.assert_allclose(found[:, 0], np.hypot.reduce(x, axis=1), rtol=1e-13)
