"""One call that gives a whole model's optimizer a `paced` head."""

import functools
import logging
import numbers
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import optax
from jax.typing import ArrayLike, DTypeLike

from hilbert_head._core.leaves import Layout, Leaf, named_leaves
from hilbert_head._core.transform import Transformation
from hilbert_head._model import stand_in, wrapped
from hilbert_head._model.find import (
    KEEP_PLAIN,
    Model,
    find_heads,
    is_tied,
    require_matrix,
    vocab_axis_of,
)
from hilbert_head._model.labels import model_of
from hilbert_head._model.probe import Treatment, treatment
from hilbert_head._model.trees import absent_leaves, by_path
from hilbert_head._optimizers.paced import DEFAULT_BETA, clip_or_default, paced

LOGGER = logging.getLogger("hilbert_head")
_CENTRING = {
    True: "centred",
    False: "not centred",
    None: "centred if the loss ignores the mean row",
}


class _Plan(NamedTuple):
    """What was found out about one model and one optimizer. It holds no array."""

    treatments: dict[str, Treatment]  # By the head's path.
    layout: dict[str, Any]  # `paced`'s `center` and `vocab_axis`.


# `optax.inject_hyperparams` calls `with_paced_head` again on every step, so plans are kept with the
# optimizer that they describe, for as long as that lives.
_PLANS: weakref.WeakKeyDictionary[Any, dict[tuple, _Plan]] = weakref.WeakKeyDictionary()


def layout_for(heads: list[Leaf], model: Model, given: dict[str, Any]) -> dict[str, Any]:
    """`center` and `vocab_axis`: as `given`, or else as the model shows them."""
    for head in heads:
        require_matrix(head)
    center, axis = given.get("center"), given.get("vocab_axis")
    if center is None and any(is_tied(model, head) for head in heads):
        center = False
    axes = [vocab_axis_of(model, head) for head in heads]
    if axis is None and len(set(axes)) == 1:
        axis = axes[0]
    if axis is None and axes != [head.named_axis for head in heads]:
        raise ValueError(
            f"The heads {', '.join(map(str, heads))} have their tokens on different axes. Nest one "
            "with_paced_head(..., head=...) for each."
        )
    for head in heads:
        if center is not False and head.shape[_axis(head, axis)] == 1:
            raise ValueError(
                f"{head} has one output, so it is no language model's head. In a critic or a "
                f"reward model, {KEEP_PLAIN}. To train it with paced anyway, pass center=False."
            )
    return {"center": center, "vocab_axis": axis}


def _axis(head: Leaf, vocab_axis: int | None) -> int:
    return Layout(vocab_axis, None, replicated=True).head(head).axis


def describe(heads: list[Leaf], model: Model, learning_rate: Any, options: dict[str, Any]) -> str:
    """What was chosen, and the bound that follows from it."""

    def of(head: Leaf) -> str:
        axis = _axis(head, options["vocab_axis"])
        clip = clip_or_default(options.get("clip"), options.get("carry", True))
        factor = 2 * head.shape[1 - axis] ** 0.5
        bound = f"{factor:.4g} × clip × the learning rate"
        if isinstance(clip, numbers.Real):
            bound = f"{factor * clip:.4g} × the learning rate"
            if isinstance(learning_rate, numbers.Real):
                bound += f" = {factor * clip * learning_rate:.3g}"
        return (
            f"paced trains {head}: tokens on axis {axis}, "
            f"{'tied' if is_tied(model, head) else 'untied'}, {_CENTRING[options['center']]}. "
            f"An update's row diameter is at most {bound}."
        )

    return " ".join(map(of, heads)) or "The head is masked, so paced trains nothing."


