"""`lean_adamw` works wherever `optax.adamw` does, and differs from it only in the head's rule."""

import dataclasses
import functools
import inspect
import pickle

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import reference as ref
from flax import nnx, serialization
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from stages import by_layer, freezing
from test_drop_in import GRADS, LR, NO_HEAD, OUTSIDE, PARAMS, SCHEDULE, STEPS, D, V, by_rank
from test_frameworks import TOKENS, Equinox, Linen, Nnx, loss_of

import hilbert_head as hh

DECAY = 0.5
KEEP = r"keep optax\.adamw"
FIRST = jax.tree.map(lambda x: x[0], GRADS)


def run(tx, grads=GRADS, params=PARAMS, state=None, **extra):
    """Every step's updates, and the last state. Outside `jit`, tests share `lean`'s compilation."""
    state, found = tx.init(params) if state is None else state, []
    for step in range(len(jax.tree.leaves(grads)[0])):
        grad, arguments = jax.tree.map(lambda x, step=step: x[step], (grads, extra))
        updates, state = tx.update(grad, state, params, **arguments)
        found.append(updates)
    return jax.tree.map(lambda *steps: np.stack(steps), *found), state


def by_hand(learning_rate, *args, is_head=lambda x: x.shape == (D, V), axis=1, **options):
    """AdamW on the whole tree, with no partition. On the head, `lean` replaces Adam's part."""
    adamw = optax.adamw(learning_rate, *args, **options)
    lean = hh.lean(learning_rate, vocab_axis=axis)

    def head(tree):
        (found,) = filter(is_head, jax.tree.leaves(tree))
        return found

    def update(grads, state, params, **_):
        # With no gradient and no momentum, AdamW's update is its decay.
        still = jax.tree.map(lambda x: jnp.zeros_like(x) if x.ndim else x, (grads, state[0]))
        decay = head(adamw.update(*still, params)[0])
        updates, of_adamw = adamw.update(grads, state[0], params)
        step, of_lean = lean.update(head(grads), state[1])
        updates = jax.tree.map(lambda x: step + decay if is_head(x) else x, updates)
        return updates, (of_adamw, of_lean)

    return optax.GradientTransformationExtraArgs(
        lambda params: (adamw.init(params), lean.init(head(params))), update
    )


def assert_close(found, wanted, limit=1e-5):
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    for (path, x), y in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(wanted), strict=True):
        assert x.dtype == y.dtype
        assert np.linalg.norm(ref.finite(x) - y) <= limit * np.linalg.norm(y), path


def assert_like_adamw(grads=GRADS, params=PARAMS, stage=lambda tx: tx, extra=None, **options):
    options = {"learning_rate": SCHEDULE, "weight_decay": DECAY} | options
    found, wanted = (
        run(stage(make(**options)), grads, params, **extra or {})[0]
        for make in (hh.lean_adamw, by_hand)
    )
    assert_close(found, wanted)
    return found


def twice(tree):
    return jax.tree.map(lambda x: jnp.stack([x, -0.3 * x]), tree)


def test_it_has_adamws_arguments_in_their_order_and_with_their_defaults():
    ours, theirs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(f).parameters.values()]
        for f in (hh.lean_adamw, optax.adamw)
    )
    assert ours[: len(theirs)] == theirs
    assert {kind for _, kind, _ in ours[len(theirs) :]} == {inspect.Parameter.KEYWORD_ONLY}


OPTIONS = {
    "defaults": {},
    "moments": {"b1": 0.5, "b2": 0.7, "eps": 1e-3, "eps_root": 1e-5},
    "nesterov": {"nesterov": True},
    "mu_dtype": {"mu_dtype": jnp.bfloat16},
    "no decay": {"weight_decay": 0},
    "arrays": {"learning_rate": jnp.float32(LR), "weight_decay": np.float32(DECAY)},
    "scheduled rate": {"learning_rate": SCHEDULE, "weight_decay": DECAY},
    "scheduled decay": {"learning_rate": SCHEDULE, "weight_decay": lambda step: 0.2 * step},
}


@pytest.mark.slow(but="^(?!arrays)")
@pytest.mark.parametrize("name", OPTIONS)
def test_the_body_gets_exactly_adamws_update_and_the_head_leans_with_adamws_decay(name):
    options = {"learning_rate": LR} | OPTIONS[name]
    if name == "scheduled decay":
        decay = optax.add_decayed_weights(options["weight_decay"])
        if not decay.update(FIRST, decay.init(PARAMS), PARAMS)[1].count:
            pytest.skip("This Optax never advances a schedule of the decay.")
    found, wanted = (run(make(**options))[0] for make in (hh.lean_adamw, by_hand))
    assert_close(found.pop("lm_head"), wanted.pop("lm_head"))
    chex.assert_trees_all_equal(found, wanted)


