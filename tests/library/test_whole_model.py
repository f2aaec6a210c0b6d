"""`with_paced_head` and `model_labels`, on the trees of real codebases."""

import re
import sys
import types

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference as ref
from flax import nnx, traverse_util

import hilbert_head as hh

V, D = 1000, 64
each_model = pytest.mark.parametrize("model", ref.trees(), ids=lambda model: model["source"])
BOXES = {
    "LogicallyPartitioned": lambda x: nn.LogicallyPartitioned(x, (None,) * x.ndim),
    "Partitioned": lambda x: nn.Partitioned(x, (None,) * x.ndim),
    "nnx.Param": nnx.Param,
}


def arrays(shapes):
    return {
        path: ref.gaussian(*shape, seed=i) + 1 for i, (path, shape) in enumerate(shapes.items())
    }


def nested(flat, box=lambda x: x):
    return traverse_util.unflatten_dict({k: box(x) for k, x in flat.items()}, sep="/")


def first_step(tx, tree):
    step = jax.jit(tx.update)(tree, tx.init(tree), tree)[0]
    flat = traverse_util.flatten_dict(step, sep="/")
    return {path: jax.tree.leaves(x)[0] for path, x in flat.items()}


@pytest.mark.slow(but="MaxText|Llama")
@each_model
def test_one_line_is_right_on_every_tree(model):
    flat, body = arrays(model["params"]), optax.sgd(1, 0.9)
    tree, head = (
        nested(flat, BOXES.get(model["box"], lambda x: x)),
        model["head"] or model["embedding"],
    )
    found = first_step(hh.with_paced_head(body, 0.01, weight_decay=0), tree)
    alone = hh.paced(0.01, vocab_axis=model["vocab_axis"])
    np.testing.assert_allclose(found.pop(head), ref.once(alone, flat[head]), atol=1e-6)
    chex.assert_trees_all_equal(
        found, {k: x for k, x in first_step(body, tree).items() if k != head}
    )


def test_a_shared_nnx_variable_is_seen_as_tied():
    flat = arrays({"ln_f/scale": (8,), "lm_head/kernel": (30, 8)})
    found = first_step(hh.with_paced_head(optax.sgd(1), 0.01, weight_decay=0), nested(flat))[
        "lm_head/kernel"
    ]
    wanted = ref.once(hh.paced(0.01, vocab_axis=0, center=False), flat["lm_head/kernel"])
    np.testing.assert_allclose(found, wanted, atol=1e-6)


@pytest.mark.parametrize(
    "shapes",
    [
        {"a/embed/embedding": (30, 8), "b/embed/embedding": (30, 8)},
        {"embed/embedding": (30, 8), "mystery/kernel": (8, 50)},
    ],
)
def test_doubt_is_refused_with_an_argument_that_works(shapes):
    tree = nested(arrays(shapes))
    with pytest.raises(ValueError, match=r"with_paced_head\(\.\.\., head=") as caught:
        hh.with_paced_head(optax.sgd(1), 0.01, weight_decay=0).init(tree)
    head = re.search(r"head='(.*?)'", str(caught.value))[1]
    step = first_step(hh.with_paced_head(optax.sgd(1), 0.01, weight_decay=0, head=head), tree)[head]
    assert 0 < np.abs(step).max() < 0.06


def test_bad_arguments_are_refused_when_built():
    with pytest.raises(TypeError, match="body must be an optimizer"):
        hh.with_paced_head(optax.adamw, 0.01, weight_decay=0)
    with pytest.raises(ValueError, match="clip"):
        hh.with_paced_head(optax.sgd(1), 0.01, weight_decay=0, clip=0)


def test_its_state_is_that_of_a_partition():
    tree = nested(arrays({"embed/embedding": (30, 8), "lm_head/kernel": (8, 30)}))
    tx = hh.with_paced_head(optax.adam(1), 0.01, weight_decay=0)
    by_hand = optax.partition({"head": hh.paced(0.01), "body": optax.adam(1)}, hh.head_labels)
    chex.assert_trees_all_equal(tx.init(tree), by_hand.init(tree))
    marked = optax.tree_map_params(tx, lambda _: "parameter", tx.init(tree))
    assert sum(isinstance(leaf, str) for leaf in jax.tree.leaves(marked)) == 3


