"""The search for the head, on a parameter tree as users have it."""

from collections.abc import Sequence
from typing import NamedTuple

import optax

from hilbert_head._core.leaves import named_leaves
from hilbert_head._model.finding import find
from hilbert_head._model.finding.trees import absent_leaves


class FoundHead(NamedTuple):
    """Where `find_head` found the head.

    Attributes:
        path: Its path in the parameter tree, with "/" between levels.
        shape: Its shape.
        vocab_axis: The axis that holds the tokens, or None where the tree does not show it.
    """

    path: str
    shape: tuple[int, ...]
    vocab_axis: int | None


def model_of(params: optax.Params) -> find.Model:
    return find.read_model(named_leaves(params), absent_leaves(params))


def find_head(
    params: optax.Params, *, head: str | Sequence[str] | None = None, allow_tied: bool = False
) -> FoundHead | tuple[FoundHead, ...]:
    """What `head_labels` would pick, with the axis that the whole tree shows.

    A transformation sees the head alone, so pass that axis on as `vocab_axis=`.

    Args:
        params: The parameter tree.
        head: As for `head_labels`. A list of paths gives a tuple of results.
        allow_tied: Whether a tied embedding will do, as it does for `with_paced_head`.

    Returns:
        A `FoundHead`, or a tuple of them if `head` is a list.

    Examples:
        >>> hh.find_head({"embed": jnp.zeros((9, 4)), "output_proj": jnp.zeros((4, 9))})
        FoundHead(path='output_proj', shape=(4, 9), vocab_axis=1)
    """
    model = model_of(params)
    search = find.find_heads if allow_tied else find.find_untied_heads
    heads = search(model, head, "find_head(..., head={!r})")
    if not heads:
        raise ValueError("The head is masked. Pass the model's whole parameter tree.")
    found = tuple(FoundHead(x.path, x.shape, find.vocab_axis_of(model, x)) for x in heads)
    return found[0] if head is None or isinstance(head, str) else found
