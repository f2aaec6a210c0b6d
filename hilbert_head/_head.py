"""One leaf as a head: its checks, its zero state, and running a rule on it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from hilbert_head import _mesh, _options
from hilbert_head._model.paths import Leaf, named_leaves
from hilbert_head._rounding import is_narrow, stochastically_rounded
from hilbert_head._rows import Rows
from hilbert_head._state import LIKE_PARAMS

# `rule(grad, state, rows, **options)` returns the update and the new state of one head. Its arrays
# are float32 or wider, and `state.count` is 1 on the first step. The gradient's padding can hold
# anything until the rule masks it. A rule that only measures returns None as its update.
Rule = Callable[..., tuple[Array | None, Any]]


def compute_dtype(*arrays: Array) -> np.dtype:
    """The widest type among the arrays and float32."""
    return functools.reduce(jnp.promote_types, (x.dtype for x in arrays), np.dtype("float32"))


class Parameter(NamedTuple):
    """The value that an update will be added to, and the factors of its decay, if it has any."""

    value: Array
    decay: tuple


class Pace(NamedTuple):
    """What the optimizer that `with_paced_head` wraps has decided for one head, in one step.

    Attributes:
        rate: A factor on the learning rate. At 0 the head rests, whatever its gradient holds.
        decay: The share of the weights to subtract, or None.
        skipped: Whether the state must stay as it was.
    """

    rate: Array
    decay: Array | None
    skipped: Array


class Head(NamedTuple):
    """A leaf that has passed the checks of `Layout`."""

    value: Array
    axis: int
    vocab_size: Array | int | None

    @property
    def width(self) -> int:
        return (*self.value.shape, 1)[1 - self.axis]

    def zeros(self, dtype: np.dtype | None) -> Array:
        """V × d state. By default it has the head's type, or float32 for float16."""
        own = np.dtype("float32") if self.value.dtype == jnp.float16 else self.value.dtype
        chosen = jax.dtypes.canonicalize_dtype(own if dtype is None else dtype)
        return _mesh.zeros_like(self.value, chosen)

    def zeros_per_row(self) -> Array:
        # Summing zeros that are sharded like the head gives zeros on the same devices.
        return self.zeros(compute_dtype(self.value)).sum(1 - self.axis, keepdims=True)

    def zeros_square(self) -> Array:
        return _mesh.square_of(self.zeros(compute_dtype(self.value)).sum(), self.width)

    def apply(
        self,
        rule: Rule,
        state: Any,
        options: dict[str, Any],
        parameter: Parameter | None = None,
        pace: Pace | None = None,
    ) -> tuple[Array, Any]:
        """Runs one step of `rule`. With a `parameter`, the update is decayed and rounded too."""
        options = {k: v.item() if isinstance(v, np.generic) else v for k, v in options.items()}
        # Arrays are traced, and all other options are compiled in.
        traced = {k: v for k, v in options.items() if isinstance(v, Array | np.ndarray)}
        static = tuple((k, v) for k, v in options.items() if k not in traced)
        update, state = _apply(
            rule, self.axis, static, self.value, state, traced, parameter, pace, self.vocab_size
        )
        return self.value if update is None else update, state

    def measure(self, function: Callable[..., Any], **options: Any) -> Any:
        """`function(x, rows, **options)`, whose result must be the same on every device."""
        return self.apply(_as_rule, None, options | {"function": function})[1]


def _as_rule(x: Array, _: None, rows: Rows, function: Callable, **options: Any) -> tuple[None, Any]:
    return None, function(rows.mask(x), rows, **options)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
@jax.numpy_rank_promotion("allow")
@jax.numpy_dtype_promotion("standard")
def _apply(
    rule: Rule,
    axis: int,
    static: tuple[tuple[str, Any], ...],
    grad: Array,
    state: Any,
    traced: dict[str, Array],
    parameter: Parameter | None,
    pace: Pace | None,
    vocab_size: Array | None,
) -> tuple[Array | None, Any]:
    """Casts everything up once, runs the rule, and casts its results back."""
    large = [grad, *jax.tree.leaves([getattr(state, name, None) for name in LIKE_PARAMS])]
    dtype, eps = compute_dtype(*large), max(float(jnp.finfo(x.dtype).eps) for x in large)

    def widened(x: Array) -> Array:
        x = x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x
        return x[:, None] if x.ndim == grad.ndim == 1 else x  # A bias counts as rows of width 1.

    def as_stored(x: Array, old: Array) -> Array:
        return x.reshape(old.shape).astype(old.dtype)

    def run(spec: P | None, *inputs: Any) -> tuple[Array | None, Any]:
        x, old, options, wide_parameter, pace, size = jax.tree.map(widened, inputs)
        if pace is not None:
            options = options | {"learning_rate": pace.rate * options["learning_rate"]}
        height, width = x.shape[axis], x.shape[1 - axis]
        count = height if size is None else jnp.minimum(size, height)
        index = jnp.arange(height, dtype=jnp.int32)
        rows = Rows(axis, index, count, size is not None, height, width, grad.dtype, eps, spec)
        counted = "count" in getattr(old, "_fields", ())
        now = old._replace(count=optax.safe_increment(old.count)) if counted else old
        update, new = rule(x, now, rows, **dict(static), **options)
        if update is not None:
            if parameter is not None:
                update = _for_parameter(update, wide_parameter, parameter.value.dtype, rows, now)
            if counted:
                update, new = _unless_finite(x, update, _rounded(new, state, rows), old, rows, pace)
            update = as_stored(rows.mask(update), grad)
        return update, new if state is None else jax.tree.map(as_stored, new, state)

    # The sum is only used for its type, which is sharded wherever the gradient or the state is.
    sharded = sum(large[1:], grad)
    return _on_auto_axes(run, sharded, axis, state)(
        grad, state, traced, parameter, pace, vocab_size
    )


