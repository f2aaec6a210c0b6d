"""Reductions and products over the rows of a head, in either orientation and on any mesh.

A "row" is always one token's vector of d numbers, also when the head is stored as (d, V).
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike, DTypeLike

from hilbert_head._core.norms import row_norms
from hilbert_head._core.numerics import (
    compute_dtype,
    magnitude,
    reciprocal,
    safe_sqrt,
    summand,
    unit_scale,
)

Matmul: TypeAlias = Callable[[Array, Array], Array]

# Tensor cores truncate as they accumulate, so their error grows with the length of a sum. Over
# 130,000 rows it can give a Gram matrix a negative eigenvalue that is larger than the damping.
# So no product sums more rows than this, and the partial results are added in float32.
GRAM_BLOCK = 8192


class Devices(NamedTuple):
    """The `shard_map` axes over which rows are split. With none, each collective does nothing."""

    axes: tuple[str, ...] = ()
    in_mesh_order: tuple[str, ...] = ()  # The same axes, as `ppermute` wants them.

    @property
    def size(self) -> int:
        return lax.axis_size(self.axes) if self.axes else 1

    def rank(self) -> Array | int:
        return lax.axis_index(self.axes) if self.axes else 0

    def sum(self, x: Array) -> Array:
        return lax.psum(x, self.axes) if self.axes else x

    def max(self, x: Array) -> Array:
        return lax.pmax(x, self.axes) if self.axes else x

    def min(self, x: Array) -> Array:
        return lax.pmin(x, self.axes) if self.axes else x

    def gather(self, x: Array) -> Array:
        """Concatenates every device's `x`."""
        return lax.all_gather(x, self.axes, tiled=True) if self.axes else x

    def sum_scatter(self, x: Array) -> Array:
        """Sums `x` over the devices, and leaves each with its slice of the rows."""
        return lax.psum_scatter(x, self.axes, tiled=True) if self.axes else x

    def identity(self, size: int, dtype: DTypeLike) -> Array:
        """This device's slice of the rows of a `size` × `size` identity matrix."""
        held = size // self.size
        own = self.rank() * held + jnp.arange(held)
        return (own[:, None] == jnp.arange(size)).astype(dtype)

    def pass_on(self, arrays: tuple[Array, ...]) -> tuple[Array, ...]:
        """Hands `arrays` to the next device of a ring."""
        if not self.axes:
            return arrays
        ring = [(i, (i + 1) % self.size) for i in range(self.size)]
        return jax.tree.map(lambda x: lax.ppermute(x, self.in_mesh_order, ring), arrays)


class ScaledRows(NamedTuple):
    """The matrix `unscaled * scale * gain`, kept in factors so that it need never be stored.

    `scale` and `norms` are those of `Rows.scaled_norms`, so `unscaled * scale` has rows of
    moderate size whatever the gradient's size. `gain` has a number for each row too.
    The padding of `unscaled` is not masked, since that would store a copy too.
    """

    unscaled: Array
    scale: Array
    norms: Array
    gain: Array