@each_model
def test_model_labels_on_every_tree(model):
    def wanted(path, shape):
        if path == model["head"]:
            return "head"
        if re.search(r"norm|/ln_|/(bias|b)$", path, re.I) or len(shape) < 2:
            return "other"
        is_table = path == model["embedding"] or re.search(
            "pos_embed|position|wpe|token_type", path
        )
        return "embedding" if is_table else "matrix"

    labels = traverse_util.flatten_dict(hh.model_labels(nested(arrays(model["params"]))), sep="/")
    assert labels == {path: wanted(path, shape) for path, shape in model["params"].items()}


def test_what_is_not_muons():
    wanted = {
        "lm_head/kernel": ((D, V), "head"),
        "tok_emb/weight": ((V, D), "embedding"),
        "shared/weight": ((V, D), "embedding"),
        "wpe/weight": ((128, D), "embedding"),
        "pos_embedding": ((1, 128, D), "embedding"),
        "layers/Conv_0/kernel": ((3, D, D), "other"),
        "layers/mixer/conv1d/weight": ((D, 1, 4), "other"),
        "layers/mixer/A_log": ((D, 16), "other"),
        "layers/moe/router/kernel": ((D, 8), "other"),
        "layers/moe/gate/weight": ((8, D), "other"),
        "layers/moe/experts/wi": ((8, D, 256), "matrix"),
        "layers/mlp/gate/kernel": ((2, D, 256), "matrix"),
        "layers/mlp/up/kernel": ((2, D, 256), "matrix"),
        "layers/mlp/gating_einsum": ((2, D, 256), "matrix"),
        "layers/RMSNorm_0/weight": ((2, D), "other"),
        "value_head/kernel": ((D, 2), "other"),
    }
    tree = nested(arrays({path: shape for path, (shape, _) in wanted.items()}))
    labels = traverse_util.flatten_dict(hh.model_labels(tree), sep="/")
    assert labels == {path: label for path, (_, label) in wanted.items()}


@each_model
def test_model_labels_inside_with_paced_head(model):
    groups = dict.fromkeys(["embedding", "matrix", "other"], optax.trace(0.9))
    tx = hh.with_paced_head(optax.partition(groups, hh.model_labels), 0.01, weight_decay=0)
    state = jax.eval_shape(tx.init, nested(arrays(model["params"])))
    assert len(jax.tree.leaves(state.inner_states["body"])) == len(model["params"]) - 1


@pytest.mark.parametrize(
    ("name", "head", "found"), [("lm_head", None, True), ("out", "out", True), ("out", None, False)]
)
def test_a_frozen_head_does_not_turn_the_table_into_one(name, head, found):
    rows = jnp.asarray(ref.small())
    params = {"embed": {"embedding": rows}, name: {"kernel": rows.T}}
    inner = hh.with_paced_head(optax.sgd(1.0), 0.01, weight_decay=0, head=head)
    tx = optax.partition({"on": inner, "off": optax.set_to_zero()}, {"embed": "on", name: "off"})
    if not found:
        with pytest.raises(ValueError, match=r"masked.*head="):
            tx.init(params)
        return
    step = tx.update(params, tx.init(params), params)[0]
    assert (step["embed"]["embedding"] == -rows).all()
    assert not step[name]["kernel"].any()


def test_a_haliax_array_is_masked_whole(monkeypatch):
    """Levanter's decay mask asks every named array for its shape."""

    @jax.tree_util.register_pytree_node_class
    class NamedArray:
        def __init__(self, array):
            self.array = array

        def tree_flatten(self):
            return (self.array,), None

        @classmethod
        def tree_unflatten(cls, _, leaves):
            return cls(*leaves)

    def mask(tree):
        return jax.tree.map(
            lambda x: x.array.ndim > 1, tree, is_leaf=lambda x: type(x) is NamedArray
        )

    monkeypatch.setitem(sys.modules, "haliax", types.SimpleNamespace(NamedArray=NamedArray))
    rows = jnp.asarray(ref.small())
    params = {name: {"weight": NamedArray(rows)} for name in ("embed", "lm_head")}
    tx = hh.with_paced_head(optax.adamw(1.0, mask=mask), 0.01, weight_decay=0)
    step = tx.update(params, tx.init(params), params)[0]["lm_head"]["weight"].array
    assert 0.04 < ref.diameter(step) <= 0.08
