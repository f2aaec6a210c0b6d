"""Trees that are not a plain language model's: critics, adapters, extra and stacked heads."""

import functools
import re

import chex
import jax
import optax
import pytest
import reference as ref
from flax import serialization, traverse_util

import hilbert_head as hh

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
V, D = 96, 16
TABLE = {"embed/embedding": (V, D)}
BLOCK = {"layers/0/mlp/up/kernel": (D, 40), "layers/0/mlp/down/kernel": (40, D), "norm/scale": (D,)}
TIED = TABLE | BLOCK
ADAPTERS = {"layers/0/mlp/up/lora_a": (D, 4), "layers/0/mlp/up/lora_b": (4, 40)}
KERAS = {"token_embedding/embeddings": (V, D), "token_embedding/reverse_embeddings": (D, V)}
BARE = {f"layers/0/attn/{name}": (D, 2, 8) for name in "qkv"} | {"layers/0/attn/o": (2, 8, D)}
KEEP_PLAIN = "no language-model head is being trained, so keep your plain optimizer"


def tree(shapes):
    flat = {path: ref.gaussian(*shape, seed=i) for i, (path, shape) in enumerate(shapes.items())}
    return traverse_util.unflatten_dict(flat, sep="/")


def taken(shapes, **options):
    """The paths that `with_paced_head` gives to `paced`."""
    state = jax.eval_shape(hh.with_paced_head(optax.sgd(1), 0.01, **options).init, tree(shapes))
    debts = traverse_util.flatten_dict(state.inner_states["head"].inner_state.debt, sep="/")
    return [path for path, debt in debts.items() if not isinstance(debt, optax.MaskedNode)]


def labels(shapes, **options):
    return traverse_util.flatten_dict(hh.model_labels(tree(shapes), **options), sep="/")


@pytest.mark.parametrize("model", ref.trees(), ids=lambda model: model["source"])
def test_a_plain_language_model_gets_no_warning(model):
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
        (TABLE | ADAPTERS | {"lm_head/kernel": (D, V)}, "lm_head/kernel"),
    ],
)
def test_shapes_settle_what_names_leave_open(shapes, head):
    assert taken(shapes) == [head]


@pytest.mark.parametrize(
    ("shapes", "head", "reason"),
    [
        (TIED | {"score/kernel": (D, 1)}, "embed/embedding", "score.*reward model"),
        (TIED | {"zebra/weight": (3, D)}, "embed/embedding", "zebra.*classifier"),
        (TIED | {"lm_head/kernel": (D, 2)}, "lm_head/kernel", "sized unlike"),
        (TIED | {"mtp_head/kernel": (D, V)}, "mtp_head/kernel", "auxiliary.*embed/embedding"),
        (TIED | {"draft/lm_head/kernel": (D, V)}, "draft/lm_head/kernel", "'draft'.*auxiliary"),
        (TIED | {"logits_dense/weight": (D, 3, V)}, "embed/embedding", "logits_dense.*vmap"),
        (TABLE | ADAPTERS, "embed/embedding", "lack a frozen head"),
        (
            TABLE | {"lm_head/lora/lora_a": (D, 4), "lm_head/lora/lora_b": (4, V)},
            "embed/embedding",
            "lm_head.*adapts a frozen head",
        ),
    ],
)
def test_a_doubtful_choice_stands_with_a_warning_until_it_is_confirmed(shapes, head, reason):
    with pytest.warns(UserWarning, match=reason) as said:
        assert taken(shapes) == [head]
    assert f"head={head!r}) silences this" in str(said[0].message)
    assert taken(shapes, head=head) == [head]


@pytest.mark.parametrize("shape", [{"lm_head/kernel": (D, 1)}, {"lm_head/weight": (1, D)}])
def test_a_critics_one_output_is_not_centred_to_zero(shape):
    refusal = pytest.raises(ValueError, match=f"one output.*{KEEP_PLAIN}.*center=False")
    with pytest.warns(UserWarning, match="one output"), refusal:
        taken(TIED | shape)
    tx = hh.with_paced_head(optax.sgd(1), 0.01, head="lm_head", center=False)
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
    with pytest.raises(ValueError, match="surely") as caught:
        taken(shapes)
    assert re.findall(r"'([\w/]+)'", str(caught.value)) == ["mystery/kernel"] * 2


def test_bare_attention_kernels_are_matrices_by_their_shapes():
    others = {"layers/0/attn/q_bias": (2, 8), "layers/0/attn/sinks": (2, 3), "layers/0/A": (D, 4)}
    with pytest.warns(UserWarning, match=r"4 labels.*attn/k.*by_shape=False"):
        found = labels(TIED | BARE | others)
    assert found == labels(TIED | BARE | others, by_shape=True)
    assert [found[path] for path in BARE | others] == ["matrix"] * 4 + ["other"] * 3


@pytest.mark.parametrize(
    ("shapes", "released"),
    [(TABLE | BARE, dict.fromkeys(BARE, "other")), (KERAS, {})],
    ids=["bare kernels", "a transposed table"],
)
def test_a_run_stored_with_release_2s_labels_resumes_without_by_shape(shapes, released):
    """`released` has the labels that release 2 gave, apart from its "embedding"s."""
    params, old_labels = tree(shapes), dict.fromkeys(shapes, "embedding") | released
    groups = dict.fromkeys(["embedding", "matrix", "other"], optax.adam(0.01))
    groups["head"] = hh.paced(0.01, vocab_axis=1)
    old = optax.partition(groups, traverse_util.unflatten_dict(old_labels, sep="/"))
    state = old.update(params, old.init(params))[1]

    tx = optax.partition(groups, functools.partial(hh.model_labels, by_shape=False))
    restored = serialization.from_bytes(tx.init(params), serialization.to_bytes(state))
    chex.assert_trees_all_equal(tx.update(params, restored), old.update(params, state))
    assert labels(shapes, by_shape=True) != old_labels


def test_a_stack_of_heads_raises_with_the_way_to_train_it():
    shapes = TIED | {"lm_head/kernel": (3, D, V)}
    with pytest.raises(ValueError, match=r"lm_head/kernel.*jax\.vmap"):
        taken(shapes)
    with pytest.raises(ValueError, match=r"lm_head/kernel.*jax\.vmap"):
        taken(shapes, head="lm_head/kernel")
    assert hh.head_labels(tree(shapes), head="lm_head/kernel")["lm_head"] == {"kernel": "head"}
