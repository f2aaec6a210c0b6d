import functools
import itertools
import re

import equinox as eqx
import flax.linen as nn
import jax
import optax
import pytest
import reference as ref
from flax import nnx, traverse_util
from hypothesis import given, settings
from hypothesis import strategies as st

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


def encoder_decoder(kind, tables):
    """A checkpoint in Transformers' layout. Marian, mBART and Pegasus have BART's."""
    root, shapes = ("model/", {"final_logits_bias": (1, V)}) if kind == "BART" else ("", {})
    for side in (f"{root}encoder", f"{root}decoder"):
        if kind == "BART":
            shapes[f"{side}/embed_positions/weight"] = (514, D)
            shapes[f"{side}/layernorm_embedding/weight"] = (D,)
            shapes[f"{side}/layers/0/fc1/weight"] = (256, D)
        else:
            shapes[f"{side}/block/0/layer/0/SelfAttention/relative_attention_bias/weight"] = (32, 4)
            shapes[f"{side}/block/0/layer/1/DenseReluDense/wi/weight"] = (256, D)
            shapes[f"{side}/final_layer_norm/weight"] = (D,)
    return shapes | {f"{root * (x != 'lm_head')}{x}/weight": (V, D) for x in tables}


# The head comes last.
STORED = [
    ["shared"],
    ["shared", "lm_head"],
    ["shared", "encoder/embed_tokens", "decoder/embed_tokens"],
    ["shared", "encoder/embed_tokens", "decoder/embed_tokens", "lm_head"],
]


def flat(shapes, sep="/"):
    return {k.replace("/", sep): jax.ShapeDtypeStruct(x, "float32") for k, x in shapes.items()}


def advice(params):
    with pytest.raises(ValueError, match="head=") as caught:
        hh.find_head(params, allow_tied=True)
    return re.findall(r"head='(.*?)'", str(caught.value))


def tree(shapes, box=lambda x: x):
    return traverse_util.unflatten_dict({k: box(x) for k, x in flat(shapes).items()}, sep="/")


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
        jax.eval_shape(
            hh.with_paced_head(optax.sgd(1), 1, weight_decay=0).init, tree(model["params"])
        )
    assert f"trains {model['head'] or model['embedding']!r}" in caplog.text
    assert f"axis {model['vocab_axis']}, {'tied' if model['tied'] else 'untied'}" in caplog.text


