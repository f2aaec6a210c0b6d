"""Finds the head from the names and shapes in a parameter tree, and raises where it is in doubt."""

import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hilbert_head._core.leaves import Leaf
from hilbert_head._model.finding import names
from hilbert_head._model.finding.names import has, slashed

_NO_HEAD, _PLAIN = "no language-model head is being trained, so keep", "your plain optimizer"
KEEP_PLAIN = f"{_NO_HEAD} {_PLAIN}"
_PADDING = 1 / 8  # A head may be this much taller or shorter than its token table.


class Model(NamedTuple):
    """A parameter tree, with the sizes that its token tables and norms show."""

    leaves: list[Leaf]
    absent: list[Leaf]  # Those that are None or masked. They have a name, and no shape.
    tables: list[Leaf]
    layers: list[Leaf]  # The leaves of rank 2 or more that are no table, bias or gain.
    in_blocks: set[Leaf]
    vocabularies: set[int]
    widths: set[int]


def find_heads(
    model: Model, head: str | Sequence[str] | None, call: str, plain: str = _PLAIN
) -> list[Leaf]:
    """The heads that the user named, or else the first of these steps that applies.

    1. A layer with an axis as long as the vocabulary is the head, unless that is in doubt.
    2. If a layer named like a head is masked, there is nothing to train. If it is None, it raises.
    3. If another layer may make the output, it raises.
    4. If there are adapters without their layers, the head may be missing too, so it raises.
    5. The model is tied, and its token table is the head. Without exactly one, it raises.

    `call` is the code that names a head, with a field for its path, for the error messages.
    `plain` is the optimizer that they advise where no head is trained.
    """
    if head is not None:
        return _named_heads(model, head)
    tables, refusal = _tied_heads(model), functools.partial(_refusal, model, call, plain)
    if heads := untied_heads(model):
        if doubt := _doubt(model, heads):
            raise refusal(doubt, heads + tables)
        return heads
    if gone := [x for x in model.absent if names.is_named_head(x)]:
        if all(x.value is None for x in gone):
            raise refusal("The head seems to be filtered out.", gone + tables)
        return []
    if outputs := _other_outputs(model):
        problem = f"Found no language model's head: {outputs[0]} may make the output."
        raise refusal(problem, outputs + tables)
    inner = [x for x in model.layers if x in model.in_blocks or names.is_mlp(x)]
    if inner and all(map(names.is_adapter, inner)):
        problem = "The tree has adapters without their layers, so it may lack the head too."
        raise refusal(problem, tables)
    if len(tables) == 1 and names.is_table(tables[0]):
        return tables
    problem = "Found no matrix that is surely the head."
    raise refusal(problem, tables or _largest(model.layers))


def find_untied_heads(model: Model, head: str | Sequence[str] | None, call: str) -> list[Leaf]:
    heads = find_heads(model, head, call)
    if head is None and heads and heads[0] in model.tables:
        raise ValueError(
            f"Found no head apart from the token table {heads[0]}, so the model seems to be tied. "
            f"To train the table as the head, label with {call.format(heads[0].path)}. If the "
            "model is untied, pass its head as head=."
        )
    return heads


def read_model(
    leaves: list[Leaf], absent: Sequence[Leaf] = (), output_sizes: Sequence[int] = ()
) -> Model:
    """Where the sizes of the model's outputs are known, a token table must have one of them."""
    tables = list(filter(names.is_token_table, leaves)) or _unnamed_tables(leaves)
    others = [x for x in leaves if not (x in tables or names.is_table(x))]
    layers = [x for x in others if len(x.shape) > 1 and not names.is_bias_or_gain(x)]
    root = os.path.commonprefix([names.levels(x)[:-1] for x in tables])  # noqa: RUF071  (Lists.)
    in_blocks = {x for x in (*leaves, *absent) if names.is_in_block(x, root)}
    widths = {x.shape[0] for x in leaves if len(x.shape) == 1 and names.is_gain(x)}
    sizes, vocabularies = widths or {n for x in others for n in x.shape}, set()
    for table in tables:
        tokens, width = table.shape
        if tokens in sizes and width not in sizes and table.named_axis is None:
            tokens, width = width, tokens
        widths = widths | {width}
        if not output_sizes or _is_about(tokens, output_sizes):
            vocabularies.add(tokens)
    # A map from the embedding to the hidden size is often named like a table.
    vocabularies = vocabularies - widths or vocabularies
    return Model(leaves, list(absent), tables, layers, in_blocks, vocabularies, widths)


def _unnamed_tables(leaves: list[Leaf]) -> list[Leaf]:
    """A `Sequential`'s first `weight` is a table if later layers read its columns, not its rows."""
    matrices = [x for x in leaves if len(x.shape) == 2]
    for first in matrices:
        if re.search(r"(^|/layers)/0/weight$", slashed(first.path)):
            inputs = {x.shape[1] for x in matrices if x is not first}
            hidden = names.is_in_block(first) or names.is_mlp(first)
            if first.shape[1] in inputs and first.shape[0] not in inputs and not hidden:
                return [first]
    return []


