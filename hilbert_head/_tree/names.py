"""What a matrix's path says about its job. The rules go by words, not by codebase."""

import re

from hilbert_head._tree.paths import OUTPUT_AXIS, Leaf

_PLAIN_HEAD = r"m?lm_?head|(vocab|token|language_model|language_modeling)_?head|unembed\w*"
_HEAD = rf"{_PLAIN_HEAD}|logits?(dense)?|embed_out|(out|output)_embed\w*"
_OUTPUT_LAYER = (
    r"head|out|outputs?|readout|final|decoder|linear|dense|proj|projection|classifier|fc|vocab"
)
_TABLE = r"emb|embd|embeds?|embeddings?|embedder|wte"
_OTHER_TABLE = r"pos|positions?|positional|wpe|type|segment|rel|relative|patch|time|rotary|rope"
_ADAPTER, _ATTENTION = r"lora|adapter", r"\w*attn\w*|\w*attention\w*"
_OTHER_JOB = (
    r"value|v_head|reward|critic|score|router|routing|gate|gating|moe|experts?|pooler|aux"
    rf"|bias|norm|scale|{_ADAPTER}|{_ATTENTION}"
)
_BLOCK = r"\w*mlp\w*|ffn?|feed_?forward|layers?|\w*blocks?|h|stacked"
_NORM = r"\w*norm|ln"
_SIDE_TABLE = r"per_layer|encoder|src|source|vision|visual|image|audio|value"
_FILLER = r"to|lm|ff|layer|language|model|text|tokens?|cls|predictions|\d+"
_NOT_HIDDEN = r"conv\w*|patch|head|classifier|score|logits?\w*|unembed\w*"


def _snake_case(level: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z0-9])|(?<=[A-Z])(?=[A-Z][a-z])", "_", level).lower()


def _has(pattern: str, level: str) -> bool:
    """Whether `pattern` matches whole words of a snake_case or CamelCase name."""
    return re.search(rf"(?<![a-z0-9])({pattern})(?![a-z0-9])", _snake_case(level)) is not None


def levels(leaf: Leaf) -> list[str]:
    """The path's levels, without a last one that only says "matrix"."""
    levels = re.split(r"[/.]", leaf.path)
    return levels[:-1] if len(levels) > 1 and levels[-1] in OUTPUT_AXIS else levels


def is_lookup(leaf: Leaf) -> bool:
    return leaf.name in ("embedding", "embeddings")


def is_bias(leaf: Leaf) -> bool:
    return leaf.name in ("bias", "b", "b_U")


def has_other_job(leaf: Leaf) -> bool:
    """Attention, routers, value heads, adapters, position tables."""
    return any(_has(f"{_OTHER_JOB}|{_OTHER_TABLE}", level) for level in levels(leaf)[-2:])


def is_in_block(leaf: Leaf) -> bool:
    *parents, own = levels(leaf)
    return any(_has(_BLOCK, level) for level in parents) or _has("mlp", own)


def is_outer(leaf: Leaf) -> bool:
    """Outside the repeated blocks, where tables and output layers are."""
    numbered = any(level.isdigit() for level in parent(leaf))
    return not (numbered or is_in_block(leaf) or _has(_ATTENTION, leaf.path))


def is_scanned(leaf: Leaf) -> bool:
    """In a block with no number, so that one of its axes counts the layers."""
    blocks = any(_has(_BLOCK, level) for level in parent(leaf))
    return blocks and not any(_has(r"\d+", level) for level in parent(leaf))


def is_adapter(leaf: Leaf) -> bool:
    return _has(_ADAPTER, leaf.path)


def qualifies(level: str) -> bool:
    """Whether a name says more than "output layer", as `mtp_head` and `draft` do."""
    usual = rf"{_HEAD}|{_OUTPUT_LAYER}|{_TABLE}|{_FILLER}|w|u"
    return not all(re.fullmatch(usual, word) for word in re.findall(r"[^\W_]+", _snake_case(level)))


def is_named_head(leaf: Leaf, *, plainly: bool = False) -> bool:
    """`logits` may be a classifier's; `lm_head` is `plainly` the head."""
    return _has(_PLAIN_HEAD if plainly else _HEAD, levels(leaf)[-1]) and not has_other_job(leaf)


def is_inside_head(leaf: Leaf) -> bool:
    return any(_has(_HEAD, level) for level in levels(leaf)[-2:]) and not has_other_job(leaf)


def is_output_layer(leaf: Leaf) -> bool:
    """A name that a head could have, but so could other layers."""
    named = _has(_OUTPUT_LAYER, levels(leaf)[-1])
    return named and not (has_other_job(leaf) or is_in_block(leaf) or is_lookup(leaf))


def is_token_table(leaf: Leaf) -> bool:
    own = levels(leaf)[-1]
    if has_other_job(leaf) or is_inside_head(leaf) or leaf.named_axis == 1 or _has("proj\\w*", own):
        return False
    if own in ("W_E", "table", "input_embedding") or own.isdigit():
        own = "/".join(levels(leaf)[-2:])
    # T5 calls its table `shared`, and so does a model that is tied by equinox.nn.Shared.
    shared = re.search(r"(^|/)shared(/pytree/0)?$", leaf.layer) is not None
    return is_lookup(leaf) or shared or _has(_TABLE, own)


def output_rank(table: Leaf) -> int:
    """Higher for a token table that is likelier to make the logits of a tied model."""
    if _has(_SIDE_TABLE, table.path):
        return 0
    return 2 if _has("decoder|tgt|target", table.path) else 1


def shows_width(leaf: Leaf) -> bool:
    """A norm's gain, or a table of tokens or positions: its last axis is the hidden one."""
    if len(leaf.shape) == 1:
        return _has(_NORM, leaf.path)
    positions = _has("pos|positions?|positional|wpe", leaf.path) and leaf.named_axis != 1
    return len(leaf.shape) == 2 and (positions or is_token_table(leaf))


def parent(leaf: Leaf) -> tuple[str, ...]:
    return tuple(levels(leaf)[:-1])


def is_bias_or_gain(leaf: Leaf) -> bool:
    """By name, since scanned layers stack them into matrices."""
    named = _has(r"b|bias|biases|scale|gain|offset|gamma|beta", leaf.name)
    return named or _has(f"{_NORM}|rms", levels(leaf)[-1])


def is_other_table(leaf: Leaf) -> bool:
    """Of positions, segments and the like."""
    own = levels(leaf)[-1]
    looked_up = _has(_TABLE, own) and leaf.named_axis != 1 and not _has(r"proj\w*|patch", own)
    return is_lookup(leaf) or looked_up or _has("wpe|rel_attn|relative_attention_bias", own)


def is_gate(leaf: Leaf) -> bool:
    return levels(leaf)[-1] == "gate"


def is_router(leaf: Leaf) -> bool:
    return any(_has("router|routing|gating_network", level) for level in levels(leaf)[-2:])


def is_linear(leaf: Leaf) -> bool:
    linear = r"kernel|weight|w[a-z]?\d?|\w*proj\w*|mlp|einsum|linear|dense|up|down|gate|qkv"
    return _has(linear, leaf.name)


def may_be_hidden_layer(leaf: Leaf) -> bool:
    """No convolution, and no output layer of any kind."""
    own = levels(leaf)[-1]
    return _has("attention", own) or not _has(_NOT_HIDDEN, own)
