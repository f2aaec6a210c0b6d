import functools
import re

import flax.linen as nn
import jax
import optax
import pytest
import reference as ref
from flax import nnx, traverse_util

import hilbert_head as hh

V, D = 1000, 64
TABLE = {"embed/embedding": (V, D)}
# Leaves that look like a head in one way or another, and never are.
DECOYS = {
    "pos_embed/embedding": (2048, D),
    "layers/0/attention/output/kernel": (D, D),
    "layers/0/attention/value/kernel": (D, D),
    "layers/0/attn/out/kernel": (4, 16, D),
    "layers/0/mlp/output/kernel": (256, D),
    "layers/0/moe/router_logits/kernel": (D, 8),
    "value_head/kernel": (D, 1),
    "v_head/summary/weight": (1, D),
    "classification_head/kernel": (D, 3),
    "lm_head/bias": (V,),
    "lm_head/transform/kernel": (D, D),
}


def tree(shapes, box=lambda x: x):
    flat = {path: box(jax.ShapeDtypeStruct(shape, "float32")) for path, shape in shapes.items()}
    return traverse_util.unflatten_dict(flat, sep="/")


@pytest.mark.parametrize(
    "box",
    [lambda x: x, nnx.Param, lambda x: nn.Partitioned(x, (None,) * x.ndim)],
    ids=["bare", "nnx", "linen"],
)
@pytest.mark.parametrize(
    ("path", "shape", "axis"),
    [
        ("lm_head/kernel", (D, V), 1),
        ("lm_head/weight", (V + 24, D), 0),
        ("lm_head/decoder/weight", (V, D), 0),
        ("LMHead_0/Dense_0/kernel", (D, V), 1),
        ("decoder/logits_dense/kernel", (D, V), 1),
        ("decoder/logitdense/kernel", (D, V), 1),
        ("unembed/W_U", (D, V), 1),
        ("embed_out/weight", (V, D), 0),
        ("output/weight", (V, D), 0),
        ("output_proj", (D, V), 1),
        ("ff_out/kernel", (D, V), 1),
        ("head/kernel", (D, V), 1),
        ("language_model/linear/w", (D, V), 1),
        ("Dense_0/kernel", (D, V), 1),
        ("mystery/kernel", (D, V), 1),
    ],
)
def test_finds_the_head(path, shape, axis, box):
    params = tree(TABLE | DECOYS | {path: shape}, box)
    assert hh.find_head(params) == (path, shape, axis)
    labels = hh.head_labels(params)
    jax.tree.map(lambda *_: None, labels, params)  # Optax needs them to fit the tree.
    if box is not nnx.Param:  # A Variable is labelled whole.
        assert jax.tree.structure(labels) == jax.tree.structure(params)
    pairs = zip(jax.tree.leaves(labels), jax.tree.leaves(params), strict=True)
    assert [leaf.shape for label, leaf in pairs if label == "head"] == [shape]


@pytest.mark.parametrize("model", ref.trees(), ids=lambda model: model["source"])
def test_real_trees(model, caplog):
    with caplog.at_level("INFO", "hilbert_head"):
        jax.eval_shape(hh.with_paced_head(optax.sgd(1), 1).init, tree(model["params"]))
    assert f"trains {model['head'] or model['embedding']!r}" in caplog.text
    assert f"axis {model['vocab_axis']}, {'tied' if model['tied'] else 'untied'}" in caplog.text


@pytest.mark.parametrize(
    ("shapes", "head", "axis"),
    [
        (TABLE, {"lm_head/weight": (D, V)}, 1),
        (TABLE, {"lm_head/kernel": (V + 24, D)}, 0),
        ({"lm_head/bias": (V,)}, {"lm_head/weight": (D, V)}, 1),
        # An NNX model whose head shares the table's variable.
        ({"ln_f/scale": (D,), "wpe/embedding": (128, D)}, {"lm_head/kernel": (V, D)}, 0),
    ],
)
def test_a_name_that_the_tree_contradicts_is_not_trusted(shapes, head, axis):
    def init(params, **options):
        groups = {"head": hh.hilbert(0.1, **options), "body": optax.identity()}
        labels = functools.partial(hh.head_labels, **options)
        state = jax.eval_shape(optax.partition(groups, labels).init, params)
        return optax.tree.get(state, "row_rms")[0].shape

    params = tree(shapes | head)
    assert hh.find_head(params).vocab_axis == axis
    with pytest.raises(ValueError, match=f"Pass vocab_axis={axis} "):
        init(params)
    assert init(params, vocab_axis=axis)[1 - axis] == 1
    assert init(tree(head))[axis] == 1  # In a model that does not contradict it, the name holds.


