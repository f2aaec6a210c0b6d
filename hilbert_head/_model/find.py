"""Finds the head where it is obvious, and refuses the rest. docs/heads.md states the rule."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from hilbert_head._core.leaves import Leaf
from hilbert_head._model import names
from hilbert_head._model.names import has

KEEP_PLAIN = "no language-model head is being trained, so keep your plain optimizer"
_PADDING = 1 / 8  # A head may be this much taller or shorter than its token table.
_SIDE_TABLE = rf"per_layer|encoder|src|source|value|{names.OTHER_MODALITY}|{names.INNER}"


class Model(NamedTuple):
    """A parameter tree, with the sizes that its token tables and norms show."""

    leaves: list[Leaf]
    absent: list[Leaf]  # Those that are None or masked. They have a name, and no shape.
    tables: list[Leaf]
    vocabularies: set[int]
    widths: set[int]


def read_model(
    leaves: list[Leaf], absent: Sequence[Leaf] = (), output_sizes: Sequence[int] = ()
) -> Model:
    """Where the sizes of the model's outputs are known, a token table must have one of them."""
    tables = [x for x in leaves if names.is_token_table(x)]
    widths = {x.shape[0] for x in leaves if len(x.shape) == 1 and names.is_gain(x)}
    sizes = widths or {n for x in leaves if not names.is_table(x) for n in x.shape}
    vocabularies = set()
    for table in tables:
        tokens, width = table.shape
        if tokens in sizes and width not in sizes and table.named_axis is None:
            tokens, width = width, tokens
        widths = widths | {width}
        if not output_sizes or _is_about(tokens, output_sizes):
            vocabularies.add(tokens)
    # A map from the embedding to the hidden size is often named like a table.
    return Model(leaves, list(absent), tables, vocabularies - widths or vocabularies, widths)


def _is_about(size: int, sizes: set[int] | Sequence[int]) -> bool:
    return any(abs(size - n) <= _PADDING * n for n in sizes)


def _preferring(leaves: list[Leaf], *tests: Callable[[Leaf], bool]) -> list[Leaf]:
    for test in tests:
        leaves = list(filter(test, leaves)) or leaves
    return leaves


def _layers(model: Model) -> list[Leaf]:
    matrices = (x for x in model.leaves if len(x.shape) > 1)
    return [x for x in matrices if not (names.is_table(x) or names.is_bias_or_gain(x))]


def untied_heads(model: Model) -> list[Leaf]:
    """The leaves with an axis as long as the vocabulary. Without a table, only a name can tell."""
    layers = [x for x in _layers(model) if not has(names.ROUTER, x.path)]
    if not model.tables:
        named = [x for x in layers if names.is_named_head(x)]
        return _preferring(named, lambda x: len(set(x.shape)) > 1, lambda x: min(x.shape) > 1)

    def is_wide(leaf: Leaf) -> bool:
        hidden = set(leaf.shape) <= model.widths - model.vocabularies
        if leaf.named_axis is None and not names.is_named_head(leaf):  # It may be no layer at all.
            return not (hidden or model.vocabularies.isdisjoint(leaf.shape))
        return not hidden and any(_is_about(n, model.vocabularies) for n in leaf.shape)

    # An adapter of the token table has its axis too, and makes no logits of its own.
    of_tables = tuple(f"{x.layer or x.path}/" for x in model.tables)
    wide = [x for x in layers if is_wide(x) and not has(names.OTHER_MODALITY, x.path)]
    wide = [x for x in wide if not (has(names.ADAPTER, x.path) and x.path.startswith(of_tables))]
    # A block's MLP can be as wide as the vocabulary, but then a second matrix maps back.
    inner = {x for x in wide if names.is_in_block(x) or has(names.MLP, x.path)}
    inner = {x for x in inner if not names.is_named_head(x)}
    return _preferring(
        [x for x in wide if x not in inner or (len(inner) == 1 and not has(names.INNER, x.path))],
        names.is_named_head,
        lambda x: not names.is_in_block(x) and x not in inner,
        lambda x: not has(f"{names.ADAPTER}|{names.AUXILIARY}|{names.OTHER_OUTPUT}", x.path),
        lambda x: not model.vocabularies.isdisjoint(x.shape),
    )


