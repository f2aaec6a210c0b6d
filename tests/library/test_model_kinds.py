"""Trees that are not a plain language model's: critics, adapters, extra and stacked heads."""

import re

import chex
import jax
import optax
import pytest
import reference as ref
from flax import nnx, serialization, traverse_util

import hilbert_head as hh

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
V, D = 96, 16
TABLE = {"embed/embedding": (V, D)}
BLOCK = {"layers/0/mlp/up/kernel": (D, 40), "layers/0/mlp/down/kernel": (40, D), "norm/scale": (D,)}
TIED = TABLE | BLOCK
ADAPTERS = {"layers/0/mlp/up/lora_a": (D, 4), "layers/0/mlp/up/lora_b": (4, 40)}
KERAS = {"token_embedding/embeddings": (V, D), "token_embedding/reverse_embeddings": (D, V)}
BARE = {f"layers/0/attn/{name}": (D, 2, 8) for name in "qkv"} | {"layers/0/attn/o": (2, 8, D)}
MOBILEBERT = {
    "embeddings/embedding_transformation/weight": (4 * D, 3 * D),
    "cls/predictions/transform/LayerNorm/weight": (4 * D,),
    "cls/predictions/dense/weight": (3 * D, V),
}
KEEP_PLAIN = "no language-model head is being trained, so keep your plain optimizer"


def tree(shapes):
    flat = {path: ref.gaussian(*shape, seed=i) for i, (path, shape) in enumerate(shapes.items())}
    return traverse_util.unflatten_dict(flat, sep="/")


def taken(shapes, **options):
    """The paths that `with_paced_head` gives to `paced`."""
    state = jax.eval_shape(
        hh.with_paced_head(optax.sgd(1), 0.01, weight_decay=0, **options).init, tree(shapes)
    )
    debts = traverse_util.flatten_dict(state.inner_states["head"].inner_state.debt, sep="/")
    return [path for path, debt in debts.items() if not isinstance(debt, optax.MaskedNode)]


def labels(shapes, **options):
    return traverse_util.flatten_dict(hh.model_labels(tree(shapes), **options), sep="/")


@pytest.mark.parametrize("model", ref.trees(), ids=lambda model: model["source"])
def test_a_plain_language_models_head_is_taken_and_labelled(model):
    head = model["head"] or model["embedding"]
    assert taken(model["params"]) == [head]
    assert labels(model["params"])[head] == ("embedding" if model["tied"] else "head")


@pytest.mark.parametrize(
    ("shapes", "head"),
    [
        (BLOCK | KERAS, "token_embedding/reverse_embeddings"),
        (TIED | {f"altup_unembed_projection_{i}/w": (D, D) for i in range(3)}, "embed/embedding"),
        (TIED | {"unembed_mix/kernel": (D, D)}, "embed/embedding"),
        (TIED | {"lm_head/kernel": (D, V), "value_head/kernel": (D, 1)}, "lm_head/kernel"),
        (TIED | {"lm_head/kernel": (D, V), "critic/lm_head/kernel": (D, 1)}, "lm_head/kernel"),
        (TIED | ADAPTERS, "embed/embedding"),
        (TIED | {"decoder/ngram_embeddings/weight": (2, D)}, "embed/embedding"),
        (TIED | {"embed/lora_a": (V, 4), "embed/lora_b": (4, D)}, "embed/embedding"),
        ({"layers/0/embedding": (V, D), "layers/1/kernel": (D, V)}, "layers/1/kernel"),
        (TIED | {"layers/3/layers/1/kernel": (D, V)}, "layers/3/layers/1/kernel"),
        (TABLE | {"GRU/ir/kernel": (D, 64), "Dense_0/kernel": (64, V)}, "Dense_0/kernel"),
        (TABLE | {"GRU/ir/kernel": (D, 8), "Dense_0/kernel": (8, V)}, "Dense_0/kernel"),
        (
            {f"{x}/modules_to_save/default/weight": (V, D) for x in ("embed_tokens", "lm_head")},
            "lm_head/modules_to_save/default/weight",
        ),
        (
            BLOCK | {f"position_embedding/{x}/embeddings": (V, D) for x in ("token", "position")},
            "position_embedding/token/embeddings",
        ),
        (
            TIED | {"vision_tower/patch/kernel": (48, 24), "projector/kernel": (24, D)},
            "embed/embedding",
        ),
        (TABLE | ADAPTERS | {"lm_head/kernel": (D, V)}, "lm_head/kernel"),
        (TIED | {"layers/0/inner_norm/scale": (2 * D,), "out/kernel": (D, V)}, "out/kernel"),
        (TIED | {"layers/0/inner_norm/scale": (D + V,), "out/kernel": (40, V)}, "out/kernel"),
        (TABLE | {"norm/scale": (4 * D,), "out/kernel": (4 * D, V)}, "out/kernel"),
    ],
)
def test_shapes_settle_what_names_leave_open(shapes, head):
    assert taken(shapes) == [head]