MASKS = {
    "tree": by_rank(PARAMS),
    "prefix": {"embed": True, "lm_head": False, "mlp": {"bias": False, "kernel": True}},
    "prefix with the head alone": {"embed": False, "lm_head": True, "mlp": False},
    "one flag": False,
    "arrays": jax.tree.map(np.bool_, by_rank(PARAMS)),
    "by rank": by_rank,
    "by name": lambda tree: by_rank(tree) | {"lm_head": tree["lm_head"]["kernel"].ndim < 2},
}


@pytest.mark.parametrize("name", MASKS)
def test_the_head_and_the_body_decay_under_adamws_mask(name):
    assert_like_adamw(twice(FIRST), mask=MASKS[name])


def test_the_mask_tells_apart_the_leaves_of_a_node_that_does_not_name_them():
    @dataclasses.dataclass
    class Layer:
        kernel: object
        bias: object

    jax.tree_util.register_pytree_node(
        Layer, lambda x: ((x.kernel, x.bias), None), lambda _, leaves: Layer(*leaves)
    )
    grads, params = (x | {"mlp": Layer(**x["mlp"])} for x in (twice(FIRST), PARAMS))
    assert_like_adamw(grads, params, mask=by_rank)


def test_several_heads_must_decay_alike():
    params = PARAMS | {"draft": PARAMS["lm_head"]}
    make = functools.partial(hh.lean_adamw, LR, head=["lm_head", "draft"])
    updates = run(make(mask=by_rank), twice(params), params)[0]
    chex.assert_trees_all_equal(updates["draft"], updates["lm_head"])
    with pytest.raises(ValueError, match="only some of the heads"):
        make(mask=by_layer(lambda name: name != "draft")).init(params)


def test_a_bad_option_is_refused_when_it_is_built():
    with pytest.raises(ValueError, match="vocab_size"):
        hh.lean_adamw(LR, vocab_size=0)


def test_the_heads_own_options_reach_it():
    options = {"weight_decay": DECAY, "monitor": True, "vocab_size": D - 2, "vocab_axis": 0}
    found, state = run(hh.lean_adamw(LR, head="mlp/kernel", **options), twice(FIRST))
    grads, head = twice(FIRST["mlp"]["kernel"]), PARAMS["mlp"]["kernel"]
    wanted, alone = run(hh.lean(LR, **options), grads, head)
    assert_close(found["mlp"]["kernel"], wanted)
    assert hh.read_geometry(state) == hh.read_geometry(alone)


@pytest.mark.slow(but="^(clip|MultiSteps)$")
@pytest.mark.parametrize("name", OUTSIDE)
def test_a_stage_goes_around_it_as_around_adamw(name):
    stage, grads, extra = OUTSIDE[name]

    def compiled(tx):
        tx = stage(tx)
        return optax.GradientTransformationExtraArgs(tx.init, jax.jit(tx.update))

    found = assert_like_adamw(grads, stage=compiled, extra=extra, mask=by_rank)
    assert found["lm_head"]["kernel"].any()


def test_injection_stores_adamws_hyperparameters_and_a_change_reaches_the_head():
    tx, adamw = (
        optax.inject_hyperparams(make, static_args="mask")(0.0, mask=by_rank)
        for make in (hh.lean_adamw, optax.adamw)
    )
    chex.assert_trees_all_equal(tx.init(PARAMS).hyperparams, adamw.init(PARAMS).hyperparams)
    new = {"learning_rate": LR, "weight_decay": DECAY, "b1": 0.5}
    state = optax.tree.set(tx.init(PARAMS), **jax.tree.map(jnp.float32, new))
    tx = optax.GradientTransformation(tx.init, jax.jit(tx.update))
    assert_close(run(tx, state=state)[0], run(by_hand(mask=by_rank, **new))[0], 1e-4)


def frozen(layer):
    """Each of Optax's ways to hide a layer from an optimizer."""
    is_frozen, trains = by_layer(lambda x: x == layer)(PARAMS), by_layer(lambda x: x != layer)
    return {
        "partition": freezing(layer),
        "selective_transform": lambda tx: optax.selective_transform(tx, freeze_mask=is_frozen),
        "masked": lambda tx: optax.chain(optax.masked(tx, trains), optax.freeze(is_frozen)),
    }


