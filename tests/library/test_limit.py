"""`limit_diameter`: the bound, and the books."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference as ref
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import hilbert_head as hh

AXIS = {"vocab_axis": 0}
DTYPES = ["float16", "bfloat16", "float32", "float64"]


@pytest.mark.parametrize(("carry", "beta"), [(True, 0), (False, 0), (True, 0.4)])
def test_matches_float64(real, carry, beta):
    grads = ref.bursts(real, 6) + [0 * real] * 40
    limit = 2 * float(np.quantile(ref.lengths(real), 0.7))
    found = ref.steps(hh.limit_diameter(limit, carry=carry, beta=beta, **AXIS), grads)
    for step, wanted in zip(found, ref.limited(grads, limit / 2, carry, beta), strict=True):
        np.testing.assert_allclose(step, wanted, atol=2e-4 * limit)
    assert beta or not found[-1].any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_that_fit_pass_unchanged(dtype):
    with jax.enable_x64(dtype == "float64"):
        x = jnp.asarray(ref.unit(ref.small()) * np.linspace(0.98, 1.02, 300)[:, None], dtype)
        tx = hh.limit_diameter(2.0, **AXIS)
        step, state = jax.device_get(tx.update(x, tx.init(x)))
    fits = ref.lengths(x)[:, 0] < 0.99999
    np.testing.assert_array_equal(step[fits], np.asarray(x)[fits])
    assert not state.debt[fits].any()
    assert ref.lengths(step).max() <= 1
    assert state.cut_share == pytest.approx(1 - fits.mean(), abs=1.1 / 300)


@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_steps_and_debt_add_up_to_the_input(dtype):
    grads = [jnp.asarray(np.clip(x, -1, 1), dtype) for x in ref.bursts(ref.unit(ref.small()), 8)]
    tx = hh.limit_diameter(2.0, mu_dtype="float32", **AXIS)
    state, update, balance = tx.init(grads[0]), jax.jit(tx.update), 0
    for grad in grads + [0 * grads[0]] * 30:
        step, state = update(grad, state)
        balance += ref.wide(grad) - ref.wide(step)
        np.testing.assert_allclose(state.debt, balance, atol=2e-5)
        assert state.largest_debt == pytest.approx(ref.lengths(balance).max(), abs=0.05)
    assert not step.any()


@pytest.mark.parametrize("size", [100, 1e30, 3e38])
def test_a_row_owes_at_most_32_steps(size):
    burst = np.float32([[0.6 * size, -0.8 * size]])
    found = np.array(ref.steps(hh.limit_diameter(2e-3, **AXIS), [burst] + [0 * burst] * 35))
    np.testing.assert_allclose(found[:33, 0], [[6e-4, -8e-4]] * 33, rtol=1e-3)
    assert not found[34:].any()


@functools.partial(jax.jit, static_argnames="carry")
def _run(grads, limits, carry):
    tx = hh.limit_diameter(lambda count: limits[count], carry=carry, **AXIS)
    return jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(grads[0]), grads)[1]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "carry"), [((2, 1), True), ((3, 12), True), ((5, 3), False)])
@given(data=st.data(), limits=arrays(np.float32, 3, elements=st.floats(0, 1024, width=32)))
def test_the_bound_holds_for_any_finite_input_and_schedule(dtype, shape, carry, data, limits):
    top, bits = float(jnp.finfo(dtype).max), 64 if dtype == "float64" else 32
    grads = data.draw(
        arrays(f"float{bits}", (3, *shape), elements=st.floats(-top, top, width=bits))
    )
    with jax.enable_x64(dtype == "float64"):
        found = jax.device_get(_run(jnp.asarray(grads, dtype), limits, carry))
    assert found.dtype == dtype
    for step, limit in zip(found, limits, strict=True):
        assert ref.lengths(step).max() <= ref.wide(limit) / 2


def test_read_geometry_shows_how_hard_the_limit_works():
    x = {"weight": np.float32([[0.5], [3.5], [0.1], [2.0], [9.0]])}
    tx = optax.chain(optax.scale(1.0), hh.limit_diameter(2.0, vocab_size=4))
    assert np.isnan(list(hh.read_geometry(tx.init(x)).values())).all()
    seen = hh.read_geometry(tx.update(x, tx.init(x))[1])
    assert seen == pytest.approx({"cut_share": 0.5, "largest_debt": 2.5}, rel=1e-4)


def test_a_head_and_its_bias_after_adamw(real):
    grads = [{"kernel": x.T, "bias": x[:, 0]} for x in ref.bursts(real, 4)]
    limit = optax.linear_schedule(0.01, 0.001, 3)
    tx = optax.chain(optax.adamw(0.1), hh.limit_diameter(limit, vocab_axis=1, vocab_size=1000))
    for count, step in enumerate(ref.steps(tx, grads, grads[0])):
        for rows in (step["kernel"].T, step["bias"][:, None]):
            assert 0.8 * limit(count) < ref.diameter(rows[:1000]) <= limit(count)
            assert not rows[1000:].any()
