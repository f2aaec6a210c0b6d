"""Cutting an array of rows into tiles of equal size."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def tiles(x: Array, size: int, fill: ArrayLike = 0) -> Array:
    """Cuts (n, ...) into (tiles, size, ...), filling up the last tile."""
    widths = [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, widths, constant_values=fill).reshape(-1, size, *x.shape[1:])