def tied_heads(model: Model) -> list[Leaf]:
    """The token tables that would make the logits, if nothing else does."""
    return _preferring(
        [x for x in model.tables if not model.vocabularies.isdisjoint(x.shape)],
        lambda x: min(x.shape) > 2,
        lambda x: not (has(_SIDE_TABLE, x.path) or names.is_in_block(x)),
        lambda x: has("decoder|tgt|target", x.path),
        lambda x: not has(names.POSITIONS, x.path),
    )


def other_outputs(model: Model) -> list[Leaf]:
    """All that could make an output, of any size. A model is tied only if there is none."""

    def is_outer(leaf: Leaf) -> bool:
        return not (names.is_in_block(leaf) or has(names.OTHER_MODALITY, leaf.path))

    def ends(leaf: Leaf) -> tuple[int, int]:
        axis = leaf.named_axis if leaf.named_axis is not None else leaf.shape[0] in model.widths
        return leaf.shape[1 - axis], leaf.shape[axis]

    layers = [x for x in _layers(model) if len(x.shape) == 2]
    outer = {x: ends(x) for x in layers if is_outer(x) and not has(names.ADAPTER, x.path)}
    inputs = Counter(size for size, _ in outer.values())
    inputs.update(ends(x)[0] for x in layers if has("q|query", names.own_name(x)))

    def is_last(leaf: Leaf, before: int, after: int) -> bool:
        widens = has(names.MLP, leaf.path) and before in model.widths and after > before
        return after not in model.widths and inputs[after] == (before == after) and not widens

    def is_named_output(leaf: Leaf) -> bool:
        named = has(names.OTHER_OUTPUT, leaf.path) and not has(names.INNER, leaf.path)
        scores = len(leaf.shape) > 0 and not set(leaf.shape[:2]) <= model.widths
        other = names.is_table(leaf) or names.is_bias_or_gain(leaf) or names.is_in_block(leaf)
        return not other and (named or (names.is_named_head(leaf) and scores))

    def could_be_layer(leaf: Leaf) -> bool:
        other = names.is_table(leaf) or names.is_bias_or_gain(leaf)
        return is_outer(leaf) and not other and not has(f"{names.MLP}|{names.ADAPTER}", leaf.path)

    found = [
        x for x in model.leaves if is_named_output(x) or (x in outer and is_last(x, *outer[x]))
    ]
    return found + [x for x in model.absent if could_be_layer(x)]


def _search(model: Model, call: str) -> list[Leaf]:
    def refuse(problem: str, candidates: list[Leaf]) -> NoReturn:
        matrices = [x for x in candidates if len(x.shape) == 2 and not has(names.ADAPTER, x.path)]
        calls = " or ".join(call.format(x.path) for x in matrices[:6] if min(x.shape) > 1)
        remedy = f"If one of them makes the logits, use {calls}. Otherwise" if calls else "So"
        raise ValueError(f"{problem} The candidates: {listing(candidates)}. {remedy} {KEEP_PLAIN}.")

    heads, tables = untied_heads(model), tied_heads(model)
    if len(heads) > 1:
        refuse("Several matrices could be the head.", heads)
    for head in heads:
        require_matrix(head)
        if has(f"{names.ADAPTER}|{names.AUXILIARY}|{names.OTHER_OUTPUT}", head.path):
            refuse(f"{head} is named like an adapter or an extra head.", heads + tables)
        if not model.tables and head.shape[0] == head.shape[1]:
            refuse("No token table shows the size of the vocabulary.", heads)
        return heads
    if any(map(names.is_named_head, model.absent)):
        if any(x.value is not None for x in model.absent if names.is_named_head(x)):
            return []  # An outer partition has frozen the head, or given it to another optimizer.
        refuse("The head seems to be filtered out of the tree.", tables)
    if outputs := other_outputs(model):
        refuse(
            f"Found no language model's head: {outputs[0]} may make the output.", outputs + tables
        )
    inner = [x for x in _layers(model) if names.is_in_block(x) or has(names.MLP, x.path)]
    if inner and all(has(names.ADAPTER, x.path) for x in inner):
        refuse("The tree has adapters without their layers, so it may lack the head too.", tables)
    if len(tables) != 1:
        refuse("Found no matrix that is surely the head.", tables or _largest(model))
    return tables


