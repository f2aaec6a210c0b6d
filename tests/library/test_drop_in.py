"""`with_paced_head` is a partition, and a stage around it treats the head as it treats the body."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference as ref
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from optax import contrib
from stages import by_layer, freezing, skip_large_losses

import hilbert_head as hh

V, D, LR, STEPS = 288, 16, 0.01, 6
SCHEDULE = optax.warmup_cosine_decay_schedule(0, LR, 2, 10)
ADAMW = optax.adamw(SCHEDULE, weight_decay=0.1)
CLIP = optax.clip_by_global_norm(1.0)


def model(rows):
    tree = {"embed": {"embedding": rows[..., ::-1, :]}, "lm_head": {"kernel": rows.mT}}
    tree["mlp"] = {"kernel": rows[..., :D, :], "bias": rows[..., 0, :]}
    return jax.tree.map(jnp.asarray, tree)


PARAMS = model(ref.gaussian(V, D))
# Real gradients, whose norm is on both sides of the clip.
_ROWS = np.stack(ref.bursts(ref.small(V, D), STEPS))
_SIZES = np.array([3, 0.1, 20, 0.2, 5, 1]) / np.linalg.norm(_ROWS, axis=(1, 2))
GRADS = model(np.float32(_ROWS * _SIZES[:, None, None]))
NO_HEAD = GRADS | {"lm_head": jax.tree.map(jnp.zeros_like, GRADS["lm_head"])}


def paced(body=ADAMW, learning_rate=SCHEDULE, weight_decay=0.1, **options):
    return hh.with_paced_head(body, learning_rate, weight_decay=weight_decay, **options)


def run(tx, grads=GRADS, params=PARAMS, state=None, **extra):
    """The head's updates, those of the rest, and the last state."""

    def step(state, inputs):
        return tx.update(inputs[0], state, params, **inputs[1])[::-1]

    state = tx.init(params) if state is None else state
    state, updates = jax.lax.scan(step, state, (grads, extra))
    return np.asarray(updates.pop("lm_head")["kernel"]), updates, state


def by_rank(tree):
    return jax.tree.map(lambda x: x.ndim > 1, tree)


BODIES = {
    "adamw": ADAMW,
    "mask by rank": optax.adamw(LR, weight_decay=0.1, mask=by_rank),
    "mask as a tree": optax.adamw(LR, weight_decay=0.1, mask=by_rank(PARAMS)),
    "muon": contrib.muon(SCHEDULE, weight_decay=0.1),
    "adafactor": optax.adafactor(SCHEDULE, weight_decay_rate=1e-3),
    "lamb": optax.lamb(SCHEDULE, weight_decay=0.1),
    "injected": optax.inject_hyperparams(optax.adamw)(SCHEDULE, weight_decay=0.1),
    "nothing": optax.set_to_zero(),
}


@pytest.mark.slow(but="adamw|tree|muon")
@pytest.mark.parametrize("name", BODIES)
def test_the_body_gets_its_own_updates_and_the_head_only_its_rate_and_decay(name):
    head, rest, _ = run(paced(BODIES[name], LR, 0.5))
    chex.assert_trees_all_close(rest, run(BODIES[name])[1], rtol=1e-4, atol=1e-7)
    grads, weights = (ref.wide(x["lm_head"]["kernel"]).swapaxes(-1, -2) for x in (GRADS, PARAMS))
    wanted = np.array(ref.paced(grads, LR)) - 0.5 * LR * weights
    assert ref.error(head.mT, wanted) < ref.limit(1e-4)


def test_the_body_never_sees_the_head_and_init_does_not_run_it():
    seen = []

    def watch(updates, params):
        seen.append([x.shape for x in jax.tree.leaves((updates, params))])
        return updates

    tx = paced(optax.stateless(watch))
    state = tx.init(PARAMS)
    assert not seen
    run(tx, state=state)
    assert seen == [[(V, D), (D,), (D, D)] * 2]


@pytest.mark.parametrize("given", [{}, {"weight_decay": None}])
def test_a_call_without_its_decay_shows_the_right_one(given):
    with pytest.raises(TypeError, match=r"(?s)lr, weight_decay=0.1\)\n.*Clipping, freez.*outside"):
        hh.with_paced_head(ADAMW, LR, **given)


def spoilt(value):
    head = GRADS["lm_head"]["kernel"].at[2, 3, 4].set(value)
    return GRADS | {"lm_head": {"kernel": head}}


def masking_rows(tx):
    mask = optax.stateless_with_tree_map(lambda x, _: x * (jnp.arange(V) > 9))
    return optax.chain(optax.masked(mask, by_layer(lambda name: name == "lm_head")), tx)


def averaging(tx):
    """Keeps an average of the weights, as a stage at the end of a chain."""

    def update(updates, average, params):
        new = optax.apply_updates(params, updates)
        return updates, optax.incremental_update(new, average, 0.1)

    return optax.chain(tx, optax.GradientTransformation(lambda params: params, update))


