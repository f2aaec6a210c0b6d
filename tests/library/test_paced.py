"""`paced` and its column stage: the rule, and the bound on whatever it is fed."""

import functools

import hlo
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


def errors(found, wanted):
    return [ref.error(a, b) for a, b in zip(found, wanted, strict=True)]


def test_row_rms_without_a_clip(real):
    grads = ref.bursts(real, 5)
    found = ref.steps(hh.scale_by_row_rms(0.9, None, **AXIS), grads)
    assert max(errors(found, ref.row_rms(grads, 0.9))) < 1e-5


@pytest.mark.slow(but="momentum-options0-0|gpt2-options1-1")
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "options", [{}, {"decay": 0.3, "damping": 0.01, "every": 3, "max_gain": 2}]
)
def test_running_gram_matches_float64(real, axis, options):
    grads = ref.bursts(real, 18)
    tx = hh.scale_by_running_gram(vocab_axis=axis, **options)
    found = [
        np.moveaxis(x, axis, 0) for x in ref.steps(tx, [np.moveaxis(g, 0, axis) for g in grads])
    ]
    assert max(errors(found, ref.running_gram(grads, **options))) < ref.limit(2e-4, on_gpu=0.02)


@pytest.mark.slow(but="noise 0-0|noise 1-1")
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("noise", [0, 0.003, 0.03, 1], ids=lambda noise: f"noise {noise}")
def test_a_real_width_from_low_rank_to_full(axis, noise):
    x = ref.unit(np.concatenate(np.split(ref.widened(2048), 4, axis=1)))
    x = (x + noise * ref.gaussian(*x.shape) * np.geomspace(1, 0.01, 512)).astype(np.float32)
    found = ref.once(hh.scale_by_running_gram(vocab_axis=axis), np.moveaxis(x, 0, axis))
    assert ref.error(np.moveaxis(found, axis, 0), next(ref.running_gram([x]))) < ref.limit(2e-4)


@pytest.mark.parametrize("damping", [1e-9, 1e-3, 1e3])
def test_any_damping_is_stable_on_rank_one(damping):
    x = np.outer(ref.gpt2()[:, 0], ref.gpt2()[0])
    assert ref.error(ref.once(hh.scale_by_running_gram(damping=damping, **AXIS), x), x) < ref.limit(
        0.05, on_gpu=0.25
    )


@pytest.mark.parametrize(
    "options", [{}, {"carry": False, "clip": 8}, {"beta": 0, "clip": 2, "center": True}]
)
def test_paced_matches_float64(real, options):
    grads = ref.bursts(real, 18)
    found = ref.steps(hh.paced(0.01, **options, **AXIS), grads)
    assert max(errors(found, ref.paced(grads, 0.01, **options))) < ref.limit(3e-5)


@pytest.mark.slow(but="gpt2-True")
@pytest.mark.parametrize(("carry", "clip"), [(True, 1), (False, 8)])
def test_paced_is_the_chain_of_its_pieces(real, carry, clip):
    chain = optax.chain(
        hh.scale_by_row_rms(0.999, clip=None, fisher=True, **AXIS),
        optax.scale(0.87),
        hh.scale_by_running_gram(damping=0.2, max_gain=3.5, **AXIS),
        hh.limit_diameter(2 * clip, carry=carry, beta=0.4 * carry, **AXIS),
        hh.center_rows(**AXIS),
        optax.scale(-0.01 * real.shape[1] ** 0.5),
    )
    grads = ref.bursts(real, 18)
    found = ref.steps(hh.paced(0.01, carry=carry, center=True, **AXIS), grads)
    assert max(errors(found, ref.steps(chain, grads))) < ref.limit(2e-4)


@functools.partial(jax.jit, static_argnames=("carry", "vocab_size"))
def _run(grads, rate=0.1, carry=True, vocab_size=None, clip=None):
    tx = hh.paced(rate, clip=clip, carry=carry, vocab_size=vocab_size, **AXIS)
    weights = ref.wide_weights(grads[0])
    return jax.lax.scan(lambda s, g: tx.update(g, s, weights)[::-1], tx.init(grads[0]), grads)[1]


