"""One reading of a parameter tree: its head, and that head's axis, bias and ties.

A name alone can mislead (`output`, `head`) and a shape alone can too (an MLP as wide as the
vocabulary), so a leaf is picked only where both agree and it has no rival.
"""

import enum
from collections import Counter
from typing import NamedTuple

from hilbert_head._tree import names
from hilbert_head._tree.paths import Leaf

PADDING = 1 / 8  # A head may be this much taller or shorter than its token table.


class Verdict(enum.Enum):
    HEAD = "one matrix is surely the head"
    TIED = "there is no head but a token table"
    SEVERAL = "several matrices are equally likely"
    UNSURE = "none is likely enough"
    STACKED = "a leaf is named like the head, but is no matrix"


class Facts(NamedTuple):
    """What the tree says of a matrix that makes logits."""

    vocab_axis: int | None
    bias: Leaf | None
    tied: bool


class Survey(NamedTuple):
    leaves: list[Leaf]
    matrices: list[Leaf]  # The largest first.
    tables: list[Leaf]  # Of tokens.
    verdict: Verdict
    picks: list[Leaf]  # The leaves that the verdict speaks of, the likeliest first.

    def widths(self) -> set[int]:
        """The sizes that hidden states are seen to have."""
        return {x.shape[-1] for x in self.leaves if names.shows_width(x)}

    def facts(self, head: Leaf) -> Facts:
        biases = [x for x in self.leaves if len(x.shape) == 1 and names.is_bias(x)]
        own = [x for x in biases if x.layer == head.layer]
        axis = self._vocab_axis(head, own)
        # A head that shares the table's variable lies against its name, and is the table.
        shares = not self.tables and head.named_axis == 1 and axis == 0
        tied = head in self.tables or names.is_lookup(head) or shares
        # A tied head's bias has a layer of its own.
        biases = own or [x for x in biases if tied and not names.is_in_block(x)]
        fitting = [x for x in biases if axis is not None and x.shape[0] == head.shape[axis]]
        return Facts(axis, fitting[0] if len(fitting) == 1 else None, tied)

    def _vocab_axis(self, head: Leaf, biases: list[Leaf]) -> int | None:
        shape, tokens = head.shape, {table.shape[0] for table in self.tables}
        widths = self.widths()
        proofs = [
            [axis for axis in (0, 1) if (shape[axis],) in [x.shape for x in biases]],
            fitting_axes(head, self.tables, either=True),
        ]
        hints = [
            fitting_axes(head, self.tables, PADDING, either=True),
            [axis for axis in (0, 1) if shape[axis] in tokens],
            [axis for axis in (0, 1) if shape[1 - axis] in widths],
        ]
        proven, hinted = ([a[0] for a in clues if len(a) == 1] for clues in (proofs, hints))
        # Sizes can coincide, so the name stands if even one hint agrees with it.
        if not proven and (not hinted or head.named_axis in hinted):
            return head.named_axis
        return (proven or hinted)[0]


def fitting_axes(
    leaf: Leaf, tables: list[Leaf], padding: float = 0, *, either: bool = False
) -> list[int]:
    """The vocabulary axes that give `leaf` a token table's shape: its named one, or `either`."""

    def fits(axis: int, table: Leaf) -> bool:
        tokens, width = table.shape
        return abs(leaf.shape[axis] - tokens) <= padding * tokens and leaf.shape[1 - axis] == width

    axes = (0, 1) if either or leaf.named_axis is None else (leaf.named_axis,)
    return [axis for axis in axes if any(fits(axis, table) for table in tables)]


