"""`adapt_state`: from a running AdamW's state, and to a larger vocabulary."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference as ref
from flax import nnx, serialization
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import hilbert_head as hh

OLD, NEW, WIDTH, LR, B2 = 288, 304, 16, 0.01, 0.95
GRADS = ref.bursts(ref.small(NEW, WIDTH)[np.random.default_rng(0).permutation(NEW)], 14)
SCHEDULE = optax.linear_schedule(LR, 0, 40)
ADAMW = optax.adam(SCHEDULE, b2=B2, eps=1e-30)


def model(rows, tied=False):
    tree = {"embed": {"embedding": rows}, "mlp": {"kernel": rows[:32].T}}
    head = {"lm_head": {"kernel": rows.T, "bias": rows[:, 0]}}
    return jax.tree.map(jnp.asarray, tree if tied else tree | head)


def head_of(tree):
    return tree["lm_head"]["kernel"].T if "lm_head" in tree else tree["embed"]["embedding"]


def trained(tx, trees):
    state, update = tx.init(trees[0]), jax.jit(tx.update)
    for tree in trees:
        state = update(tree, state, tree)[1]
    return state


def paced_state(state):
    return state.inner_states["head"].inner_state


@pytest.mark.parametrize("carry", [True, False])
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_from_adamw_the_body_the_schedule_and_the_row_rms_go_on(tied, carry):
    old = trained(ADAMW, [model(x, tied) for x in GRADS[:10]])
    tx = hh.with_paced_head(
        ADAMW, SCHEDULE, weight_decay=0, carry=carry, clip=100.0, beta=0, center=False
    )
    grads = model(GRADS[10], tied)
    state = hh.adapt_state(old, tx.init(grads), b2=B2)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(grads))

    weights = B2 ** np.arange(10)[::-1]
    mean_square = np.average([ref.lengths(x) ** 2 for x in GRADS[:10]], 0, weights)
    (x,) = ref.row_rms(GRADS[10:11], fisher=True, mean_square=mean_square, steps=10)
    update, unswitched = tx.update(grads, state)[0], ADAMW.update(grads, old)[0]
    assert ref.error(head_of(update), -SCHEDULE(10) * WIDTH**0.5 * 0.87 * x) < 1e-3
    for tree in (update, unswitched):
        del tree["embed" if tied else "lm_head"]["embedding" if tied else "kernel"]
    chex.assert_trees_all_close(update, unswitched, rtol=1e-6)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.chain(optax.clip_by_global_norm(1.0), tx),
        lambda tx: optax.MultiSteps(tx, 2),
        lambda tx: optax.apply_if_finite(tx, 3),
    ],
    ids=["clipped", "accumulated", "skipping"],
)
def test_wrappers_may_stand_around_both(wrap):
    old = trained(wrap(ADAMW), [model(x) for x in GRADS[:5]])
    tx = wrap(hh.with_paced_head(ADAMW, SCHEDULE, weight_decay=0))
    state = hh.adapt_state(old, tx.init(model(GRADS[0])), b2=B2)
    before, after = (optax.tree.get(x, "ScaleByAdamState") for x in (old, state))
    chex.assert_trees_all_equal(after.mu["mlp"], before.mu["mlp"])
    assert optax.tree.get(state, "PacedState").count == before.count > 0
    if isinstance(old, optax.MultiStepsState):
        chex.assert_trees_all_equal(state.acc_grads, old.acc_grads)


def test_from_an_adamw_that_had_the_head_as_its_group():
    def optimizer(head):
        return optax.partition({"head": head, "body": optax.sgd(0.1, 0.9)}, hh.head_labels)

    trees = [model(x) for x in GRADS[:3]]
    fresh = optimizer(hh.paced(SCHEDULE)).init(trees[0])
    state = paced_state(hh.adapt_state(trained(optimizer(ADAMW), trees), fresh, b2=B2))
    wanted = np.average([ref.lengths(x) ** 2 for x in GRADS[:3]], 0, [B2**2, B2, 1]) ** 0.5
    np.testing.assert_allclose(state.row_rms[0].T, wanted, rtol=1e-5)
    assert state.count == 3


@pytest.mark.slow(but="untied-default|^tied-fine")
@pytest.mark.parametrize(
    "options", [{}, {"carry": False, "relative_eps": 3.0}], ids=["default", "fine-tuning"]
)
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_old_rows_go_on_as_they_would_have(tied, options):
    """The mean row is left out here, since centring averages over the new rows too."""
    tx = hh.with_paced_head(ADAMW, SCHEDULE, weight_decay=0, center=False, **options)
    old = trained(tx, [model(x[:OLD], tied) for x in GRADS[:9]])
    state = hh.adapt_state(old, tx.init(model(GRADS[0], tied)))
    for grad in GRADS[9:12]:
        wanted, old = jax.jit(tx.update)(model(grad[:OLD], tied), old)
        found, state = jax.jit(tx.update)(
            model(grad * (np.arange(NEW) < OLD)[:, None], tied), state
        )
        assert not head_of(found)[OLD:].any()
        found = jax.tree.map(lambda x, y: x[tuple(map(slice, y.shape))], found, wanted)
        assert max(jax.tree.leaves(jax.tree.map(ref.error, found, wanted))) < 0.01


@pytest.mark.slow(but="True")
@pytest.mark.parametrize("carry", [True, False])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_new_rows_start_without_a_burst(carry, scale):
    """Late in a run, a row that started from an RMS of zero would come out 25 times too large."""
    tx = hh.with_paced_head(
        optax.adam(LR), LR, weight_decay=0, carry=carry, clip=1000.0, center=False
    )
    steady = ref.unit(GRADS[0]).astype(np.float32)
    old = trained(tx, [model(steady[:OLD])] * 1001)
    grads = model(np.concatenate([steady[:OLD], scale * steady[OLD:]]))
    update, state = tx.update(grads, hh.adapt_state(old, tx.init(grads)))
    usual = ref.lengths(head_of(tx.update(model(steady[:OLD]), old)[0]))
    assert 0 < ref.lengths(head_of(update))[OLD:].max() < 1.5 * min(scale, 1) * usual.max()
    assert (paced_state(state).row_rms[0] > 0).all()
    if scale <= 1:  # Adam, on the input embedding.
        lengths = ref.lengths(update["embed"]["embedding"])
        assert lengths[OLD:].max() <= lengths[:OLD].max()


def test_padding_can_become_tokens():
    padded, grown = (hh.paced(LR, vocab_axis=0, vocab_size=n, center=False) for n in (OLD, NEW - 4))
    steady = ref.unit(GRADS[0]).astype(np.float32)
    state = hh.adapt_state(trained(padded, [steady] * 1001), grown.init(steady))
    update, state = grown.update(steady, state)
    assert ref.lengths(update)[OLD:-4].min() > 0 == np.abs(update[-4:]).max()
    assert ref.lengths(state.debt)[OLD:].max() < 1
    assert (state.row_rms[0][-4:] == 0).all()


def test_one_call_switches_and_grows():
    tx, old = (
        hh.with_paced_head(ADAMW, SCHEDULE, weight_decay=0),
        trained(ADAMW, [model(x[:OLD]) for x in GRADS]),
    )
    fresh = tx.init(model(GRADS[0]))
    switched = hh.adapt_state(old, tx.init(model(GRADS[0][:OLD])), b2=B2)
    chex.assert_trees_all_equal(hh.adapt_state(old, fresh, b2=B2), hh.adapt_state(switched, fresh))


@pytest.mark.parametrize("option", ["carry", "monitor"])
@pytest.mark.parametrize("before", [False, True])
def test_an_option_that_has_state_can_be_turned(option, before):
    first, second = (hh.paced(LR, vocab_axis=0, **{option: x}) for x in (before, not before))
    old = trained(first, GRADS[:3])
    state = hh.adapt_state(old, second.init(GRADS[0]))
    chex.assert_trees_all_equal(state[:4], old[:4])
    assert second.update(GRADS[3], state)[1].count == 4


class Nnx(nnx.Module):
    def __init__(self, tokens):
        self.embed = nnx.Embed(tokens, WIDTH, rngs=nnx.Rngs(0))
        self.lm_head = nnx.Linear(WIDTH, tokens, rngs=nnx.Rngs(1))


def test_an_nnx_optimizer():
    def step(net, optimizer):
        grads = nnx.grad(lambda net: jnp.sum(net.lm_head(net.embed(jnp.arange(64))) ** 2))(net)
        optimizer.update(net, grads)

    small, large = Nnx(OLD), Nnx(NEW)
    old = nnx.Optimizer(small, ADAMW, wrt=nnx.Param)
    step(small, old)
    new = nnx.Optimizer(large, hh.with_paced_head(ADAMW, SCHEDULE, weight_decay=0), wrt=nnx.Param)
    nnx.update(new, hh.adapt_state(nnx.state(old), nnx.state(new), b2=B2))
    step(large, new)
    assert new.step[...] == paced_state(new.opt_state).count[...] == 2
    assert (paced_state(new.opt_state).row_rms[0][...] > 0).all()


@pytest.mark.slow(but="True-explicit")
@pytest.mark.mesh
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("from_adamw", [False, True])
def test_on_a_mesh(kind, from_adamw):
    mesh, tx = (
        jax.make_mesh((4, 2), ("a", "b"), (kind,) * 2),
        hh.with_paced_head(ADAMW, SCHEDULE, weight_decay=0),
    )

    def adapted(place):
        old = trained(ADAMW if from_adamw else tx, [place(model(x[:OLD])) for x in GRADS[:2]])
        fresh = tx.init(grads := place(model(GRADS[2])))
        state = hh.adapt_state(old, fresh, b2=B2)
        for a, b in zip(*map(jax.tree.leaves, (state, fresh)), strict=True):
            assert a.sharding.is_equivalent_to(b.sharding, a.ndim)
        return head_of(jax.device_get(jax.jit(tx.update)(grads, state)[0]))

    def sharded(tree):
        return jax.tree.map(
            lambda x: jax.device_put(x, NamedSharding(mesh, P(*"ab"[: x.ndim]))), tree
        )

    assert ref.error(adapted(sharded), adapted(lambda tree: tree)) < 1e-4


def test_the_result_shares_no_memory_with_the_input():
    tx, grads = hh.with_paced_head(ADAMW, SCHEDULE, weight_decay=0), model(GRADS[0])
    old, fresh = trained(ADAMW, [grads]), tx.init(grads)
    copies = jax.tree.map(np.array, (old, fresh))
    jax.jit(tx.update, donate_argnums=1)(grads, hh.adapt_state(old, fresh, b2=B2))
    chex.assert_trees_all_equal((old, fresh), copies)


@pytest.mark.parametrize("from_adamw", [False, True])
@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (model(GRADS[0][:200]), r"288.*200"),
        (model(GRADS[0][:OLD, :8]), r"16.*\b8\b"),
        (model(np.tile(GRADS[0][:OLD], 2)), r"16.*32"),
        (model(GRADS[0][:OLD]) | {"mlp": {"kernel": np.ones((16, 40))}}, r"\(16, 32\).*\(16, 40\)"),
        (model(GRADS[0][:OLD]) | {"extra": np.ones(3)}, r"extra \(3,\)"),
        (model(GRADS[0][:OLD]) | {"mlp": {}}, r"mlp/kernel \(16, 32\)"),
    ],
    ids=["fewer tokens", "narrower", "wider", "another layer grew", "a new layer", "a layer less"],
)
def test_a_state_that_does_not_fit_raises_with_both_shapes(changed, message, from_adamw):
    tx = hh.with_paced_head(ADAMW, SCHEDULE, weight_decay=0)
    old = (ADAMW if from_adamw else tx).init(model(GRADS[0][:OLD]))
    with pytest.raises(ValueError, match=message):
        hh.adapt_state(old, tx.init(changed), b2=B2)


def test_a_switch_needs_adamw_and_its_b2():
    tree = model(GRADS[0])
    with pytest.raises(ValueError, match="b2"):
        hh.adapt_state(ADAMW.init(tree), hh.with_paced_head(ADAMW, LR, weight_decay=0).init(tree))
    sgd = optax.sgd(LR, 0.9)
    with pytest.raises(ValueError, match="0 second moments"):
        hh.adapt_state(
            sgd.init(tree), hh.with_paced_head(sgd, LR, weight_decay=0).init(tree), b2=B2
        )


@pytest.mark.parametrize("scale", [1e-3, 1e4])
@pytest.mark.parametrize(
    "optimizer", [optax.adamax, optax.adabelief, optax.rmsprop, optax.amsgrad, optax.novograd]
)
def test_another_optimizers_second_moment_is_refused(optimizer, scale):
    trees, body = [model(scale * x / np.abs(GRADS).max()) for x in GRADS], optimizer(LR)
    with pytest.raises(ValueError, match="Adam"):
        hh.adapt_state(
            trained(body, trees),
            hh.with_paced_head(body, LR, weight_decay=0).init(trees[0]),
            b2=0.999,
        )


@pytest.mark.parametrize("scale", [1e-6, 1e-3, 1, 1e4])
def test_adam_is_not_taken_for_adamax(scale):
    trees = [model(scale * x / np.abs(GRADS).max()) for x in GRADS]
    fresh = hh.with_paced_head(ADAMW, LR, weight_decay=0).init(trees[0])
    assert paced_state(hh.adapt_state(trained(ADAMW, trees), fresh, b2=B2)).count == len(trees)


@pytest.mark.parametrize("size", [1e-3, 0.3, 3, 10, 30, 1e3])
@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 0.95), (0.99, 0.99), (0, 0.999)], ids=str)
def test_nor_is_it_where_all_gradients_have_one_size(size, betas):
    adam, tree = optax.adam(LR, *betas), model(GRADS[0])
    grads = jax.vmap(model)(size * ref.gaussian(300, NEW, WIDTH))
    old = jax.lax.scan(lambda s, g: (adam.update(g, s)[1], None), adam.init(tree), grads)[0]
    fresh = hh.with_paced_head(adam, LR, weight_decay=0).init(tree)
    (row_rms,) = paced_state(hh.adapt_state(old, fresh, b2=betas[1])).row_rms
    np.testing.assert_allclose(row_rms, size * WIDTH**0.5, rtol=0.15)


def injected(name):
    def optimizer(rate):
        return hh.with_paced_head(optax.adam(rate), rate, weight_decay=0)

    named = {
        "lr": lambda lr: optimizer(lr),
        "learning_rate": lambda learning_rate: optimizer(learning_rate),
    }
    return optax.inject_hyperparams(named[name])(LR)


@pytest.mark.parametrize(
    ("before", "name"),
    [(injected("lr"), "lr"), (optax.inject_hyperparams(optax.adam)(LR), "learning_rate")],
    ids=["grown", "switched and grown"],
)
def test_a_learning_rate_that_was_lowered_is_kept(before, name):
    old = optax.tree.set(trained(before, [model(GRADS[0][:OLD])]), **{name: jnp.float32(LR / 10)})
    state = hh.adapt_state(old, injected(name).init(model(GRADS[0])), b2=0.999)
    assert state.hyperparams[name] == pytest.approx(LR / 10)


def test_a_lowered_rate_under_another_name_raises():
    tree = model(GRADS[0])
    old, fresh = injected("lr").init(tree), injected("learning_rate").init(tree)
    assert hh.adapt_state(old, fresh).hyperparams["learning_rate"] == pytest.approx(LR)
    with pytest.raises(ValueError, match="that name or that value"):
        hh.adapt_state(optax.tree.set(old, lr=jnp.float32(LR / 10)), fresh)


def test_a_switch_keeps_the_new_hyperparameters_and_the_old_place_in_the_schedule():
    trees = [model(x) for x in GRADS[:3]]
    old = trained(optax.inject_hyperparams(optax.adamw)(SCHEDULE, weight_decay=0.5), trees)
    tx = optax.inject_hyperparams(hh.with_paced_head)(
        optax.adamw(SCHEDULE), SCHEDULE, weight_decay=0.1
    )
    state = hh.adapt_state(old, tx.init(trees[0]), b2=0.999)
    assert state.hyperparams["weight_decay"] == pytest.approx(0.1)
    assert {int(x) for _, x in optax.tree.get_all_with_path(state, "count")} == {3}


@pytest.mark.parametrize("extra", [np.ones(3), np.float32(0.5)])
def test_no_stored_array_is_dropped(extra):
    fresh = hh.paced(LR, vocab_axis=0).init(GRADS[0])
    with pytest.raises(ValueError, match="The old state has extra"):
        hh.adapt_state(fresh._asdict() | {"extra": extra}, fresh)


def lean_job(tied, **options):
    return hh.lean_adamw(SCHEDULE, b2=B2, eps=1e-30, **options), model(GRADS[10], tied)


@pytest.mark.parametrize("source", ["adamw", "paced", "monitored paced"])
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_to_lean_the_body_the_schedule_and_the_row_rms_go_on(source, tied):
    before = adamw = optax.adamw(SCHEDULE, b2=B2, eps=1e-30)
    if source != "adamw":
        before = hh.with_paced_head(adamw, SCHEDULE, weight_decay=1e-4, monitor=source != "paced")
    old, (tx, grads) = trained(before, [model(x, tied) for x in GRADS[:10]]), lean_job(tied)
    for stored in (old, serialization.to_state_dict(old)):
        state = hh.adapt_state(stored, tx.init(grads), b2=B2 if source == "adamw" else None)
        chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(grads))
    wanted = np.average([ref.lengths(x) ** 2 for x in GRADS[:10]], 0, B2 ** np.arange(10)[::-1])
    wanted = wanted**0.5 if source == "adamw" else paced_state(old).row_rms[0]
    np.testing.assert_allclose(paced_state(state).row_rms[0].ravel(), wanted.ravel(), rtol=1e-5)
    assert paced_state(state).count == 10

    update, unswitched = tx.update(grads, state, grads)[0], before.update(grads, old, grads)[0]
    unbroken = trained(tx, [model(x, tied) for x in GRADS[:10]])
    found, usual = map(head_of, (update, tx.update(grads, unbroken, grads)[0]))
    # The momentum starts afresh, so along its directions the first update is a fifth of its size.
    assert 0.2 < ref.rms(found) / ref.rms(usual) < 2 and np.vdot(found, GRADS[10]) < 0
    for tree in (update, unswitched):
        del tree["embed" if tied else "lm_head"]["embedding" if tied else "kernel"]
    chex.assert_trees_all_close(update, unswitched, rtol=1e-6)


def test_an_injected_adamw_becomes_an_injected_lean_adamw_with_its_lowered_rate():
    before, after = (optax.inject_hyperparams(x)(LR) for x in (optax.adamw, hh.lean_adamw))
    old = trained(before, [model(x[:OLD]) for x in GRADS[:3]])
    old = optax.tree.set(old, learning_rate=jnp.float32(LR / 10))
    state = hh.adapt_state(old, after.init(model(GRADS[0])), b2=0.999)
    assert state.hyperparams["learning_rate"] == pytest.approx(LR / 10)
    assert (paced_state(state.inner_state).row_rms[0] < 0).sum() == NEW - OLD


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_lean_takes_new_tokens_and_its_old_rows_go_on(tied):
    tx, grown = lean_job(tied, weight_decay=0)
    old = trained(tx, [model(x[:OLD], tied) for x in GRADS[:9]])
    state = hh.adapt_state(old, tx.init(grown))
    small, grown = model(GRADS[9][:OLD], tied), model(GRADS[9], tied)
    wanted, found = (
        head_of(tx.update(small, old, small)[0]),
        head_of(tx.update(grown, state, grown)[0]),
    )
    assert ref.error(found[:OLD], wanted) < 0.01
    assert ref.lengths(found[OLD:]).min() > 0 and ref.rms(found[OLD:]) < 2 * ref.rms(wanted)


def test_lean_cannot_become_paced_since_its_state_would_be_lost():
    tx, tree = lean_job(False)
    paced = hh.with_paced_head(optax.adamw(SCHEDULE), SCHEDULE, weight_decay=0)
    with pytest.raises(ValueError, match="from paced to lean"):
        hh.adapt_state(trained(tx, [tree]), paced.init(tree))
