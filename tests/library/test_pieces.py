"""Each piece against its float64 reference."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference as ref

import hilbert_head as hh


def test_center_rows(real):
    shifted = real + np.abs(real).max() / 100
    assert ref.error(ref.once(hh.center_rows(vocab_axis=0), shifted), ref.centre(shifted)) < 1e-5


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_centring_does_not_swamp_rare_rows_with_residue(dtype):
    grad = jnp.asarray(np.r_[ref.centre(ref.small()), np.zeros((5, 16))], dtype)
    tx = optax.chain(hh.center_rows(vocab_axis=0), hh.normalize_rows(vocab_axis=0))
    assert not ref.wide(ref.once(tx, grad))[-5:].any()


@pytest.mark.parametrize("steps", [1, 5, 7])
@pytest.mark.parametrize("axis", [0, 1])
def test_newton_schulz(real, steps, axis):
    tx = hh.scale_by_newton_schulz(steps, vocab_axis=axis)
    found = ref.once(tx, np.moveaxis(real, 0, axis))
    assert ref.error(np.moveaxis(found, axis, 0), ref.newton_schulz(real, steps)) < ref.limit(
        4e-3, on_gpu=0.01
    )


@pytest.mark.parametrize("axis", [0, 1])
def test_newton_schulz_at_an_odd_shape(axis):
    x = np.concatenate(np.split(ref.momentum()[:4095], 3), axis=1)[:, :150]
    found = ref.once(hh.scale_by_newton_schulz(vocab_axis=axis), np.moveaxis(x, 0, axis))
    assert ref.error(np.moveaxis(found, axis, 0), ref.newton_schulz(x)) < 1e-4


def test_any_number_of_steps_is_stable():
    @jax.jit
    def run(x, steps):
        return hh.scale_by_newton_schulz(steps, vocab_axis=0).update(x, ())[0]

    x = ref.gpt2()
    for matrix in (x, np.outer(x[:, 0], x[0]), np.tile(x[:2], (512, 1))):
        for steps in (1, 4, 5, 6, 10, 12, 31, 100):
            assert 0.6 < np.linalg.norm(ref.wide(run(matrix, steps)), 2) < 1.25


def test_normalize_rows(real):
    real[3], real[4], real[5] = 0, real[0] * 1e-25, real[0] * 1e30
    found = ref.once(hh.normalize_rows(vocab_axis=0), real)
    np.testing.assert_allclose(found, ref.unit(real), atol=1e-6)


def test_row_rms(real):
    grads = [real * scale for scale in (1, 0.3, 2.5, 0, 1)]
    mean_square = 0
    tx = hh.scale_by_row_rms(0.9, 1.2, vocab_axis=0)
    for t, (grad, found) in enumerate(zip(grads, ref.steps(tx, grads), strict=True), 1):
        mean_square = 0.9 * mean_square + 0.1 * ref.lengths(grad) ** 2
        x = grad / np.sqrt(mean_square / (1 - 0.9**t)) / 1.2
        np.testing.assert_allclose(found, x / np.maximum(ref.lengths(x), 1), atol=2e-6)


@pytest.mark.slow(but="gpt2")
@pytest.mark.parametrize(("exact", "least"), [(False, 0.7), (True, 0.9999)])
def test_normalize_diameter(real, exact, least):
    for x in (real, ref.unit(real).astype(np.float32)):
        found = ref.once(hh.normalize_diameter(exact, vocab_axis=0), x)
        assert least <= ref.diameter(found) <= 1
        assert ref.error(ref.unit(found), ref.unit(x)) < 1e-6


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_normalized_diameter_survives_rounding(dtype, exact):
    tx = optax.chain(hh.normalize_diameter(exact, vocab_axis=0), optax.scale(0.37))
    for offset in (0, 10, 1000):
        assert ref.diameter(ref.once(tx, jnp.asarray(ref.gaussian(50, 3) + offset, dtype))) <= 0.37


@pytest.mark.slow(but="gpt2")
def test_an_update_moves_log_odds_by_at_most_h_times_d(real):
    step = ref.once(hh.hilbert(0.1, vocab_axis=0), real)
    head, hidden = ref.gaussian(*real.shape), 3 * ref.unit(ref.gaussian(200, real.shape[1], seed=1))
    distance, i, j = hh.farthest_pair(step, vocab_axis=0)
    hidden[0] = 3 * ref.unit([step[i] - step[j]])
    moved = hh.hilbert_distance(hidden @ head.T, hidden @ (head + step).T)
    assert moved.max() <= 3 * distance * (1 + 1e-4)
    assert moved[0] == pytest.approx(3 * ref.diameter(step), rel=1e-4)
