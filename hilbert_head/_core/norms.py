"""Norms of rows of any size, from one pass over the head.

Squares need twice a number's range. The usual remedy divides each row by its largest entry, which
takes a pass of its own to find. Here the squares are summed once scaled up and once scaled down
instead. A GPU takes two such sums in one kernel, though not three.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from hilbert_head._core.numerics import cpu_barrier, reciprocal, summand


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def row_norms(head: Array, gains: Array, axis: int) -> Array:
    """Those of `head * gains` along `axis`, and NaN for a row that is not finite.

    Two sums cannot quite cover float32, so a norm above 5e33 comes out as infinite.
    """
    # In float32 the first sum sees every normal number, and overflows at a norm of 2. The second
    # sees entries from 2⁻¹⁵ on, so what it loses from there is negligible.
    info = jnp.finfo(gains.dtype)
    up, down = 2.0 ** (-info.minexp // 2), 2.0 ** (-48 * info.maxexp // 128)
    x, y, zero = (summand(head, gains * factor) for factor in (up, down, 0))
    # `zero` is NaN for an infinite entry, which tells that from a sum that overflows.
    sums = [jnp.sum(z, axis, keepdims=True) for z in (x * x, y * y + zero)]
    # Fused with the root that follows it, a CPU's sum would store all its terms at the head's size.
    small, large = cpu_barrier(sums)
    norms = jnp.where(jnp.isfinite(small), jnp.sqrt(small) / up, jnp.sqrt(large) / down)
    return jnp.where(norms < info.tiny, 0, norms)  # Only a GPU has these, and few of their bits.


@row_norms.defjvp
def _row_norms_jvp(axis: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    norms, (x, dx) = row_norms(*primals, axis), jax.jvp(jnp.multiply, primals, tangents)
    return norms, jnp.sum(x * reciprocal(norms) * dx, axis, keepdims=True)