def require_matrix(head: Leaf) -> None:
    if len(head.shape) != 2:
        raise ValueError(
            f"{head} seems to make the logits, but a head is a matrix of rank 2. A stack of heads "
            "needs jax.vmap, as docs/heads.md shows. Or name another leaf with head=."
        )


def listing(leaves: list[Leaf]) -> str:
    return ", ".join(map(str, leaves[:6])) or "none"


def _largest(model: Model) -> list[Leaf]:
    matrices = (x for x in model.leaves if len(x.shape) == 2)
    return sorted(matrices, key=lambda x: -x.shape[0] * x.shape[1])


def look_up(leaves: list[Leaf], name: str) -> list[Leaf]:
    """The leaves at `name`, which may leave out leading levels, or the last if it names a layer."""
    wanted = "/" + name.strip("/")
    return (
        [x for x in leaves if f"/{x.path}" == wanted]
        or [x for x in leaves if f"/{x.path}".endswith(wanted)]
        or [x for x in leaves if f"/{x.layer}".endswith(wanted) and len(x.shape) != 1]
    )


def find_heads(model: Model, head: str | Sequence[str] | None, call: str) -> list[Leaf]:
    """The heads that the user named, or else the obvious one. A masked head is left out.

    `call` is the code that names a head, with a field for its path, for the error messages.
    """
    if head is None:
        return _search(model, call)
    paths = [head] if isinstance(head, str) else head
    if not isinstance(paths, Sequence) or not paths or not all(isinstance(p, str) for p in paths):
        raise TypeError(f"head must be a path such as 'lm_head/kernel', or a list: {head!r}.")
    found = []
    for path in paths:
        matches = look_up(model.leaves, path)
        if not matches and look_up(model.absent, path):
            continue
        # A stack of heads may be labelled, for an optimizer that maps over it.
        if len(matches) != 1 or len(matches[0].shape) not in (2, 3):
            raise ValueError(
                f"head={path!r} must match one leaf's path, and that a matrix of rank 2, but "
                f"matches {listing(matches)}. The largest matrices: {listing(_largest(model))}."
            )
        found += matches
    return found


def vocab_axis_of(model: Model, head: Leaf) -> int | None:
    """The axis that the sizes show. They can coincide, so a weak clue may only confirm a name."""
    if len(head.shape) != 2:
        return None
    biases = [x.shape for x in model.leaves if x.layer == head.layer and x.name in ("bias", "b")]
    clues: list[Callable[[int, int], bool]] = [
        lambda tokens, width: (tokens,) in biases,
        lambda tokens, width: tokens in model.vocabularies and width in model.widths,
        lambda tokens, width: _is_about(tokens, model.vocabularies),
        lambda tokens, width: width in model.widths,
    ]
    fits = [(clue(*head.shape), clue(*head.shape[::-1])) for clue in clues]
    shown = [int(second) for first, second in fits if first != second]
    proven = any(first != second for first, second in fits[:2])
    return shown[0] if shown and (proven or head.named_axis not in shown) else head.named_axis


def is_tied(model: Model, head: Leaf) -> bool:
    # In NNX, a head that shares the table's Variable has a kernel's name and the table's shape.
    shares = not model.tables and head.named_axis == 1 and vocab_axis_of(model, head) == 0
    return head in model.tables or shares