@pytest.mark.parametrize(
    ("shape", "dtype", "carry", "vocab_size"),
    [
        ((1, 4), "float32", True, None),
        ((2, 1), "float32", True, None),
        ((3, 12), "bfloat16", True, None),
        ((9, 2), "float16", True, 7),
        ((9, 4), "float32", False, None),
        ((5, 3), "float64", True, None),
        ((300, 16), "float32", True, 290),
    ],
)
@given(data=st.data(), rate=st.floats(1e-9, 10))
def test_the_bound_holds_for_any_finite_input(shape, dtype, carry, vocab_size, data, rate):
    top, bits = float(jnp.finfo(dtype).max), 64 if dtype == "float64" else 32
    grads = data.draw(
        arrays(f"float{bits}", (3, *shape), elements=st.floats(-top, top, width=bits))
    )
    with jax.enable_x64(dtype == "float64"):
        found = jax.device_get(_run(jnp.asarray(grads, dtype), rate, carry, vocab_size))
    assert found.dtype == dtype
    assert np.isfinite(ref.wide(found)).all()
    for step in found:
        assert ref.diameter(step[:vocab_size]) <= 2 * (1 if carry else 8) * shape[1] ** 0.5 * rate


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_opposite_rows_reach_the_bound_and_stay_within_it(dtype):
    for seed in range(20):
        row = ref.gaussian(1, 16, seed=seed)
        grads = np.stack([np.r_[row, np.tile(-row, (9, 1))] * size for size in (1, 100, 1)])
        found = _run(jnp.asarray(grads, dtype), rate=1.0, clip=0.1)[1]
        assert 0.98 * 0.8 < ref.diameter(found) <= 0.8


def _sequence(steps):
    # Entries that would underflow float32 at the smallest scale never reach the optimizer.
    grads = np.array(ref.bursts(ref.small(), steps)) / np.abs(ref.small()).max()
    return ref.wide(np.where(np.abs(grads) < 1e-6, 0, grads))


@pytest.mark.parametrize("scale", [1e-30, 1e-15, 1e15, 1e30])
def test_the_scale_of_the_gradient_does_not_matter(scale):
    grads = _sequence(12)
    assert max(errors(_run(np.float32(grads * scale)), _run(np.float32(grads)))) < 1e-3


@pytest.mark.parametrize("jump", [1e10, 1e-10])
def test_a_scale_that_jumps(jump):
    grads = np.float32(_sequence(24) * np.repeat([1, jump], 12)[:, None, None])
    found = np.asarray(_run(grads))
    assert max(map(ref.diameter, found)) <= 0.8
    np.testing.assert_allclose(found, ref.paced(grads, 0.1), atol=1e-3)


def test_a_token_first_seen_after_10000_steps():
    grads = np.zeros((10_050, 8, 4), np.float32)
    grads[:, 1:], grads[10_000, 0] = ref.gaussian(10_050, 7, 4), 1
    tx = hh.paced(0.1, beta=0, **AXIS)
    found = jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(grads[0]), grads)[1]
    lengths = np.linalg.norm(ref.wide(found), axis=2)
    assert lengths.max() <= 0.2
    assert not lengths[:10_000, 0].any() and not lengths[10_034:, 0].any()
    np.testing.assert_allclose(lengths[10_000:10_025, 0], 0.2, rtol=1e-4)


@pytest.mark.parametrize("zeros", [range(3), range(10), range(15, 17), range(8, 4000)], ids=str)
def test_zero_gradients_leave_the_state_usable(zeros):
    grads = np.zeros((zeros.stop + 24, 40, 8), np.float32)
    real = [step for step in range(len(grads)) if step not in zeros]
    grads[real] = ref.bursts(ref.small(40, 8), len(real))
    found = np.asarray(_run(grads))
    assert np.isfinite(found).all()
    assert all(0.05 < ref.diameter(step) <= 0.2 * 8**0.5 for step in found[real])
    assert np.sum(found[real] * grads[real]) < 0
    assert (np.abs(found[zeros.start + 50 * bool(zeros.start) : zeros.stop]) < 1e-8).all()


@pytest.mark.parametrize("beta", [0.9, 0.99, 0.998])
def test_momentum_does_not_shrink_a_steady_update(beta):
    grad = jnp.asarray(ref.small(40, 8))

    def last(tx):
        def step(_, carry):
            return tx.update(grad, carry[1])

        return jax.lax.fori_loop(0, 5000, step, (grad, tx.init(grad)))[0]

    assert ref.error(last(hh.paced(0.1, beta=beta, **AXIS)), last(hh.paced(0.1, **AXIS))) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("tiny", [1, 1e-20])
