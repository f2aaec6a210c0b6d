"""`lean`: its formula on real gradients, its bound on any input, and what it learns."""

import emulation
import hlo
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference as ref
import toys
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import hilbert_head as hh

_TOP = float(np.finfo("float32").max)


def run(grads, axis=0, rate=0.1, **options):
    """The updates of float32 weights, with the tokens on axis 0."""
    tx, grads = hh.lean(rate, vocab_axis=axis, **options), jnp.moveaxis(grads, 1, 1 + axis)
    weights = jnp.zeros(grads.shape[1:])
    found = jax.lax.scan(lambda s, g: tx.update(g, s, weights)[::-1], tx.init(weights), grads)[1]
    return jnp.moveaxis(found, 1 + axis, 1)


updates = jax.jit(run, static_argnums=1)


def worst_error(found, grads):
    return max(map(ref.error, found, ref.lean(grads, 0.1)))


def with_one_direction(share, width, steps=10):
    """A real gradient whose rows all have that share of their energy along one direction."""
    rest = ref.unit(ref.widened(width, rows=256))
    signs = np.sign(ref.gaussian(256, 1) + 1) * ref.unit(ref.gaussian(1, width, seed=1))
    return np.array(ref.bursts((1 - share) ** 0.5 * rest, steps) + share**0.5 * signs, "float32")


@pytest.mark.parametrize("axis", [0, 1])
def test_it_matches_float64_through_two_later_refreshes(axis):
    grads = ref.softmax_gradients(66)
    assert worst_error(updates(grads, axis), grads) < 2e-3


@pytest.mark.slow(but="cuda-768-0-float32|tpu-768-1-bfloat16")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("width", "axis"), [(128, 1), (768, 0), (768, 1), (2048, 0)])
def test_it_matches_float64_on_gpt2s_gradient_at_real_widths(accelerator, width, axis, dtype):
    grads = jnp.asarray(np.array(ref.bursts(ref.widened(width, rows=512), 10)), dtype)
    # A 16-bit update leaves room for its own rounding.
    assert worst_error(updates(grads, axis), grads) < {"float32": 2e-3, "bfloat16": 0.012}[dtype]


@pytest.mark.slow(but="^3")
@pytest.mark.parametrize("width", [1, 3, 4, 5])
def test_a_head_that_is_no_wider_than_the_directions(width):
    grads = ref.softmax_gradients(10, width=width)
    assert worst_error(updates(grads), grads) < 2e-3


def test_spikes_match_float64():
    grads = ref.softmax_gradients(66)
    grads[[0, 5, 30]] *= 1e5
    grads[9, 20] *= 1e6
    grads[11] *= 30
    assert worst_error(updates(grads), grads) < 2e-3


@pytest.mark.slow(but="0.9999-cpu-float32|0.99-cuda-bfloat16")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("platform", ["cpu", *emulation.ACCELERATORS])
@pytest.mark.parametrize("share", [0.5, 0.99, 0.9999, 1])
def test_the_clip_is_safe_and_tight_where_one_direction_cancels(share, platform, dtype):
    """A row's norm after whitening is a small difference of large terms there."""
    grads = np.tile(with_one_direction(share, 1024)[:, :32], (10, 1, 1))
    grads[-1, :8] = 300 * ref.unit(
        grads[-1, :8] + np.logspace(-2, 1, 8)[:, None] * grads[-1, :8, ::-1]
    )
    with emulation.as_on(platform):
        found = updates(jnp.asarray(grads, dtype))
    longest = ref.lengths(ref.finite(found).reshape(-1, 1024)).max()
    assert 0.97 < longest / (8 * 0.1 * 1024**0.5) <= 1


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@given(
    grads=arrays("float32", (3, 9, 6), elements=st.floats(-_TOP, _TOP, width=32)),
    rate=st.sampled_from([1e-7, 0.1]),
)
def test_the_bound_holds_for_any_finite_input_late_in_a_run(platform, grads, rate):
    grads = np.concatenate([ref.gaussian(126, 9, 6), grads])  # The first of them is a refresh.
    with emulation.as_on(platform):
        for steps in (grads, grads[::-1]):
            found = ref.finite(updates(steps, 0, rate))
            assert ref.lengths(found.reshape(-1, 6)).max() <= 8 * rate * 6**0.5


