"""AdamW for a whole model, with `lean` on its head."""

from collections.abc import Sequence
from typing import Any

import jax
import optax
from jax.typing import ArrayLike

from hilbert_head._core.leaves import Leaf, named_leaves, with_leaves
from hilbert_head._core.transform import Transformation
from hilbert_head._model.finding.find import Model, find_heads
from hilbert_head._model.routing.partition import (
    Groups,
    description,
    partition_at_heads,
    vocab_axis_for,
)
from hilbert_head._optimizers.lean import CLIP, lean


def lean_adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: Any | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any | None = None,
    *,
    nesterov: bool = False,
    head: str | Sequence[str] | None = None,
    monitor: bool = False,
    vocab_axis: int | None = None,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Transformation:
    """In place of `optax.adamw`: `lean` on the head, and exactly AdamW on everything else.

    The head gets `learning_rate`, and `weight_decay` where `mask` allows it. `b1`, `b2`, `eps`,
    `eps_root`, `mu_dtype` and `nesterov` concern only the body. Clipping, freezing, accumulation
    and guards go around the result, as they go around `optax.adamw`.

    It finds the head and its axis in the parameter tree, and logs its choice and the bound to the
    logger "hilbert_head", at INFO. The state is that of `optax.partition`, with the groups "head"
    and "body". `lean` has the equations and the bound.

    Args:
        learning_rate: AdamW's learning rate or schedule, for the body and the head.
        b1: The decay of the body's first moment.
        b2: The decay of the body's second moment.
        eps: Added to the root of the body's second moment.
        eps_root: Added under that root.
        mu_dtype: The type of the body's first moment.
        weight_decay: Decoupled decay or its schedule, for the body and the head.
        mask: True where a parameter decays: a prefix of the whole model's tree, or a function from
            that tree to one. By default all do.
        nesterov: Whether the body has Nesterov momentum.
        head: The head's path, or several. By default it is searched for.
        monitor: Whether to record a bound on each update's diameter, for `read_geometry`.
        vocab_axis: The head's axis that holds the tokens. By default the tree shows it.
        vocab_size: The head's rows from here on are padding. They count in no statistic, and are
            not changed.
        replicated: Inside `shard_map` or `pmap`, a promise that each device holds the whole head.

    Returns:
        An Optax optimizer for the whole model. Its `init` raises a ValueError if the head is in
        doubt, or if no head is being trained.

    References:
        - AdamW: Loshchilov and Hutter, arXiv 1711.05101.
        - Somasundaram et al., *Toward a First-Principles Update Geometry for the Language-Model
          Head*, arXiv 2608.22253v2.

    Examples:
        >>> tx = hh.lean_adamw(0.01, weight_decay=0.1)
        >>> params = {"embed": {"embedding": jnp.eye(9, 4)}, "lm_head": {"kernel": jnp.eye(4, 9)}}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> round(float(updates["embed"]["embedding"][0, 0]), 4)
        -0.011
    """
    options: dict[str, Any] = dict(monitor=monitor, vocab_size=vocab_size, replicated=replicated)
    # A bad option should raise now, and not at `init`.
    lean(learning_rate, weight_decay=weight_decay, vocab_axis=vocab_axis, **options)

    def find(model: Model) -> list[Leaf]:
        if heads := find_heads(model, head, "lean_adamw(..., head={!r})", plain="optax.adamw"):
            return heads
        raise ValueError("The head is frozen or has another optimizer, so keep optax.adamw here.")

    def groups_for(heads: list[Leaf], model: Model, tree: optax.Params) -> Groups:
        # Leaves are told apart by position, since those of a node with no keys share one path.
        paths, decays = {x.path for x in heads}, _decays(mask, tree)
        if len(of_heads := {flag for x, flag in decays if x.path in paths}) > 1:
            raise ValueError(
                f"mask lets only some of the heads {', '.join(map(str, heads))} decay. Treat them "
                "alike, or give each a lean_adamw of its own with optax.partition."
            )

        def of_body(body: optax.Params) -> Any:
            return with_leaves(body, (flag for x, flag in decays if x.path not in paths))

        axis, decay = vocab_axis_for(heads, model, vocab_axis), weight_decay if any(of_heads) else 0
        adam = learning_rate, b1, b2, eps, eps_root, mu_dtype, weight_decay
        return Groups(
            head=lean(learning_rate, weight_decay=decay, vocab_axis=axis, **options),
            body=optax.adamw(*adam, mask=None if mask is None else of_body, nesterov=nesterov),
            description=describe(heads, model, learning_rate, {"vocab_axis": axis}),
        )

    return partition_at_heads(find, groups_for)


def describe(heads: list[Leaf], model: Model, learning_rate: Any, options: dict[str, Any]) -> str:
    return description("lean", heads, model, learning_rate, options["vocab_axis"], CLIP)


def _decays(mask: Any, tree: optax.Params) -> list[tuple[Leaf, bool]]:
    """Whether each parameter decays. A function sees the whole tree, as it does in AdamW."""
    if not (leaves := named_leaves(tree)):
        return []
    # An Equinox module of booleans can be called too, but is a tree.
    is_function = callable(mask) and all(map(callable, jax.tree.leaves(mask)))
    prefix = True if mask is None else mask(tree) if is_function else mask
    flags = jax.tree.leaves(jax.tree.broadcast(prefix, tree))
    return list(zip(leaves, map(bool, flags), strict=True))
