"""Heads that are stored in 16 bits."""

import chex
import jax
import jax.numpy as jnp
import jobs
import numpy as np
import optax
import pytest
import reference as ref
from flax import serialization
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import hilbert_head as hh

AXIS = {"vocab_axis": 0}
each_dtype = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
GRAD, HEAD = 1e3 * ref.gpt2(), 0.1 * ref.gaussian(1024, 128)


def stepped(tx, head, grad):
    def step(head, grad):
        return optax.apply_updates(head, tx.update(grad, tx.init(head), head)[0])

    return jax.jit(step)(head, grad)


def spacing(x, dtype):
    """Between the two values of `dtype` that lie on either side of `x`."""
    info = jnp.finfo(dtype)
    return 2.0 ** np.floor(np.log2(np.maximum(np.abs(x), float(info.tiny)))) * float(info.eps)


@pytest.mark.slow(but="lean|paced|(rownorm|sinkhorn)-bfloat16")
@each_dtype
@pytest.mark.parametrize("optimizer", [hh.lean, hh.paced, hh.hilbert, hh.rownorm, hh.sinkhorn])
def test_the_head_lands_on_a_neighbour_and_is_right_on_average(optimizer, dtype):
    tx, head = (
        optimizer(2e-4, **AXIS),
        jnp.asarray(HEAD, dtype),
    )
    exact = ref.wide(ref.once(tx, GRAD))
    found, wanted = ref.wide(stepped(tx, head, GRAD)), ref.wide(head) + exact
    assert (np.abs(found - wanted) <= spacing(wanted, dtype)).all()
    assert np.vdot(found - ref.wide(head), exact) == pytest.approx(np.vdot(exact, exact), rel=0.1)


@each_dtype
def test_an_update_in_16_bits_lands_where_one_in_float32_does(dtype):
    head, grad = jnp.asarray(HEAD, dtype), jnp.zeros(HEAD.shape, dtype)
    tx = hh.paced(1e-3, weight_decay=0.3, **AXIS)
    found = stepped(tx, head, grad)
    chex.assert_trees_all_equal(found, stepped(tx, head, grad.astype("float32")))
    # This update is all weight decay, which is rounded with the rest.
    assert 1 - np.vdot(ref.wide(found), HEAD) / np.vdot(ref.wide(head), HEAD) == pytest.approx(
        3e-4, rel=0.05
    )


@each_dtype
@given(data=st.data())
def test_a_zero_update_stays_zero(dtype, data):
    top = float(jnp.finfo(dtype).max)
    head = jnp.asarray(
        data.draw(arrays("f4", (16, 8), elements=st.floats(-top, top, width=32))), dtype
    )
    tx = hh.paced(0.1, **AXIS)
    assert not tx.update(0 * head, tx.init(head), head)[0].any()


def test_the_rounding_errors_are_independent_between_steps_rows_and_columns():
    tx, head = hh.paced(2.0**-9, weight_decay=1.0, **AXIS), jnp.full((256, 256), 1.5, "bfloat16")
    moved = np.array(ref.steps(tx, [0 * head] * 32, head)) != 0
    assert moved.mean() == pytest.approx(3 / 8, abs=0.002)
    for axis in range(3):
        assert (moved & np.roll(moved, 1, axis)).mean() == pytest.approx(9 / 64, abs=0.002)
        spread = moved.mean(axis).var() * moved.shape[axis]
        assert spread == pytest.approx(3 / 8 * 5 / 8, rel=0.1)


@pytest.mark.mesh
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_the_random_bits_do_not_depend_on_the_mesh_the_orientation_or_the_padding(kind):
    head, options = jnp.asarray(HEAD, "bfloat16"), {"weight_decay": 1.0, "vocab_size": 1024}
    alone = stepped(hh.paced(1e-3, **options, **AXIS), head, 0 * head)
    where = NamedSharding(jax.make_mesh((4, 2), ("a", "b"), (kind,) * 2), P("a", "b"))
    placed = jax.device_put(jnp.pad(head, ((0, 6), (0, 0))).T, where)
    found = stepped(hh.paced(1e-3, vocab_axis=1, **options), placed, 0 * placed)
    assert found.sharding.is_equivalent_to(where, 2)
    np.testing.assert_array_equal(np.asarray(found).T[:1024], alone)
    assert (alone != head).any()


def in_bfloat16(tx):
    params = jobs.initial()
    params["lm_head"] = optax.tree.cast(params["lm_head"], jnp.bfloat16)
    return {"params": params, "state": tx.init(params)}


@pytest.mark.slow(but="1-3e-06")
@pytest.mark.parametrize("rate", [1e-5, 3e-6])
@pytest.mark.parametrize(
    "wrap", [lambda tx: tx, lambda tx: optax.apply_if_finite(optax.MultiSteps(tx, 2), 3)]
)
def test_the_one_line_learns_as_it_does_in_float32(rate, wrap):
    tx = wrap(hh.with_paced_head(optax.set_to_zero(), rate, weight_decay=0))
    narrow = in_bfloat16(tx)
    params = optax.tree.cast(narrow["params"], jnp.float32)
    before, batches = jobs.loss(params, jobs.tokens(0, 1024)), jobs.tokens(1, 4000, 64)
    wide = {"params": params, "state": tx.init(params)}
    found, wanted = (float(before - jobs.train(tx, job, batches)[1][-1]) for job in (narrow, wide))
    assert wanted > 0.005 and found == pytest.approx(wanted, rel=0.1)


