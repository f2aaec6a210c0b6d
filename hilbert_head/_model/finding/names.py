"""What a leaf's path says about its job. The patterns match words, whatever the codebase."""

import functools
import re
from collections.abc import Callable, Sequence

from hilbert_head._core.leaves import OUTPUT_AXIS, Leaf

HEAD = (
    r"m?lm_?head|(vocab|token|language_model|language_modeling)_?head|unembed\w*|logits?(dense)?"
    r"|embed_out|(out|output|reverse)_embed\w*"
)
TABLE = r"emb|embd|embeds?|embeddings?|embedder|wte|wpe|rel_attn|relative_attention_bias"
POSITIONS = r"pos|positions?|positional|wpe|type|segment|rel|relative|patch|time|rotary|rope"
ADAPTER = r"lora|adapter"
ROUTER = r"router|routing|gating_network"
MLP = r"\w*mlp\w*|ffn?|feed_?forward"
BLOCKS = r"layers?|\w*blocks?|h"
_OTHER_OUTPUT = r"value|v_head|rewards?|critic|scores?|classif\w*|qa_outputs"
_OTHER_MODALITY = r"vision|visual|image|img|audio"
_NORM = r"\w*norm|ln|rms"


@functools.lru_cache(4096)
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z0-9])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def has(pattern: str, name: str) -> bool:
    """Whether `pattern` matches whole words of a snake_case or CamelCase name."""
    return re.search(rf"(?<![a-z0-9])({pattern})(?![a-z0-9])", _snake_case(name)) is not None


def _path_has(pattern: str) -> Callable[[Leaf], bool]:
    return lambda leaf: has(pattern, leaf.path)


is_adapter, is_mlp = _path_has(ADAPTER), _path_has(MLP)
is_block_part = _path_has(rf"\w*att(n|ention)\w*|mixer|moe|experts?|gate|gating|stacked|{ROUTER}")
is_other_output = _path_has(_OTHER_OUTPUT)
is_other_modality = _path_has(_OTHER_MODALITY)
is_extra = _path_has(rf"{ADAPTER}|{_OTHER_OUTPUT}|aux\w*|mtp|draft|medusa|eagle")
is_side_table = _path_has(f"per_layer|encoder|src|source|value|{_OTHER_MODALITY}")


def slashed(path: str) -> str:
    """One spelling for nested and flat keys: `a.b` and `a/b` both become `/a/b`."""
    return "/" + path.replace(".", "/").strip("/")


def levels(leaf: Leaf) -> list[str]:
    """The path's levels, without PEFT's own, and without a last one that only says "matrix"."""
    found = re.sub(r"/modules_to_save/\w+(?=/)", "", slashed(leaf.path)).split("/")[1:]
    return found[:-1] if len(found) > 1 and found[-1] in OUTPUT_AXIS else found


def own_name(leaf: Leaf) -> str:
    return levels(leaf)[-1]


def is_in_block(leaf: Leaf, root: Sequence[str] = ()) -> bool:
    """Neither a layer's own number (`layers/2`) nor the model's (`root`) makes a block."""
    *parents, own = levels(leaf)
    parents = [x for i, x in enumerate(parents) if parents[: i + 1] != root[: i + 1]]
    numbered = any(has(r"\d+", x) and not has(MLP, x) for x in parents)
    scanned = any(has(BLOCKS, x) for x in parents) and not own.isdigit()
    return numbered or scanned or is_block_part(leaf)


def is_gain(leaf: Leaf) -> bool:
    return has(_NORM, own_name(leaf)) or (len(leaf.shape) == 1 and has(_NORM, leaf.path))


def is_bias_or_gain(leaf: Leaf) -> bool:
    """By name, since scanned layers stack them into matrices."""
    named = has(r"b|bias|biases|scale|gain|offset|gamma|beta", leaf.name)
    return (named or is_gain(leaf)) and not has(ADAPTER, leaf.name)


def is_named_head(leaf: Leaf) -> bool:
    named = has(HEAD, "/".join(levels(leaf)[-2:])) and not is_bias_or_gain(leaf)
    return named and not (is_block_part(leaf) or is_other_output(leaf))


def is_table(leaf: Leaf) -> bool:
    """Whether its rows are looked up, by token or by anything else."""
    # T5 and BART call their table `shared`, and so does a model tied by equinox.nn.Shared.
    shared = re.search(r"/shared(/pytree/\d)?$", slashed(leaf.layer))
    if shared or leaf.name in ("embedding", "embeddings"):
        return True
    own = own_name(leaf)
    if re.fullmatch(r"W_E|W_pos|table|weight_\w+|\d+", own):  # The layer's name says more.
        own = "/".join(levels(leaf)[-2:])
    named = has(TABLE, own) and not has(rf"proj\w*|dense|mapping|patch|{ADAPTER}", own)
    return named and not (leaf.named_axis == 1 or is_bias_or_gain(leaf) or is_named_head(leaf))


def is_token_table(leaf: Leaf) -> bool:
    """A layer that is named for positions may hold one, so only its own name counts."""
    return len(leaf.shape) == 2 and is_table(leaf) and not has(POSITIONS, own_name(leaf))
