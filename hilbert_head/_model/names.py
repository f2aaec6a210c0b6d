"""What a leaf's path says about its job. The patterns match words, whatever the codebase."""

import functools
import re

from hilbert_head._core.leaves import OUTPUT_AXIS, Leaf

HEAD = (
    r"m?lm_?head|(vocab|token|language_model|language_modeling)_?head|unembed\w*|logits?(dense)?"
    r"|embed_out|(out|output|reverse)_embed\w*"
)
TABLE = r"emb|embd|embeds?|embeddings?|embedder|wte"
POSITIONS = r"pos|positions?|positional|wpe|type|segment|rel|relative|patch|time|rotary|rope"
ADAPTER = r"lora|adapter"
ROUTER = r"router|routing|gating_network"
# Layers that only a block of the model has, and the containers of such blocks.
INNER = rf"\w*attn\w*|\w*attention\w*|mixer|moe|experts?|gate|gating|stacked|{ROUTER}"
MLP = r"\w*mlp\w*|ffn?|feed_?forward"
BLOCKS = r"layers?|\w*blocks?|h"
OTHER_MODALITY = r"vision|visual|image|img|audio"
OTHER_OUTPUT = r"value|v_head|rewards?|critic|scores?|classif\w*|qa_outputs"
AUXILIARY = r"aux\w*|mtp|draft|medusa|eagle"
_NORM = r"\w*norm|ln|rms"


@functools.lru_cache(4096)
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z0-9])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def has(pattern: str, name: str) -> bool:
    """Whether `pattern` matches whole words of a snake_case or CamelCase name."""
    return re.search(rf"(?<![a-z0-9])({pattern})(?![a-z0-9])", _snake_case(name)) is not None


def levels(leaf: Leaf) -> list[str]:
    """The path's levels, without PEFT's own, and without a last one that only says "matrix"."""
    found = re.split(r"[/.]", re.sub(r"[/.]modules_to_save[/.]\w+(?=[/.])", "", leaf.path))
    return found[:-1] if len(found) > 1 and found[-1] in OUTPUT_AXIS else found


def own_name(leaf: Leaf) -> str:
    return levels(leaf)[-1]


def is_in_block(leaf: Leaf) -> bool:
    """A number of its own, as in `layers/2/kernel`, does not count: any `Sequential` gives that."""
    *parents, own = levels(leaf)
    numbered = any(has(r"\d+", x) and not has(MLP, x) for x in parents)
    scanned = any(has(BLOCKS, x) for x in parents) and not own.isdigit()
    return numbered or scanned or has(INNER, leaf.path)


def is_lookup(leaf: Leaf) -> bool:
    return leaf.name in ("embedding", "embeddings")


def is_gain(leaf: Leaf) -> bool:
    return has(_NORM, own_name(leaf)) or (len(leaf.shape) == 1 and has(_NORM, leaf.path))


def is_bias_or_gain(leaf: Leaf) -> bool:
    """By name, since scanned layers stack them into matrices."""
    named = has(r"b|bias|biases|scale|gain|offset|gamma|beta", leaf.name)
    return (named or is_gain(leaf)) and not has(ADAPTER, leaf.name)


def is_named_head(leaf: Leaf) -> bool:
    named = has(HEAD, "/".join(levels(leaf)[-2:])) and not is_bias_or_gain(leaf)
    return named and not has(f"{INNER}|{OTHER_OUTPUT}", leaf.path)


def is_table(leaf: Leaf) -> bool:
    """Whether its rows are looked up, by token or by anything else."""
    own = own_name(leaf)
    if own in ("W_E", "W_pos", "table") or own.isdigit():
        own = "/".join(levels(leaf)[-2:])
    # T5 calls its table `shared`, and so does a model that is tied by equinox.nn.Shared.
    shared = re.search(r"(^|/)shared(/pytree/\d)?$", leaf.layer) is not None
    named = has(f"{TABLE}|wpe|rel_attn|relative_attention_bias", own) and leaf.named_axis != 1
    other = (
        has(rf"proj\w*|dense|mapping|patch|{ADAPTER}", own)
        or is_bias_or_gain(leaf)
        or is_named_head(leaf)
    )
    return is_lookup(leaf) or shared or (named and not other)


def is_token_table(leaf: Leaf) -> bool:
    """A layer that is named for positions may hold one, so only its own name counts."""
    return len(leaf.shape) == 2 and is_table(leaf) and not has(POSITIONS, own_name(leaf))