def test_a_resumed_run_is_exact():
    tx, batches = (
        hh.with_paced_head(optax.adamw(1e-4), 1e-4, weight_decay=0),
        np.array(jobs.tokens(1, 20, 64)),
    )
    half = jobs.train(tx, in_bfloat16(tx), tuple(batches[:, :10]))[0]
    restored = serialization.from_bytes(in_bfloat16(tx), serialization.to_bytes(half))
    unbroken = jobs.train(tx, in_bfloat16(tx), tuple(batches))[0]
    chex.assert_trees_all_equal(jobs.train(tx, restored, tuple(batches[:, 10:]))[0], unbroken)


def test_a_float32_head_gets_the_program_that_it_would_without_its_parameters():
    tx, grad = hh.paced(0.1, **AXIS), jnp.asarray(GRAD, "bfloat16")

    def operations(params):
        return str(jax.make_jaxpr(lambda x: tx.update(x, tx.init(HEAD), params))(grad))

    assert operations(HEAD) == operations(None) != operations(grad)


@pytest.mark.parametrize(
    ("head", "grad", "options"),
    [
        ("bfloat16", "bfloat16", {}),
        ("float16", "float16", {}),
        ("bfloat16", "float32", {}),
        ("bfloat16", "bfloat16", {"mu_dtype": "float32"}),
    ],
)
@pytest.mark.parametrize("optimizer", [hh.paced, hh.hilbert, hh.rownorm, hh.sinkhorn])
def test_a_16_bit_head_needs_its_parameters(optimizer, head, grad, options):
    tx = optimizer(1e-5, **options, **AXIS)
    with pytest.raises(ValueError, match=r"16 bits.*update\(grads, state, params\)"):
        tx.update(GRAD.astype(grad), tx.init(HEAD.astype(head)))


@each_dtype
def test_without_large_state_the_gradient_shows_that_the_parameters_are_needed(dtype):
    tx = hh.lean(1e-5, **AXIS)
    with pytest.raises(ValueError, match=r"16 bits.*update\(grads, state, params\)"):
        tx.update(GRAD.astype(dtype), tx.init(HEAD.astype(dtype)))


@each_dtype
def test_the_dither_changes_no_stored_value(dtype):
    """Powers of two and subnormal numbers are where the spacing changes."""
    sizes = 2.0 ** np.random.default_rng(0).integers(-24, 4, HEAD.shape)
    values = sizes * (1 + float(jnp.finfo(dtype).eps) * np.round(20 * HEAD))
    head, rate = jnp.asarray(np.sign(HEAD) * values, dtype), float(jnp.finfo(dtype).eps) / 3
    found = ref.wide(stepped(hh.paced(rate, weight_decay=1.0, **AXIS), head, 0 * head))
    wanted = (1 - rate) * ref.wide(head)
    assert (np.abs(found - wanted) < spacing(wanted, dtype)).all()
    assert (found != ref.wide(head)).mean() > 0.2


@each_dtype
@pytest.mark.parametrize(
    ("factor", "least"), [(0.4, 0.4), (0.5, 0.8), (0.6, 0.8), (0.8, 0.8), (2, 0.8)]
)
def test_a_later_factor_keeps_about_its_share(factor, least, dtype):
    head, tx = jnp.asarray(HEAD, dtype), hh.paced(float(jnp.finfo(dtype).eps) / 400, **AXIS)
    grad = ref.gaussian(*HEAD.shape, seed=1)  # Every entry counts, which averages the noise out.
    wanted = factor * ref.wide(ref.once(tx, grad))
    change = ref.wide(stepped(optax.chain(tx, optax.scale(factor)), head, grad)) - ref.wide(head)
    assert least < np.vdot(change, wanted) / np.vdot(wanted, wanted) < 1.2


@pytest.mark.parametrize("beta", [0.9, 0.999])
def test_a_bfloat16_momentum_decays_at_any_beta(beta):
    tx = hh.rownorm(0.1, beta=beta, mu_dtype="bfloat16", **AXIS)
    first = tx.update(HEAD, tx.init(HEAD))[1]
    before, after = (ref.wide(x.momentum) for x in (first, tx.update(0 * HEAD, first)[1]))
    assert 1 - np.vdot(after, before) / np.vdot(before, before) == pytest.approx(1 - beta, rel=0.05)


def test_the_derivative_passes_through_the_rounding():
    tx = hh.paced(1e-5, mu_dtype="float32", **AXIS)

    def derivative(head):
        return jax.grad(lambda x: jnp.vdot(tx.update(x, tx.init(x), head)[0], HEAD))(GRAD)

    assert ref.error(derivative(jnp.asarray(HEAD, "bfloat16")), derivative(HEAD)) < 1e-5