ANNEAL = optax.scale_by_schedule(optax.linear_schedule(1, 0, STEPS - 1))
UNSCALE = optax.inject_hyperparams(optax.scale)(2.0**-10)
GATE = optax.scale_by_schedule(lambda step: step >= 2)
PLATEAU = contrib.reduce_on_plateau(factor=0.25, patience=1)
LOSSES = {"value": jnp.array([1.0, 1, 1, 10, 1, 1])}
# Each stage, with the gradients and the extra arguments that make it act.
OUTSIDE = {
    "a later schedule": (lambda tx: optax.chain(tx, ANNEAL), GRADS, {}),
    "a later scale": (lambda tx: optax.chain(tx, optax.scale(0.1)), GRADS, {}),
    "named_chain": (lambda tx: optax.named_chain(("tx", tx), ("anneal", ANNEAL)), GRADS, {}),
    "clip": (lambda tx: optax.chain(CLIP, tx), GRADS, {}),
    "clip by entry": (lambda tx: optax.chain(optax.clip(0.01), tx), GRADS, {}),
    "a mask on rows": (masking_rows, GRADS, {}),
    "a loss scale": (lambda tx: optax.chain(UNSCALE, tx), optax.tree.scale(2.0**10, GRADS), {}),
    "a gate": (lambda tx: optax.chain(GATE, tx), GRADS, {}),
    "conditionally_mask": (lambda tx: optax.conditionally_mask(tx, lambda n: n > 1), GRADS, {}),
    "an average": (averaging, GRADS, {}),
    "schedule-free": (lambda tx: contrib.schedule_free(tx, LR), GRADS, {}),
    "MultiSteps": (lambda tx: optax.MultiSteps(tx, 2), GRADS, {}),
    "apply_if_finite": (lambda tx: optax.apply_if_finite(tx, 3), spoilt(np.inf), {}),
    "zero_nans": (lambda tx: optax.chain(optax.zero_nans(), CLIP, tx), spoilt(np.nan), {}),
    "skip": (skip_large_losses, GRADS, LOSSES),
    "plateau": (lambda tx: optax.chain(tx, PLATEAU), GRADS, LOSSES),
}


def as_in_float64(rate):
    """The reference on the head and SGD on the rest, with no partition. It keeps every gradient."""

    def newest(history, count):
        grads = [x.T for x in history[: count + 1]]
        return np.float32(ref.paced(grads, 1)[-1].T) if np.isfinite(grads).all() else history[0]

    def update(grads, state, params):
        count, history = state
        history = history.at[count].set(grads["lm_head"]["kernel"])
        head = jax.pure_callback(newest, jax.ShapeDtypeStruct((D, V), "float32"), history, count)
        updates = optax.tree.scale(-1, grads) | {"lm_head": {"kernel": head}}
        return optax.tree.scale(rate(count), updates), (count + 1, history)

    return optax.GradientTransformation(lambda _: (jnp.int32(0), jnp.zeros((STEPS, D, V))), update)


@pytest.mark.parametrize("name", OUTSIDE)
def test_a_stage_outside_acts_on_the_head_as_on_any_optimizer(name):
    stage, grads, extra = OUTSIDE[name]
    tx = paced(optax.sgd(SCHEDULE), weight_decay=0)
    head, rest, state = run(stage(tx), grads, **extra)
    wanted = run(stage(as_in_float64(SCHEDULE)), grads, **extra)
    assert ref.error(head, wanted[0]) < ref.limit(1e-3)
    chex.assert_trees_all_close(rest, wanted[1], rtol=1e-4, atol=1e-6)
    if name == "an average":
        chex.assert_trees_all_close(state[1], wanted[2][1], atol=1e-4)
    if name == "a mask on rows":
        assert not head[..., :10].any() and head[-1, :, 10:].any(0).all()


@pytest.mark.slow(but="muon")
@pytest.mark.parametrize("name", ["muon", "injected", "adafactor"])
def test_a_later_schedule_anneals_the_head_beside_any_body(name):
    head, rest, _ = run(optax.chain(paced(BODIES[name], LR), ANNEAL))
    factors = np.linspace(1, 0, STEPS)[:, None, None]
    np.testing.assert_allclose(head, factors * run(paced(BODIES[name], LR))[0], atol=1e-7)
    assert not any(x[-1].any() for x in jax.tree.leaves(rest))


def test_the_learning_rate_may_stand_outside():
    unit = paced(optax.chain(optax.scale_by_adam(), optax.scale(-1)), 1.0)
    found = run(optax.chain(unit, optax.scale_by_schedule(SCHEDULE)))
    wanted = run(paced(optax.adam(SCHEDULE)))
    chex.assert_trees_all_close(found[:2], wanted[:2], atol=1e-6)


@pytest.mark.parametrize("first", [0.0, LR])
def test_an_injected_rate_of_any_name_and_first_value_reaches_the_head(first):
    tx = optax.inject_hyperparams(lambda eta: paced(optax.adamw(eta), eta))(first)
    found = run(tx, state=optax.tree.set(tx.init(PARAMS), eta=jnp.float32(LR / 4)))
    chex.assert_trees_all_close(found[:2], run(paced(optax.adamw(LR / 4), LR / 4))[:2], atol=1e-6)