def _for_parameter(
    update: Array, parameter: Parameter, dtype: np.dtype, rows: Rows, state: Any
) -> Array:
    """The update with its decay. In 16 bits, it leads exactly to a value that can be stored."""
    value, decay = parameter
    if decay:
        update -= math.prod(decay) * value
    if not is_narrow(dtype):
        return update
    return stochastically_rounded(value + update, dtype, rows, state.count, stream=0) - value


def _rounded(new: Any, stored: Any, rows: Rows) -> Any:
    """Rounded to the nearest bfloat16, a momentum with a `beta` near 1 would never decay."""
    for name in LIKE_PARAMS:
        if (x := getattr(stored, name, None)) is not None and is_narrow(x.dtype):
            value = stochastically_rounded(getattr(new, name), x.dtype, rows, new.count, stream=1)
            new = new._replace(**{name: value})
    return new


def _unless_finite(
    grad: Array, update: Array, new: Any, old: Any, rows: Rows, pace: Pace | None
) -> tuple[Array, Any]:
    """A gradient that is not finite makes the whole update NaN, and leaves the state as it was."""
    # Most rules find these norms anyway, so the compiler needs no further pass over the head.
    finite = jnp.isfinite(rows.peak(rows.true_norms(rows.mask(grad))))
    advances, spoilt = finite, jnp.asarray(jnp.nan)
    if pace is not None:
        advances, spoilt = finite & ~pace.skipped, jnp.where(pace.rate == 0, 0, spoilt)
    kept = jax.tree.map(functools.partial(jnp.where, advances), new, old)
    return jnp.where(finite, update, spoilt), kept


def _on_auto_axes(run: Callable[..., tuple], head: Array, axis: int, state: Any) -> Callable:
    """Leaves any Explicit mesh axes to the compiler, so that rules need not annotate shardings."""
    mesh, spec = _mesh.mesh_of(head), jax.typeof(head).sharding.spec
    if mesh.empty:
        return functools.partial(run, None)

    def spec_of(path: Any, x: Array) -> P:
        if path[0].name in LIKE_PARAMS:
            return spec
        if x.ndim == 0:
            return P()
        if x.shape[1 - axis] == 1:
            return P(None, spec[1]) if axis else P(spec[0], None)
        return _mesh.square_spec(mesh, len(x))

    def call(*inputs: Any) -> tuple:
        known = None if _mesh.axes_of(mesh, AxisType.Auto) else spec
        fn = functools.partial(run, known)
        with jax.sharding.use_abstract_mesh(mesh):
            if mesh.explicit_axes:
                out = spec, P() if state is None else jax.tree.map_with_path(spec_of, state)
                fn = jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=out)
            return fn(*inputs)

    return call


@dataclasses.dataclass(frozen=True)
class Layout:
    """The keywords that every transformation and measurement takes."""

    vocab_axis: int | None
    vocab_size: Array | int | None
    replicated: bool
    vectors: bool = False  # Whether a leaf of rank 1 is accepted, as rows of width 1.
    centres: bool = False  # Whether only the differences between rows are kept.

    def __post_init__(self) -> None:
        object.__setattr__(self, "vocab_axis", _options.axis(self.vocab_axis))
        if self.vocab_size is not None:
            _options.number("vocab_size", self.vocab_size, low=1, below=2**31, integer=True)
        _options.flag("replicated", self.replicated)

    def head(self, leaf: Leaf) -> Head:
        vector = self.vectors and len(leaf.shape) == 1
        if (len(leaf.shape) != 2 and not vector) or 0 in leaf.shape:
            raise ValueError(
                f"A head is a non-empty matrix, but got {leaf}. Send only the head here, with "
                "optax.partition and hilbert_head.head_labels; a stack of heads needs jax.vmap, as "
                "docs/heads.md shows."
            )
        if not jnp.issubdtype(leaf.value.dtype, jnp.floating):
            raise TypeError(f"{leaf} is {leaf.value.dtype}. Cast it to a real floating-point type.")
        axis = 0 if vector else leaf.named_axis if self.vocab_axis is None else self.vocab_axis
        if axis is None:
            raise ValueError(
                f"Cannot tell which axis of {leaf} is the vocabulary. Pass vocab_axis=0 if there "
                f"are {leaf.shape[0]} tokens, or vocab_axis=1 if there are {leaf.shape[1]}."
            )
        size = self.vocab_size
        if size is not None and not isinstance(size, jax.core.Tracer) and size > leaf.shape[axis]:
            raise ValueError(
                f"vocab_size is {size}, but axis {axis} of {leaf} has only {leaf.shape[axis]} "
                "tokens. Check vocab_size and vocab_axis."
            )
        tokens = leaf.shape[axis] if size is None or isinstance(size, jax.core.Tracer) else size
        if self.centres and tokens == 1:
            raise ValueError(
                f"{leaf} has one output, so centring would make its update zero. Keep your plain "
                "optimizer for it, or use paced without center=True."
            )
        if isinstance(leaf.value, jax.core.Tracer) and not self.replicated:
            _mesh.raise_if_split(leaf.value, str(leaf))
        return Head(leaf.value, axis, size)

    def heads(self, tree: optax.Params) -> list[Head]:
        return [self.head(leaf) for leaf in named_leaves(tree)]
