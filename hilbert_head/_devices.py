"""Collectives over a set of `shard_map` axes. With no axes, each of them does nothing."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


class Devices(NamedTuple):
    """The devices over which the rows of a matrix are split."""

    axes: tuple[str, ...] = ()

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
        # Any ring will do, and `ppermute` takes axes only in the mesh's order.
        axes = tuple(a for a in jax.sharding.get_abstract_mesh().axis_names if a in self.axes)
        return jax.tree.map(lambda x: lax.ppermute(x, axes, ring), arrays)
