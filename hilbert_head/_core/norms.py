"""Norms of rows of any size, from one pass over the head.

Squares need twice a number's range. The usual remedy divides each row by its largest entry, which
takes a pass of its own to find. Here the squares are summed once scaled up and once scaled down
instead. A GPU takes two such sums in one kernel, though not three.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from hilbert_head._core.numerics import reciprocal, unit_scale


def scaled_norms(head: Array, gains: Array, axis: int) -> tuple[Array, Array]:
    """A power of two for each row of `head * gains`, and the row's norm times that.

    Both are NaN for a row that is not finite. Two sums cannot quite cover float32, so a row whose
    norm is above 5e33 counts as if all its entries were the largest float.
    """
    norms = _norms(head, gains, axis)
    too_large = jnp.isinf(norms)
    scale = unit_scale(jnp.where(too_large, jnp.finfo(norms.dtype).max, norms))
    return scale, jnp.where(too_large, 4 * head.shape[axis] ** 0.5, norms * scale)


def sum_of_squares(head: Array, factors: Array, axis: int) -> Array:
    """Of `head * factors`. It is infinite if it overflows, and NaN if an entry is not finite."""
    if head.dtype != factors.dtype:
        # On a CPU, sums that shared a cast would store it. The barrier gives each its own.
        head, factors = lax.platform_dependent(
            (head, factors), cpu=lax.optimization_barrier, default=lambda x: x
        )
    return jnp.sum((head * factors) ** 2 + 0 * head, axis, keepdims=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _norms(head: Array, gains: Array, axis: int) -> Array:
    # In float32 the first sum sees every normal number, and overflows at a norm of 2. The second
    # sees entries from 2⁻¹⁵ on, so what it loses from there is negligible.
    info = jnp.finfo(gains.dtype)
    up, down = 2.0 ** (-info.minexp // 2), 2.0 ** (-48 * info.maxexp // 128)
    small, large = (sum_of_squares(head, gains * x, axis) for x in (up, down))
    norms = jnp.where(jnp.isfinite(small), jnp.sqrt(small) / up, jnp.sqrt(large) / down)
    return jnp.where(norms < info.tiny, 0, norms)  # Only a GPU has these, and few of their bits.


@_norms.defjvp
def _norms_jvp(axis: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    norms, (x, dx) = _norms(*primals, axis), jax.jvp(jnp.multiply, primals, tangents)
    return norms, jnp.sum(x * reciprocal(norms) * dx, axis, keepdims=True)
