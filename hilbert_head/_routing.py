"""Finding the head in a parameter tree, and labelling it for `optax.partition`."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import optax

from hilbert_head import _compat
from hilbert_head._tree import disputes
from hilbert_head._tree.choice import choose
from hilbert_head._tree.jobs import jobs
from hilbert_head._tree.paths import masked_leaves, named_leaves, with_leaves
from hilbert_head._tree.survey import Verdict, survey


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


def label_tree(params: optax.Params, labels: list[str], by_variable: bool | None) -> Any:
    if by_variable is None:
        by_variable = _compat.called_by_tunix()

    def is_whole(node: Any) -> bool:
        return _compat.is_opaque_box(node) or (by_variable and _compat.is_variable(node))

    def unboxed(node: Any) -> Any:
        return next(iter(jax.tree.leaves(node)), None)

    return jax.tree.map(unboxed, with_leaves(params, labels), is_leaf=is_whole)


def head_labels(
    params: optax.Params,
    *,
    head: str | Sequence[str] | None = None,
    by_variable: bool | None = None,
) -> Any:
    """Labels for `optax.partition`: "head" on the unembedding matrix alone, "body" on all else.

    Args:
        params: The parameter tree, with or without its framework's boxes.
        head: The head's path, with "/" between levels, or several. By default it is searched for.
        by_variable: Whether to label each `nnx.Variable` whole, and not the array inside it. Tunix
            needs that, so by default it is done when Tunix calls. It changes the layout of the
            state: pass True to restore a Tunix checkpoint elsewhere.

    Returns:
        A tree like `params`, with "head" or "body" at each leaf.

    Raises:
        ValueError: If the head is missing, tied or in doubt. The message lists the candidates.

    Examples:
        >>> hh.head_labels({"lm_head": {"bias": jnp.zeros(9), "kernel": jnp.zeros((4, 9))}})
        {'lm_head': {'bias': 'body', 'kernel': 'head'}}
    """
    tree = survey(named_leaves(params))
    if not tree.leaves:  # optax.tree_map_params probes with such a tree.
        return params
    heads = choose(tree, head)
    for leaf in heads:
        disputes.note(leaf, tree.facts(leaf).vocab_axis)
    labels = ["head" if leaf in heads else "body" for leaf in tree.leaves]
    return label_tree(params, labels, by_variable)


def model_labels(
    params: optax.Params,
    *,
    head: str | Sequence[str] | None = None,
    by_variable: bool | None = None,
    by_shape: bool | None = None,
) -> Any:
    """Labels for `optax.partition`, for a model with Muon on its matrices.

    They are "head"; "embedding", on tables of tokens or positions; "matrix", on hidden layers'
    kernels, stacked or not; and "other", on gains, biases, convolutions, routers and all else.
    A tied table is an "embedding", unless you name it as `head`.

    Args:
        params: The parameter tree. Inside `with_paced_head` it lacks its head, and that is fine.
        head: As for `head_labels`.
        by_variable: As for `head_labels`.
        by_shape: Whether shapes may decide a label that the name does not give, as for attention
            kernels called `q` and `k`. By default they do, with a warning that lists those leaves.
            The labels decide the layout of the optimizer's state, so keep this fixed within a run.

    Returns:
        A tree like `params`, with one of the four labels at each leaf.

    Examples:
        >>> shapes = {"wte": (9, 4), "mlp/kernel": (2, 4, 8), "ln/scale": (2, 4), "lm_head": (4, 9)}
        >>> hh.model_labels({path: jnp.zeros(shape) for path, shape in shapes.items()})
        {'lm_head': 'head', 'ln/scale': 'other', 'mlp/kernel': 'matrix', 'wte': 'embedding'}
    """
    labels = _model_labels(params, head, by_shape=by_shape is not False)
    if by_shape is None:
        by_name = _model_labels(params, head, by_shape=False)
        triples = zip(named_leaves(params), labels, by_name, strict=True)
        if changed := [f"{x.path!r} is {new!r}" for x, new, old in triples if new != old]:
            warnings.warn(
                f"Shapes decided {len(changed)} labels, where names did not: "
                f"{', '.join(changed[:6])}. Pass by_shape=True to model_labels if that is right. "
                "To resume a run whose labels went by names alone, pass by_shape=False.",
                stacklevel=2,
            )
    return label_tree(params, labels, by_variable)


def _model_labels(
    params: optax.Params, head: str | Sequence[str] | None, *, by_shape: bool
) -> list[str]:
    tree = survey(named_leaves(params), by_shape=by_shape)
    # Where some leaves are masked, another optimizer may have the head already.
    taken = bool(masked_leaves(params)) and tree.verdict == Verdict.UNSURE
    headless = not tree.leaves or (head is None and (taken or tree.verdict == Verdict.TIED))
    call = "functools.partial(hilbert_head.model_labels, head={!r})"
    heads = [] if headless else choose(tree, head, call)
    for leaf in heads:
        disputes.note(leaf, tree.facts(leaf).vocab_axis)
    pairs = zip(tree.leaves, jobs(tree, by_shape=by_shape), strict=True)
    return ["head" if leaf in heads else job for leaf, job in pairs]


def find_head(
    params: optax.Params, *, head: str | Sequence[str] | None = None
) -> FoundHead | tuple[FoundHead, ...]:
    """What `head_labels` would pick, with the axis that the whole tree shows.

    A transformation sees the head alone, so pass that axis on as `vocab_axis=`.

    Args:
        params: The parameter tree.
        head: As for `head_labels`. A list of paths gives a tuple of results.

    Returns:
        A `FoundHead`, or a tuple of them if `head` is a list.

    Examples:
        >>> hh.find_head({"embed": jnp.zeros((9, 4)), "output_proj": jnp.zeros((4, 9))})
        FoundHead(path='output_proj', shape=(4, 9), vocab_axis=1)
    """
    tree = survey(named_leaves(params))
    found = tuple(FoundHead(x.path, x.shape, tree.facts(x).vocab_axis) for x in choose(tree, head))
    return found[0] if head is None or isinstance(head, str) else found