def test_the_derivative_matches_float64_differences(tiny):
    first, second = ref.bursts(ref.small(40, 8) * 100, 2)
    first[5], second[5] = first[5] * tiny, second[5] * tiny
    weights, direction = ref.gaussian(40, 8), ref.gaussian(40, 8, seed=1) * ref.lengths(second)

    def loss(x):
        return jnp.vdot(_run(jnp.stack([first, x]))[1], weights)

    ahead, behind = (ref.paced([first, second + h * direction], 0.1)[1] for h in (1e-6, -1e-6))
    wanted = np.sum((ahead - behind) * weights) / 2e-6
    assert np.sum(jax.grad(loss)(second) * direction) == pytest.approx(wanted, rel=1e-3)


def test_the_preconditioner_still_refreshes_once_the_count_has_saturated():
    tx, x = hh.scale_by_running_gram(**AXIS), ref.small()
    old = tx.update(x, tx.init(x))[1]._replace(count=jnp.int32(2**31 - 1))
    assert ref.error(tx.update(x[:, ::-1], old)[1].gram[0], old.gram[0]) > 0.1


@pytest.mark.parametrize("eigenvalue", [-3e-5, -4e-4, -1e-2])
@pytest.mark.parametrize("has_previous", [True, False])
def test_an_indefinite_gram_matrix_does_not_stop_the_head(eigenvalue, has_previous):
    tx = hh.scale_by_running_gram(damping=1e-4, **AXIS)
    x = np.outer(ref.gaussian(64), np.eye(8, dtype="float32")[0])
    state = tx.update(x, tx.init(x))[1] if has_previous else tx.init(x)
    state = state._replace(gram=(jnp.diag(jnp.zeros(8).at[:2].set([1, eigenvalue])),))
    update, after = tx.update(x, state)
    assert ref.error(update, x) < 1e-3
    wanted = state.preconditioner[0] if has_previous else np.eye(8)
    np.testing.assert_array_equal(after.preconditioner[0], wanted)


def test_under_vmap_only_a_due_step_refreshes():
    tx, x = hh.scale_by_running_gram(**AXIS), ref.small()
    state = tx.update(x[:, ::-1], tx.init(x))[1]
    states = [state._replace(count=jnp.int32(count)) for count in (14, 15)]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)
    batched = jax.jit(jax.vmap(tx.update, (None, 0)))
    assert hlo.traced_cost(batched, x, stacked, platform="cpu", period=8)["flops"] < (
        hlo.traced_cost(batched, x, stacked, platform="cpu", period=1)["flops"] / 2
    )
    found = batched(x, stacked)[0]
    assert max(errors(found, [tx.update(x, state)[0] for state in states])) < 1e-5
    assert ref.error(*found) > 0.1


@pytest.mark.slow(but="0")
@pytest.mark.parametrize("axis", [0, 1])
def test_a_softmaxs_gradients_at_a_real_width_match_float64(axis):
    grads = ref.softmax_gradients(4, tokens=2048, width=768)
    found = ref.steps(hh.paced(0.01, vocab_axis=axis), np.moveaxis(grads, 1, 1 + axis))
    assert max(errors(np.moveaxis(found, 1 + axis, 1), ref.paced(grads, 0.01))) < ref.limit(1e-4)


def test_tokens_that_never_occur_move_far_less_than_under_adam():
    grads = ref.softmax_gradients(100)

    def share(tx):
        moved = ref.lengths(np.sum(ref.steps(tx, grads), axis=0))
        return ref.rms(moved[256:]) / ref.rms(moved[:256])

    assert share(hh.paced(0.01, center=False, **AXIS)) < 0.1 * share(optax.adam(0.01))


def test_without_carry_the_default_beta_is_accepted_however_it_is_injected():
    for dtype in ("float32", "bfloat16"):
        x = {"weight": jnp.asarray(ref.small(), dtype)}
        tx = optax.inject_hyperparams(hh.paced)(0.125, carry=False)
        both = tx, hh.paced(0.125, carry=False)
        found, wanted = (ref.steps(t, [x], ref.wide_weights(x))[0]["weight"] for t in both)
        assert ref.error(found, wanted) < 1e-6


@pytest.mark.parametrize(("carry", "most"), [(True, 0.52), (False, 0.02)])
def test_state_against_adamws(carry, most):
    def size(tx):
        state = jax.eval_shape(tx.init, {"kernel": jax.ShapeDtypeStruct((768, 50257), "float32")})
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))

    assert size(hh.paced(0.1, carry=carry)) <= most * size(optax.adamw(0.1))
