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


def _clouds():
    x, noise = ref.gaussian(1031, 24), ref.gaussian(1031, 24, seed=1)
    return {
        "momentum": ref.momentum(),
        "gpt2": ref.gpt2(),
        "gpt2 unit": ref.unit(ref.gpt2()),
        "gpt2 signs": np.sign(ref.gpt2()),
        "prime": x,
        "near duplicates": np.r_[x[:1000], x[:31] + 1e-5 * noise[:31]],
        "tight clusters": x[np.arange(1031) % 5] + 1e-5 * noise,
        "offset": x + 1000,
        "tiny": x * 1e-20,
        "huge": x * 1e20,
        "mixed scales": x * np.logspace(-20, 0, 1031)[:, None],
        "equal": 0 * x + 3,
        "two": x[:2],
        "one": x[:1],
    }


def check(x, **options):
    far, near = hh.farthest_pair(x, **options), hh.closest_pair(x, **options)
    bound = float(hh.diameter_bound(x, **options))
    x = ref.wide(np.moveaxis(x, options["vocab_axis"], 0))[: options.get("vocab_size")]
    truth = ref.diameter(x)
    assert float(far.distance) == pytest.approx(truth, rel=1e-4, abs=0)
    assert float(near.distance) == pytest.approx(ref.closest(x), rel=1e-3, abs=0)
    assert truth <= bound <= 2.001 * truth + 1e-6 * ref.lengths(x).max()
    for distance, i, j in (far, near) if len(x) > 1 else ():
        assert i < j
        assert np.linalg.norm(x[i] - x[j]) == pytest.approx(float(distance), rel=1e-4, abs=0)


@pytest.mark.parametrize("name", _clouds())
def test_against_brute_force(name):
    check(_clouds()[name].astype(np.float32), vocab_axis=0)


@given(arrays(np.float32, (5, 11), elements=st.integers(-1000, 1000)), st.integers(1, 11))
def test_any_small_cloud_with_padding(x, vocab_size):
    check(x, vocab_axis=1, vocab_size=vocab_size)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_in_gives_nan_out(bad):
    x = ref.gaussian(1031, 24)
    x[700, 3] = bad
    assert np.isnan(hh.diameter(x, vocab_axis=0))
    assert np.isnan(hh.diameter_bound(x, vocab_axis=0))
    assert np.isnan(hh.closest_pair(x, vocab_axis=0).distance)
    assert np.isnan(hh.hilbert_rms(x, x[:4], vocab_axis=0))
    assert np.isnan(hh.hilbert_rms(x[:4], x, vocab_axis=0))
    assert np.isnan(hh.hilbert_distance(x, x)[700])


def test_under_vmap():
    xs = ref.gaussian(3, 600, 8) * np.float32([1, 1e-3, 50])[:, None, None]
    far, near = jax.jit(
        jax.vmap(lambda x: (hh.diameter(x, vocab_axis=0), hh.closest_pair(x, vocab_axis=0)[0]))
    )(xs)
    np.testing.assert_allclose(far, list(map(ref.diameter, xs)), rtol=1e-4)
    np.testing.assert_allclose(near, list(map(ref.closest, xs)), rtol=1e-3)


def test_hilbert_distance():
    a, b = ref.gaussian(4, 9), ref.gaussian(4, 9, seed=1)
    odds = lambda z: ref.wide(z)[:, :, None] - ref.wide(z)[:, None]  # noqa: E731
    expected = np.abs(odds(a) - odds(b)).max(axis=(1, 2))
    np.testing.assert_allclose(hh.hilbert_distance(a, b + 5), expected, rtol=1e-5)
    masked = [np.c_[z, np.full(4, -np.inf)] for z in (a, b)]
    np.testing.assert_allclose(hh.hilbert_distance(*masked), expected, rtol=1e-5)