def test_a_size_that_coincides_does_not_overrule_the_name():
    shapes = {"embed/embedding": (256, 256), "norm/scale": (256,), "lm_head/kernel": (128, 256)}
    assert hh.find_head(tree(shapes)).vocab_axis == 1


def test_flat_keys_with_dots():
    params = {"lm_head.weight": ref.gaussian(9, 4), "model.embed_tokens.weight": ref.gaussian(9, 4)}
    assert hh.find_head(params) == ("lm_head.weight", (9, 4), 0)
    assert hh.hilbert(0.1).init(params).row_rms[0].shape == (9, 1)


@pytest.mark.parametrize(
    ("shapes", "offered"),
    [
        ({"embed_tokens/weight": (V, D), "embed_tokens_per_layer/weight": (V, 4 * D)}, 1),
        ({"decoder/embed/weight": (V, D), "encoder/embed/weight": (2 * V, D)}, 1),
        ({"embedder/embedding": (V, D), "vision_tower/embed/embedding": (2 * V, D)}, 1),
        ({"a/embed/embedding": (V, D), "b/embed/embedding": (V, D)}, 2),
    ],
)
def test_the_hint_offers_the_tables_that_may_make_the_logits(shapes, offered):
    with pytest.raises(ValueError, match="head=") as caught:
        hh.head_labels(tree(shapes))
    assert re.findall(r"head='(.*?)'", str(caught.value)) == list(shapes)[:offered]


def test_a_character_model_has_fewer_tokens_than_features():
    shapes = {"wte/embedding": (27, D), "wpe/embedding": (128, D), "output/kernel": (D, 27)}
    assert hh.find_head(tree(shapes)) == ("output/kernel", (D, 27), 1)


def test_haiku_keys_hold_slashes():
    params = {
        "lm/~/embed": tree({"embeddings": (V, D)}),
        "lm/~/linear": tree({"w": (D, V), "b": (V,)}),
    }
    assert hh.head_labels(params)["lm/~/linear"] == {"w": "head", "b": "body"}


@pytest.mark.parametrize(
    "shapes",
    [
        TABLE,
        TABLE
        | {path: x for path, x in DECOYS.items() if path.startswith(("pos", "layers", "lm_"))},
        {"lm_head/embedding": (V, D)},
        TABLE | {"blocks/0/mlp/fc/kernel": (D, V), "blocks/0/mlp/out/kernel": (V, D)},
        TABLE | {"router/kernel": (D, V)},
        {"wte/weight": (V, D), "wpe/weight": (V, D)},
    ],
)
def test_a_tied_model_is_refused_with_the_way_to_opt_in(shapes):
    with pytest.raises(ValueError, match=r"tied.*label with") as caught:
        hh.head_labels(tree(shapes))
    table = re.search(r"head='(.*?)'", str(caught.value))[1]
    assert hh.find_head(tree(shapes), head=table) == (table, (V, D), 0)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (
            TABLE | {"a/lm_head/kernel": (D, V), "b/lm_head/kernel": (D, V)},
            r"Several.*'b/lm_head/kernel' \(64, 1000\).*head='a/",
        ),
        (TABLE | {"Dense_0/kernel": (D, V), "Dense_1/kernel": (V, D)}, "head='Dense_0/kernel'"),
        (TABLE | {"value_head/dense/kernel": (D, V)}, "extra head"),
        (TABLE | {"logits/kernel": (D, 2)}, "may make the output"),
        (TABLE | DECOYS, "may make the output"),
        (TABLE | {"lm_head/lora_a": (D, 8), "lm_head/lora_b": (8, V)}, "head="),
        (TABLE | {"lm_head/kernel": (2, D, V)}, "rank 2"),
        ({"encoder/kernel": (D, 256), "output/kernel": (256, 10)}, r"'output/kernel' \(256, 10\)"),
        ({"bias": (V,)}, "no matrix"),
    ],
)
def test_doubt_is_refused(shapes, message):
    with pytest.raises(ValueError, match=message):
        hh.head_labels(tree(shapes))


def test_naming_the_head():
    params = tree(TABLE | {"m/a/kernel": (D, V), "m/b/kernel": (D, V), "m/b/bias": (V,)})
    for name in ("m/b/kernel", "b/kernel", "b"):
        assert hh.find_head(params, head=name).path == "m/b/kernel"
    labels = functools.partial(hh.head_labels, head=["a", "b"])(params)
    assert labels["m"] == {"a": {"kernel": "head"}, "b": {"kernel": "head", "bias": "body"}}
    assert [found.path for found in hh.find_head(params, head=["a", "b"])] == [
        "m/a/kernel",
        "m/b/kernel",
    ]
    for name, message in [
        ("c", "matches none"),
        ("kernel", "must match one"),
        ("b/bias", "rank 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            hh.head_labels(params, head=name)
    with pytest.raises(TypeError, match="must be a path"):
        hh.head_labels(params, head=[])
