"""The rows that one device holds, and the collectives that join it to the others."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from hilbert_head._geometry import folding
from hilbert_head._geometry.products import Product, matmul


@dataclasses.dataclass(frozen=True)
class RowBlock:
    """Describes an (n, d) block of a head's rows. With no `axes`, the block is the whole head.

    Its reductions keep both dimensions, so that their results broadcast against the block.

    Attributes:
        index: (n,) The token that each row belongs to.
        valid: (n,) False on padding, or None where there is none.
        count: The number of valid rows on all devices together.
        height: The number of rows in the whole head, padding included.
        width: d.
        dtype: The gradient's type, to which the finished update will be rounded.
        eps: The epsilon of the coarsest type that the input was stored in.
        axes: The `shard_map` axes over which the rows are dealt.
        square_axes: Those over which the rows of d × d state are split.
    """

    index: Array
    valid: Array | None
    count: Array | int
    height: int
    width: int
    dtype: np.dtype
    eps: float
    axes: tuple[str, ...] = ()
    square_axes: tuple[str, ...] = ()

    def per_row(self, values: Array) -> Array:
        """(n,) values in the shape that broadcasts against the block."""
        return values[:, None]

    def row_sum(self, x: Array) -> Array:
        return folding.reduce(x, 1, folding.SUM)

    def row_max(self, x: Array) -> Array:
        return folding.reduce(x, 1, folding.MAX)

    def largest(self, x: Array) -> Array:
        """The largest magnitude on this device. It may miss a NaN."""
        tops = jnp.abs(x).max(axis=1)
        return jnp.where(jnp.isnan(tops), jnp.inf, tops).max()  # On a CPU, two stages are quicker.

    def column_sum(self, x: Array) -> Array:
        return self.all_sum(folding.reduce(x, 0, folding.SUM))

    def column_max(self, x: Array) -> Array:
        return self.all_max(folding.reduce(x, 0, folding.MAX))

    def weighted_sum(self, weights: Array, x: Array) -> Array:
        """The sum of all rows, each times its entry of the (n,) `weights`."""
        return self.all_sum(matmul(weights[None], x))

    def times(self, x: Array, square: Array, product: Product) -> Array:
        """Each row times a d × d matrix."""
        return product(x, square)

    def chunk(self, x: Array, start: Array | int, size: int) -> Array:
        """`size` rows, from `start` on."""
        return lax.dynamic_slice_in_dim(x, start, size)

    def with_chunk(self, x: Array, chunk: Array, start: Array | int) -> Array:
        return lax.dynamic_update_slice_in_dim(x, chunk, start, 0)

    def cross(self, x: Array, left: slice, right: slice, product: Product) -> Array:
        """The part of XᵀX that two ranges of columns make."""
        return product(x[:, left].T, x[:, right])

    def mask(self, x: Array, fill: ArrayLike = 0) -> Array:
        """Replaces the padding in a block, or in (n,) values."""
        if self.valid is None:
            return x
        return jnp.where(self.valid if x.ndim == 1 else self.per_row(self.valid), x, fill)

    @property
    def tokens(self) -> Array:
        """`index`, with -1 on padding."""
        return self.mask(self.index, -1)

    @property
    def devices(self) -> int:
        return lax.axis_size(self.axes) if self.axes else 1

    def rank(self) -> Array | int:
        return lax.axis_index(self.axes) if self.axes else 0

    def all_sum(self, x: Array) -> Array:
        return lax.psum(x, self.axes) if self.axes else x

    def all_max(self, x: Array) -> Array:
        return lax.pmax(x, self.axes) if self.axes else x

    def all_min(self, x: Array) -> Array:
        return lax.pmin(x, self.axes) if self.axes else x

    def gather(self, x: Array) -> Array:
        """Concatenates every device's `x`."""
        return lax.all_gather(x, self.axes, tiled=True) if self.axes else x

    def sum_scatter(self, x: Array) -> Array:
        """Sums `x` over devices and leaves each with its slice of the rows."""
        return lax.psum_scatter(x, self.axes, tiled=True) if self.axes else x

    def pass_on(self, arrays: tuple[Array, ...]) -> tuple[Array, ...]:
        """Hands `arrays` to the next device of a ring."""
        if not self.axes:
            return arrays
        ring = [(i, (i + 1) % self.devices) for i in range(self.devices)]
        # Any ring will do, and `ppermute` takes axes only in the mesh's order.
        axes = tuple(a for a in jax.sharding.get_abstract_mesh().axis_names if a in self.axes)
        return jax.tree.map(lambda x: lax.ppermute(x, axes, ring), arrays)


def tiles(x: Array, size: int, fill: ArrayLike = 0) -> Array:
    """Cuts (n, ...) into (tiles, size, ...), filling up the last tile."""
    widths = [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, widths, constant_values=fill).reshape(-1, size, *x.shape[1:])
