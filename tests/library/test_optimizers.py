"""`hilbert` and `rownorm`: their formulas, and the bound on whatever they are fed."""

import functools

import chex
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


def _sequence(x):
    return [x, np.roll(x, 1, axis=1), 0.1 * x[::-1], -x]


@pytest.mark.parametrize("axis", [0, 1])
def test_rownorm_matches_the_paper(axis):
    """The paper centres the momentum first, which changes nothing on a softmax's gradient."""
    grads, m = ref.softmax_gradients(4, width=768), 0
    found = ref.steps(hh.rownorm(0.3, vocab_axis=axis), [np.moveaxis(g, 0, axis) for g in grads])
    for t, (grad, step) in enumerate(zip(grads, found, strict=True), 1):
        m = 0.95 * m + 0.05 * ref.wide(grad)
        expected = -0.3 * ref.centre(ref.unit(ref.centre(m / (1 - 0.95**t)), eps=1e-8))
        assert ref.error(np.moveaxis(step, axis, 0), expected) < 1e-4


def test_rownorm_matches_float64(real):
    grads = _sequence(real)
    found = ref.steps(hh.rownorm(0.3, **AXIS), grads)
    assert max(map(ref.error, found, ref.rownorm(grads, 0.3))) < 1e-4


def test_rownorm_keeps_its_share_of_the_best_decrease(real):
    # Jung's theorem puts a step of diameter 2 in a ball of radius √2, which bounds the best.
    grad = ref.centre(real).astype(np.float32)
    step = ref.once(hh.rownorm(1.0, eps=0, **AXIS), grad)
    assert ref.diameter(step) <= 2 + 1e-5
    assert -np.sum(ref.wide(grad) * step) == pytest.approx(ref.lengths(grad).sum(), rel=1e-4)


def test_hilbert_is_the_chain_of_its_pieces():
    chain = optax.chain(
        optax.ema(0.9),
        hh.scale_by_newton_schulz(**AXIS),
        hh.scale_by_row_rms(0.999, 3, **AXIS),
        hh.separate_rows(0.1, **AXIS),
        hh.normalize_diameter(**AXIS),
        hh.center_rows(**AXIS),
        optax.scale(-0.1),
    )
    grads = _sequence(ref.momentum())
    for ours, theirs in zip(
        *(ref.steps(tx, grads) for tx in (hh.hilbert(0.1, center=True, **AXIS), chain)), strict=True
    ):
        assert ref.error(ours, theirs) < 0.01


def test_hilbert_without_separation_matches_float64(real):
    grads, m, mean_square = _sequence(real), 0, 0
    found = ref.steps(hh.hilbert(0.1, max_shift=0, center=True, **AXIS), grads)
    for t, (grad, step) in enumerate(zip(grads, found, strict=True), 1):
        m = 0.9 * m + 0.1 * ref.wide(grad)
        x = ref.newton_schulz(m)
        mean_square = 0.999 * mean_square + 0.001 * ref.lengths(x) ** 2
        x = x / np.sqrt(mean_square / (1 - 0.999**t)) / 3
        x = -ref.centre(x / np.maximum(ref.lengths(x), 1))
        assert ref.error(step / np.linalg.norm(step), x / np.linalg.norm(x)) < ref.limit(
            4e-3, on_gpu=0.03
        )


def test_hilbert_uses_most_of_its_allowance(real):
    for step in ref.steps(hh.hilbert(0.1, center=True, **AXIS), _sequence(real)):
        assert 0.07 <= ref.diameter(step) <= 0.1
        assert np.abs(ref.wide(step).mean(axis=0)).max() < 1e-7


@functools.partial(jax.jit, static_argnames="center")
def _two_steps(first, second, rate, center=True):
    tx = hh.hilbert(rate, center=center, **AXIS)
    weights = ref.wide_weights(first)
    return jax.lax.scan(
        lambda s, g: tx.update(g, s, weights)[::-1], tx.init(first), jnp.stack([first, second])
    )[1]


@pytest.mark.slow(but="shape[02]")
@pytest.mark.parametrize(
    ("shape", "dtype", "center"),
    [
        ((2, 3), "float32", True),
        ((7, 1), "float32", True),
        ((5, 12), "bfloat16", True),
        ((9, 4), "float16", True),
        ((9, 4), "float32", False),
        ((300, 16), "float32", None),
    ],
)
@given(data=st.data(), rate=st.floats(1e-9, 10))
def test_the_bound_holds_for_any_finite_input(shape, dtype, center, data, rate):
    top = float(jnp.finfo(dtype).max)
    matrices = arrays(np.float32, shape, elements=st.floats(-top, top, width=32))
    grads = [jnp.asarray(data.draw(matrices), dtype) for _ in range(2)]
    for step in _two_steps(*grads, rate, center):
        assert step.dtype == dtype
        assert np.isfinite(ref.wide(step)).all()
        assert max(ref.diameter(step), ref.diameter(step.astype(jnp.bfloat16))) <= rate


def _hard_cases():
    x = ref.small()
    return {
        "rank one": np.outer(x[:, 0], x[0]),
        "duplicates": np.tile(x[:3], (100, 1)),
        "one row": x * (np.arange(300) == 7)[:, None],
        "offset": x + 1000 * np.abs(x).max(),
        "largest": np.sign(x) * np.finfo(np.float32).max,
    }


@pytest.mark.parametrize("case", _hard_cases())
def test_degenerate_gradients_stay_inside_the_bound(case):
    grad = _hard_cases()[case]
    for step in _two_steps(grad, grad, 0.1):
        assert 0.05 < ref.diameter(step) <= 0.1