def untied_heads(model: Model) -> list[Leaf]:
    """The layers with an axis as long as the vocabulary. Without a table, only a name can tell."""
    if not model.tables:
        named = list(filter(names.is_named_head, model.layers))
        return _preferring(named, lambda x: len(set(x.shape)) > 1, lambda x: min(x.shape) > 1)
    # An adapter of the token table has its axis too, and makes no logits of its own.
    of_tables = tuple(slashed(x.layer or x.path) + "/" for x in model.tables)

    def is_wide(leaf: Leaf) -> bool:
        hidden = set(leaf.shape) <= model.widths - model.vocabularies
        adapts_table = names.is_adapter(leaf) and slashed(leaf.path).startswith(of_tables)
        if hidden or adapts_table or names.is_other_modality(leaf):
            return False
        if leaf.named_axis is None and not names.is_named_head(leaf):  # It may be no layer at all.
            return not model.vocabularies.isdisjoint(leaf.shape)
        return any(_is_about(n, model.vocabularies) for n in leaf.shape)

    wide = list(filter(is_wide, model.layers))
    # A block's MLP can be as wide as the vocabulary, but then a second matrix maps back.
    inner = {x for x in wide if x in model.in_blocks or names.is_mlp(x)}
    inner = {x for x in inner if not names.is_named_head(x)}
    return _preferring(
        [x for x in wide if x not in inner or (len(inner) == 1 and not names.is_block_part(x))],
        names.is_named_head,
        lambda x: x not in model.in_blocks and x not in inner,
        lambda x: not names.is_extra(x),
        lambda x: not model.vocabularies.isdisjoint(x.shape),
    )


def _doubt(model: Model, heads: list[Leaf]) -> str | None:
    if len(heads) > 1:
        return "Several matrices could be the head."
    require_matrix(head := heads[0])
    if names.is_extra(head):
        return f"{head} is named like an adapter or an extra head."
    # MobileBERT widens its narrow token table with a second matrix. Both make the logits, so a
    # bound on either alone would not bound the log-odds.
    sizes = [n for n in head.shape if not _is_about(n, model.vocabularies)]
    narrow = [x.shape[1] for x in _tied_heads(model) if x.shape[1] not in sizes]
    if any(n + width in model.widths for n in sizes for width in narrow):
        return f"{head} may make only part of the logits, and the token table the rest."
    is_square = head.shape[0] == head.shape[1]
    return "No token table shows the vocabulary's size." if is_square and not model.tables else None


def _other_outputs(model: Model) -> list[Leaf]:
    """All that could make an output, of any size, even if it is masked or None."""
    opens_stack = any(re.search(r"/layers[/_]0/", slashed(x.path)) for x in model.tables)

    def is_outer(leaf: Leaf) -> bool:
        # A `Sequential` numbers its layers as blocks are numbered, but may end in the output.
        stacked = opens_stack or re.search(r"(/layers[/_]\d+){2}/\w+$", slashed(leaf.path))
        inner = names.is_block_part(leaf) if stacked else leaf in model.in_blocks
        return not (inner or names.is_other_modality(leaf) or names.is_adapter(leaf))

    def ends(leaf: Leaf) -> tuple[int, int]:
        axis = leaf.named_axis if leaf.named_axis is not None else leaf.shape[0] in model.widths
        return leaf.shape[1 - axis], leaf.shape[axis]

    matrices = [x for x in model.layers if len(x.shape) == 2]
    outer = set(filter(is_outer, matrices))
    inputs = Counter(ends(x)[0] for x in matrices if x in outer)
    inputs.update(ends(x)[0] for x in matrices if has("q|query", names.own_name(x)))

    def is_last(leaf: Leaf) -> bool:
        before, after = ends(leaf)
        widens = names.is_mlp(leaf) and before in model.widths and after > before
        return after not in model.widths and inputs[after] == (before == after) and not widens

    def is_named_output(leaf: Leaf) -> bool:
        named = names.is_other_output(leaf) or (
            names.is_named_head(leaf) and not set(leaf.shape[:2]) <= model.widths
        )
        return named and leaf not in model.in_blocks

    found = [x for x in model.leaves if is_named_output(x) or (x in outer and is_last(x))]
    found += [x for x in model.absent if is_outer(x) and not names.is_mlp(x)]
    return [x for x in found if not (names.is_table(x) or names.is_bias_or_gain(x))]


def _tied_heads(model: Model) -> list[Leaf]:
    """The token tables that would make the logits, if nothing else does."""
    return _preferring(
        [x for x in model.tables if not model.vocabularies.isdisjoint(x.shape)],
        lambda x: min(x.shape) > 2,
        lambda x: not (names.is_side_table(x) or x in model.in_blocks),
        lambda x: has("decoder|tgt|target", x.path),
        lambda x: not has(names.POSITIONS, x.path),
    )