def with_paced_head(
    body: optax.GradientTransformation,
    learning_rate: optax.ScalarOrSchedule,
    *,
    head: str | Sequence[str] | None = None,
    clip: ArrayLike | None = None,
    carry: bool = True,
    beta: ArrayLike = DEFAULT_BETA,
    relative_eps: ArrayLike | None = None,
    weight_decay: ArrayLike | None = None,
    center: bool | None = None,
    monitor: bool = False,
    mu_dtype: DTypeLike | None = None,
    vocab_axis: int | None = None,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Transformation:
    """`paced` on the head, and `body` on everything else.

    The head gets `paced`'s direction, and everything else that `body` did for it still happens: its
    decoupled weight decay, clipping by the global norm, freezing, skipping a bad step, and a change
    of the learning rate in its state. For what cannot be carried over, `init` raises and says what
    to write instead.

    With the defaults, no two rows of the head's update are further apart than 2 · √d times the
    learning rate, where d is the hidden size. Times the hidden state's norm, that is the most that
    the update can change any log-odds. `paced` has the equations.

    It finds the head and its axis in the parameter tree, and logs its choice and the bound to the
    logger "hilbert_head", at INFO. The state is that of `optax.partition`, with the groups "head"
    and "body".

    Args:
        body: The optimizer that the model had.
        learning_rate: The head's learning rate or schedule. Give the one that it had in `body`.
        head: The head's path, or several. By default it is searched for.
        clip: The largest norm of a row, in units of √d · `learning_rate`. By default 1, or 8
            without `carry`. An update's diameter is at most twice that.
        carry: Whether what is clipped is added to later updates. False keeps no V × d state.
        beta: Momentum. Without `carry` there is none.
        relative_eps: A further floor, like Adam's ε, in units of the RMS over all rows.
        weight_decay: A decoupled decay, times `learning_rate` as in AdamW, that replaces `body`'s.
        center: Whether to subtract the mean row. By default, where the loss ignores it.
        monitor: Whether to record a bound on each update's diameter, for `read_geometry`.
        mu_dtype: The type of the error-feedback residual. By default the head's.
        vocab_axis: The axis that holds the tokens. By default the tree shows it.
        vocab_size: Rows from here on are padding. They count in no statistic, and stay zero.
        replicated: Inside `shard_map` or `pmap`, a promise that each device holds the whole head.

    Returns:
        An Optax optimizer for the whole model. Its `init` raises a ValueError if the head is
        missing or in doubt, and the message lists the candidates.

    References:
        - Somasundaram et al., *Toward a First-Principles Update Geometry for the Language-Model
          Head*, arXiv 2608.22253v2.

    Examples:
        >>> tx = hh.with_paced_head(optax.adam(0.01), 0.01)
        >>> params = {"embed": {"embedding": jnp.eye(9, 4)}, "lm_head": {"kernel": jnp.eye(4, 9)}}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> bool(hh.diameter(updates["lm_head"]["kernel"], vocab_axis=1) <= 2 * 4**0.5 * 0.01)
        True
    """
    if not (hasattr(body, "init") and hasattr(body, "update")):
        raise TypeError(f"body must be an optimizer, such as optax.adamw(3e-3), but is {body!r}.")
    own_decay = weight_decay is not None
    given: dict[str, Any] = dict(
        clip=clip, carry=carry, beta=beta, relative_eps=relative_eps, center=center,
        weight_decay=weight_decay if own_decay else 0.0, monitor=monitor, mu_dtype=mu_dtype,
        vocab_axis=vocab_axis, vocab_size=vocab_size, replicated=replicated,
    )  # fmt: skip
    paced(learning_rate, **given)  # A bad option should raise now, and not at `init`.
    inner = optax.with_extra_args_support(body)
    plans = _PLANS.setdefault(body.update, {})
    log_once = functools.cache(LOGGER.info)

    def plan_for(params: optax.Params, *, at_init: bool) -> _Plan:
        shapes = tuple((x.path, x.shape) for x in named_leaves(params) + absent_leaves(params))
        key = shapes, repr((head, center, vocab_axis, own_decay))
        if at_init or key not in plans:
            model = model_of(params)
            heads = find_heads(model, head, "with_paced_head(..., head={!r})")
            heads = [x for x in model.leaves if x in heads]  # In the order of the state.
            layout = layout_for(heads, model, given)
            log_once(describe(heads, model, learning_rate, given | layout))
            schedule = learning_rate if callable(learning_rate) else lambda _: learning_rate
            found = {
                x.path: treatment(inner, params, x, schedule, own_decay=own_decay) for x in heads
            }
            plans[key] = _Plan(found, layout)
        return plans[key]

    def of_heads(tree: optax.Params, plan: _Plan) -> optax.Params:
        return stand_in.masked(tree, {x.path for x in named_leaves(tree)} - set(plan.treatments))

    def packed(of_body: optax.OptState, of_head: optax.OptState) -> optax.PartitionState:
        groups = {"head": optax.MaskedState(of_head), "body": optax.MaskedState(of_body)}
        return optax.PartitionState(groups)

    def init(params: optax.Params) -> optax.OptState:
        if not jax.tree.leaves(params):  # `optax.tree.map_params` probes with such a tree.
            return packed(inner.init(params), paced(learning_rate, **given).init(params))
        plan = plan_for(params, at_init=True)
        of_head = paced(learning_rate, **given | plan.layout).init(of_heads(params, plan))
        return packed(wrapped.init(inner, plan.treatments, params), of_head)

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        if not jax.tree.leaves(updates):
            return updates, state
        plan = plan_for(updates, at_init=False)
        of_body, of_head = (state.inner_states[x].inner_state for x in ("body", "head"))
        new, of_body, grads, paces = wrapped.update(
            inner, plan.treatments, updates, of_body, params, extra
        )
        steps, of_head = paced(learning_rate, **given | plan.layout).update(
            of_heads(stand_in.replaced(updates, grads), plan), of_head, params, paces=paces
        )
        new = stand_in.replaced(new, by_path(steps))
        return new, packed(of_body, of_head)

    return Transformation(init, update)