@pytest.mark.parametrize("scale", [1e-30, 1e-15, 1e15, 1e30])
def test_the_scale_of_the_gradient_does_not_matter(scale):
    # Entries that would underflow float32 at the smallest scale never reach the optimizer.
    grad = ref.small() / np.abs(ref.small()).max()
    grad = np.where(np.abs(grad) < 1e-6, 0, grad)
    scaled = (ref.wide(grad) * scale).astype(np.float32)
    assert (
        ref.error(_two_steps(scaled, scaled[::-1], 0.1), _two_steps(grad, grad[::-1], 0.1)) < 2e-3
    )


@pytest.mark.parametrize("optimizer", [hh.hilbert, hh.rownorm])
def test_zero_and_rounding_residue_take_no_step(optimizer):
    equal = np.tile(ref.gaussian(1, 16) * 1e3, (300, 1))
    nearly = np.where(ref.gaussian(300, 16) > 0, np.nextafter(equal, np.float32(0)), equal)
    assert not np.any(ref.steps(optimizer(0.1, center=True, **AXIS), [0 * equal, equal, nearly]))


def test_a_long_run_of_zero_gradients_ends_at_rest():
    tx, grad = hh.hilbert(0.1, beta=0.5, **AXIS), ref.small()
    found = ref.steps(tx, [grad] + [0 * grad] * 160 + [grad])
    assert all(ref.diameter(step) <= 0.1 for step in found)
    assert not found[-2].any()
    assert ref.diameter(found[-1]) > 0.07


@pytest.mark.slow(but="paced|rownorm")
@pytest.mark.parametrize("optimizer", [hh.hilbert, hh.rownorm, hh.paced])
def test_schedule_and_weight_decay(optimizer):
    grad, params = ref.small(), ref.gaussian(300, 16)
    options = {"vocab_size": 290, **AXIS}
    plain = ref.steps(optimizer(1.0, **options), [grad] * 3)
    tx = optimizer(lambda count: 0.1 * count, weight_decay=0.5, **options)
    for count, step in enumerate(ref.steps(tx, [grad] * 3, params)):
        expected = 0.1 * count * (plain[count] - 0.5 * params)
        np.testing.assert_allclose(step[:290], expected[:290], atol=1e-6)
        assert not step[290:].any()
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(grad, tx.init(grad))
    tx = optax.inject_hyperparams(lambda x: optimizer(0.1, weight_decay=x, **options))(0.5)
    with pytest.raises(ValueError, match="needs the parameters"):
        jax.eval_shape(tx.update, grad, tx.init(grad))


@pytest.mark.parametrize("optimizer", [hh.hilbert, hh.rownorm, hh.paced])
def test_a_head_decays_by_its_own_value(optimizer):
    params = {name: np.full((3, 2), i + 1, "float32") for i, name in enumerate("abc")}
    grads = {"a": None, "b": np.zeros((3, 2), "float32"), "c": None}
    tx = optimizer(0.1, weight_decay=0.5, **AXIS)
    step = ref.steps(tx, [grads], params)[0]
    assert step["a"] is step["c"] is None
    np.testing.assert_allclose(step["b"], -0.05 * params["b"], rtol=1e-6)
    with pytest.raises(ValueError, match="structure of the gradients"):
        ref.steps(tx, [grads], {"a": params["a"], "c": params["c"]})


def test_without_centring_rows_stay_within_half_the_rate():
    step = ref.once(hh.hilbert(0.1, center=False, **AXIS), np.abs(ref.small()))
    assert 0.049 < ref.lengths(step).max() <= 0.05
    assert np.linalg.norm(step.mean(axis=0)) > 0.005


@pytest.mark.parametrize(("mu_dtype", "most"), [(None, 0.51), (jnp.bfloat16, 0.26)])
def test_state_is_half_of_adamws(mu_dtype, most):
    def size(tx):
        state = jax.eval_shape(tx.init, {"kernel": jax.ShapeDtypeStruct((768, 50257), "float32")})
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))

    assert size(hh.hilbert(0.1, mu_dtype=mu_dtype)) <= most * size(optax.adamw(0.1))


def optax_muon():
    # Without dimension numbers, Optax's own update raises on any tree.
    numbers = optax.contrib.MuonDimensionNumbers()
    return optax.contrib.scale_by_muon(
        weight_dimension_numbers=lambda tree: jax.tree.map(lambda _: numbers, tree)
    )


@pytest.mark.parametrize("first", [hh.scale_by_newton_schulz, optax_muon])
def test_the_chain_by_hand_touches_only_the_head(first):
    head = optax.chain(
        first(),
        hh.center_rows(),
        hh.separate_rows(),
        hh.normalize_diameter(),
        optax.scale_by_learning_rate(0.1),
    )
    grads = {
        "embed": {"embedding": ref.gaussian(300, 16)},
        "lm_head": {"kernel": ref.small().T, "bias": ref.gaussian(300)},
        "mlp": {"kernel": ref.gaussian(16, 16)},
    }
    body = optax.adamw(1e-3)
    tx = optax.partition({"head": head, "body": body}, hh.head_labels)
    for ours, alone in zip(*(ref.steps(t, [grads] * 2, grads) for t in (tx, body)), strict=True):
        step = ours["lm_head"].pop("kernel")
        assert 0.07 < ref.diameter(step.T) <= 0.1
        assert np.sum(step * grads["lm_head"]["kernel"]) < 0
        del alone["lm_head"]["kernel"]
        chex.assert_trees_all_equal(ours, alone)