def _candidates(others: list[Leaf], tables: list[Leaf]) -> list[Leaf]:
    """The matrices with the strongest claim to be the head."""
    if not tables:
        return [leaf for leaf in others if names.is_named_head(leaf)]
    # A separate target vocabulary can make a head unlike every table, so a plain name is enough.
    named = [
        leaf
        for leaf in others
        if (names.is_inside_head(leaf) and fitting_axes(leaf, tables, PADDING))
        or (names.is_named_head(leaf, plainly=True) and leaf.shape[0] != leaf.shape[1])
    ]
    if named:
        return named
    likely = [x for x in others if fitting_axes(x, tables[:1]) and names.is_output_layer(x)]
    # Where any other layer is as wide as the vocabulary, the shape proves nothing.
    alike = [x for x in others if likely and sorted(x.shape) == sorted(likely[0].shape)]
    return likely + [leaf for leaf in alike if leaf not in likely and not names.has_other_job(leaf)]


def _possible(leaves: list[Leaf]) -> list[Leaf]:
    """Those that could be a head at all, and so may be offered to the user."""
    shapes = Counter(tuple(sorted(leaf.shape)) for leaf in leaves)

    def is_hidden(leaf: Leaf) -> bool:
        repeated = shapes[tuple(sorted(leaf.shape))] > 1
        return repeated and not (names.is_outer(leaf) or names.is_named_head(leaf))

    return [
        leaf
        for leaf in leaves
        if min(leaf.shape) > 1
        and not (names.has_other_job(leaf) or names.is_adapter(leaf) or is_hidden(leaf))
    ]


def _judge(
    leaves: list[Leaf], others: list[Leaf], tables: list[Leaf], turned: list[Leaf]
) -> tuple[Verdict, list[Leaf]]:
    if stacked := [x for x in leaves if len(x.shape) > 2 and names.is_named_head(x, plainly=True)]:
        return Verdict.STACKED, stacked
    candidates = _candidates(others, tables) or turned
    # A critic's one output is no rival to a head.
    candidates = [leaf for leaf in candidates if min(leaf.shape) > 1] or candidates
    if len(candidates) > 1:
        return Verdict.SEVERAL, candidates
    if candidates:
        tied = not tables and names.is_lookup(candidates[0])
        return Verdict.TIED if tied else Verdict.HEAD, candidates
    # A map from hidden states to hidden states makes no logits, whatever it is called.
    squares = {(table.shape[1],) * 2 for table in tables}
    rivals = [
        leaf
        for leaf in others
        if (names.is_named_head(leaf) and leaf.shape not in squares)
        or (
            fitting_axes(leaf, tables, PADDING, either=True)
            and not (names.has_other_job(leaf) or names.is_in_block(leaf))
        )
    ]
    if tables and not rivals:
        best = max(map(names.output_rank, tables))
        return Verdict.TIED, [table for table in tables if names.output_rank(table) == best]
    return Verdict.UNSURE, rivals or others


def _turned(tables: list[Leaf], leaves: list[Leaf]) -> list[Leaf]:
    """Those that are named like a table, but have the transposed shape of one that surely is."""
    gains = {x.shape[0] for x in leaves if len(x.shape) == 1 and names.shows_width(x)}
    sure = {x.shape for x in tables if names.is_lookup(x) or x.shape[1] in gains}
    return [x for x in tables if x.shape not in sure and x.shape[::-1] in sure]


def survey(leaves: list[Leaf], *, by_shape: bool = True) -> Survey:
    """Without `by_shape`, whatever is named like a token table is one."""
    matrices = [leaf for leaf in leaves if len(leaf.shape) == 2]
    matrices.sort(key=lambda leaf: -leaf.shape[0] * leaf.shape[1])
    tables = [leaf for leaf in matrices if names.is_token_table(leaf)]
    others = [leaf for leaf in matrices if not names.is_token_table(leaf)]
    turned = _turned(tables, leaves) if by_shape else []
    tables = [leaf for leaf in tables if leaf not in turned]
    verdict, picks = _judge(leaves, others, tables, turned)
    if verdict in (Verdict.UNSURE, Verdict.SEVERAL):
        picks = _possible(picks)
    return Survey(leaves, matrices, tables, verdict, picks)
