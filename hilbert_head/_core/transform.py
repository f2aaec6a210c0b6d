"""`as_transformation`, which makes an Optax transformation of a rule for one head."""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import (
    Any,
    ClassVar,
    Generic,
    NamedTuple,
    NoReturn,
    Self,
    TypeAlias,
    TypeVar,
    dataclass_transform,
)

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike, DTypeLike

from hilbert_head._core import options, sharding
from hilbert_head._core.leaves import Head, Layout, named_leaves, with_leaves
from hilbert_head._core.numerics import compute_dtype
from hilbert_head._core.rounding import rounded_update, stochastically_rounded
from hilbert_head._core.rows import Rows
from hilbert_head._state import LIKE_PARAMS

Transformation: TypeAlias = optax.GradientTransformationExtraArgs
Number: TypeAlias = Any  # An option: a Python number, or an array that may be traced.
State = TypeVar("State")
_NARROW = jnp.bfloat16, jnp.float16


@dataclass_transform(frozen_default=True)
class Rule(abc.ABC, Generic[State]):
    """What a transformation does to one head. A subclass declares its options as fields.

    It is a frozen dataclass, and a pytree in which options that are arrays are traced. All other
    options are compiled in, so a rule may branch on a Python number.
    """

    # The fields that `update` itself leaves as they were if the gradient is not finite, which
    # saves writing them twice. All others are put back afterwards.
    holds: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def init(self, head: Head) -> State:
        """The state of one head. Unless it is empty, it has a field `count`."""

    @abc.abstractmethod
    def update(
        self, grad: Array, state: State, rows: Rows, learning_rate: Array, /
    ) -> tuple[Array, State] | tuple[Array, State, Array]:
        """The head's update, its new state and, if the rule knows, whether the gradient is finite.

        All arrays are float32 or wider, and `state.count` is 1 on the first step. The gradient's
        padding can hold anything until the rule masks it. Without a schedule, `learning_rate` is 1.
        """

    @staticmethod
    def after_shift(state: Any, shift: Array, rows: Rows) -> Any:
        """The state, once decay and rounding have moved the update's entries by up to `shift`."""
        return state

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)
        jax.tree_util.register_pytree_node_class(cls)

    def tree_flatten(self) -> tuple[tuple[dict[str, Any]], tuple]:
        found = {k: x.item() if isinstance(x, np.generic) else x for k, x in vars(self).items()}
        traced = {
            k: x for k, x in found.items() if not isinstance(x, int | float | np.dtype | None)
        }
        return (traced,), tuple(item for item in found.items() if item[0] not in traced)

    @classmethod
    def tree_unflatten(cls, static: tuple, children: tuple[dict[str, Any]]) -> Self:
        return cls(**dict(static), **children[0])


class StatelessRule(Rule[optax.EmptyState]):
    def init(self, head: Head) -> optax.EmptyState:
        return optax.EmptyState()


class _Parameter(NamedTuple):
    """The value that an update will be added to, and the share of it that decays, if any does."""

    value: Array
    decay: Array | None


def zero_count() -> Array:
    return jnp.zeros((), jnp.int32)


def zero_figure() -> Array:
    """A statistic for `read_geometry`."""
    return jnp.zeros((), jnp.float32)


def as_transformation(
    rule: Rule,
    layout: Layout,
    schedule: optax.ScalarOrSchedule = 1,
    weight_decay: optax.ScalarOrSchedule | None = None,
) -> Transformation:
    """Treats every leaf as a head, and keeps the states of all heads in one.

    Only an optimizer has a `weight_decay`, which may be 0. Its update is added to the parameters as
    it is, so it is also rounded for a parameter that is stored in 16 bits.
    """
    if weight_decay is not None:
        options.schedule("weight_decay", weight_decay)

    def init(params: optax.Params) -> optax.OptState:
        states = [rule.init(head) for head in layout.heads(params)]
        return _packed(states, params) if states else _state_of_no_heads(rule, params)

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **_: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        heads = layout.heads(updates)
        if not heads:
            return updates, state
        states = unpacked(state, [_shapes(rule, head) for head in heads])
        rate = jnp.asarray(schedule(state.count) if callable(schedule) else schedule)
        if params is None and weight_decay is not None:
            for head, own in zip(heads, states, strict=True):
                _require_wide(rule, head, own)
        decay = weight_decay(state.count) if callable(weight_decay) else weight_decay
        parameters = _parameters(updates, params, rate, decay)
        results = [
            _step(rule, head.axis, head.value, own, rate, parameter, head.vocab_size)
            for head, own, parameter in itertools.zip_longest(heads, states, parameters)
        ]
        new_updates, new_states = zip(*results, strict=True)
        return with_leaves(updates, new_updates), _packed(new_states, updates, state)

    return Transformation(init, update)


