"""What each leaf beside the head does. In doubt it is "other", which suits AdamW."""

from collections import Counter

from hilbert_head._core.leaves import Leaf
from hilbert_head._model.finding import names
from hilbert_head._model.finding.find import Model
from hilbert_head._model.finding.names import has

_LINEAR = r"kernel|weight|w[a-z]?\d?|\w*proj\w*|mlp|einsum|linear|dense|up|down|gate|qkv"
_NOT_HIDDEN = r"conv\w*|patch|head|classifier|score|logits?\w*|unembed\w*"


def _parent(leaf: Leaf) -> str:
    return "/".join(names.levels(leaf)[:-1])


def jobs(model: Model) -> list[str]:
    """The label "embedding", "matrix" or "other" for each leaf."""
    alike = Counter((_parent(x), x.shape) for x in model.leaves)
    permuted = Counter((_parent(x), *sorted(x.shape)) for x in model.leaves)

    def is_router(leaf: Leaf) -> bool:
        """`gate` names a router, and also half of a gated MLP, whose other half has its shape."""
        if names.own_name(leaf) == "gate":
            return alike[_parent(leaf), leaf.shape] == 1
        return has(names.ROUTER, "/".join(names.levels(leaf)[-2:]))

    def has_linear_shape(leaf: Leaf) -> bool:
        """A block's linear maps come in pairs of one size: key and value, query and output."""
        parent = _parent(leaf)
        paired = permuted[parent, *sorted(leaf.shape)] > 1
        # In a block with no number, one axis counts the layers.
        scanned = has(f"{names.BLOCKS}|{names.MLP}|stacked", parent) and not has(r"\d+", parent)
        inner = names.is_in_block(leaf) or names.is_mlp(leaf)
        fits = sum(n > 1 for n in leaf.shape) - scanned >= 2 and set(leaf.shape) & model.widths
        return paired and inner and bool(fits) and not names.is_adapter(leaf)

    def job(leaf: Leaf) -> str:
        if len(leaf.shape) < 2 or names.is_bias_or_gain(leaf):
            return "other"
        if leaf in model.tables or names.is_table(leaf):
            return "embedding"
        own = names.own_name(leaf)
        linear = has(_LINEAR, leaf.name) or has_linear_shape(leaf)
        hidden = (has("attention", own) or not has(_NOT_HIDDEN, own)) and not is_router(leaf)
        return "matrix" if linear and hidden and sum(n > 1 for n in leaf.shape) >= 2 else "other"

    return [job(leaf) for leaf in model.leaves]
