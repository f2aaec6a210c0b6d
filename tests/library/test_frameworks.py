"""Real training under each framework: the next token is a fixed function of the last."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType

import hilbert_head as hh

V, D = 288, 16
TOKENS = jnp.arange(64)


def optimizer():
    head = optax.chain(hh.hilbert(0.3), hh.monitor_geometry())
    return optax.partition({"head": head, "body": optax.adamw(0.02)}, hh.head_labels)


def loss_of(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS * 7 % V).mean()


def check(losses, state):
    assert losses[-1] < losses[0] / 2
    assert 0.25 < hh.read_geometry(state)["diameter_bound"] <= 0.3


class Linen(nn.Module):
    partitioned: bool

    @nn.compact
    def __call__(self, tokens):
        def init(*axes):
            plain = nn.initializers.normal(0.3)
            return nn.with_partitioning(plain, axes) if self.partitioned else plain

        x = nn.Embed(V, D, embedding_init=init("b", "a"))(tokens)
        return nn.Dense(V, kernel_init=init("a", "b"), name="lm_head")(x)


@pytest.mark.slow(but="True")
@pytest.mark.parametrize("partitioned", [False, pytest.param(True, marks=pytest.mark.mesh)])
def test_linen(partitioned):
    model = Linen(partitioned)

    def create():
        params = model.init(jax.random.key(0), TOKENS)
        return TrainState.create(apply_fn=model.apply, params=params, tx=tx)

    @jax.jit
    def step(state):
        loss, grads = jax.value_and_grad(lambda p: loss_of(model.apply(p, TOKENS)))(state.params)
        return state.apply_gradients(grads=grads), loss

    tx = optimizer()
    mesh = jax.make_mesh((2, 2) if partitioned else (1, 1), ("a", "b"), (AxisType.Auto,) * 2)
    shardings = nn.get_sharding(jax.eval_shape(create), mesh)
    state, losses = jax.jit(create, out_shardings=shardings)(), []
    for _ in range(25):
        state, loss = step(state)
        losses.append(float(loss))
        state = jax.device_put(state, shardings)
    check(losses, state.opt_state)


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(V, D, rngs=rngs)
        self.lm_head = nnx.Linear(D, V, rngs=rngs)


@pytest.mark.parametrize("one_line", [False, True])
def test_nnx(one_line):
    @nnx.jit
    def step(model, opt):
        loss, grads = nnx.value_and_grad(lambda m: loss_of(m.lm_head(m.embed(TOKENS))))(model)
        opt.update(model, grads)
        return loss

    model = Nnx(nnx.Rngs(0))
    tx = (
        hh.with_paced_head(optax.adamw(0.05), 0.05, weight_decay=0, clip=0.25)
        if one_line
        else optimizer()
    )
    opt = nnx.Optimizer(model, tx, wrt=nnx.Param)
    losses = [float(step(model, opt)) for _ in range(25)]
    if one_line:
        assert losses[-1] < losses[0] / 2
        assert 0 < hh.read_geometry(opt.opt_state)["cut_share"] < 1
    else:
        check(losses, opt.opt_state)


@pytest.mark.parametrize(
    "build",
    [
        lambda: hh.with_paced_head(optax.adamw(0.05), 0.05, weight_decay=0),
        lambda: optax.inject_hyperparams(hh.with_paced_head)(
            optax.adamw(0.05), 0.05, weight_decay=0
        ),
        lambda: optax.MultiSteps(hh.with_paced_head(optax.adamw(0.05), 0.05, weight_decay=0), 1),
        lambda: optax.partition(
            {"head": hh.paced(0.05), "body": optax.adamw(0.05)}, hh.head_labels
        ),
    ],
    ids=["plain", "injected", "accumulated", "partition"],
)
def test_every_variable_of_the_state_holds_an_array(build):
    """Tunix builds an `nnx.Optimizer`, and reads the dtype and sharding of each Variable in it."""

    @nnx.jit
    def step(model, opt):
        loss, grads = nnx.value_and_grad(lambda m: loss_of(m.lm_head(m.embed(TOKENS))))(model)
        opt.update(model, grads)
        return loss

    opt = nnx.Optimizer(model := Nnx(nnx.Rngs(0)), build(), wrt=nnx.Param)
    losses = [float(step(model, opt)) for _ in range(25)]
    assert losses[-1] < losses[0] / 2
    variables = jax.tree.leaves(opt.opt_state, is_leaf=lambda x: isinstance(x, nnx.Variable))
    assert all(isinstance(x[...], jax.Array) for x in variables)


@pytest.mark.parametrize("frozen", ["embed", "lm_head"])
def test_nnx_with_a_layer_frozen_outside(frozen):
    pytest.importorskip("flax", "0.12", "An older NNX cannot hold a mask inside a Variable.")

    def labels(tree):
        return jax.tree.map_with_path(lambda path, _: str(path[0].key == frozen), tree)

    tx = hh.with_paced_head(optax.adam(0.05), 0.05, weight_decay=0)
    tx = optax.partition({"False": tx, "True": optax.set_to_zero()}, labels)
    opt = nnx.Optimizer(model := Nnx(nnx.Rngs(0)), tx, wrt=nnx.Param)
    before = np.array(model.embed.embedding[...]), np.array(model.lm_head.kernel[...])
    opt.update(model, nnx.grad(lambda m: loss_of(m.lm_head(m.embed(TOKENS))))(model))
    after = model.embed.embedding[...], model.lm_head.kernel[...]
    assert list(map(np.array_equal, before, after)) == [frozen == "embed", frozen == "lm_head"]


class Equinox(eqx.Module):
    embed: eqx.nn.Embedding
    lm_head: eqx.nn.Linear
    activation: object

    def __call__(self, token):
        return self.lm_head(self.activation(self.embed(token)))


def test_equinox():
    key = jax.random.key(0)
    model = Equinox(eqx.nn.Embedding(V, D, key=key), eqx.nn.Linear(D, V, key=key), jnp.tanh)
    tx = optimizer()

    @eqx.filter_jit
    def step(model, state):
        loss, grads = eqx.filter_value_and_grad(lambda m: loss_of(jax.vmap(m)(TOKENS)))(model)
        updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state, loss

    state, losses = tx.init(eqx.filter(model, eqx.is_array)), []
    for _ in range(25):
        model, state, loss = step(model, state)
        losses.append(np.asarray(loss))
    check(losses, state)


def test_a_filtered_equinox_head_is_not_mistaken_for_a_tie():
    key, tx = jax.random.key(0), hh.with_paced_head(optax.adamw(0.05), 0.05, weight_decay=0)
    model = Equinox(eqx.nn.Embedding(V, D, key=key), eqx.nn.Linear(D, V, key=key), jnp.tanh)
    with pytest.raises(ValueError, match="filtered out"):
        tx.init(eqx.filter(model, lambda x: x is model.embed.weight))
    tied = eqx.filter(Equinox(model.embed, None, jnp.tanh), eqx.is_array)
    assert optax.tree.get(tx.init(tied), "debt").embed.weight.shape == (V, D)
