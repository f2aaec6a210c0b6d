"""`relative_eps`, the floor under each row's RMS."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference as ref
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import hilbert_head as hh

AXIS = {"vocab_axis": 0}


@pytest.mark.parametrize("relative_eps", [0.01, 1, 30])
def test_row_rms_matches_float64(real, relative_eps):
    grads = ref.bursts(real, 5)
    wanted = list(ref.row_rms(grads, 0.9, relative_eps))
    found = ref.steps(hh.scale_by_row_rms(0.9, None, relative_eps=relative_eps, **AXIS), grads)
    assert max(map(ref.error, found, wanted)) < 1e-5
    found = ref.steps(hh.scale_by_row_rms(0.9, 0.5, relative_eps=relative_eps, **AXIS), grads)
    assert max(map(ref.error, found, (x / np.maximum(ref.lengths(x), 0.5) for x in wanted))) < 1e-5


@pytest.mark.parametrize("options", [{}, {"carry": False, "clip": 8}])
def test_paced_matches_float64(real, options):
    grads = ref.bursts(real, 18)
    found = ref.steps(hh.paced(0.01, relative_eps=1, **options, **AXIS), grads)
    assert max(
        map(ref.error, found, ref.paced(grads, 0.01, relative_eps=1, **options))
    ) < ref.limit(1e-4)


@pytest.mark.slow
def test_paced_at_a_real_width_as_on_an_accelerator(accelerator):
    grads = ref.bursts(ref.widened(768), 3)
    found = ref.steps(hh.paced(0.01, relative_eps=1, **AXIS), grads)
    limit = {"cuda": 0.005, "tpu": 0.04}[accelerator]
    assert max(map(ref.error, found, ref.paced(grads, 0.01, relative_eps=1))) < limit


def test_a_quiet_rows_update_shrinks_with_its_gradient():
    quiet = (ref.lengths(ref.gpt2()) < 1e-3 * ref.lengths(ref.gpt2()).mean())[:, 0]

    def moved(**options):
        tx = hh.scale_by_row_rms(clip=None, **options, **AXIS)
        return ref.lengths(ref.once(tx, ref.gpt2()))[quiet]

    assert np.median(moved()) > 0.5
    assert moved(relative_eps=1).max() < 0.01


def test_zero_changes_nothing_even_if_traced_and_the_state_is_the_same():
    x = jnp.asarray(ref.small())

    def step(**options):
        tx = hh.scale_by_row_rms(**options, **AXIS)
        return tx.update(x, tx.init(x))

    chex.assert_trees_all_equal(step(relative_eps=jnp.zeros(())), step(relative_eps=0), step())
    chex.assert_trees_all_equal(step(relative_eps=2)[1], step()[1])


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_gradients_scale_has_no_effect(scale):
    tx, grads = hh.paced(0.1, relative_eps=1, **AXIS), ref.bursts(ref.small(), 3)
    found = ref.steps(tx, [grad * np.float32(scale) for grad in grads])
    assert max(map(ref.error, found, ref.steps(tx, grads))) < ref.limit(1e-4)


@jax.jit
def _run(grads, relative_eps):
    tx = hh.paced(0.1, relative_eps=relative_eps, vocab_size=7, **AXIS)
    return jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(grads[0]), grads)[1]


@given(
    arrays(
        "float32", (3, 9, 4), elements=st.floats(allow_nan=False, allow_infinity=False, width=32)
    ),
    st.sampled_from([1e-30, 0.1, 1.0, 1e6, 1e38]),
)
def test_the_bound_holds_for_any_finite_input(grads, relative_eps):
    found = ref.wide(_run(grads, relative_eps))
    assert np.isfinite(found).all()
    assert max(ref.diameter(step[:7]) for step in found) <= 2 * 4**0.5 * 0.1
