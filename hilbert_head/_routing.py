"""Finds the unembedding in a parameter tree, or refuses.

A name alone can mislead (`output`, `head`) and a shape alone can too (an MLP as wide as the
vocabulary), so a leaf is picked only where both agree and it has no rival.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hilbert_head import _head_names as names
from hilbert_head._leaf import like
from hilbert_head._paths import Leaf, named_leaves


class FoundHead(NamedTuple):
    """Where the head is. `vocab_axis` is None where the tree does not show it."""

    path: str
    shape: tuple[int, ...]
    vocab_axis: int | None


class TiedError(ValueError):
    """The only head is the token table at the path `table`."""

    table: str


def _tables(leaves: list[Leaf]) -> list[Leaf]:
    return [leaf for leaf in leaves if len(leaf.shape) == 2 and names.is_token_table(leaf)]


def _vocab_axes(leaf: Leaf, tables: list[Leaf], padding: float = 0) -> list[int]:
    """The axes that could be the vocabulary, where `leaf` has the shape of a token table."""

    def fits(axis: int, table: Leaf) -> bool:
        tokens, width = table.shape
        return abs(leaf.shape[axis] - tokens) <= padding * tokens and leaf.shape[1 - axis] == width

    axes = (0, 1) if leaf.named_axis is None else (leaf.named_axis,)
    return [axis for axis in axes if any(fits(axis, table) for table in tables)]


def _by_size(leaves: list[Leaf]) -> list[Leaf]:
    return sorted(leaves, key=lambda leaf: -leaf.shape[0] * leaf.shape[1])


def _listing(leaves: list[Leaf]) -> str:
    return ", ".join(map(str, _by_size(leaves)[:6])) or "none"


def _how_to_name(leaf: Leaf) -> str:
    return f"functools.partial(hilbert_head.head_labels, head={leaf.path!r})"


def _tied(table: Leaf, matrices: list[Leaf]) -> TiedError:
    error = TiedError(
        f"Found no head apart from the token table {table}, so the model seems to be tied. A tied "
        "table also embeds the inputs, where a shift shared by all rows matters, and centring "
        f"would discard it. To opt in, label with {_how_to_name(table)} and use hilbert(..., "
        "center=False). If the model is untied, pass its head as head=. The largest matrices: "
        f"{_listing(matrices)}."
    )
    error.table = table.path
    return error


def _candidates(others: list[Leaf], tables: list[Leaf]) -> list[Leaf]:
    """The matrices with the strongest claim to be the head."""
    if not tables:
        return [leaf for leaf in others if names.is_named_head(leaf)]
    # A separate target vocabulary can make a head unlike every table, so a plain name is enough.
    named = [
        leaf
        for leaf in others
        if (names.is_inside_head(leaf) and _vocab_axes(leaf, tables, padding=1 / 8))
        or (names.is_named_head(leaf, plainly=True) and leaf.shape[0] != leaf.shape[1])
    ]
    if named:
        return named
    shaped = [leaf for leaf in others if _vocab_axes(leaf, _by_size(tables)[:1])]
    likely = [leaf for leaf in shaped if names.is_output_layer(leaf)]
    # Where any other layer is as wide as the vocabulary, the shape proves nothing.
    alike = [x for x in others if likely and sorted(x.shape) == sorted(likely[0].shape)]
    return likely + [leaf for leaf in alike if leaf not in likely and not names.has_other_job(leaf)]


def _search(matrices: list[Leaf]) -> Leaf:
    if not matrices:
        raise ValueError(
            "Found no head: the tree holds no matrix. Pass the model's whole parameter tree, "
            "whose head must have rank 2."
        )
    tables = _tables(matrices)
    others = [leaf for leaf in matrices if leaf not in tables]
    candidates = _candidates(others, tables)
    if len(candidates) > 1:
        raise ValueError(
            f"Several matrices could be the head: {_listing(candidates)}. Name one, or a list, as "
            f"in {_how_to_name(candidates[0])}."
        )
    if candidates and (tables or not names.is_lookup(candidates[0])):
        return candidates[0]
    rivals = [
        leaf
        for leaf in others
        if names.is_named_head(leaf)
        or (
            _vocab_axes(leaf, tables, 1 / 8)
            and not names.has_other_job(leaf)
            and not names.is_in_block(leaf)
        )
    ]
    if candidates or (tables and not rivals):
        raise _tied((candidates or _by_size(tables))[0], matrices)
    rivals = _by_size(rivals or matrices)
    raise ValueError(
        f"Found no matrix that is surely the head. The candidates: {_listing(rivals)}. Name the "
        f"right one, as in {_how_to_name(rivals[0])}. If that is a tied token table, also use "
        "hilbert(..., center=False), since centring would discard signal."
    )


def _look_up(name: str, leaves: list[Leaf], matrices: list[Leaf]) -> Leaf:
    """The leaf at `name`, which may leave out leading levels, or the last if that names a layer."""
    wanted = name.strip("/")
    matches = [leaf for leaf in leaves if leaf.path == wanted]
    matches = matches or [leaf for leaf in leaves if f"/{leaf.path}".endswith(f"/{wanted}")]
    matches = matches or [
        x for x in matrices if f"/{x.path.rpartition('/')[0]}".endswith(f"/{wanted}")
    ]
    if len(matches) != 1:
        found = ", ".join(map(str, matches)) or f"none. The largest matrices: {_listing(matrices)}"
        raise ValueError(f"head={name!r} must match one leaf's path, but matches {found}.")
    if len(matches[0].shape) != 2:
        raise ValueError(
            f"head={name!r} matches {matches[0]}, but a head is a matrix of rank 2. The largest "
            f"matrices: {_listing(matrices)}."
        )
    return matches[0]


def _pick(leaves: list[Leaf], head: str | Sequence[str] | None) -> list[Leaf]:
    matrices = [leaf for leaf in leaves if len(leaf.shape) == 2]
    if head is None:
        for leaf in leaves:
            if len(leaf.shape) > 2 and names.is_named_head(leaf, plainly=True):
                raise ValueError(
                    f"{leaf} is named like the head, but a head is a matrix of rank 2. Store it as "
                    f"one, or pass another as head=. The largest matrices: {_listing(matrices)}."
                )
        return [_search(matrices)]
    paths = [head] if isinstance(head, str) else head
    if not isinstance(paths, Sequence) or not paths or not all(isinstance(p, str) for p in paths):
        raise TypeError(
            f"head must be a path such as 'lm_head/kernel', or a list of them: {head!r}."
        )
    return [_look_up(path, leaves, matrices) for path in paths]


def head_labels(params: Any, *, head: str | Sequence[str] | None = None) -> Any:
    """Labels for `optax.partition`: "head" on the unembedding matrix alone, "body" on all else.

    Args:
        params: The parameter tree, with or without its framework's boxes.
        head: The head's path, with "/" between levels, or several. By default it is searched for.

    Raises:
        ValueError: If the head is missing, tied or in doubt. The message lists the candidates.

    >>> hh.head_labels({"lm_head": {"bias": jnp.zeros(9), "kernel": jnp.zeros((4, 9))}})
    {'lm_head': {'bias': 'body', 'kernel': 'head'}}
    """
    leaves = named_leaves(params)
    if not leaves:  # optax.tree_map_params probes with such a tree.
        return params
    paths = {leaf.path for leaf in _pick(leaves, head)}
    return like(params, ("head" if leaf.path in paths else "body" for leaf in leaves))


def find_head(
    params: Any, *, head: str | Sequence[str] | None = None
) -> FoundHead | tuple[FoundHead, ...]:
    """What `head_labels` would pick, as `(path, shape, vocab_axis)`; a tuple of them for a list.

    Where the leaf's name does not give the axis, the token table's shape may. Then pass it on, as
    `vocab_axis=`, since a transformation sees the head alone.

    >>> hh.find_head({"embed": jnp.zeros((9, 4)), "output_proj": jnp.zeros((4, 9))})
    FoundHead(path='output_proj', shape=(4, 9), vocab_axis=1)
    """
    leaves = named_leaves(params)

    def describe(leaf: Leaf) -> FoundHead:
        axes = _vocab_axes(leaf, _tables(leaves))
        return FoundHead(leaf.path, leaf.shape, axes[0] if len(axes) == 1 else leaf.named_axis)

    found = tuple(map(describe, _pick(leaves, head)))
    return found[0] if head is None or isinstance(head, str) else found