def _refusal(
    model: Model, call: str, plain: str, problem: str, candidates: list[Leaf]
) -> ValueError:
    """The advice names a token table last, and never a matrix that could be one unrecognised."""
    usable = [x for x in candidates if len(x.shape) == 2 and min(x.shape) > 1]
    layers = [x for x in usable if x not in model.tables and not names.is_adapter(x)]
    sure = [x.path for x in layers if model.tables or x.named_axis == 1 or names.is_named_head(x)]
    untied = " or ".join(map(call.format, sure[:6] + ["<its path>"] * (len(sure) < len(layers))))
    tied = " or ".join([call.format(x.path) for x in usable if x in model.tables][:6])
    return ValueError(
        f"{problem} The candidates: {_listing(candidates)}."
        + (f" If one of them is the layer that makes the logits, use {untied}." if untied else "")
        + f" If the head is frozen, or the model has none, {_NO_HEAD} {plain}."
        + (f" Only if the model's embedding is tied to its head, use {tied}." if tied else "")
    )


def _named_heads(model: Model, head: str | Sequence[str]) -> list[Leaf]:
    """A masked head is left out. A stack of heads is allowed, so that it can be mapped over."""
    paths = [head] if isinstance(head, str) else head
    if not isinstance(paths, Sequence) or not paths or not all(isinstance(p, str) for p in paths):
        raise TypeError(f"head must be a path such as 'lm_head/kernel', or a list: {head!r}.")
    found = []
    for path in paths:
        matches = _look_up(model.leaves, slashed(path))
        if not matches and _look_up(model.absent, slashed(path)):
            continue
        if len(matches) != 1 or len(matches[0].shape) not in (2, 3):
            largest = _listing(_largest(model.layers)[:4] + _tied_heads(model))
            raise ValueError(
                f"head={path!r} must match one leaf's path, and that a matrix of rank 2, but "
                f"matches {_listing(matches)}. The largest layers and token tables: {largest}."
            )
        found += matches
    return found


def _look_up(leaves: list[Leaf], path: str) -> list[Leaf]:
    """The leaves at `path`, which may leave out leading levels, or the last if it names a layer."""
    return (
        [x for x in leaves if slashed(x.path) == path]
        or [x for x in leaves if slashed(x.path).endswith(path)]
        or [x for x in leaves if slashed(x.layer).endswith(path) and len(x.shape) != 1]
    )


def require_matrix(head: Leaf) -> None:
    if len(head.shape) != 2:
        raise ValueError(
            f"{head} seems to make the logits, but a head is a matrix of rank 2. A stack of heads "
            "needs jax.vmap, as docs/heads.md shows. Or name another leaf with head=."
        )


def _is_about(size: int, sizes: set[int] | Sequence[int]) -> bool:
    return any(abs(size - n) <= _PADDING * n for n in sizes)


def _preferring(leaves: list[Leaf], *tests: Callable[[Leaf], bool]) -> list[Leaf]:
    """Each test in turn narrows the leaves, unless it would leave none."""
    for test in tests:
        leaves = list(filter(test, leaves)) or leaves
    return leaves


def _listing(leaves: list[Leaf]) -> str:
    return ", ".join(map(str, leaves[:6])) or "none"


def _largest(leaves: list[Leaf]) -> list[Leaf]:
    return sorted((x for x in leaves if len(x.shape) == 2), key=lambda x: -x.shape[0] * x.shape[1])


def vocab_axis_of(model: Model, head: Leaf) -> int | None:
    """The axis that the sizes show. They can coincide, so a weak clue may only confirm a name."""
    if len(head.shape) != 2:
        return None
    biases = [x.shape for x in model.leaves if x.layer == head.layer and x.name in ("bias", "b")]
    widths = model.widths or {n for x in model.in_blocks for n in x.shape}
    clues: list[Callable[[int, int], bool]] = [
        lambda tokens, width: (tokens,) in biases,
        lambda tokens, width: tokens in model.vocabularies and width in model.widths,
        lambda tokens, width: _is_about(tokens, model.vocabularies),
        lambda tokens, width: width in widths,
    ]
    fits = [(clue(*head.shape), clue(*head.shape[::-1])) for clue in clues]
    shown = [int(second) for first, second in fits if first != second]
    proven = any(first != second for first, second in fits[:2])
    return shown[0] if shown and (proven or head.named_axis not in shown) else head.named_axis


def is_tied(model: Model, head: Leaf) -> bool:
    # In NNX, a head that shares the table's Variable has a kernel's name and the table's shape.
    shares = not model.tables and head.named_axis == 1 and vocab_axis_of(model, head) == 0
    return head in model.tables or shares
