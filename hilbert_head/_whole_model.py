"""One call that gives a whole model's optimizer a `paced` head."""

import functools
import logging
import numbers
from collections.abc import Sequence
from typing import Any

import optax
from jax.typing import ArrayLike, DTypeLike

from hilbert_head import _options
from hilbert_head._head import Layout
from hilbert_head._paced import DEFAULT_BETA, clip_or_default, paced
from hilbert_head._routing import label_tree
from hilbert_head._transform import Transformation
from hilbert_head._tree.choice import choose_unmasked
from hilbert_head._tree.doubts import KEEP_PLAIN
from hilbert_head._tree.paths import Leaf, masked_leaves, named_leaves
from hilbert_head._tree.survey import Survey, survey

LOGGER = logging.getLogger("hilbert_head")
_CENTRING = {
    True: "centred",
    False: "not centred",
    None: "centred if the loss ignores the mean row",
}


def options_for(heads: list[Leaf], tree: Survey, given: dict[str, Any]) -> dict[str, Any]:
    """`paced`'s keywords: those `given`, with what the tree shows for `center` and `vocab_axis`."""
    facts, options = [tree.facts(head) for head in heads], dict(given)
    if options.get("center") is None:
        options["center"] = False if any(fact.tied for fact in facts) else None
    axes = {fact.vocab_axis for fact in facts}
    if options.get("vocab_axis") is None and len(axes) == 1:
        options["vocab_axis"] = axes.pop()
    if options.get("vocab_axis") is None and any(
        fact.vocab_axis != head.named_axis for fact, head in zip(facts, heads, strict=True)
    ):
        raise ValueError(
            f"The heads {', '.join(map(str, heads))} have their tokens on different axes. Nest one "
            "with_paced_head(..., head=...) for each."
        )
    for head in heads:
        if options["center"] is not False and head.shape[_axis(head, options)] == 1:
            raise ValueError(
                f"{head} has one output, so it is no language model's head. In a critic or a "
                f"reward model, {KEEP_PLAIN}. To train it with paced anyway, pass center=False."
            )
    return options


def _axis(head: Leaf, options: dict[str, Any]) -> int:
    return Layout(options.get("vocab_axis"), None, replicated=True).head(head).axis


def describe(heads: list[Leaf], tree: Survey, learning_rate: Any, options: dict[str, Any]) -> str:
    """What was chosen, and the bound that follows from it."""

    def of(head: Leaf) -> str:
        axis = _axis(head, options)
        clip = clip_or_default(options.get("clip"), options.get("carry", True))
        factor = 2 * head.shape[1 - axis] ** 0.5
        bound = f"{factor:.4g} × clip × the learning rate"
        if isinstance(clip, numbers.Real):
            bound = f"{factor * clip:.4g} × the learning rate"
            if isinstance(learning_rate, numbers.Real):
                bound += f" = {factor * clip * learning_rate:.3g}"
        return (
            f"paced trains {head}: tokens on axis {axis}, "
            f"{'tied' if tree.facts(head).tied else 'untied'}, {_CENTRING[options['center']]}. "
            f"An update's row diameter is at most {bound}."
        )

    return " ".join(map(of, heads)) or "The head is masked, so paced trains nothing."


def with_paced_head(
    body: optax.GradientTransformation,
    learning_rate: optax.ScalarOrSchedule,
    *,
    head: str | Sequence[str] | None = None,
    by_variable: bool | None = None,
    clip: ArrayLike | None = None,
    carry: bool = True,
    beta: ArrayLike = DEFAULT_BETA,
    relative_eps: ArrayLike = _options.UNSTORED_ZERO,
    weight_decay: ArrayLike = 0.0,
    center: bool | None = None,
    monitor: bool = False,
    mu_dtype: DTypeLike | None = None,
    vocab_axis: int | None = None,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Transformation:
    """`paced` on the head, and `body` on everything else.

    With the defaults, no two rows of the head's update are further apart than 2 · √d times the
    learning rate, where d is the hidden size. Times the hidden state's norm, that is the most that
    the update can change any log-odds. `paced` has the equations.

    It reads the whole tree to find the head and its axis, and logs its choice and the bound to the
    logger "hilbert_head", at INFO. It warns if the tree could also belong to another kind of model,
    such as a reward model. `body` never sees the head: chain global clipping before this, and pass
    the head's own `weight_decay`. The state is that of `optax.partition`, with groups "head" and
    "body".

    Args:
        body: The optimizer that the model had.
        learning_rate: The head's learning rate or schedule.
        head: The head's path, or several. By default it is searched for.
        by_variable: Whether the groups mask whole `nnx.Variable`s. By default, only under Tunix.
        clip: The largest norm of a row, in units of √d · `learning_rate`. By default 1, or 8
            without `carry`. An update's diameter is at most twice that.
        carry: Whether what is clipped is added to later updates. False keeps no V × d state.
        beta: Momentum. Without `carry` there is none.
        relative_eps: A further floor, like Adam's ε, in units of the RMS over all rows.
        weight_decay: The head's decoupled decay, times the learning rate as in AdamW.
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
        >>> tx = hh.with_paced_head(optax.adamw(0.01), 0.01)
        >>> params = {"embed": {"embedding": jnp.eye(9, 4)}, "lm_head": {"kernel": jnp.eye(4, 9)}}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> bool(hh.diameter(updates["lm_head"]["kernel"], vocab_axis=1) <= 2 * 4**0.5 * 0.01)
        True
    """
    if not (hasattr(body, "init") and hasattr(body, "update")):
        raise TypeError(f"body must be an optimizer, such as optax.adamw(3e-3), but is {body!r}.")
    given: dict[str, Any] = dict(
        clip=clip, carry=carry, beta=beta, relative_eps=relative_eps, weight_decay=weight_decay,
        center=center, monitor=monitor, mu_dtype=mu_dtype,
        vocab_axis=vocab_axis, vocab_size=vocab_size, replicated=replicated,
    )  # fmt: skip
    paced(learning_rate, **given)  # A bad option should raise now, and not at `init`.
    log_once = functools.cache(LOGGER.info)

    def routed(params: optax.Params, *, at_init: bool) -> Transformation:
        tree, masked = survey(named_leaves(params)), masked_leaves(params)
        call = "with_paced_head(..., head={!r})"
        # optax.tree_map_params probes with a tree that has no leaves.
        heads = choose_unmasked(tree, masked, head, call) if tree.leaves else []
        options = options_for(heads, tree, given)
        if at_init and tree.leaves:
            log_once(describe(heads, tree, learning_rate, options))
        names = ["head" if leaf in heads else "body" for leaf in tree.leaves]
        labels = label_tree(params, names, by_variable)
        groups = {"head": paced(learning_rate, **options), "body": body}
        return optax.partition(groups, lambda _: labels)

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        return routed(updates, at_init=False).update(updates, state, params, **extra)

    return Transformation(lambda params: routed(params, at_init=True).init(params), update)
