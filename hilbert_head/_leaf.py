"""The one place that turns a leaf into a (V, d) matrix and back: axis, padding, dtype, sharding."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hilbert_head import _options, _sharding
from hilbert_head._paths import Leaf, named_leaves
from hilbert_head.geometry.share import Share


class Kernel(NamedTuple):
    """A function `(*matrices, share, **options) -> (*matrices, replicated)` and how to run it.

    Attributes:
        fn: The function. It returns a bare result where there is only one.
        outputs: How many matrices it returns. With none, its result is the same on every device.
        whole_rows: Whether it needs each row on one device.
    """

    fn: Callable[..., Any]
    outputs: int = 1
    whole_rows: bool = False


def compute_dtype(x: Any) -> Any:
    return jnp.promote_types(x.dtype, jnp.float32)


@functools.partial(jax.jit, static_argnames=("kernel", "axis", "dtypes", "static"))
def _apply(
    arrays: tuple[Array, ...],
    options: dict[str, Any],
    vocab_size: Array | None,
    *,
    kernel: Kernel,
    axis: int,
    dtypes: tuple[Any, ...],
    static: tuple[tuple[str, Any], ...],
) -> Any:
    dtype = compute_dtype(arrays[0])

    def fn(matrices: _sharding.Matrices, share: Share, options: Any) -> Any:
        share = dataclasses.replace(share, transposed=axis == 1 and not share.axes)
        inputs = (share.mask(x.astype(dtype)) for x in matrices)
        out = kernel.fn(*inputs, share, **options, **dict(static))
        if kernel.outputs == 0:
            return (), out
        return tuple(map(share.mask, out if kernel.outputs > 1 else (out,))), ()

    def cast(x: Any) -> Any:
        return jnp.asarray(x, dtype) if jnp.issubdtype(jnp.result_type(x), jnp.floating) else x

    out, rest = _sharding.run(
        fn,
        tuple((x.T if axis else x).astype(dtype) for x in arrays),
        jax.tree.map(cast, options),
        vocab_size,
        outputs=kernel.outputs,
        whole_rows=kernel.whole_rows,
    )
    out = tuple((x.T if axis else x).astype(to) for x, to in zip(out, dtypes, strict=True))
    return rest if not out else out if len(out) > 1 else out[0]


class Head(NamedTuple):
    """A checked leaf."""

    leaf: Leaf
    axis: int
    vocab_size: Array | int | None

    @property
    def eps(self) -> float:
        return float(jnp.finfo(self.leaf.value.dtype).eps)

    @property
    def row_shape(self) -> tuple[int, int]:
        """The shape of state with one number for each token."""
        return (1, self.leaf.shape[1]) if self.axis else (self.leaf.shape[0], 1)

    def apply(self, kernel: Kernel, *arrays: Array, **options: Any) -> Any:
        """Runs `kernel` on `arrays`, or on the leaf. The first result has the leaf's dtype.

        Options that are arrays are traced. The others are static, so that dead code is dropped.
        """
        traced = {k: v for k, v in options.items() if isinstance(v, Array | np.ndarray)}
        arrays = arrays or (self.leaf.value,)
        dtypes = [self.leaf.value.dtype, *(x.dtype for x in arrays[1:])][: kernel.outputs]
        return _apply(
            arrays,
            traced,
            self.vocab_size,
            kernel=kernel,
            axis=self.axis,
            dtypes=tuple(map(jax.dtypes.canonicalize_dtype, dtypes)),
            static=tuple(item for item in options.items() if item[0] not in traced),
        )


@dataclasses.dataclass(frozen=True)
class Layout:
    """The keywords that every transformation and measurement takes."""

    vocab_axis: int | None
    vocab_size: Array | int | None
    replicated: bool

    def __post_init__(self) -> None:
        object.__setattr__(self, "vocab_axis", _options.axis(self.vocab_axis))
        if self.vocab_size is not None:
            _options.number("vocab_size", self.vocab_size, low=1, integer=True)
        _options.flag("replicated", self.replicated)

    def head(self, leaf: Leaf) -> Head:
        if len(leaf.shape) != 2 or 0 in leaf.shape:
            raise ValueError(
                f"A head is a non-empty matrix, but got {leaf}. Send only the head here, with "
                "optax.partition and hilbert_head.head_labels; for stacked heads, use jax.vmap."
            )
        if not jnp.issubdtype(leaf.value.dtype, jnp.floating):
            raise TypeError(f"{leaf} is {leaf.value.dtype}. Cast it to a real floating-point type.")
        axis = leaf.named_axis if self.vocab_axis is None else self.vocab_axis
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
        if isinstance(leaf.value, jax.core.Tracer):
            _sharding.refuse_if_split(leaf.value, str(leaf), replicated=self.replicated)
        return Head(leaf, axis, size)

    def heads(self, tree: Any) -> list[Head]:
        return [self.head(leaf) for leaf in named_leaves(tree)]


def like(tree: Any, leaves: Any) -> Any:
    """`leaves` in the structure of `tree`."""
    return jax.tree.unflatten(jax.tree.structure(tree), list(leaves))
