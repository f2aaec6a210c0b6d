"""Products of a head with a few vectors, which take no longer than reading the head.

A 16-bit head goes in as it is stored, because a compiler would keep a wider copy for a matmul.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

from hilbert_head._core import precision
from hilbert_head._core.norms import row_norms
from hilbert_head._core.numerics import summand, unit_scale
from hilbert_head._core.rows import Rows


def scaled_norms(head: Array, gains: Array, rows: Rows) -> tuple[Array, Array]:
    """`Rows.scaled_norms` of the head times a gain for each column, for rows that can be projected.

    A product is taken before a row is scaled, so it could underflow or overflow. In float32, a row
    whose norm is below 1e-26 or above 5e33 therefore gets a scale and a norm of zero.
    """
    norms = rows.mask(row_norms(head, rows.per_column(gains), 1 - rows.axis))
    norms = jnp.where((norms < 2**40 * jnp.finfo(norms.dtype).tiny) | jnp.isinf(norms), 0, norms)
    scale = jnp.where(norms == 0, 0, unit_scale(norms))
    return scale, norms * scale


def projected(head: Array, vectors: Array, scale: Array, rows: Rows) -> Array:
    """Each row's products with a few `vectors`, times its `scale` from `scaled_norms`."""

    def by_sums(head: Array, vectors: Array) -> Array:
        return jnp.stack([jnp.sum(head * x, 1) for x in vectors], 1)

    def by_matmul(head: Array, vectors: Array) -> Array:
        return jnp.moveaxis(precision.thin(vectors, head, 1 - rows.axis), 1, rows.axis)

    # Where rows are contiguous, a GPU takes the sums in the kernel that finds the norms, which
    # saves a pass. In the other orientation they would take more passes than a matmul does.
    on_gpu = by_matmul if rows.axis else by_sums
    products = lax.platform_dependent(head, vectors, cuda=on_gpu, default=by_matmul)
    return jnp.where(scale > 0, products, 0) * scale


def combined(head: Array, weights: Array, rows: Rows) -> Array:
    """(k, d): the sum of the head's rows under each of the k weights that every row has."""

    def by_sums() -> Array:
        return jnp.stack([rows.sum(head * x).ravel() for x in rows.entries(weights)])

    def by_matmul() -> Array:
        return precision.thin(jnp.moveaxis(weights, rows.axis, 1), rows.mask(head), rows.axis)

    # Padding may hold NaNs, so it must be masked. For a matmul, a GPU would store the masked head.
    return lax.platform_dependent(cuda=by_sums if rows.padded else by_matmul, default=by_matmul)


def column_squares(head: Array, weights: Array, rows: Rows) -> Array:
    """(d,): each column's sum of squares, once every row has been multiplied by its weight."""
    # Without the barrier, XLA would take a sum of the result from a stored copy of the squares.
    return lax.optimization_barrier(jnp.sum(summand(rows.mask(head), weights) ** 2, rows.axis))


def expanded(along: Array, basis: Array, rows: Rows) -> Array:
    """`along` times `basis`. Unlike a matmul, this fuses into the loop that writes the update."""
    terms = (x * rows.per_column(q) for x, q in zip(rows.entries(along), basis, strict=True))
    return functools.reduce(jnp.add, terms)
