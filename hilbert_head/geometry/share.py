"""The rows that one device holds, and the collectives that join it to the others."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


@dataclasses.dataclass(frozen=True)
class Share:
    """Describes an (n, d) block of whole rows. With no `axes`, the block is the matrix.

    Attributes:
        index: (n,) The token that each row belongs to.
        valid: (n,) False on padding, or None where there is none.
        count: The number of valid rows on all devices together.
        height: The number of rows in the whole matrix: a static bound on `count`.
        axes: The `shard_map` axes over which the rows are dealt.
        transposed: Whether the block is a view of a (d, n) array. It changes no result.
    """

    index: Array
    valid: Array | None
    count: Array | int
    height: int
    axes: tuple[str, ...] = ()
    transposed: bool = False

    @classmethod
    def whole(cls, height: int, vocab_size: Array | int | None = None) -> "Share":
        index = jnp.arange(height, dtype=jnp.int32)
        if vocab_size is None:
            return cls(index, None, height, height)
        return cls(index, index < vocab_size, jnp.minimum(vocab_size, height), height)

    @property
    def devices(self) -> int:
        return lax.axis_size(self.axes) if self.axes else 1

    @property
    def tokens(self) -> Array:
        """`index`, with -1 on padding."""
        return self.mask(self.index, -1)

    def mask(self, x: Array, fill: ArrayLike = 0) -> Array:
        """Replaces the padding rows of an (n, ...) array."""
        if self.valid is None:
            return x
        return jnp.where(self.valid.reshape(-1, *[1] * (x.ndim - 1)), x, fill)

    def stored(self, x: Array) -> Array:
        """`x` as it lies in memory, so that a pass over it needs no transposed copy."""
        return x.T if self.transposed else x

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
        """Sums `x` over devices and leaves each with its slice of the rows."""
        return lax.psum_scatter(x, self.axes, tiled=True) if self.axes else x

    def rank(self) -> Array | int:
        return lax.axis_index(self.axes) if self.axes else 0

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