@pytest.mark.parametrize("mask", ["tree", "prefix", "by rank"])
@pytest.mark.parametrize("way", frozen("embed"))
def test_a_frozen_layer_stays_and_the_rest_trains(way, mask):
    found = assert_like_adamw(twice(FIRST), stage=frozen("embed")[way], mask=MASKS[mask])
    assert not found["embed"]["embedding"].any()


@pytest.mark.parametrize("layer", ["embed", "lm_head"])
def test_a_later_freeze_stops_any_layer(layer):
    freeze = optax.freeze(by_layer(lambda name: name == layer))
    found = assert_like_adamw(twice(FIRST), stage=lambda tx: optax.chain(tx, freeze))
    assert [name for name, x in found.items() if not optax.tree.norm(x)] == [layer]


@pytest.mark.parametrize("head", [None, "lm_head"])
@pytest.mark.parametrize("way", frozen("lm_head"))
def test_with_a_frozen_head_it_says_to_keep_adamw(way, head):
    with pytest.raises(ValueError, match=KEEP):
        frozen("lm_head")[way](hh.lean_adamw(LR, head=head)).init(PARAMS)


HEADLESS = {
    "no head": {"mlp": PARAMS["mlp"]},
    "a classifier": PARAMS | {"lm_head": {}, "classifier": {"kernel": jnp.zeros((D, 3))}},
    "filtered out": PARAMS | {"lm_head": {"kernel": None}},
    "a bare array": jnp.zeros(D),
    "a frozen tied table": {"embed": {"embedding": optax.MaskedNode()}, "mlp": PARAMS["mlp"]},
}


@pytest.mark.parametrize("name", HEADLESS)
def test_with_no_head_it_says_to_keep_adamw(name):
    with pytest.raises(ValueError, match=KEEP):
        hh.lean_adamw(LR).init(HEADLESS[name])


def test_a_tied_table_is_the_head():
    grads, params = ({k: x[k] for k in ("embed", "mlp")} for x in (GRADS, PARAMS))
    wanted = by_hand(LR, weight_decay=DECAY, is_head=lambda x: x.shape == (V, D), axis=0)
    found = hh.lean_adamw(LR, weight_decay=DECAY)
    assert_close(*(run(tx, grads, params)[0] for tx in (found, wanted)))


