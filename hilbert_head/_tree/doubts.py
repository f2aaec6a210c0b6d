"""Evidence against the survey's pick, where a tree could belong to more than one kind of model.

A tied model with a value head has the same tree as a reward model, for example. The pick stands,
since it may well be right, and the user is told. Each function gives a reason with its remedy.
"""

from collections import Counter

from hilbert_head._tree import names
from hilbert_head._tree.paths import Leaf
from hilbert_head._tree.survey import PADDING, Survey, Verdict, fitting_axes

KEEP_PLAIN = "no language-model head is being trained, so keep your plain optimizer"
STACK = "A stack of heads needs jax.vmap, as docs/heads.md shows"


def doubt(tree: Survey) -> str | None:
    """The strongest evidence against the first pick of a `HEAD` or `TIED` survey."""
    pick = tree.picks[0]
    if tree.verdict == Verdict.TIED:
        return _another_output(tree, pick) or _small_output(tree) or _partial_tree(tree)
    return _odd_shape(tree, pick) or _auxiliary(tree, pick)


def _is_about(size: int, tokens: int) -> bool:
    return abs(size - tokens) <= PADDING * tokens


def _layers(tree: Survey) -> list[Leaf]:
    """The leaves of rank 2 and more that are neither tables nor stacked vectors."""

    def is_layer(leaf: Leaf) -> bool:
        vector = names.is_bias_or_gain(leaf) and not names.is_adapter(leaf)  # `lora_b` is no bias.
        return not (vector or names.is_token_table(leaf) or names.is_other_table(leaf))

    return [leaf for leaf in tree.leaves if len(leaf.shape) > 1 and is_layer(leaf)]


def _another_output(tree: Survey, table: Leaf) -> str | None:
    """A layer with a token for each output, which the survey could not take for a head."""
    widths, own = tree.widths(), f"{table.layer}/" if table.layer else table.path
    wide = [
        leaf
        for leaf in _layers(tree)
        if any(_is_about(n, table.shape[0]) and n not in widths for n in leaf.shape)
        and not (names.is_adapter(leaf) and leaf.path.startswith(own))
    ]
    # An MLP can be as wide as the vocabulary, but then it has a second matrix that maps back.
    for leaf in (x for x in wide if names.is_outer(x) or len(wide) == 1):
        reason = f"{leaf} has an axis as long as the vocabulary, and may make the logits."
        if names.is_adapter(leaf):
            return f"{reason} If it adapts a frozen head, {KEEP_PLAIN}."
        return f"{reason} {STACK if len(leaf.shape) > 2 else 'If so, pass it as head='}."
    return None


def _small_output(tree: Survey) -> str | None:
    """A last layer: one whose outputs are no hidden state, and no other layer's inputs."""
    widths = tree.widths()
    outer = [x for x in _layers(tree) if len(x.shape) == 2 and names.is_outer(x)]
    outer = [x for x in outer if not names.is_adapter(x)]
    sizes = Counter(n for leaf in outer for n in set(leaf.shape))
    for leaf in outer:
        outputs = min(leaf.shape) if leaf.named_axis is None else leaf.shape[leaf.named_axis]
        if outputs == 1 or (outputs not in widths and sizes[outputs] == 1):
            return (
                f"{leaf} looks like the output of a reward model, a critic or a classifier. If "
                f"the model has no other, {KEEP_PLAIN}."
            )
    return None


def _partial_tree(tree: Survey) -> str | None:
    inner = [leaf for leaf in _layers(tree) if not names.is_outer(leaf)]
    if inner and all(map(names.is_adapter, inner)):
        return (
            "the tree holds adapters without the layers that they adapt, so it may lack a frozen "
            f"head too. If it does, {KEEP_PLAIN}."
        )
    return None


def _odd_shape(tree: Survey, head: Leaf) -> str | None:
    if min(head.shape) == 1:
        return f"it has one output, as in a critic or a reward model. There, {KEEP_PLAIN}."
    if not tree.tables and head.shape[0] == head.shape[1]:
        return "it is square like a hidden layer, and no token table shows the vocabulary's size."
    if tree.tables and not any(_is_about(n, x.shape[0]) for x in tree.tables for n in head.shape):
        return (
            f"it is sized unlike the token table {tree.tables[0]}. If its outputs are not the "
            f"logits of one softmax, {KEEP_PLAIN}."
        )
    return None


def _auxiliary(tree: Survey, head: Leaf) -> str | None:
    """A tied model with an extra head has the shapes of an untied one. Only the names differ."""
    tables = [x for x in tree.tables if fitting_axes(head, [x], PADDING, either=True)]
    if not tables or tables[0].layer == head.layer != "":
        return None
    # The levels that it shares with the table or with most of the model say nothing about it.
    paths, own = [names.levels(leaf) for leaf in tree.leaves], names.levels(head)
    for depth, level in enumerate(own, 1):
        beside = sum(path[:depth] == own[:depth] for path in paths)
        shared = names.levels(tables[0])[:depth] == own[:depth] or beside > max(len(paths) / 2, 2)
        if not shared and names.qualifies(level):
            return (
                f"{level!r} may be an auxiliary head of a model that is tied to {tables[0]}. If "
                f"so, pass head={tables[0].path!r}, or a list of both."
            )
    return None
