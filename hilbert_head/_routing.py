"""Finding the head in a parameter tree, and labelling it for `optax.partition`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import optax

from hilbert_head import _compat
from hilbert_head._tree import disputes
from hilbert_head._tree.choice import choose
from hilbert_head._tree.jobs import job
from hilbert_head._tree.paths import masked_leaves, named_leaves, with_leaves
from hilbert_head._tree.survey import Verdict, survey


class FoundHead(NamedTuple):
    """Where the head is. `vocab_axis` is None where the tree does not show it."""

    path: str
    shape: tuple[int, ...]
    vocab_axis: int | None


def label_tree(params: optax.Params, labels: list[str]) -> Any:
    def unboxed(node: Any) -> Any:
        return next(iter(jax.tree.leaves(node)), None)

    return jax.tree.map(unboxed, with_leaves(params, labels), is_leaf=_compat.is_opaque_box)


def head_labels(params: optax.Params, *, head: str | Sequence[str] | None = None) -> Any:
    """Labels for `optax.partition`: "head" on the unembedding matrix alone, "body" on all else.

    Args:
        params: The parameter tree, with or without its framework's boxes.
        head: The head's path, with "/" between levels, or several. By default it is searched for.

    Raises:
        ValueError: If the head is missing, tied or in doubt. The message lists the candidates.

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
    return label_tree(params, labels)


def model_labels(params: optax.Params, *, head: str | Sequence[str] | None = None) -> Any:
    """Labels for `optax.partition`, for a model with Muon on its matrices.

    They are "head"; "embedding", on tables of tokens or positions; "matrix", on hidden layers'
    kernels, stacked or not; and "other", on gains, biases, convolutions, routers and all else.
    A tied table is an "embedding", unless you name it as `head`.

    Args:
        params: The parameter tree. Inside `with_paced_head` it lacks its head, and that is fine.
        head: As for `head_labels`.

    >>> shapes = {"wte": (9, 4), "mlp/kernel": (2, 4, 8), "norm/scale": (2, 4), "lm_head": (4, 9)}
    >>> hh.model_labels({path: jnp.zeros(shape) for path, shape in shapes.items()})
    {'lm_head': 'head', 'mlp/kernel': 'matrix', 'norm/scale': 'other', 'wte': 'embedding'}
    """
    tree = survey(named_leaves(params))
    # Where some leaves are masked, another optimizer may have the head already.
    taken = bool(masked_leaves(params)) and tree.verdict == Verdict.UNSURE
    headless = not tree.leaves or (head is None and (taken or tree.verdict == Verdict.TIED))
    call = "functools.partial(hilbert_head.model_labels, head={!r})"
    heads = [] if headless else choose(tree, head, call)
    for leaf in heads:
        disputes.note(leaf, tree.facts(leaf).vocab_axis)
    return label_tree(params, ["head" if x in heads else job(x, tree) for x in tree.leaves])


def find_head(
    params: optax.Params, *, head: str | Sequence[str] | None = None
) -> FoundHead | tuple[FoundHead, ...]:
    """What `head_labels` would pick, with the axis that the whole tree shows.

    A transformation sees the head alone, so pass that axis on as `vocab_axis=`.

    Args:
        params: The parameter tree.
        head: As for `head_labels`. A list of paths gives a tuple of results.

    >>> hh.find_head({"embed": jnp.zeros((9, 4)), "output_proj": jnp.zeros((4, 9))})
    FoundHead(path='output_proj', shape=(4, 9), vocab_axis=1)
    """
    tree = survey(named_leaves(params))
    found = tuple(FoundHead(x.path, x.shape, tree.facts(x).vocab_axis) for x in choose(tree, head))
    return found[0] if head is None or isinstance(head, str) else found