@pytest.mark.parametrize(
    ("shapes", "reason"),
    [
        (TIED | {"score/kernel": (D, 1)}, "score.*may make the output"),
        (TIED | {"latents": (V - 4, D), "out/kernel": (D, 2)}, "may make the output"),
        (
            TIED
            | {"embedding_mapping/weight": (40, D), "pooler/weight": (40, 40), "c/weight": (2, 40)},
            "'c/",
        ),
        (TIED | {"score": (D,)}, "score.*may make the output"),
        (TIED | {"zebra/weight": (3, D)}, "zebra.*may make the output"),
        (TIED | {"a/kernel": (D, 3), "b/kernel": (D, 3)}, "may make the output"),
        (TIED | {"classifier/kernel": (D, D)}, "may make the output"),
        (TIED | {"Mlp_0/Dense_0/kernel": (D, 40), "Mlp_0/Dense_1/kernel": (40, 300)}, "Dense_1"),
        (TIED | {"output/kernel": (D, 2 * V)}, "head='output/kernel'"),
        (TIED | {"lm_head/kernel": (D, 2)}, "head='lm_head/kernel'"),
        (TIED | {"mtp_head/kernel": (D, V)}, "extra head"),
        (TIED | {"draft/lm_head/kernel": (D, V)}, "extra head"),
        (TIED | MOBILEBERT, "only part of the logits"),
        (TABLE | ADAPTERS, "may lack the head"),
        (TABLE | {"lm_head/lora/lora_a": (D, 4), "lm_head/lora/lora_b": (4, V)}, "adapter"),
    ],
)
def test_a_doubtful_tree_is_refused_until_the_head_is_named(shapes, reason):
    with pytest.raises(ValueError, match=f"{reason}.*{KEEP_PLAIN}") as caught:
        taken(shapes)
    assert "head='embed/embedding'" in str(caught.value)
    assert taken(shapes, head="embed/embedding") == ["embed/embedding"]


@pytest.mark.parametrize("frozen", ["vision_tower/fc/kernel", "layers/0/moe/router/kernel"])
def test_a_tied_model_may_have_frozen_layers(frozen):
    params = tree(TIED | {frozen: (D, 8)})
    mask = traverse_util.path_aware_map(lambda path, _: "/".join(path) == frozen, params)
    tx = optax.selective_transform(
        hh.with_paced_head(optax.sgd(1), 0.01, weight_decay=0), freeze_mask=mask
    )
    assert [x.shape for x in jax.tree.leaves(optax.tree.get(tx.init(params), "debt"))] == [(V, D)]


@pytest.mark.parametrize("gone", [None, {"kernel": None}])
@pytest.mark.parametrize("name", ["lm_head", "output"])
def test_a_head_that_is_none_still_counts(name, gone):
    with pytest.raises(ValueError, match=f"{KEEP_PLAIN}.*Only if.*tied") as caught:
        hh.with_paced_head(optax.sgd(1), 0.01, weight_decay=0).init(tree(TIED) | {name: gone})
    assert "head=" not in str(caught.value).partition(KEEP_PLAIN)[0]


def test_only_naming_the_head_shows_that_nnx_has_filtered_it_out():
    class Model(nnx.Module):
        def __init__(self, tied):
            self.embed = nnx.Embed(V, D, rngs=nnx.Rngs(0))
            if not tied:
                self.lm_head = nnx.Linear(D, V, rngs=nnx.Rngs(0))

    def parameters(tied):
        return nnx.state(Model(tied), nnx.PathContains("embed"))

    chex.assert_trees_all_equal(parameters(tied=False), parameters(tied=True))
    tx = hh.with_paced_head(optax.sgd(1), 0.01, weight_decay=0, head="lm_head")
    with pytest.raises(ValueError, match="matches none"):
        tx.init(parameters(tied=False))