@functools.partial(jax.jit, static_argnums=1)
@jax.numpy_rank_promotion("allow")
@jax.numpy_dtype_promotion("standard")
def _step(
    rule: Rule,
    axis: int,
    grad: Array,
    state: Any,
    rate: Array,
    parameter: _Parameter | None,
    vocab_size: Array | None,
) -> tuple[Array, Any]:
    """Casts everything up once, runs the rule with what all rules share, and casts back."""
    large = {name: x for name in LIKE_PARAMS if (x := getattr(state, name, None)) is not None}
    stored = [grad, *large.values()]
    dtype = compute_dtype(*stored)

    def widened(x: Array) -> Array:
        x = x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x
        return x[:, None] if x.ndim == grad.ndim == 1 else x  # A bias counts as rows of width 1.

    def as_stored(x: Array, old: Array) -> Array:
        return x.reshape(old.shape).astype(old.dtype)

    def run(spec: P | None, *inputs: Any) -> tuple[Array, Any]:
        rule, x, old, rate, wide_parameter, vocab_size = jax.tree.map(widened, inputs)
        rows = Rows.of(x, axis, vocab_size, spec, stored)
        now = old._replace(count=optax.safe_increment(old.count)) if old else old
        update, new, *known = rule.update(x, now, rows, rate.astype(dtype))
        if parameter is not None:
            stored_as = parameter.value.dtype
            update, shift = _for_parameter(update, wide_parameter, stored_as, rows, now.count)
            new = rule.after_shift(new, shift, rows)
        # Rounded to the nearest bfloat16, an average with a long memory would never decay.
        for name in (name for name, y in large.items() if y.dtype in _NARROW):
            value = stochastically_rounded(
                getattr(new, name), large[name].dtype, rows, now.count, 1
            )
            new = new._replace(**{name: value})
        if old:
            finite = known[0] if known else rows.all_finite(x)
            update, new = _unless_finite(rule, finite, update, new, old)
        return jax.tree.map(as_stored, (rows.mask(update), new), (grad, state))

    def out_specs(mesh: AbstractMesh, spec: P) -> tuple[P, Any]:
        return spec, sharding.state_specs(state, grad.shape[axis], axis, mesh, spec)

    inputs = rule, grad, state, rate, parameter, vocab_size
    # The sum is only used for its type, which is sharded wherever the gradient or the state is.
    return sharding.on_auto_axes(run, sum(large.values(), grad), out_specs, *inputs)


def _for_parameter(
    update: Array, parameter: _Parameter, dtype: np.dtype, rows: Rows, count: Array
) -> tuple[Array, Array]:
    """The update with its decay and its rounding, and how far those have moved each entry."""
    value, decay = parameter
    decayed = update if decay is None else update - decay * value
    if dtype not in _NARROW:
        return decayed, decayed - update
    change, dithered = rounded_update(value, decayed, dtype, rows, count)
    return dithered, jnp.maximum(jnp.abs(change - update), jnp.abs(dithered - update))


def _unless_finite(
    rule: Rule, finite: Array, update: Array, new: Any, old: Any
) -> tuple[Array, Any]:
    """A gradient that is not finite makes the whole update NaN, and leaves the state as it was."""
    kept = optax.tree.where(finite, new, old)
    kept = kept._replace(**{name: getattr(new, name) for name in rule.holds})
    return jnp.where(finite, update, jnp.nan), kept