def test_hilbert_rms(real):
    hidden = ref.gaussian(3, 70, real.shape[1])
    for x in (real, real * 1e20, real + 1000 * real.std()):
        expected = np.sqrt(np.mean(np.ptp(ref.wide(hidden) @ ref.wide(x).T, axis=-1) ** 2))
        assert hh.hilbert_rms(x.T, hidden, vocab_axis=1) == pytest.approx(expected, rel=1e-4)


_LARGE = {
    "diameter": lambda x: hh.diameter(x, vocab_axis=0),
    "closest": lambda x: hh.closest_pair(x, vocab_axis=0),
    "rms": lambda x: hh.hilbert_rms(x, x, vocab_axis=0),
    "hilbert": lambda x: (tx := hh.hilbert(0.1, vocab_axis=0)).update(x, tx.init(x)),
    "exact": lambda x: (tx := hh.separate_rows(exact=True, vocab_axis=0)).update(x, tx.init(x)),
}


@pytest.mark.parametrize("name", _LARGE)
@pytest.mark.skipif(ref.platform() != "cpu", reason="The limits are those of a CPU's program.")
def test_memory_is_a_few_copies_of_the_input(name):
    x = jax.ShapeDtypeStruct((100_003, 64), "float32")
    memory = jax.jit(_LARGE[name]).lower(x).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= (12 if name == "exact" else 5) * x.size * 4


def test_monitor():
    tx = optax.chain(optax.scale(2.0), hh.monitor_geometry(2, vocab_axis=0))
    x = ref.small()
    state, update = tx.init(x), jax.jit(tx.update)
    for count, exact_count in [(1, 1), (2, 1), (3, 3)]:
        step, state = update(x * count, state)
        np.testing.assert_array_equal(step, 2 * (x * count))
        seen = hh.read_geometry(state)
        assert (seen["count"], seen["exact_count"]) == (count, exact_count)
        assert 1 <= seen["diameter_bound"] / ref.diameter(step) < 1.5
        assert seen["diameter"] == pytest.approx(2 * exact_count * ref.diameter(x), rel=1e-4)
        assert seen["closest"] == pytest.approx(2 * exact_count * ref.closest(x), rel=1e-2)
    assert np.isnan(hh.read_geometry(update(x * np.nan, state)[1])["diameter_bound"])
    with pytest.raises(ValueError, match="0 monitors"):
        hh.read_geometry(optax.adam(0.1).init(x))


@pytest.mark.slow(but="gpt2-bfloat16")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_logged_bound_is_within_the_learning_rate(real, dtype):
    tx = optax.chain(hh.hilbert(0.1, vocab_axis=0), hh.monitor_geometry(vocab_axis=0))
    update = jax.jit(tx.update)
    tiny = [[ref.gaussian(4, 2, seed=seed)] for seed in range(100)]
    for grads in [[real, np.roll(real, 1, axis=1), 0.1 * real[::-1]], *tiny]:
        state = tx.init(grads[0].astype(dtype))
        for grad in grads:
            step, state = update(grad.astype(dtype), state, grad)
            assert ref.diameter(step) <= hh.read_geometry(state)["diameter_bound"] <= 0.1


def test_figures_that_were_never_measured_are_nan():
    def unmeasured(state):
        return {name for name, x in hh.read_geometry(state).items() if np.isnan(x)}

    tx, x = hh.monitor_geometry(vocab_axis=0), ref.small()
    assert unmeasured(tx.init(x)) == {"diameter_bound", "diameter", "closest"}
    assert unmeasured(tx.update(x, tx.init(x))[1]) == {"diameter", "closest"}
    assert unmeasured(tx.update({}, tx.init({}))[1]) == {"diameter_bound", "diameter", "closest"}


def test_mismatched_shapes_are_named():
    with pytest.raises(ValueError, match="Check vocab_axis"):
        hh.hilbert_rms(jnp.ones((9, 4)), jnp.ones((2, 4)), vocab_axis=1)
    with pytest.raises(ValueError, match="same vocabulary"):
        hh.hilbert_distance(jnp.ones(3), jnp.ones(4))