def test_a_table_with_its_tokens_last():
    params = tree(BLOCK | {"token_embedding": (D, V)})
    assert hh.find_head(params, head="token_embedding").vocab_axis == 1


@pytest.mark.parametrize("shape", [{"lm_head/kernel": (D, 1)}, {"lm_head/weight": (1, D)}])
def test_a_critics_one_output_is_not_centred_to_zero(shape):
    with pytest.raises(ValueError, match=KEEP_PLAIN):
        taken(TIED | shape)
    with pytest.raises(ValueError, match=f"one output.*{KEEP_PLAIN}.*center=False"):
        taken(TIED | shape, head="lm_head")
    tx = hh.with_paced_head(optax.sgd(1), 0.01, weight_decay=0, head="lm_head", center=False)
    params = tree(TIED | shape)
    assert all(x.any() for x in jax.tree.leaves(tx.update(params, tx.init(params))[0]))


@pytest.mark.parametrize(
    "shapes",
    [
        ADAPTERS,
        {"layers/0/mlp/up/kernel_lora_a": (D, 4), "layers/0/mlp/up/kernel_lora_b": (4, 64)},
        ADAPTERS | {"lm_head/lora_a": (D, 4), "lm_head/lora_b": (4, V)},
        ADAPTERS | {"score/kernel": (D, 1)},
    ],
)
@pytest.mark.parametrize("route", [taken, labels])
def test_with_adapters_alone_no_leaf_is_advised(shapes, route):
    with pytest.raises(ValueError, match=KEEP_PLAIN) as caught:
        route(shapes)
    assert "head='" not in str(caught.value)


def test_an_error_advises_only_what_can_be_a_head():
    shapes = BLOCK | ADAPTERS | {"value/kernel": (D, 1), "mystery/kernel": (D, 20)}
    with pytest.raises(ValueError, match="candidates") as caught:
        taken(shapes)
    assert re.findall(r"head='(.*?)'", str(caught.value)) == ["mystery/kernel"]


def test_bare_attention_kernels_are_matrices_by_their_shapes():
    others = {"layers/0/attn/q_bias": (2, 8), "layers/0/attn/sinks": (2, 3), "layers/0/A": (D, 4)}
    found = labels(TIED | BARE | others)
    assert [found[path] for path in BARE | others] == ["matrix"] * 4 + ["other"] * 3


@pytest.mark.parametrize("width", [5, 7])
def test_a_small_square_layer_is_an_ordinary_layer(width):
    layer = "layers/0/attn/out/kernel"
    tied = {"embed/embedding": (V, width), layer: (width, width), "norm/scale": (width,)}
    assert labels(tied)[layer] == "matrix"
    assert taken(tied) == ["embed/embedding"]

    untied = tied | {"lm_head/kernel": (width, V)}
    assert labels(untied)[layer] == "matrix"
    assert taken(untied) == ["lm_head/kernel"]


def test_a_state_follows_its_parameters_to_their_new_labels():
    params = tree(TABLE | BARE)
    groups = dict.fromkeys(["embedding", "matrix", "other"], optax.adam(0.01))
    by_name = dict.fromkeys(TABLE, "embedding") | dict.fromkeys(BARE, "other")
    old = optax.partition(groups, traverse_util.unflatten_dict(by_name, sep="/"))
    state = old.update(params, old.init(params))[1]
    raw = serialization.msgpack_restore(serialization.to_bytes(state))

    tx = optax.partition(groups, hh.model_labels)
    found = tx.update(params, hh.adapt_state(raw, tx.init(params)))[0]
    chex.assert_trees_all_equal(found, old.update(params, state)[0])
    tx = optax.partition(groups | {"matrix": optax.contrib.muon(0.01)}, hh.model_labels)
    with pytest.raises(ValueError, match="no such array"):
        hh.adapt_state(raw, tx.init(params))


def test_a_stack_of_heads_raises_with_the_way_to_train_it():
    shapes = TIED | {"lm_head/kernel": (3, D, V)}
    with pytest.raises(ValueError, match=r"lm_head/kernel.*jax\.vmap"):
        taken(shapes)
    with pytest.raises(ValueError, match=r"lm_head/kernel.*jax\.vmap"):
        taken(shapes, head="lm_head/kernel")
    assert hh.head_labels(tree(shapes), head="lm_head/kernel")["lm_head"] == {"kernel": "head"}