@dataclasses.dataclass(frozen=True)
class Rows:
    """Describes the rows of a head that a function was given. Inside `by_token`, they are a shard.

    Reductions keep both dimensions, so that their results broadcast against the head.

    Attributes:
        axis: The axis that holds the tokens.
        index: (n,) The token that each row belongs to.
        count: The number of real tokens on all devices together. Rows from here on are padding.
        padded: False if it is known that no row is padding.
        height: V, the number of rows in the whole head, padding included.
        width: d.
        dtype: The gradient's type, to which the finished update will be rounded.
        eps: The machine epsilon of the coarsest type among the gradient and the V × d state.
        spec: How the head is sharded, where that is known while tracing.
        devices: Inside `by_token`, the devices over which the tokens are split.
        square_devices: Inside `by_token`, those over which the rows of d × d state are split.
    """

    axis: int
    index: Array
    count: Array | int
    padded: bool
    height: int
    width: int
    dtype: np.dtype
    eps: float
    spec: P | None = None
    devices: Devices = dataclasses.field(default_factory=Devices)
    square_devices: Devices = dataclasses.field(default_factory=Devices)

    @classmethod
    def of(
        cls, x: Array, axis: int, vocab_size: Array | None, spec: P | None, stored: Sequence[Array]
    ) -> Self:
        """The rows of a whole head `x`, which was computed from the `stored` gradient and state."""
        height, width = x.shape[axis], x.shape[1 - axis]
        count = height if vocab_size is None else jnp.minimum(vocab_size, height)
        eps = max(float(jnp.finfo(y.dtype).eps) for y in stored)
        index, padded = jnp.arange(height, dtype=jnp.int32), vocab_size is not None
        return cls(axis, index, count, padded, height, width, stored[0].dtype, eps, spec)

    def mask(self, x: Array, fill: ArrayLike = 0) -> Array:
        """Replaces the padding in a head, or in one value for each row."""
        if not self.padded:
            return x
        real = self.index < self.count
        return jnp.where(real if x.ndim == 1 else jnp.expand_dims(real, 1 - self.axis), x, fill)

    @property
    def tokens(self) -> Array:
        """`index`, with -1 on padding."""
        return self.mask(self.index, -1)

    def tokens_first(self, x: Array) -> tuple[Array, "Rows"]:
        """`x` as (n, d), for code that indexes single rows, and the `Rows` that describe that."""
        return jnp.moveaxis(x, self.axis, 0), dataclasses.replace(self, axis=0)

    def per_column(self, vector: Array) -> Array:
        """A vector that broadcasts against every row."""
        return jnp.expand_dims(vector, self.axis)

    def entries(self, x: Array) -> list[Array]:
        """The first entry of each row, the second, and so on, of an array with short rows."""
        return jnp.split(x, x.shape[1 - self.axis], 1 - self.axis)

    def sampled(self, *arrays: Array) -> tuple[list[Array], "Rows"]:
        """Up to 2,048 rows of each array, spread evenly over the vocabulary, and their `Rows`.

        A sample is at most a sixteenth of the rows, since on a mesh every device gets all of it.
        It has runs of eight, which lie together in memory. A small vocabulary is taken whole.
        """
        if self.height < 8192:
            return list(arrays), self
        runs = min(self.height // 16, 2048) // 8
        tokens = (np.arange(runs)[:, None] * (self.height // runs) + np.arange(8)).ravel()
        taken = [jnp.take(x, tokens, self.axis, mode="clip") for x in arrays]
        return taken, dataclasses.replace(self, index=jnp.asarray(tokens, jnp.int32))

    def norms(self, x: Array) -> Array:
        """The norm of each row. The squares of the entries must not overflow or underflow."""
        return safe_sqrt(jnp.sum(x * x, 1 - self.axis, keepdims=True))

    def largest_entries(self, x: Array) -> Array:
        return magnitude(lax.stop_gradient(x)).max(1 - self.axis, keepdims=True)

    def scaled_norms(self, x: Array) -> tuple[Array, Array]:
        """For rows of any size: a power of two for each, and the norms of `x` times those.

        It takes one pass, and `x` may have 16 bits. Both are NaN for a row that is not finite. A
        row that is too large for `row_norms` counts as if all its entries were the largest float.
        """
        # A compiler may regroup a product of constants, which would undo the scaling.
        one = lax.optimization_barrier(jnp.ones((), compute_dtype(x)))
        norms = self.mask(row_norms(x, one, 1 - self.axis))
        too_large = jnp.isinf(norms)
        scale = unit_scale(jnp.where(too_large, jnp.finfo(norms.dtype).max, norms))
        return scale, jnp.where(too_large, 4 * self.width**0.5, norms * scale)

    def scaled_norms_near(self, sizes: Array, x: Array) -> tuple[Array, Array]:
        """`scaled_norms` of rows whose `sizes` are known to within some orders of magnitude."""
        scale = unit_scale(sizes)
        return scale, self.norms(summand(x, scale))

    def all_finite(self, x: Array) -> Array:
        return jnp.isfinite(self.peak(x))

    def rms(self, values: Array) -> Array:
        """The root mean square of one value of any size for each row, without the padding."""
        scale = unit_scale(self.peak(values))
        return (safe_sqrt(self.mean((values * scale) ** 2)) * reciprocal(scale)).squeeze()

    def max(self, values: Array) -> Array:
        """The largest of `values` on any device."""
        return self.devices.max(values.max())

    def peak(self, x: Array) -> Array:
        """The largest magnitude outside the padding. It is infinite unless all there is finite."""
        return self.max(magnitude(self.mask(lax.stop_gradient(x))))

    def peaks(self, *values: Array) -> Array:
        """The `peak` of each of several values for each row, from one reduction."""
        joined = self.mask(lax.stop_gradient(jnp.concatenate(values, 1 - self.axis)))
        # Without the barrier, XLA would split the reduction into a few kernels for each value.
        return lax.optimization_barrier(self.devices.max(magnitude(joined).max(self.axis)))

    def sum(self, x: Array) -> Array:
        """The sum of all rows, without the padding."""
        return self.devices.sum(self.mask(x).sum(self.axis, keepdims=True))

    def mean(self, x: Array) -> Array:
        """The mean row, without the padding."""
        return self.sum(x) / jnp.asarray(self.count, x.dtype)

    def share(self, flags: Array) -> Array:
        """The share of the tokens whose flag is set."""
        return self.mean(flags.astype(jnp.float32)).squeeze()

    def are_equal(self, x: Array, eps: ArrayLike) -> Array:
        """Whether all rows are equal but for rounding of relative size `eps`."""
        x = lax.stop_gradient(x)
        high = self.devices.max(self.mask(x, -jnp.inf).max(self.axis))
        low = self.devices.min(self.mask(x, jnp.inf).min(self.axis))
        return (high / 4 - low / 4).max() <= eps * jnp.maximum(high, -low).max()

    def matmul(self, x: Array, square: Array, matmul: Matmul) -> Array:
        """Each row times a d × d matrix."""
        return matmul(square.T, x) if self.axis else matmul(x, square)

    def gram(self, x: Array, *scales: Array, matmul: Matmul) -> Array:
        """XᵀX over this device's real rows, where X is `x` times some scalars or per-row `scales`.

        They are applied one block at a time, so that the whole of X is never stored.
        """

        def of_block(start: int) -> Array:
            rows = dataclasses.replace(self, index=self.index[start : start + GRAM_BLOCK])
            block, *factors = (
                lax.slice_in_dim(y, start, start + len(rows.index), axis=self.axis) if y.ndim else y
                for y in (x, *scales)
            )
            block = functools.reduce(jnp.multiply, factors, rows.mask(block))
            return matmul(block, block.T) if self.axis else matmul(block.T, block)

        return functools.reduce(jnp.add, map(of_block, range(0, len(self.index), GRAM_BLOCK)))
