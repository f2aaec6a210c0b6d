"""One call that gives a whole model's optimizer a `paced` head."""

from collections.abc import Sequence
from typing import Any

import optax
from jax.typing import ArrayLike, DTypeLike

from hilbert_head._core.leaves import Leaf
from hilbert_head._core.transform import Transformation
from hilbert_head._model.finding.find import KEEP_PLAIN, Model, find_heads, is_tied
from hilbert_head._model.routing.partition import (
    Groups,
    axis_of,
    description,
    partition_at_heads,
    vocab_axis_for,
)
from hilbert_head._model.routing.whole_model import refuse_wrappers
from hilbert_head._optimizers.paced import DEFAULT_BETA, clip_or_default, paced

_CENTRING = {
    True: "centred",
    False: "not centred",
    None: "centred if the loss ignores the mean row",
}
_NO_DECAY = """with_paced_head needs weight_decay, which is the head's own and may be 0:

    tx = with_paced_head(optax.adamw(lr, weight_decay=0.1), lr, weight_decay=0.1)

body never sees the head, so nothing in it reaches the head. Clipping, freezing and guards against \
bad steps go outside, as do accumulation and any later schedule:

    tx = optax.chain(optax.clip_by_global_norm(1.0), tx)"""


def layout_for(heads: list[Leaf], model: Model, given: dict[str, Any]) -> dict[str, Any]:
    """`center` and `vocab_axis`: as `given`, or else as the model shows them."""
    center, axis = given.get("center"), vocab_axis_for(heads, model, given.get("vocab_axis"))
    if center is None and any(is_tied(model, head) for head in heads):
        center = False
    for head in heads:
        if center is not False and head.shape[axis_of(head, axis)] == 1:
            raise ValueError(
                f"{head} has one output, so it is no language model's head. In a critic or a "
                f"reward model, {KEEP_PLAIN}. To train it with paced anyway, pass center=False."
            )
    return {"center": center, "vocab_axis": axis}


def describe(heads: list[Leaf], model: Model, learning_rate: Any, options: dict[str, Any]) -> str:
    clip = clip_or_default(options.get("clip"), options.get("carry", True))
    centring = f", {_CENTRING[options['center']]}"
    return description("paced", heads, model, learning_rate, options["vocab_axis"], clip, centring)


def with_paced_head(
    body: optax.GradientTransformation,
    learning_rate: optax.ScalarOrSchedule,
    *,
    weight_decay: optax.ScalarOrSchedule | None = None,
    head: str | Sequence[str] | None = None,
    clip: ArrayLike | None = None,
    carry: bool = True,
    beta: ArrayLike = DEFAULT_BETA,
    relative_eps: ArrayLike | None = None,
    center: bool | None = None,
    monitor: bool = False,
    mu_dtype: DTypeLike | None = None,
    vocab_axis: int | None = None,
    vocab_size: int | None = None,
    replicated: bool = False,
) -> Transformation:
    """`paced` on the head, at a learning rate in AdamW's units, and `body` on everything else.

    This is an `optax.partition` that finds the head. `body` never sees the head, which has only
    `learning_rate` and `weight_decay`. Whatever concerns the whole model goes around the result, as
    it would go around `optax.adamw`: clipping, freezing, accumulation, skipping bad steps, and any
    stage that scales or averages the updates.

    With the defaults, no two rows of the head's update are further apart than 2 · √d times the
    learning rate, where d is the hidden size. Times the hidden state's norm, that is the most that
    the update can change any log-odds. `paced` has the equations.

    It finds the head and its axis in the parameter tree, and logs its choice and the bound to the
    logger "hilbert_head", at INFO. The state is that of `optax.partition`, with the groups "head"
    and "body".

    Args:
        body: A complete optimizer for the other parameters, with its own learning rate.
        learning_rate: The learning rate or schedule that AdamW would have on the head, even if
            `body` is Muon or SGD.
        weight_decay: Required. The head's decoupled decay or its schedule, as in AdamW.
        head: The head's path, or several. By default it is searched for.
        clip: The largest norm of a row, in units of √d · `learning_rate`. By default 1, or 8
            without `carry`. An update's diameter is at most twice that.
        carry: Whether what is clipped is added to later updates. False keeps no V × d state.
        beta: Momentum. Without `carry` there is none.
        relative_eps: A further floor, like Adam's ε, in units of the RMS over all rows.
        center: Whether to subtract the mean row. By default, where the loss ignores it.
        monitor: Whether to record a bound on each update's diameter, for `read_geometry`.
        mu_dtype: The type of the error-feedback residual. By default the head's.
        vocab_axis: The axis that holds the tokens. By default the tree shows it.
        vocab_size: Rows from here on are padding. They count in no statistic, and stay zero.
        replicated: Inside `shard_map` or `pmap`, a promise that each device holds the whole head.

    Returns:
        An Optax optimizer for the whole model. Its `init` raises a ValueError if the head is
        missing or in doubt, or if `body` has one of Optax's wrappers that belong outside.

    References:
        - Somasundaram et al., *Toward a First-Principles Update Geometry for the Language-Model
          Head*, arXiv 2608.22253v2.

    Examples:
        >>> tx = hh.with_paced_head(optax.adam(0.01), 0.01, weight_decay=0)
        >>> params = {"embed": {"embedding": jnp.eye(9, 4)}, "lm_head": {"kernel": jnp.eye(4, 9)}}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> bool(hh.diameter(updates["lm_head"]["kernel"], vocab_axis=1) <= 2 * 4**0.5 * 0.01)
        True
    """
    if not (hasattr(body, "init") and hasattr(body, "update")):
        raise TypeError(f"body must be an optimizer, such as optax.adamw(3e-3), but is {body!r}.")
    if weight_decay is None:
        raise TypeError(_NO_DECAY)
    given: dict[str, Any] = dict(
        clip=clip, carry=carry, beta=beta, relative_eps=relative_eps, center=center,
        weight_decay=weight_decay, monitor=monitor, mu_dtype=mu_dtype,
        vocab_axis=vocab_axis, vocab_size=vocab_size, replicated=replicated,
    )  # fmt: skip
    paced(learning_rate, **given)  # A bad option should raise now, and not at `init`.

    def find(model: Model) -> list[Leaf]:
        return find_heads(model, head, "with_paced_head(..., head={!r})")

    def groups_for(heads: list[Leaf], model: Model, _: optax.Params) -> Groups:
        options = given | layout_for(heads, model, given)
        chosen = describe(heads, model, learning_rate, options)
        return Groups(paced(learning_rate, **options), body, chosen)

    partition = partition_at_heads(find, groups_for)

    def init(params: optax.Params) -> optax.OptState:
        state: Any = partition.init(params)
        refuse_wrappers(state.inner_states["body"])
        return state

    return Transformation(init, partition.update)