@pytest.mark.parametrize(
    ("shapes", "head", "axis"),
    [
        (TABLE, {"lm_head/weight": (D, V)}, 1),
        (TABLE, {"lm_head/kernel": (V + 24, D)}, 0),
        ({"lm_head/bias": (V,)}, {"lm_head/weight": (D, V)}, 1),
        # An NNX model whose head shares the table's variable, with a norm or without.
        ({"blocks/0/mlp/up/kernel": (D, 256)}, {"lm_head/kernel": (V, D)}, 0),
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


@pytest.mark.parametrize("sep", "./")
@pytest.mark.parametrize("tables", STORED, ids="+".join)
@pytest.mark.parametrize("kind", ["BART", "T5"])
def test_an_encoder_decoder_with_a_shared_table(kind, tables, sep):
    params = flat(encoder_decoder(kind, tables), sep)
    assert hh.find_head(params, allow_tied=True) == (list(params)[-1], (V, D), 0)
    assert hh.model_labels(params)[list(params)[-len(tables)]] == "embedding"


@pytest.mark.parametrize("name", ["lm_head", "lm_head/weight", "lm_head.weight", "model/lm_head"])
@pytest.mark.parametrize("sep", "./")
def test_a_head_is_named_in_either_spelling(name, sep):
    params = flat({"model/lm_head/weight": (V, D), "model/lm_head/bias": (V,)}, sep)
    assert hh.find_head(params, head=name).path == sep.join(["model", "lm_head", "weight"])


SHAPES = [model["params"] for model in ref.trees()] + [
    *(encoder_decoder(kind, tables) for kind in ("BART", "T5") for tables in STORED),
    TABLE | DECOYS | {"output/kernel": (D, V)},
    TABLE | {"embed/lora_a": (V, 4), "embed/lora_b": (4, D)},
    {"layers/0/weight": (V, D), "layers/1/weight": (D, D), "layers/2/weight": (V, D)},
]


@pytest.mark.parametrize("shapes", SHAPES)
@settings(max_examples=6)
@given(data=st.data())
def test_dotted_slashed_and_nested_keys_agree(shapes, data):
    """On the whole tree, on the tree with some leaves gone, and with a head that is named."""
    paths = st.sampled_from(list(shapes))
    gone, named = data.draw(st.sets(paths, max_size=3)), data.draw(paths).split("/")
    shapes = {path: shape for path, shape in shapes.items() if path not in gone}

    def outcome(params, head):
        try:
            path, *layout = hh.find_head(params, head=head, allow_tied=True)
            labels = hh.model_labels(params, head=head, vocab_axis=0)
        except ValueError as error:
            return str(error).replace(".", "/")
        labels = traverse_util.flatten_dict(labels, sep="/")
        return path.replace(".", "/"), layout, {k.replace(".", "/"): x for k, x in labels.items()}

    for head in (None, "/".join(named[-2:]), ".".join(named[-3:-1] or named)):
        nested = outcome(tree(shapes), head)
        assert outcome(flat(shapes), head) == outcome(flat(shapes, "."), head) == nested


def equinox_stack(*sizes):
    key = jax.random.key(0)
    linear = [eqx.nn.Linear(a, b, use_bias=False, key=key) for a, b in itertools.pairwise(sizes)]
    return eqx.nn.Sequential([eqx.nn.Embedding(V, D, key=key), *linear])


def nnx_stack(*sizes):
    linear = [nnx.Linear(a, b, rngs=nnx.Rngs(0)) for a, b in itertools.pairwise(sizes)]
    return nnx.state(nnx.Sequential(nnx.Embed(V, D, rngs=nnx.Rngs(0)), *linear))


def keras_stack(*sizes):
    """The paths in a program's second `Sequential`, which Keras numbers."""
    layers = enumerate(itertools.pairwise(sizes), 1)
    shapes = {f"sequential_1/dense_{i}/kernel": shape for i, shape in layers}
    return flat(shapes | {"sequential_1/embedding_1/embeddings": (V, D)})


each_stack = pytest.mark.parametrize(
    ("stack", "path"),
    [
        (equinox_stack, "layers/{}/weight"),
        (nnx_stack, "layers/{}/kernel"),
        (keras_stack, "sequential_1/dense_{}/kernel"),
    ],
)


@each_stack
@pytest.mark.parametrize("sizes", [(D, V), (D, D, V), (D, 96, V + 24), (D,) * 11 + (V,)])
def test_the_last_layer_of_a_stack_is_the_head(stack, path, sizes):
    params = jax.eval_shape(lambda: stack(*sizes))
    assert hh.find_head(params).path == path.format(len(sizes) - 1)
    assert jax.tree.leaves(hh.model_labels(params)).count("embedding") == 1


@each_stack
def test_a_stack_that_ends_in_a_classifier_is_not_tied(stack, path):
    assert advice(jax.eval_shape(lambda: stack(D, D, 3)))[0] == path.format(2)


@pytest.mark.parametrize(
    "shapes",
    [
        {"Transformer_0/Embed_0/embedding": (V, D), "Transformer_0/Dense_0/kernel": (D, 3)},
        {"gpt2/wte/weight": (V, D), "gpt2/out/weight": (3, D)},
        {"layers/0/tokens/embedding": (V, D), "layers/1/out/kernel": (D, 3)},
        TABLE | {"layers/3/layers/1/kernel": (D, 3)},
        TABLE | {"a/kernel": (D, V), "b/kernel": (D, V)},
    ],
)
def test_the_advice_names_the_token_table_last(shapes):
    table, *layers = shapes
    assert advice(tree(shapes)) == [*layers, table]


@pytest.mark.parametrize(
    "shapes",
    [
        {"encoder/weight": (V, D), "decoder/weight": (V, D)},
        {"heads/0/weight": (V, D), "heads/1/weight": (V, D)},
        {"tokens": (V, D), "readout": (D, V)},
        # The second layer reads the first one's rows, as in an MLP.
        {"layers/0/weight": (V, D), "layers/1/weight": (D, V), "layers/2/weight": (V, D)},
    ],
)
def test_the_advice_names_no_matrix_that_could_be_the_token_table(shapes):
    assert advice(tree(shapes)) == ["<its path>"]


def test_a_table_with_no_name_is_not_taken_for_a_tied_head():
    assert advice(jax.eval_shape(lambda: equinox_stack(D, D))) == ["layers/0/weight"]


def test_a_buffer_beside_the_table_is_no_head():
    shapes = {"embed/weight": (V, D), "embed/weight_integer": (V, D)}
    assert advice(tree(shapes)) == list(shapes)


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
