"""Labels that send the head to its own optimizer in `optax.partition`."""

from collections.abc import Sequence
from typing import Any

import jax
import optax

from hilbert_head._core import options
from hilbert_head._core.leaves import Leaf, named_leaves, with_leaves
from hilbert_head._model.finding import find
from hilbert_head._model.finding.in_tree import model_of
from hilbert_head._model.finding.trees import is_whole_box
from hilbert_head._model.routing.jobs import jobs


def _label_tree(params: optax.Params, labels: list[str]) -> Any:
    def unboxed(node: Any) -> Any:
        return next(iter(jax.tree.leaves(node)), node)

    return jax.tree.map(unboxed, with_leaves(params, labels), is_leaf=is_whole_box)


def labels_for(params: optax.Params, heads: list[Leaf]) -> Any:
    paths = {x.path for x in heads}
    labels = ["head" if x.path in paths else "body" for x in named_leaves(params)]
    return _label_tree(params, labels)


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
    heads = find.find_untied_heads(
        model, head, "functools.partial(hilbert_head.head_labels, head={!r})"
    )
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
