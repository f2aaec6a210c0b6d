"""Wrapping an optimizer loses nothing that it did for the head, or else `init` raises."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference as ref
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import hilbert_head as hh
from hilbert_head._model import with_head

V, D, LR, STEPS = 288, 16, 0.01, 6
SCHEDULE = optax.warmup_cosine_decay_schedule(0, LR, 2, 10)
ADAMW = optax.adamw(SCHEDULE, weight_decay=0.1)
CLIP = optax.clip_by_global_norm(1.0)
contrib = optax.contrib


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


def run(tx, grads=GRADS, params=PARAMS, state=None, **extra):
    """The head's updates, those of the rest, and the last state."""

    def step(state, inputs):
        return tx.update(inputs[0], state, params, **inputs[1])[::-1]

    state = tx.init(params) if state is None else state
    state, updates = jax.lax.scan(step, state, (grads, extra))
    return np.asarray(updates.pop("lm_head")["kernel"]), updates, state


def where(test):
    return lambda tree: jax.tree.map_with_path(lambda path, x: test(path[0].key, x), tree)


def by_group(test, **groups):
    return optax.partition(groups, where(lambda name, x: "a" if test(name, x) else "b"))


KEPT = {
    "adamw": ADAMW,
    "adamw, bfloat16 moment": optax.chain(CLIP, optax.adamw(LR, mu_dtype="bfloat16")),
    "clipped": optax.chain(CLIP, ADAMW),
    "mask by rank": optax.adamw(LR, weight_decay=0.1, mask=where(lambda _, x: x.ndim > 1)),
    "mask by name": optax.adamw(LR, weight_decay=0.1, mask=where(lambda x, _: x != "lm_head")),
    "mask by size": optax.adamw(LR, weight_decay=0.1, mask=where(lambda _, x: x.size > 1000)),
    "labels by shape": by_group(lambda _, x: V in x.shape, a=ADAMW, b=optax.sgd(LR)),
    "lion": optax.chain(CLIP, optax.lion(SCHEDULE, weight_decay=0.3)),
    "muon": optax.chain(CLIP, contrib.muon(SCHEDULE, weight_decay=0.1)),
    "adafactor": optax.chain(CLIP, optax.adafactor(SCHEDULE, weight_decay_rate=1e-3)),
    "adagrad": optax.chain(CLIP, optax.adagrad(LR)),
    "sgd": optax.chain(CLIP, optax.sgd(LR)),
    "by hand": optax.chain(
        optax.scale_by_adam(),
        optax.add_decayed_weights(lambda step: 0.1 * step),
        optax.scale_by_schedule(SCHEDULE),
        optax.scale(-1),
    ),
    "decay after the rate": optax.chain(optax.adam(SCHEDULE), optax.add_decayed_weights(-1e-3)),
    "injected": optax.inject_hyperparams(optax.adamw)(SCHEDULE, weight_decay=0.1),
    "guarded": optax.apply_if_finite(optax.chain(CLIP, ADAMW), 3),
    "model_labels": optax.partition(
        {"head": optax.adamw(LR, weight_decay=0.3)}
        | dict.fromkeys(["embedding", "matrix", "other"], ADAMW),
        hh.model_labels,
    ),
}


@pytest.mark.slow(but="clipped|size|muon|injected")
@pytest.mark.parametrize("name", KEPT)
def test_the_bodys_updates_and_the_heads_decay_are_the_unwrapped_ones(name):
    tx = hh.with_paced_head(KEPT[name], SCHEDULE)
    chex.assert_trees_all_close(run(tx)[1], run(KEPT[name])[1], rtol=1e-4, atol=1e-7)
    np.testing.assert_allclose(run(tx, NO_HEAD)[0], run(KEPT[name], NO_HEAD)[0], rtol=1e-5)


def spoilt(value):
    head = GRADS["lm_head"]["kernel"].at[2, 3, 4].set(value)
    return GRADS | {"lm_head": {"kernel": head}}


def skip_large_losses(inner):
    """As MaxText and Levanter do it."""

    def update(grads, state, params, *, loss):
        skipped = jax.tree.map(jnp.zeros_like, grads), state
        return optax.tree.where(loss > 9, skipped, inner.update(grads, state, params))

    return optax.GradientTransformationExtraArgs(inner.init, update)


PLATEAU = contrib.reduce_on_plateau(factor=0.25, patience=1)
WRAPPERS = {
    "clip": (lambda tx: optax.chain(CLIP, tx), GRADS, {}),
    "apply_if_finite": (lambda tx: optax.apply_if_finite(tx, 3), spoilt(np.inf), {}),
    "zero_nans": (lambda tx: optax.chain(optax.zero_nans(), CLIP, tx), spoilt(np.nan), {}),
    "skip": (skip_large_losses, GRADS, {"loss": jnp.array([1.0, 1, 1, 10, 1, 1])}),
    "plateau": (lambda tx: optax.chain(tx, PLATEAU), GRADS, {"value": jnp.ones(STEPS)}),
}


