"""Finding the head in a parameter tree, and labelling it for `optax.partition`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import optax

from hilbert_head._core import options
from hilbert_head._core.leaves import Leaf, named_leaves, with_leaves
from hilbert_head._model import find
from hilbert_head._model.jobs import jobs
from hilbert_head._model.trees import absent_leaves, is_whole_box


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


def _label_tree(params: optax.Params, labels: list[str]) -> Any:
    def unboxed(node: Any) -> Any:
        return next(iter(jax.tree.leaves(node)), node)

    return jax.tree.map(unboxed, with_leaves(params, labels), is_leaf=is_whole_box)


def labels_for(params: optax.Params, heads: list[Leaf]) -> Any:
    paths = {x.path for x in heads}
    labels = ["head" if x.path in paths else "body" for x in named_leaves(params)]
    return _label_tree(params, labels)


def _untied_heads(model: find.Model, head: str | Sequence[str] | None, call: str) -> list[Leaf]:
    heads = find.find_heads(model, head, call)
    if head is None and heads and heads[0] in model.tables:
        raise ValueError(
            f"Found no head apart from the token table {heads[0]}, so the model seems to be tied. "
            f"To train the table as the head, label with {call.format(heads[0].path)}. If the "
            "model is untied, pass its head as head=."
        )
    return heads


def _check_axes(model: find.Model, heads: list[Leaf], vocab_axis: int | None) -> None:
    """A transformation sees the head alone, and goes by its name unless it is told otherwise."""
    for head in heads if options.axis(vocab_axis) is None else ():
        named, shown = head.named_axis, find.vocab_axis_of(model, head)
        if named is not None and shown not in (None, named):
            raise ValueError(
                f"The name of {head} puts the vocabulary on axis {named}, but the rest of the "
                f"model shows {head.shape[1 - named]} tokens. Pass vocab_axis={shown} if that is "
                f"right, or else vocab_axis={named}, to both the labels and the head's optimizer."
            )


def head_labels(
    params: optax.Params,
    *,
    head: str | Sequence[str] | None = None,
    vocab_axis: int | None = None,
) -> Any:
    """Labels for `optax.partition`: "head" on the unembedding matrix alone, "body" on all else.

    Args:
        params: The parameter tree, with or without its framework's boxes.
        head: The head's path, with "/" between levels, or several. By default it is searched for.
        vocab_axis: The axis that you gave the head's optimizer. It is needed only where the head's
            name shows one axis and the rest of the model shows the other.

    Returns:
        A tree like `params`, with "head" or "body" at each leaf.

    Raises:
        ValueError: If the head is missing, tied or in doubt. The message lists the candidates.

    Examples:
        >>> hh.head_labels({"lm_head": {"bias": jnp.zeros(9), "kernel": jnp.zeros((4, 9))}})
        {'lm_head': {'bias': 'body', 'kernel': 'head'}}
    """
    model = model_of(params)
    if not model.leaves:  # `optax.tree.map_params` probes with such a tree.
        return params
    heads = _untied_heads(model, head, "functools.partial(hilbert_head.head_labels, head={!r})")
    _check_axes(model, heads, vocab_axis)
    return labels_for(params, heads)


def model_labels(
    params: optax.Params,
    *,
    head: str | Sequence[str] | None = None,
    vocab_axis: int | None = None,
) -> Any:
    """Labels for `optax.partition`, for a model with Muon on its matrices.

    They are "head"; "embedding", on tables of tokens or positions; "matrix", on hidden layers'
    kernels, stacked or not; and "other", on gains, biases, convolutions, routers and all else.
    A tied table is an "embedding", unless you name it as `head`. Inside `with_paced_head` the
    head is masked, so no leaf is a "head".

    Args:
        params: The parameter tree.
        head: As for `head_labels`.
        vocab_axis: As for `head_labels`.

    Returns:
        A tree like `params`, with one of the four labels at each leaf.

    Examples:
        >>> shapes = {"wte": (9, 4), "mlp/kernel": (2, 4, 8), "ln/scale": (2, 4), "lm_head": (4, 9)}
        >>> hh.model_labels({path: jnp.zeros(shape) for path, shape in shapes.items()})
        {'lm_head': 'head', 'ln/scale': 'other', 'mlp/kernel': 'matrix', 'wte': 'embedding'}
    """
    model = model_of(params)
    # Where a leaf is masked, another optimizer may have the head already.
    taken = any(x.value is not None for x in model.absent) and not find.untied_heads(model)
    heads = []
    if model.leaves and (head is not None or not taken):
        call = "functools.partial(hilbert_head.model_labels, head={!r})"
        heads = [x for x in find.find_heads(model, head, call) if head or x not in model.tables]
    _check_axes(model, heads, vocab_axis)
    labels = {x.path: job for x, job in zip(model.leaves, jobs(model), strict=True)}
    labels |= {x.path: "head" for x in heads}
    return _label_tree(params, [labels[x.path] for x in model.leaves])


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
    search = find.find_heads if allow_tied else _untied_heads
    heads = search(model, head, "find_head(..., head={!r})")
    if not heads:
        raise ValueError("The head is masked. Pass the model's whole parameter tree.")
    found = tuple(FoundHead(x.path, x.shape, find.vocab_axis_of(model, x)) for x in heads)
    return found[0] if head is None or isinstance(head, str) else found
