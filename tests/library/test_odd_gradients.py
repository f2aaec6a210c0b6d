"""Gradients that are not finite, that spike, or that stop, in every optimizer."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference as ref
from catalogue import make

import hilbert_head as hh

OPTIMIZERS = ["lean", "paced", "paced_no_carry", "paced_floored", "hilbert", "rownorm", "sinkhorn"]
each_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)
GRADS = ref.softmax_gradients(320, tokens=288, width=16)
_COMPILED = {}


def updates(name, grads=GRADS):
    if name not in _COMPILED:
        tx = make(name, vocab_axis=0)
        _COMPILED[name] = jax.jit(
            lambda x: jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(x[0]), x)[1]
        )
    return ref.finite(_COMPILED[name](grads))


def scaled(factor, steps, rows=slice(None)):
    grads = GRADS.copy()
    grads[steps, rows] *= np.float32(factor)
    return grads


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", [*OPTIMIZERS, "row_rms", "running_gram", "limit_diameter"])
def test_a_bad_gradient_shows_and_leaves_the_state_as_it_was(name, bad):
    tx = make(name, vocab_axis=0)
    state, update, broken = tx.init(GRADS[0]), jax.jit(tx.update), GRADS[0].copy()
    broken[200, 15] = bad
    for grad in GRADS[:10]:  # The ninth and tenth steps do not refresh a preconditioner.
        step, after = update(broken, state)
        assert np.isnan(step).all()
        chex.assert_trees_all_equal(after, state)
        state = update(grad, state)[1]


def test_zero_nans_after_the_optimizer_skips_just_that_step():
    tx, grads = optax.chain(hh.paced(0.1, vocab_axis=0), optax.zero_nans()), GRADS[:4].copy()
    grads[2, 3, 4] = np.nan
    found = ref.steps(tx, grads)
    assert not found.pop(2).any()
    np.testing.assert_array_equal(found, ref.steps(tx, grads[[0, 1, 3]]))


def test_a_bad_gradient_in_one_head_does_not_reach_another():
    tx = hh.paced(0.1, vocab_axis=0)
    found = ref.steps(
        tx, [{"a": x, "b": x * gain} for x, gain in zip(GRADS, (1, np.nan, 1), strict=False)]
    )
    assert ref.error([x["a"] for x in found], ref.steps(tx, GRADS[:3])) < 1e-6
    assert np.isfinite(found[2]["b"]).all()


@pytest.mark.slow(
    but=r"(-(1|200)-10000.0|-0-1e.30)-(paced|lean)$|None, None\)-200-10000.0-(?!paced)"
)
@each_optimizer
@pytest.mark.parametrize("size", [1e4, 1e8, 1e30])
@pytest.mark.parametrize("step", [0, 1, 7, 200])
@pytest.mark.parametrize("rows", [slice(None), slice(0, 1), slice(20, 21)], ids=str)
def test_after_a_spike_updates_are_back_within_50_steps(name, size, step, rows):
    later = slice(step + 50, step + 100)
    found, usual = updates(name, scaled(size, step, rows))[later], updates(name)[later]
    for part in (slice(None), rows, slice(100, 144)):  # All rows, those that spiked, and rare ones.
        assert ref.rms(found[:, part]) > 0.8 * ref.rms(usual[:, part])
    # A normalised update has its size whatever it holds, so it must also point the right way.
    assert np.vdot(found, usual) > 0.8 * np.vdot(usual, usual)


@pytest.mark.slow(but="(paced|lean)$|^(1-0|30-30)-10000.0-(?!paced)")
@each_optimizer
@pytest.mark.parametrize("size", [1e4, 1e30])
@pytest.mark.parametrize(("before", "after"), [(1, 0), (0, 1), (30, 30)])
def test_a_first_spike_stalls_nothing_wherever_zeros_stand_around_it(name, size, before, after):
    calm, start = scaled(0, slice(before + 1 + after)), before + after
    spiked = calm.copy()
    spiked[before] = np.float32(size) * GRADS[before]
    found, usual = (updates(name, x)[start + 50 : start + 100] for x in (spiked, calm))
    assert np.vdot(found, usual) > 0.8 * np.vdot(usual, usual)
    assert np.vdot(found, usual) > 0.8 * np.linalg.norm(found) * np.linalg.norm(usual)


@pytest.mark.slow(but="(paced|lean)$")
@each_optimizer
@pytest.mark.parametrize("size", [5, 20, 100, 900])
def test_nor_does_a_moderate_spike(name, size):
    found, usual = (updates(name, x)[260:] for x in (scaled(size, 200), GRADS))
    assert ref.rms(found) > 0.8 * ref.rms(usual)
    assert np.vdot(found, usual) > 0.7 * np.vdot(usual, usual)


@pytest.mark.parametrize("name", [*OPTIMIZERS, "row_rms", "running_gram"])
def test_with_a_count_that_was_set_by_hand_the_first_step_is_a_first_step(name):
    tx = make(name, vocab_axis=0, **{"max_shift": 0} if name == "hilbert" else {})
    fresh, update = tx.init(GRADS[0]), jax.jit(tx.update)
    found = update(GRADS[0], fresh._replace(count=jnp.int32(300)))[0]
    assert ref.error(found, update(GRADS[0], fresh)[0]) < 0.01  # `rownorm`'s ε follows the count.


@pytest.mark.slow(but="(paced|lean)$|^10000.0-(?!paced)")
@each_optimizer
@pytest.mark.parametrize("rise", [1e2, 1e4, 1e20])
def test_a_lasting_rise_is_followed(name, rise):
    found, usual = updates(name, scaled(rise, slice(100, None)))[200:], updates(name)[200:]
    assert 0.5 < ref.rms(found) / ref.rms(usual) < 2
    assert np.vdot(found, usual) > 0.7 * np.linalg.norm(found) * np.linalg.norm(usual)


def test_late_in_a_run_the_running_rms_reaches_a_lasting_rise():
    tx, grad = hh.scale_by_row_rms(0.999, None, vocab_axis=0), GRADS[0]
    state = tx.update(grad, tx.init(grad))[1]._replace(count=jnp.int32(10**6))
    state = jax.lax.fori_loop(0, 4000, lambda _, x: tx.update(1e4 * grad, x)[1], state)
    np.testing.assert_allclose(state.row_rms[0], 1e4 * ref.lengths(grad), rtol=0.05)


@pytest.mark.parametrize("name", ["paced", "rownorm", "sinkhorn"])
def test_spikes_match_float64(name):
    grads = scaled(1e5, [0, 5])
    grads[9, 20] *= 1e6
    grads[11] *= 30
    assert max(
        map(ref.error, updates(name, grads), getattr(ref, name)(grads[:14], 0.1))
    ) < ref.limit(1e-4)


@each_optimizer
def test_with_no_gradient_the_head_comes_to_rest_and_then_starts_again(name):
    found, usual = updates(name, scaled(0, slice(50, 200))), updates(name)
    assert ref.rms(found[90:200]) < 1e-3 * ref.rms(usual[:50])
    assert np.vdot(found[250:], usual[250:]) > 0.8 * np.vdot(usual[250:], usual[250:])


@each_optimizer
def test_rows_that_are_masked_in_mid_run_come_to_rest(name):
    found = updates(name, scaled(0, slice(50, None), slice(0, None, 2)))
    assert ref.rms(found[150:, ::2]) < 0.01 * ref.rms(found[150:, 1::2])


@pytest.mark.slow(but="^(?!hilbert)")
@each_optimizer
def test_rows_that_are_unmasked_in_mid_run_start_to_move(name):
    grads = scaled(0, slice(100), slice(100))
    grads[100:, 100:] = 0
    found = updates(name, grads)
    assert ref.rms(found[150:, :100]) > 0.5 * ref.rms(updates(name)[150:, :100])
