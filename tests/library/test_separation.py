import functools

import jax
import numpy as np
import pytest
import reference as ref

import hilbert_head as hh
from hilbert_head._geometry import spherical_code


@functools.partial(jax.jit, static_argnames="exact")
def separate(x, max_shift=0.3, seed=0, exact=False):
    tx = hh.separate_rows(max_shift, exact, seed, vocab_axis=0)
    return tx.update(x, tx.init(x))[0]


def unit_rows(x):
    return ref.unit(ref.newton_schulz(x)).astype(np.float32)


@pytest.mark.slow(but="False")
@pytest.mark.parametrize(("exact", "seeds", "least"), [(False, 4, 0.17), (True, 1, 0.20)])
def test_reaches_its_target_on_a_real_momentum(exact, seeds, least):
    x = unit_rows(ref.momentum())
    for seed in range(seeds):
        found = separate(x, seed=seed, exact=exact)
        assert ref.ratio(found) >= least
        assert ref.diameter(found) < ref.diameter(x)
        assert ref.lengths(ref.wide(found) - x).max() <= 0.3


@pytest.mark.slow(but="False")
@pytest.mark.parametrize("exact", [False, True])
def test_stays_in_its_region_and_zero_is_the_identity(exact):
    x = ref.small()
    for scale in (1e-20, 1, 1e20):
        for max_shift in (1e-4, 0.1, 2.0):
            moved = ref.lengths(ref.wide(separate(x * scale, max_shift, exact=exact)) - x * scale)
            assert 0 < moved.max() <= max_shift * ref.lengths(x * scale).max()
    np.testing.assert_array_equal(separate(x, 0.0, exact=exact), x)
    np.testing.assert_array_equal(ref.once(hh.separate_rows(0, exact, vocab_axis=0), x), x)
    assert not separate(0 * x, exact=exact).any()


@pytest.mark.slow(but="shape1")
@pytest.mark.parametrize(
    ("shape", "least"), [((12, 2), 0.02), ((600, 4), 1e-3), ((1024, 128), 0.1)]
)
def test_exact_duplicates_separate(shape, least):
    x = ref.unit(ref.gaussian(*shape)).astype(np.float32)
    x[-1] = x[0]
    for seed in range(5):
        assert ref.ratio(separate(x, seed=seed)) > least
    for same in (np.ones(shape, np.float32), np.tile(x[0], (len(x), 1))):
        assert ref.ratio(separate(same)) > least


def _spread_clouds():
    grid = np.stack(np.meshgrid(*[np.arange(24.0)] * 2), -1).reshape(-1, 2)
    cube = np.stack(np.meshgrid(*[[-1.0, 1.0]] * 9), -1).reshape(-1, 9)
    return {
        "simplex": np.eye(20),
        "large simplex": np.eye(300),
        "grid": grid,
        "cube": cube,
        "sphere in 16": ref.unit(ref.gaussian(300, 16)),
        "sphere in 128": ref.unit(ref.gaussian(1024, 128)),
    }


@pytest.mark.slow(but="^simplex|sphere in 16")
@pytest.mark.parametrize("name", _spread_clouds())
def test_a_well_spread_cloud_is_not_made_worse(name):
    x = _spread_clouds()[name].astype(np.float32)
    for seed, max_shift in enumerate([0.02, 0.1, 0.3, 0.3, 0.6]):
        assert ref.ratio(separate(x, max_shift, seed)) >= ref.ratio(x) * (1 - 1e-5)


def test_its_own_optimum_is_not_made_worse():
    x = separate(unit_rows(ref.small()), 1.0, exact=True)
    for exact in (False, True):
        assert ref.ratio(separate(x, exact=exact)) >= ref.ratio(x) * (1 - 1e-5)


def test_is_deterministic_for_a_seed_and_does_not_drift():
    x = np.tile(ref.unit(ref.gaussian(1, 32)), (300, 1)).astype(np.float32)
    tx = hh.separate_rows(vocab_axis=0)
    shifts = np.array(ref.steps(tx, [x] * 100)) - x
    np.testing.assert_array_equal(ref.steps(tx, [x] * 2) - x, shifts[:2])
    assert ref.error(ref.once(hh.separate_rows(seed=1, vocab_axis=0), x) - x, shifts[0]) > 1
    assert ref.lengths(shifts[0]).min() > 0.25
    assert ref.lengths(shifts.mean(axis=0)).max() < 0.3 * 2 / 100**0.5


@pytest.mark.slow(but="2000")
@pytest.mark.parametrize(
    ("height", "width", "cosine"),
    [(3844, 64, 31**-0.5), (4096, 64, 2 * 31**-0.5), (2000, 129, 61**-0.5)],
)
def test_the_code_meets_weils_bound(height, width, cosine):
    code = ref.wide(
        spherical_code.make(jax.random.key(0), height, width, "float32")(np.arange(height))
    )
    np.testing.assert_allclose(ref.lengths(code), 1, atol=1e-5)
    assert (code @ code.T - np.eye(height)).max() <= cosine + 1e-5


@pytest.mark.slow(but="^5-2")
@pytest.mark.parametrize(
    ("points", "width", "best"),
    [
        (3, 2, 1), (4, 6, 1), (9, 8, 1), (4, 2, 2**0.5), (5, 2, 1.618034), (7, 2, 2),
        (8, 2, 2.246980), (16, 2, 3.590157), (14, 3, 2.041025),
    ],
)  # fmt: skip
def test_maximize_separation_finds_the_best_known(points, width, best):
    solve = jax.jit(jax.vmap(functools.partial(hh.maximize_separation, vocab_axis=0)))
    clouds = np.asarray(solve(ref.gaussian(64, points, width)))
    assert best * (1 - 1e-5) <= 1 / max(map(ref.ratio, clouds)) <= best * 1.005
    assert ref.diameter(clouds[0]) == pytest.approx(1, rel=1e-4)


def test_maximize_separation_from_coincident_rows():
    assert ref.ratio(hh.maximize_separation(np.ones((3, 2)), vocab_axis=0)) > 0.995