@pytest.mark.parametrize("scale", [2.0**-60, 2.0**30, 2.0**100])
def test_the_gradients_scale_changes_nothing(scale):
    grads = ref.softmax_gradients(66)
    assert ref.error(updates(grads * np.float32(scale)), updates(grads)) < 1e-4


def test_the_directions_stay_orthonormal_under_a_gradient_of_rank_one():
    tx, grad = hh.lean(0.1, vocab_axis=0), with_one_direction(1, 2048, 1)[0]
    state = jax.lax.fori_loop(0, 300, lambda _, x: tx.update(grad, x)[1], tx.init(grad))
    (basis,) = map(ref.wide, state.basis)
    assert np.abs(basis @ basis.T - np.eye(4)).max() < 2e-6
    assert state.energy[0][0] == pytest.approx(1, abs=0.01)


def test_leading_zero_gradients_use_up_none_of_the_first_refreshes():
    grads = ref.softmax_gradients(66)
    late = np.concatenate([0 * grads[:32], grads[:34]])
    tx = hh.lean(0.1, vocab_axis=0)
    state = jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(late[0]), late[:42])[0]
    assert state.refreshes[0] == 8
    assert ref.error(updates(late)[32], updates(grads)[0]) < 1e-5


@pytest.mark.parametrize("every", [2, 4])
def test_gradients_that_are_zero_at_a_fixed_period_still_refresh_it(every):
    tx = optax.chain(optax.apply_every(every), hh.lean(0.1, vocab_axis=0))
    grads = ref.softmax_gradients(130, tokens=64, width=8)
    state = jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(grads[0]), grads)[0]
    assert state[1].refreshes[0] == 8 + 3 + (8 * every < 31)


def test_the_monitor_reports_the_update_that_was_made():
    grads, tx = ref.softmax_gradients(400), hh.lean(0.1, monitor=True, vocab_axis=0)
    grads[-1, 300:302] = np.outer([0.01, -0.01], [1, -1] * 16)
    state, found = jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(grads[0]), grads)
    seen, limit = hh.read_geometry(state), 8 * 0.1 * 32**0.5
    assert ref.diameter(found[-1]) <= seen["diameter_bound"] < 1.01 * ref.diameter(found[-1])
    assert seen["cut_share"] == np.mean(ref.lengths(found[-1]) > 0.999 * limit) > 0
    assert set(seen) == {"count", "diameter_bound", "cut_share"}
    with pytest.raises(ValueError, match="monitor=True"):
        hh.read_geometry(hh.lean(0.1, vocab_axis=0).init(grads[0]))


def test_the_derivative_is_that_of_the_formula():
    grads = ref.softmax_gradients(3, tokens=64, width=8)
    change, weights = grads * ref.gaussian(*grads.shape), ref.gaussian(*grads.shape, seed=1)
    ends = [
        np.vdot(list(ref.lean(ref.wide(grads) + x * change, 0.1)), weights) for x in (1e-6, -1e-6)
    ]
    derivative = jax.jit(jax.grad(lambda x: jnp.vdot(run(x), weights)))(grads)
    assert np.vdot(derivative, change) == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=0.02)


def test_new_tokens_are_learned_sooner_than_by_adam_or_paced():
    found, *others = (toys.loss_of_new_tokens(x(1e-3)) for x in (hh.lean, optax.adam, hh.paced))
    assert found < min(others)


def test_the_state_is_about_half_a_percent_of_adamws():
    params = {"kernel": jax.ShapeDtypeStruct((768, 50257), "float32")}
    states = (jax.eval_shape(x(0.1).init, params) for x in (hh.lean, optax.adamw))
    ours, adamw = (sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(y)) for y in states)
    assert ours < 0.0053 * adamw


@pytest.mark.parametrize("platform", emulation.ACCELERATORS)
def test_it_has_no_loop_that_would_make_the_host_wait(platform):
    tx, grad = hh.lean(0.1), {"kernel": jax.ShapeDtypeStruct((768, 50257), "float32")}
    cost = hlo.traced_cost(tx.update, grad, jax.eval_shape(tx.init, grad), platform=platform)
    assert (cost["trips"], cost["conditional trips"]) == (0, 0)
