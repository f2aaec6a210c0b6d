"""An `optax.partition` that finds the head, for the calls that return a whole model's optimizer."""

import functools
import logging
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import optax

from hilbert_head._core.leaves import Layout, Leaf
from hilbert_head._core.transform import Transformation
from hilbert_head._model.finding.find import Model, is_tied, require_matrix, vocab_axis_of
from hilbert_head._model.finding.in_tree import model_of
from hilbert_head._model.routing.labels import labels_for

LOGGER = logging.getLogger("hilbert_head")


class Groups(NamedTuple):
    """The two optimizers for one model, and a line for the log that says what was chosen."""

    head: optax.GradientTransformation
    body: optax.GradientTransformation
    description: str


def partition_at_heads(
    find: Callable[[Model], list[Leaf]],
    groups_for: Callable[[list[Leaf], Model, optax.Params], Groups],
) -> Transformation:
    """The head's options depend on the model, which only `init` and `update` are shown."""
    log_once = functools.cache(LOGGER.info)

    def partition_for(tree: optax.Params, *, log: bool = False) -> Transformation:
        model = model_of(tree)
        heads = find(model) if model.leaves else []  # `optax.tree.map_params` probes with none.
        head, body, description = groups_for(heads, model, tree)
        if log and jax.tree.leaves(tree):
            log_once(description)
        return optax.partition({"head": head, "body": body}, lambda x: labels_for(x, heads))

    def init(params: optax.Params) -> optax.OptState:
        return partition_for(params, log=True).init(params)

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        params = _with_gaps_of(updates, params)
        return partition_for(updates).update(updates, state, params, **extra)

    return Transformation(init, update)


def _with_gaps_of(updates: optax.Updates, params: optax.Params | None) -> optax.Params | None:
    """AdamW skips a parameter whose gradient is None, as Equinox's are. `partition` would raise."""

    def is_gap(node: Any) -> bool:
        return node is None

    if params is None or not any(map(is_gap, jax.tree.leaves(updates, is_gap))):
        return params
    return jax.tree.map(lambda x, y: None if x is None else y, updates, params, is_leaf=is_gap)


def vocab_axis_for(heads: Sequence[Leaf], model: Model, given: int | None) -> int | None:
    """The heads' `vocab_axis`: as `given`, or else as the model shows it."""
    for head in heads:
        require_matrix(head)
    axes = [vocab_axis_of(model, head) for head in heads]
    axis = axes[0] if given is None and len(set(axes)) == 1 else given
    if axis is None and axes != [head.named_axis for head in heads]:
        raise ValueError(
            f"The heads {', '.join(map(str, heads))} have their tokens on different axes. Give "
            "each an optimizer of its own, with optax.partition and head=."
        )
    return axis


def axis_of(head: Leaf, vocab_axis: int | None) -> int:
    return Layout(vocab_axis, None, replicated=True).head(head).axis


def description(
    rule: str,
    heads: Sequence[Leaf],
    model: Model,
    learning_rate: Any,
    vocab_axis: int | None,
    clip: Any,
    detail: str = "",
) -> str:
    """What was chosen, and the bound that follows from it."""

    def of(head: Leaf) -> str:
        axis = axis_of(head, vocab_axis)
        factor = 2 * head.shape[1 - axis] ** 0.5
        bound = f"{factor:.4g} × clip × the learning rate"
        if isinstance(clip, numbers.Real):
            bound = f"{factor * clip:.4g} × the learning rate"
            if isinstance(learning_rate, numbers.Real):
                bound += f" = {factor * clip * learning_rate:.3g}"
        return (
            f"{rule} trains {head}: tokens on axis {axis}, "
            f"{'tied' if is_tied(model, head) else 'untied'}{detail}. "
            f"An update's row diameter is at most {bound}."
        )

    return " ".join(map(of, heads)) or f"The head is masked, so {rule} trains nothing."
