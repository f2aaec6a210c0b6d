"""`head_transform`, which makes an Optax transformation of a rule for one head."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from hilbert_head import _options
from hilbert_head._head import Head, Layout, Pace, Parameter, Rule
from hilbert_head._model.paths import named_leaves, with_leaves
from hilbert_head._rounding import is_narrow
from hilbert_head._state import LIKE_PARAMS

Transformation: TypeAlias = optax.GradientTransformationExtraArgs
Init: TypeAlias = Callable[[Head], Any]


def no_state(_: Head) -> optax.EmptyState:
    return optax.EmptyState()


def zero_count() -> Array:
    return jnp.zeros((), jnp.int32)


def zero_figure() -> Array:
    """A statistic for `read_geometry`."""
    return jnp.zeros((), jnp.float32)


def head_transform(
    init: Init, rule: Rule, layout: Layout, *, weight_decay: ArrayLike = 0, **options: Any
) -> Transformation:
    """Treats every leaf as a head, and keeps the states of all heads in one.

    Args:
        init: Makes the state of one head. Any state has a field `count`, which is advanced for it.
        rule: `rule(grad, state, rows, **options)` returns one head's update and new state.
        layout: Where each head's tokens are.
        weight_decay: This times the option `learning_rate` times the parameters is subtracted.
        options: Keywords for `rule`. A function among them is a schedule, and is read here.
    """
    _options.number("weight_decay", weight_decay)

    def init_fn(params: optax.Params) -> optax.OptState:
        states = [init(head) for head in layout.heads(params)]
        return _packed(states, params) if states else _state_of_no_heads(init, params)

    def update_fn(
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        *,
        paces: Sequence[Pace] = (),
        **_: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        heads = layout.heads(updates)
        if not heads:
            return updates, state
        if init is no_state:
            stateless = (head.apply(rule, optax.EmptyState(), options)[0] for head in heads)
            return with_leaves(updates, stateless), state

        states = _unpacked(state, [_shapes(init, head) for head in heads])
        now = {k: jnp.asarray(v(state.count)) if callable(v) else v for k, v in options.items()}
        parameters: Sequence[Parameter | None] = [None] * len(heads)
        # Only an optimizer's result is added to the parameters as it is.
        if "learning_rate" in now:
            parameters = _parameters(updates, params, now["learning_rate"], weight_decay, paces)
        each = itertools.zip_longest(heads, states, parameters, paces)
        results = [head.apply(rule, own, now, x, pace) for head, own, x, pace in each]
        new_updates, new_states = zip(*results, strict=True)
        return with_leaves(updates, new_updates), _packed(new_states, updates, state)

    return Transformation(init_fn, update_fn)


def _shapes(init: Init, head: Head) -> Any:
    """The shapes of the state that `init` makes for `head`."""
    value = jax.ShapeDtypeStruct(head.value.shape, jnp.float32)
    return jax.eval_shape(lambda x: init(Head(x, head.axis, None)), value)


def _state_of_no_heads(init: Init, params: optax.Params) -> Any:
    """`optax.tree_map_params` probes with an empty tree, and skips the fields that are leaves."""
    shapes = _shapes(init, Head(jnp.zeros((1, 1)), 0, None))
    fields = {k: v for k, v in shapes._asdict().items() if v is not None}
    empty = with_leaves(params, [])
    return shapes._replace(
        **{k: empty if k in LIKE_PARAMS else jnp.zeros((), v.dtype) for k, v in fields.items()}
    )


def _packed(states: Sequence[Any], tree: optax.Params, old: Any = None) -> Any:
    """One stored state, from the states of the heads in `tree`."""

    def field(name: str, values: tuple[Any, ...]) -> Any:
        if values[0] is None:
            return None
        if name in LIKE_PARAMS:
            # NNX gives `init` boxed parameters and `update` bare arrays. The state keeps its boxes.
            return with_leaves(tree if old is None else getattr(old, name), values)
        if values[0].ndim:
            return values if old is None else with_leaves(getattr(old, name), values)
        # Of several heads, the worst figure is kept. `max` and `min` can drop a NaN; a sum cannot.
        stacked = jnp.stack(values)
        worst = stacked.min() if name == "closest" else stacked.max()
        return jnp.where(jnp.isnan(stacked).any(), stacked.sum(dtype=worst.dtype), worst)

    return type(states[0])(*map(field, states[0]._fields, zip(*states, strict=True)))


def _unpacked(state: Any, shapes: list[Any]) -> list[Any]:
    """The state of each head. It raises unless they have these `shapes`."""

    def fail(problem: str) -> NoReturn:
        raise ValueError(
            f"{problem} The state seems to come from another optimizer, vocab_axis or model. "
            "Restore the checkpoint with the optimizer that wrote it. hilbert_head.adapt_state "
            "then converts an AdamW's state, or one from a smaller vocabulary."
        )

    def field(name: str, stored: Any, expected: tuple[Any, ...]) -> list[Any]:
        leaves, wanted = jax.tree.leaves(stored), [x.shape for x in expected if x is not None]
        shared = () in wanted
        found, wanted = [np.shape(x) for x in leaves], wanted[:1] if shared else wanted
        if found != wanted:
            fail(f"The state's {name} has shapes {found}, but should have {wanted}.")
        return leaves * len(shapes) if shared else leaves or [None] * len(shapes)

    state_class = type(shapes[0])
    if not isinstance(state, state_class):
        fail(f"Expected a {state_class.__name__}, but got a {type(state).__name__}.")
    fields = map(field, state._fields, state, zip(*shapes, strict=True))
    return [state_class(*values) for values in zip(*fields, strict=True)]


def _parameters(
    updates: optax.Updates,
    params: optax.Params | None,
    learning_rate: Array,
    weight_decay: ArrayLike,
    paces: Sequence[Pace],
) -> list[Parameter | None]:
    """Each head's own parameter, where it decays or is stored in 16 bits.

    `params` may hold more leaves than `updates`, whose gradients are None.
    """
    heads, leaves = named_leaves(updates), named_leaves(params)
    if params is None and not isinstance(weight_decay, jax.core.Tracer) and weight_decay != 0:
        raise ValueError("weight_decay needs the parameters: call update(grads, state, params).")
    decays = params is not None and not (
        isinstance(weight_decay, int | float) and weight_decay == 0
    )
    factors: list[tuple] = [(learning_rate, weight_decay) if decays else ()] * len(heads)
    for i, pace in enumerate(paces):
        if decays or pace.decay is not None:
            factors[i] = (pace.rate, *factors[i]) if decays else (pace.decay,)
    narrow = any(is_narrow(getattr(leaf.value, "dtype", None)) for leaf in leaves)
    if params is None or not (any(factors) or narrow):
        return [None] * len(heads)
    if len(leaves) != len(heads):
        paths = {head.path for head in heads}
        leaves = [leaf for leaf in leaves if leaf.path in paths]
    if [leaf.shape for leaf in leaves] != [head.shape for head in heads]:
        raise ValueError(
            f"The update needs a parameter for each of {', '.join(map(str, heads))}. "
            "Pass parameters with the structure of the gradients."
        )
    return [Parameter(leaf.value, decay) for leaf, decay in zip(leaves, factors, strict=True)]
