"""One call that gives a whole model's optimizer a `paced` head."""

from collections.abc import Sequence
from typing import Any

import optax

from hilbert_head._paced import paced
from hilbert_head._routing import label_tree
from hilbert_head._transform import Transformation
from hilbert_head._tree.choice import choose_unmasked
from hilbert_head._tree.paths import Leaf, masked_leaves, named_leaves
from hilbert_head._tree.survey import Survey, survey


def _options_for(heads: list[Leaf], tree: Survey, given: dict[str, Any]) -> dict[str, Any]:
    facts = [tree.facts(head) for head in heads]
    options = {"center": not any(fact.tied for fact in facts)} | given
    axes = {fact.vocab_axis for fact in facts}
    if options.get("vocab_axis") is not None:
        return options
    if len(axes) == 1:
        return options | {"vocab_axis": axes.pop()}
    if any(fact.vocab_axis != head.named_axis for fact, head in zip(facts, heads, strict=True)):
        raise ValueError(
            f"The heads {', '.join(map(str, heads))} have their tokens on different axes. Nest one "
            "with_paced_head(..., head=...) for each."
        )
    return options


def with_paced_head(
    body: optax.GradientTransformation,
    learning_rate: optax.ScalarOrSchedule,
    *,
    head: str | Sequence[str] | None = None,
    **options: Any,
) -> Transformation:
    """`paced` on the head, and `body` on everything else.

    It reads the whole tree to find the head's axis, and turns centring off for a tied embedding.
    `body` never sees the head: chain global clipping before this, and pass the head's own
    `weight_decay`. The state is that of `optax.partition`, with groups "head" and "body".

    Args:
        body: The optimizer that the model had.
        learning_rate: The learning rate or schedule that AdamW would have on the head.
        head: The head's path, or several. By default it is searched for.
        options: Keywords for `paced`.

    >>> tx = hh.with_paced_head(optax.adamw(0.01), 0.01)
    >>> params = {"embed": {"embedding": jnp.eye(9, 4)}, "lm_head": {"kernel": jnp.eye(4, 9)}}
    >>> updates, state = tx.update(params, tx.init(params), params)
    >>> bool(hh.diameter(updates["lm_head"]["kernel"], vocab_axis=1) <= 2 * 4**0.5 * 0.01)
    True
    """
    if not (hasattr(body, "init") and hasattr(body, "update")):
        raise TypeError(f"body must be an optimizer, such as optax.adamw(3e-3), but is {body!r}.")
    paced(learning_rate, **options)  # A bad option should raise now, and not at `init`.

    def routed(params: optax.Params) -> Transformation:
        tree = survey(named_leaves(params))
        call = "with_paced_head(..., head={!r})"
        # optax.tree_map_params probes with a tree that has no leaves.
        heads = choose_unmasked(tree, masked_leaves(params), head, call) if tree.leaves else []
        labels = label_tree(params, ["head" if x in heads else "body" for x in tree.leaves])
        groups = {"head": paced(learning_rate, **_options_for(heads, tree, options)), "body": body}
        return optax.partition(groups, lambda _: labels)

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        return routed(updates).update(updates, state, params, **extra)

    return Transformation(lambda params: routed(params).init(params), update)