@pytest.mark.slow(but="(finite|clip|skip)-adamw")
@pytest.mark.parametrize(
    "body",
    [ADAMW, optax.sgd(SCHEDULE), optax.rmsprop(SCHEDULE)],
    ids=["adamw", "sgd", "rmsprop"],
)
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_does_the_same_inside_as_outside(name, body):
    wrap, grads, extra = WRAPPERS[name]
    inside = run(hh.with_paced_head(wrap(body), SCHEDULE), grads, **extra)
    outside = run(wrap(hh.with_paced_head(body, SCHEDULE)), grads, **extra)
    assert ref.error(inside[0], outside[0]) < 1e-4
    chex.assert_trees_all_close(inside[1], outside[1], rtol=1e-4, atol=1e-7)


def test_without_a_guard_a_nan_still_shows():
    head = run(hh.with_paced_head(ADAMW, SCHEDULE), spoilt(np.nan))[0]
    assert np.isnan(head).all((1, 2)).tolist() == [i == 2 for i in range(STEPS)]


def test_the_heads_schedule_does_not_wait_for_a_warm_up_from_zero():
    head, _, state = run(hh.with_paced_head(ADAMW, SCHEDULE))
    alone = run(hh.with_paced_head(optax.sgd(1), SCHEDULE, weight_decay=0.1))[0]
    assert optax.tree.get(state, "PacedState").count == STEPS
    assert ref.error(head, alone) < 1e-5


@pytest.mark.parametrize("decay", [None, 0.5])
def test_a_frozen_head_stays_frozen(decay):
    body = by_group(lambda name, _: name == "lm_head", a=optax.set_to_zero(), b=ADAMW)
    head, rest, _ = run(hh.with_paced_head(body, LR, weight_decay=decay), spoilt(np.nan))
    assert not head.any()
    chex.assert_trees_all_close(rest, run(body)[1], rtol=1e-5)


def test_a_body_that_trains_nothing_leaves_the_head_to_train_alone():
    head, rest, _ = run(hh.with_paced_head(optax.set_to_zero(), LR))
    assert ref.error(head, run(hh.with_paced_head(optax.sgd(1), LR))[0]) < ref.limit(1e-5)
    assert not any(x.any() for x in jax.tree.leaves(rest))


@pytest.mark.parametrize("factor", [0, 0.25])
def test_a_learning_rate_that_is_set_in_the_state_reaches_the_head(factor):
    tx = hh.with_paced_head(optax.inject_hyperparams(optax.adamw)(LR, weight_decay=0.1), LR)
    state = optax.tree.set(tx.init(PARAMS), learning_rate=jnp.float32(factor * LR))
    np.testing.assert_allclose(run(tx, state=state)[0], factor * run(tx)[0], atol=1e-7)


COUPLED = {
    "lamb": optax.lamb(SCHEDULE, weight_decay=0.1),
    "L2 before Adam": optax.chain(optax.add_decayed_weights(0.1), optax.adam(SCHEDULE)),
    "L2 before momentum": optax.chain(optax.add_decayed_weights(1e-4), optax.sgd(LR, 0.9)),
    "schedule-free": contrib.schedule_free_adamw(LR, warmup_steps=100, weight_decay=0.1),
    "after a long warm-up": optax.lamb(lambda step: LR * (step > 1000), weight_decay=0.1),
}


@pytest.mark.parametrize("name", COUPLED)
def test_decay_that_cannot_be_carried_over_is_refused(name):
    with pytest.raises(ValueError, match="Pass weight_decay="):
        hh.with_paced_head(COUPLED[name], LR).init(PARAMS)


@pytest.mark.parametrize("body", [optax.adamw(LR, weight_decay=0.1), *list(COUPLED.values())[:4]])
def test_an_explicit_decay_replaces_the_bodys(body):
    head = run(hh.with_paced_head(body, LR, weight_decay=0.5), NO_HEAD)[0][-1]
    np.testing.assert_allclose(head, -0.5 * LR * PARAMS["lm_head"]["kernel"], rtol=1e-5)


def on_rows(function):
    return optax.masked(
        optax.stateless_with_tree_map(lambda x, _: function(x)), where(lambda x, _: x == "lm_head")
    )


