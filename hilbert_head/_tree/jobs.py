"""What each leaf beside the head does. In doubt it is "other", which suits AdamW."""

from collections import Counter

from hilbert_head._tree import names
from hilbert_head._tree.paths import Leaf
from hilbert_head._tree.survey import Survey


def jobs(tree: Survey, *, by_shape: bool) -> list[str]:
    """A label for each leaf. With `by_shape`, a matrix need not be named like one."""
    tables, widths = set(tree.tables), tree.widths()
    alike = Counter((names.parent(x), x.shape) for x in tree.leaves)
    permuted = Counter((names.parent(x), *sorted(x.shape)) for x in tree.leaves)

    def is_router(leaf: Leaf) -> bool:
        """`gate` names a router, and also half of a gated MLP, whose other half has its shape."""
        if names.is_gate(leaf):
            return alike[names.parent(leaf), leaf.shape] == 1
        return names.is_router(leaf)

    def has_linear_shape(leaf: Leaf) -> bool:
        """A block's linear maps come in pairs of one size: key and value, query and output."""
        paired = permuted[names.parent(leaf), *sorted(leaf.shape)] > 1
        axes = sum(n > 1 for n in leaf.shape) - names.is_scanned(leaf)
        inner = not (names.is_outer(leaf) or names.is_adapter(leaf))
        return paired and inner and axes >= 2 and not widths.isdisjoint(leaf.shape)

    def job(leaf: Leaf) -> str:
        if len(leaf.shape) < 2 or names.is_bias_or_gain(leaf):
            return "other"
        if leaf in tables or names.is_other_table(leaf):
            return "embedding"
        linear = names.is_linear(leaf) or (by_shape and has_linear_shape(leaf))
        hidden = linear and names.may_be_hidden_layer(leaf) and not is_router(leaf)
        return "matrix" if hidden and sum(n > 1 for n in leaf.shape) >= 2 else "other"

    return [job(leaf) for leaf in tree.leaves]