def _parameters(
    updates: optax.Updates,
    params: optax.Params | None,
    rate: Array,
    weight_decay: ArrayLike | None,
) -> list[_Parameter]:
    """Each head's own parameter, if any of them decays or is stored in 16 bits."""
    if weight_decay is None:
        return []
    if params is None:
        if isinstance(weight_decay, jax.core.Tracer) or weight_decay != 0:
            raise ValueError(
                "weight_decay needs the parameters: call update(grads, state, params). So does one "
                "that is traced, as optax.inject_hyperparams traces even the default of 0."
            )
        return []
    heads, leaves = named_leaves(updates), named_leaves(params)
    decay = None
    if not (isinstance(weight_decay, int | float) and weight_decay == 0):
        # A learning rate in 16 bits would round its product with the decay.
        decay = rate.astype(compute_dtype(rate)) * jnp.asarray(weight_decay, compute_dtype(rate))
    narrow = any(getattr(leaf.value, "dtype", None) in _NARROW for leaf in leaves)
    if not narrow and decay is None:
        return []
    if len(leaves) != len(heads):  # `params` may hold more leaves, which have no gradient here.
        paths = {head.path for head in heads}
        leaves = [leaf for leaf in leaves if leaf.path in paths]
    if [leaf.shape for leaf in leaves] != [head.shape for head in heads]:
        raise ValueError(
            f"The update needs a parameter for each of {', '.join(map(str, heads))}. "
            "Pass parameters with the structure of the gradients."
        )
    return [_Parameter(leaf.value, decay) for leaf in leaves]


def _require_wide(rule: Rule, head: Head, state: Any) -> None:
    """Without the parameter, the types of the gradient and of the state show if it has 16 bits."""

    def fits(dtype: DTypeLike) -> bool:
        pairs = zip(*map(jax.tree.leaves, (state, _shapes(rule, head, dtype))), strict=True)
        return all((x.dtype in _NARROW) == (y.dtype in _NARROW) for x, y in pairs)

    dtype = head.value.dtype
    if fits(dtype) if dtype in _NARROW else not fits(dtype) and fits(jnp.bfloat16):
        raise ValueError(
            "The head seems to be stored in 16 bits, where small updates are lost unless they are "
            "rounded against its values. Pass them: call update(grads, state, params)."
        )


def _shapes(rule: Rule, head: Head, dtype: DTypeLike = jnp.float32) -> Any:
    """The shapes of the state that `rule` makes for `head`, if that has this type."""
    value = jax.ShapeDtypeStruct(head.value.shape, dtype)
    return jax.eval_shape(lambda x: rule.init(Head(x, head.axis, None)), value)


def _state_of_no_heads(rule: Rule, params: optax.Params) -> Any:
    """`optax.tree_map_params` probes with an empty tree, and skips the fields that are leaves."""
    shapes = _shapes(rule, Head(jnp.zeros((1, 1)), 0, None))
    fields = {k: v for k, v in shapes._asdict().items() if v is not None}
    empty = with_leaves(params, [])
    return shapes._replace(
        **{k: empty if k in LIKE_PARAMS else jnp.zeros((), v.dtype) for k, v in fields.items()}
    )


def worst(figures: Sequence[Array], pick: Callable[[Array], Array] = jnp.max) -> Array:
    """The figure to keep of several heads'. `max` and `min` can drop a NaN, and a sum cannot."""
    stacked = jnp.stack(figures)
    return jnp.where(jnp.isnan(stacked).any(), stacked.sum(dtype=stacked.dtype), pick(stacked))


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
        return worst(values)

    return type(states[0])(*map(field, states[0]._fields, zip(*states, strict=True)))


def unpacked(state: Any, shapes: list[Any]) -> list[Any]:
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
    if state_class is optax.EmptyState:
        return shapes
    if not isinstance(state, state_class):
        fail(f"Expected a {state_class.__name__}, but got a {type(state).__name__}.")
    fields = map(field, state._fields, state, zip(*shapes, strict=True))
    return [state_class(*values) for values in zip(*fields, strict=True)]