REFUSED = {
    "MultiSteps": (optax.MultiSteps(ADAMW, 100), r"Write optax\.MultiSteps\(with_paced_head"),
    "apply_every": (optax.chain(optax.apply_every(4), ADAMW), "accumulates"),
    "every third": (optax.conditionally_mask(ADAMW, lambda step: step % 3 == 0), "few steps"),
    "scaled": (optax.chain(ADAMW, optax.scale(0.1)), "later stage"),
    "scaled late": (
        optax.chain(ADAMW, optax.scale_by_schedule(lambda step: 1 - 0.5 * (step == 7))),
        "later stage",
    ),
    "rate of zero": (optax.adamw(0.0), "never moves"),
    "clip by entry": (optax.chain(optax.clip(1.0), ADAMW), "clips the gradient"),
    "clip by RMS": (optax.chain(optax.clip_by_block_rms(1.0), ADAMW), "clips the gradient"),
    "clip of the update": (optax.chain(optax.adam(SCHEDULE), CLIP), "step size"),
    "rprop": (optax.rprop(LR), "earlier gradients"),
    "flattened": (optax.flatten(ADAMW), "one array"),
    "prodigy": (contrib.prodigy(), "step size"),
    "noise": (optax.chain(optax.add_noise(0.1, 0.5, key=0), ADAMW), "noise"),
    "rows": (optax.chain(on_rows(lambda x: x * (jnp.arange(V) > 9)), ADAMW), "stand-in"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_honoured_is_refused(name):
    body, message = REFUSED[name]
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(hh.with_paced_head(body, SCHEDULE, weight_decay=0.0).init, PARAMS)


def test_an_injected_warm_up_hides_nothing():
    def optimizer(learning_rate):
        return hh.with_paced_head(optax.lamb(learning_rate, weight_decay=0.1), learning_rate)

    with pytest.raises(ValueError, match="weight_decay="):
        run(optax.inject_hyperparams(optimizer)(SCHEDULE))


def test_an_optimizer_that_is_built_from_injected_values():
    def optimizer(learning_rate, decay):
        adamw = optax.adamw(learning_rate, weight_decay=decay)
        return hh.with_paced_head(optax.chain(CLIP, adamw), learning_rate)

    tx = optax.inject_hyperparams(optimizer)(SCHEDULE, 0.1)
    found = run(tx, state=jax.jit(tx.init)(PARAMS))[0]
    assert ref.error(found, run(hh.with_paced_head(KEPT["clipped"], SCHEDULE))[0]) < 1e-5


def test_each_head_keeps_its_own_decay():
    tx = hh.with_paced_head(KEPT["mask by name"], LR, head=["lm_head", "embed"])
    head, rest, _ = run(tx, jax.tree.map(jnp.zeros_like, GRADS))
    assert not head.any()
    wanted = -0.1 * LR * PARAMS["embed"]["embedding"]
    np.testing.assert_allclose(rest["embed"]["embedding"][0], wanted, rtol=1e-5)


def test_a_bfloat16_heads_decay_is_rounded_with_its_update():
    params, grads = (optax.tree.cast(x, "bfloat16") for x in (PARAMS, NO_HEAD))
    body = optax.chain(CLIP, optax.adamw(LR, weight_decay=0.1))
    head = ref.wide(run(hh.with_paced_head(body, LR), grads, params)[0])
    weights = ref.wide(params["lm_head"]["kernel"])
    assert (head == 0).mean() > 0.5
    assert (head * weights).sum() / (STEPS * weights**2).sum() == pytest.approx(-1e-3, rel=0.05)


@pytest.mark.slow(but="explicit")
@pytest.mark.mesh
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_on_a_mesh_with_specs_from_map_params(kind):
    mesh = jax.make_mesh((4, 2), ("a", "b"), (kind,) * 2)
    tx, grads = hh.with_paced_head(KEPT["guarded"], LR), jax.tree.map(lambda x: x[0], GRADS)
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


@pytest.mark.parametrize("inject", [lambda x: x, optax.inject_hyperparams])
def test_an_update_neither_searches_nor_probes(inject, monkeypatch):
    tx = inject(hh.with_paced_head)(ADAMW, SCHEDULE)
    state = tx.init(PARAMS)
    monkeypatch.delattr(with_head, "find_heads")
    assert run(tx, state=state)[0].any()


def test_init_allocates_nothing_for_a_model_that_it_only_traces():
    shapes = {"embed": (2**18, 2**14), "mlp": (80, 2**14, 2**16), "lm_head": (2**14, 2**18)}
    params = {k: {"w": jax.ShapeDtypeStruct(x, "float32")} for k, x in shapes.items()}
    state = jax.eval_shape(hh.with_paced_head(KEPT["guarded"], LR).init, params)
    assert optax.tree.get(state, "debt")["lm_head"]["w"].shape == shapes["lm_head"]