@pytest.mark.slow(but="alone")
@pytest.mark.parametrize("stage", ["alone", "MultiSteps", "apply_if_finite"])
def test_a_bfloat16_heads_decay_is_rounded_with_its_update(stage):
    stage = {
        "alone": lambda tx: tx,
        "MultiSteps": lambda tx: optax.MultiSteps(tx, 1),
        "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    }[stage]
    params, grads = (optax.tree.cast(x, "bfloat16") for x in (PARAMS, NO_HEAD))
    found, wanted = (
        run(stage(make(LR, weight_decay=0.1)), grads, params)[0]
        for make in (hh.lean_adamw, optax.adamw)
    )
    chex.assert_trees_all_equal_dtypes(found, wanted)
    head, weights = ref.wide(found.pop("lm_head")["kernel"]), ref.wide(params["lm_head"]["kernel"])
    chex.assert_trees_all_equal(found, {name: wanted[name] for name in found})
    assert (head == 0).mean() > 0.5
    assert (head * weights).sum() / (STEPS * weights**2).sum() == pytest.approx(-1e-3, rel=0.05)


def test_init_can_be_compiled_or_only_traced_and_an_update_keeps_its_types():
    tx = hh.lean_adamw(SCHEDULE, mask=by_rank)
    state = tx.init(PARAMS)
    chex.assert_trees_all_equal(jax.jit(tx.init)(PARAMS), state, strict=True)
    chex.assert_trees_all_equal_shapes_and_dtypes(jax.eval_shape(tx.init, PARAMS), state)
    chex.assert_trees_all_equal_shapes_and_dtypes(tx.update(FIRST, state, PARAMS)[1], state)


def test_a_large_head_has_a_fiftieth_of_adamws_state_at_most():
    params = {"lm_head": {"kernel": jax.ShapeDtypeStruct((2**10, 2**18), "float32")}}
    ours, theirs = (
        sum(x.size for x in jax.tree.leaves(jax.eval_shape(make(LR).init, params)))
        for make in (hh.lean_adamw, optax.adamw)
    )
    assert ours < theirs / 50


@pytest.mark.parametrize("mask", [None, "tree", "by name"])
def test_map_params_finds_the_bodys_moments(mask):
    tx = hh.lean_adamw(SCHEDULE, mask=MASKS.get(mask))
    marked = optax.tree.map_params(tx, lambda x: str(x.shape), state := tx.init(PARAMS))
    assert jax.tree.structure(marked) == jax.tree.structure(state)
    shapes = [x for x in jax.tree.leaves(marked) if isinstance(x, str)]
    assert shapes == [str(x) for x in ((V, D), (D,), (D, D))] * 2


@pytest.mark.parametrize("grads", [GRADS, NO_HEAD], ids=["real", "zero"])
def test_it_runs_under_the_nan_debugger(grads):
    with jax.debug_nans(True):
        assert run(hh.lean_adamw(SCHEDULE), grads)[0]["lm_head"]["kernel"].any()


def test_a_stored_state_goes_on_as_it_would_have(tmp_path):
    tx = hh.lean_adamw(SCHEDULE, mask=by_rank)
    state = run(tx)[1]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        by_orbax = checkpointer.restore(tmp_path / "state", tx.init(PARAMS))
    by_flax = serialization.from_bytes(tx.init(PARAMS), serialization.to_bytes(state))
    for restored in (by_orbax, by_flax, pickle.loads(pickle.dumps(state))):
        chex.assert_trees_all_equal(*(tx.update(FIRST, x, PARAMS) for x in (restored, state)))


@pytest.mark.parametrize("tied", [False, True])
def test_it_logs_its_choice_once_with_a_bound_that_holds(tied, caplog):
    params = {name: x for name, x in PARAMS.items() if not (tied and name == "lm_head")}
    tx = hh.lean_adamw(LR, weight_decay=0)
    with caplog.at_level("INFO", "hilbert_head"):
        updates = run(tx, {name: GRADS[name] for name in params}, params)[0]
        optax.tree.map_params(tx, jnp.shape, tx.init(params))
    (message,) = caplog.messages
    choice = f"'lm_head/kernel' {D, V}: tokens on axis 1, untied"
    if tied:
        choice = f"'embed/embedding' {V, D}: tokens on axis 0, tied"
    assert message.startswith(f"lean trains {choice}. An update's row diameter is at most")
    rows = updates["embed"]["embedding"] if tied else updates["lm_head"]["kernel"].mT
    bound = float(message.rpartition(" = ")[2].removesuffix("."))
    assert bound / 20 < max(map(ref.diameter, rows)) <= bound


GUARDS = {
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2),
}


@pytest.mark.slow(but="explicit-apply_if_finite-compiled")
@pytest.mark.mesh
@pytest.mark.parametrize("init", ["eager", "compiled", "with specs"])
@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_on_a_mesh(kind, guard, init):
    mesh = jax.make_mesh((4, 2), ("a", "b"), (kind,) * 2)
    tx = GUARDS[guard](hh.lean_adamw(LR, weight_decay=DECAY, mask=by_rank))
    shardings = jax.tree.map(lambda x: NamedSharding(mesh, P(*"ab"[: x.ndim])), PARAMS)
    of_state = optax.tree.map_params(
        tx,
        lambda _, sharding: sharding,
        jax.eval_shape(tx.init, PARAMS),
        shardings,
        transform_non_params=lambda _: NamedSharding(mesh, P()),
        is_leaf=lambda x: isinstance(x, optax.MaskedNode),
    )
    init = {
        "eager": tx.init,
        "compiled": jax.jit(tx.init),
        "with specs": jax.jit(tx.init, out_shardings=of_state),
    }[init]

    def second_update(grads, state, params):
        def step(state, _):
            return tx.update(grads, state, params)[::-1]

        return jax.tree.map(lambda x: x[-1], jax.lax.scan(step, state, length=2)[1])

    wanted = jax.device_get(jax.jit(second_update)(FIRST, tx.init(PARAMS), PARAMS))
    with jax.set_mesh(mesh):
        grads, params = (jax.device_put(x, shardings) for x in (FIRST, PARAMS))
        found = jax.jit(second_update)(grads, init(params), params)
    assert found["lm_head"]["kernel"].sharding.spec == P("a", "b")
    assert_close(jax.device_get(found), wanted, 1e-3)


