"""`sinkhorn`: the rule, its mask, and its bound."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference as ref
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import hilbert_head as hh


@pytest.mark.slow(but="options0-0|options1-1")
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("options", [{}, {"beta": 0.5, "update_rms": 1.0, "threshold": 0.1}])
def test_it_matches_float64(real, axis, options):
    grads = ref.bursts(real, 6)
    tx = hh.sinkhorn(0.01, vocab_axis=axis, **options)
    found = [x.swapaxes(0, axis) for x in ref.steps(tx, [g.swapaxes(0, axis) for g in grads])]
    assert max(map(ref.error, found, ref.sinkhorn(grads, 0.01, **options))) < 1e-5


@pytest.mark.parametrize("width", [768, 4096])
def test_a_real_width_with_columns_of_very_different_sizes(width):
    x = (ref.widened(width) * np.geomspace(1, 1e-8, width)).astype(np.float32)
    found = ref.once(hh.sinkhorn(1.0, vocab_axis=0), x)
    margin = ref.lengths(found).max() / (0.18 * width**0.5)  # The bound's room for rounding.
    assert 0.9999 < margin < 1
    assert ref.error(found, margin * next(ref.sinkhorn([x], 1.0))) < 2e-6


def test_quiet_rows_stay_and_the_rest_are_balanced(real):
    found = ref.once(hh.sinkhorn(1.0, threshold=0.05, update_rms=1.0, vocab_axis=0), real)
    quiet = (ref.lengths(real) <= 0.05 * ref.lengths(real).mean())[:, 0]
    assert quiet.any()
    assert not found[quiet].any()
    for axis in (0, 1):
        np.testing.assert_allclose(np.sqrt(np.mean(found[~quiet] ** 2, axis)), 1, rtol=0.01)


@pytest.mark.parametrize("scale", [1e-25, 1e30])
def test_the_gradients_scale_has_no_effect(scale):
    tx, grads = hh.sinkhorn(0.1, vocab_axis=0), ref.bursts(ref.small(), 3)
    found = ref.steps(tx, [grad * np.float32(scale) for grad in grads])
    assert max(map(ref.error, found, ref.steps(tx, grads))) < 1e-5


@functools.partial(jax.jit, static_argnames="vocab_size")
def _run(grads, rate, threshold, vocab_size):
    tx = hh.sinkhorn(rate, threshold=threshold, vocab_axis=0, vocab_size=vocab_size)
    weights = ref.wide_weights(grads[0])
    return jax.lax.scan(lambda s, g: tx.update(g, s, weights)[::-1], tx.init(grads[0]), grads)[1]


@pytest.mark.parametrize(
    ("shape", "dtype", "vocab_size"),
    [
        ((2, 1), "float32", None),
        ((3, 12), "bfloat16", None),
        ((9, 2), "float16", 7),
        ((40, 16), "float32", 35),
    ],
)
@given(data=st.data(), rate=st.floats(1e-9, 10), threshold=st.sampled_from([0.0, 1e-3]))
def test_the_bound_holds_for_any_finite_input(shape, dtype, vocab_size, data, rate, threshold):
    top = float(jnp.finfo(dtype).max)
    grads = data.draw(arrays("float32", (3, *shape), elements=st.floats(-top, top, width=32)))
    found = ref.wide(_run(jnp.asarray(grads, dtype), rate, threshold, vocab_size))
    assert np.isfinite(found).all()
    for step in found:
        assert ref.diameter(step[:vocab_size]) <= 2 * 0.18 * shape[1] ** 0.5 * rate


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_opposite_rows_reach_the_bound_and_do_not_pass_it(dtype):
    x = 100 * ref.unit(ref.widened(768, 256))
    found = ref.once(hh.sinkhorn(0.37, vocab_axis=0), jnp.asarray(np.r_[x, -x], dtype))
    assert 0.98 < ref.diameter(found) / (2 * 0.18 * 768**0.5 * 0.37) <= 1


def test_weight_decay_is_decoupled():
    grad, params = ref.small(), ref.gaussian(300, 16)
    found = ref.steps(hh.sinkhorn(0.1, weight_decay=0.5, vocab_axis=0), [grad], params)[0]
    assert ref.error(found, next(ref.sinkhorn([grad], 0.1)) - 0.05 * params) < 1e-5