def test_a_frozen_head_has_no_state_and_the_log_says_so(caplog):
    with caplog.at_level("INFO", "hilbert_head"):
        head, rest, state = run(freezing("lm_head")(paced()), spoilt(np.nan))
    assert not head.any()
    chex.assert_trees_all_close(rest, run(ADAMW)[1], rtol=1e-5)
    assert all(x.ndim == 0 for x in jax.tree.leaves(optax.tree.get(state, "PacedState")))
    assert caplog.messages == ["The head is masked, so paced trains nothing."]


def test_without_a_guard_a_nan_still_shows():
    head = run(paced(), spoilt(np.nan))[0]
    assert np.isnan(head).all((1, 2)).tolist() == [i == 2 for i in range(STEPS)]


REFUSED = {
    "optax.MultiSteps(with": optax.MultiSteps(ADAMW, 100),
    "accumulates its input": optax.chain(optax.apply_every(4), ADAMW),
    "optax.apply_if_finite(with": optax.apply_if_finite(ADAMW, 3),
    "optax.zero_nans(), with": optax.chain(optax.zero_nans(), ADAMW),
    "optax.conditionally_mask(with": optax.conditionally_mask(ADAMW, lambda step: step > 3),
    "condition), with": optax.chain(optax.conditionally_transform(CLIP, lambda n: n > 3), ADAMW),
    "...), optax.contrib.reduce_on_plateau": optax.chain(ADAMW, PLATEAU),
    "schedule_free(with": contrib.schedule_free_adamw(LR),
    "mechanize(with": contrib.mechanize(ADAMW),
    "sam(with": contrib.sam(ADAMW, optax.sgd(LR)),
    "aggregate(...), with": contrib.dpsgd(LR, 1.0, 1.0, 0),
}


@pytest.mark.parametrize("around", [lambda tx: tx, freezing("mlp")], ids=["alone", "nested"])
@pytest.mark.parametrize("remedy", REFUSED)
def test_a_wrapper_that_must_cover_the_head_is_refused_inside(remedy, around):
    with pytest.raises(ValueError, match="Move it outside") as caught:
        jax.eval_shape(paced(around(REFUSED[remedy])).init, PARAMS)
    assert remedy in str(caught.value)


def test_it_runs_under_the_nan_debugger():
    with jax.debug_nans(True):
        assert run(paced())[0].any()


def test_a_bfloat16_heads_decay_is_rounded_with_its_update():
    params, grads = (optax.tree.cast(x, "bfloat16") for x in (PARAMS, NO_HEAD))
    head = ref.wide(run(paced(learning_rate=LR), grads, params)[0])
    weights = ref.wide(params["lm_head"]["kernel"])
    assert (head == 0).mean() > 0.5
    assert (head * weights).sum() / (STEPS * weights**2).sum() == pytest.approx(-1e-3, rel=0.05)


@pytest.mark.slow(but="explicit")
@pytest.mark.mesh
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_on_a_mesh_with_specs_from_map_params(kind):
    mesh = jax.make_mesh((4, 2), ("a", "b"), (kind,) * 2)
    tx, grads = (
        optax.apply_if_finite(paced(learning_rate=LR), 3),
        jax.tree.map(lambda x: x[0], GRADS),
    )
    shardings = jax.tree.map(lambda x: NamedSharding(mesh, P(*"ab"[: x.ndim])), PARAMS)
    of_state = optax.tree.map_params(
        tx,
        lambda _, sharding: sharding,
        jax.eval_shape(tx.init, PARAMS),
        shardings,
        transform_non_params=lambda _: NamedSharding(mesh, P()),
        is_leaf=lambda x: isinstance(x, optax.MaskedNode),
    )

    def second_update(grads, state, params):
        update = jax.jit(tx.update)
        return jax.device_get(update(grads, update(grads, state, params)[1], params)[0])

    wanted = second_update(grads, tx.init(PARAMS), PARAMS)
    with jax.set_mesh(mesh):
        grads, params = (jax.device_put(x, shardings) for x in (grads, PARAMS))
        state = jax.jit(tx.init, out_shardings=of_state)(params)
        found = second_update(grads, state, params)
    assert optax.tree.get(state, "debt")["lm_head"]["kernel"].sharding.spec == P("a", "b")
    assert all(x < 1e-4 for x in jax.tree.leaves(jax.tree.map(ref.error, found, wanted)))


def test_init_allocates_nothing_for_a_model_that_it_only_traces():
    shapes = {"embed": (2**18, 2**14), "mlp": (80, 2**14, 2**16), "lm_head": (2**14, 2**18)}
    params = {k: {"w": jax.ShapeDtypeStruct(x, "float32")} for k, x in shapes.items()}
    state = jax.eval_shape(optax.apply_if_finite(paced(learning_rate=LR), 3).init, params)
    assert optax.tree.get(state, "debt")["lm_head"]["w"].shape == shapes["lm_head"]