@pytest.mark.parametrize("mask", ["none", "function", "boxed tree", "bare tree"])
def test_linens_boxes(mask):
    params = Linen(partitioned=True).init(jax.random.key(0), TOKENS[:1])
    masks = {"function": by_rank, "boxed tree": by_rank(params)}
    masks["bare tree"] = by_rank(nn.unbox(params))
    assert_like_adamw(twice(params), params, mask=masks.get(mask))


@pytest.mark.parametrize("masked", [True, False], ids=["a callable mask", "the whole model"])
def test_equinox(masked):
    """Without a mask, AdamW also takes `params` that have leaves where the gradients have None."""
    key = jax.random.key(0)
    model = Equinox(eqx.nn.Embedding(V, D, key=key), eqx.nn.Linear(D, V, key=key), jnp.tanh)
    params = eqx.filter(model, eqx.is_array)
    mask = eqx.tree_at(lambda x: x.lm_head.weight, by_rank(params), False) if masked else None
    tx = hh.lean_adamw(LR, weight_decay=DECAY, mask=mask)
    found = run(tx, twice(params), params if masked else model, tx.init(params))[0]
    wanted = run(optax.adamw(LR, weight_decay=DECAY, mask=mask), twice(params), params)[0]
    lean, head = (
        hh.lean(LR, weight_decay=0 if masked else DECAY, vocab_axis=0),
        params.lm_head.weight,
    )
    assert_close(
        found, eqx.tree_at(lambda x: x.lm_head.weight, wanted, run(lean, twice(head), head)[0])
    )


class Adapted(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(V, D, rngs=rngs)
        self.mlp = nnx.LoRALinear(D, D, lora_rank=2, rngs=rngs)
        self.lm_head = nnx.Linear(D, V, rngs=rngs)

    def __call__(self, tokens):
        return self.lm_head(self.mlp(self.embed(tokens)))


def trained(tx, wrt):
    """The change of every parameter in three steps of an `nnx.Optimizer`, and that optimizer."""

    @nnx.jit
    def step(model, opt):
        gradient = nnx.grad(lambda m: loss_of(m(TOKENS)), argnums=nnx.DiffState(0, wrt))
        opt.update(model, gradient(model))

    def weights():
        return jax.tree.map(np.array, nnx.to_pure_dict(nnx.state(model)))

    opt = nnx.Optimizer(model := Adapted(nnx.Rngs(0)), tx, wrt=wrt)
    before = weights()
    for _ in range(3):
        step(model, opt)
    return jax.tree.map(np.subtract, weights(), before), opt


FILTERS = {
    "all": nnx.Param,
    "lora and head": nnx.Any(nnx.LoRAParam, nnx.PathContains("lm_head")),
    "head": nnx.PathContains("lm_head"),
}
AROUND = GUARDS | {"alone": lambda tx: tx, "frozen table": freezing("embed")}


@pytest.mark.slow(but="lora and head-alone")
@pytest.mark.parametrize("stage", AROUND)
@pytest.mark.parametrize("wrt", FILTERS)
def test_nnx_with_a_filter_and_a_mask(wrt, stage):
    if stage == "frozen table":
        pytest.importorskip("flax", "0.12", "An older NNX cannot hold a mask inside a Variable.")
    (found, opt), (wanted, _) = (
        trained(AROUND[stage](make(LR, weight_decay=DECAY, mask=by_rank)), FILTERS[wrt])
        for make in (hh.lean_adamw, by_hand)
    )
    assert_close(found, wanted, 1e-3)
    assert found["lm_head"]["kernel"].any()
    if stage != "frozen table":  # Tunix reads the dtype and the sharding of each Variable.
        variables = jax.tree.leaves(opt.opt_state, is_leaf=lambda x: isinstance(x, nnx.Variable))
        assert all(isinstance(x[...], jax.Array) for x in variables)


def test_nnx_states_with_a_mask_made_from_one():
    params = nnx.state(Nnx(nnx.Rngs(0)))
    assert_like_adamw(twice(params), params, mask=by_rank(params))


@pytest.mark.parametrize("layer", ["mlp", "lm_head"])
def test_with_lora_alone_it_says_to_keep_adamw(layer):
    model = Adapted(nnx.Rngs(0))
    if layer == "lm_head":
        model.lm_head = nnx.LoRALinear(D, V, lora_rank=2, rngs=nnx.Rngs(1))
    with pytest.raises(ValueError, match=KEEP):
        nnx.Optimizer(model, hh.lean_adamw(LR), wrt=nnx.LoRAParam)
