"""A head that is stored as (d, V). Transposing it would cost a CPU more than most steps do."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hilbert_head._geometry import folding
from hilbert_head._geometry.block import RowBlock
from hilbert_head._geometry.products import Product, matmul
from hilbert_head._lift import compat


def _down_columns(x: Array, combine: Callable[[Array, Array], Array], start: float) -> Array:
    first = np.array(start, x.dtype)

    def in_halves(x: Array) -> Array:
        # XLA:CPU reduces two arrays at once up to ten times faster than it reduces one.
        half = len(x) // 2
        pair = (x[:half], x[half : 2 * half])
        both = lax.reduce(pair, (first, first), lambda a, b: tuple(map(combine, a, b)), (0,))
        return functools.reduce(combine, [*both, *x[2 * half :]])

    def whole(x: Array) -> Array:
        return lax.reduce(x, first, combine, (0,))

    # Halves of a sharded axis would have to cross devices.
    split = len(x) > 1 and jax.sharding.get_abstract_mesh().size <= 1
    return lax.platform_dependent(x, cpu=in_halves if split else whole, default=whole)[None]


class ColumnBlock(RowBlock):
    """The same operations, on arrays in which each token's row lies as a column."""

    def per_row(self, values: Array) -> Array:
        return values[None]

    def row_sum(self, x: Array) -> Array:
        if folding.applies(x, 0):
            return folding.reduce(x, 0, folding.SUM)
        quick = compat.SUMS_COLUMNS_QUICKLY
        return x.sum(axis=0, keepdims=True) if quick else _down_columns(x, lax.add, 0.0)

    def row_max(self, x: Array) -> Array:
        if folding.applies(x, 0):
            return folding.reduce(x, 0, folding.MAX)
        return _down_columns(x, lax.max, -jnp.inf)

    def largest(self, x: Array) -> Array:
        return super().largest(x) if compat.SUMS_COLUMNS_QUICKLY else jnp.abs(x).max()

    def column_sum(self, x: Array) -> Array:
        return folding.reduce(x, 1, folding.SUM)

    def column_max(self, x: Array) -> Array:
        return folding.reduce(x, 1, folding.MAX)

    def weighted_sum(self, weights: Array, x: Array) -> Array:
        return matmul(x, weights[:, None])

    def times(self, x: Array, square: Array, product: Product) -> Array:
        return product(square.T, x)

    def chunk(self, x: Array, start: Array | int, size: int) -> Array:
        return lax.dynamic_slice_in_dim(x, start, size, axis=1)

    def with_chunk(self, x: Array, chunk: Array, start: Array | int) -> Array:
        return lax.dynamic_update_slice_in_dim(x, chunk, start, 1)

    def cross(self, x: Array, left: slice, right: slice, product: Product) -> Array:
        return product(x[left], x[right].T)
