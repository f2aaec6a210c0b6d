"""Telling a spike in the gradient from a batch that is only large.

A summed loss makes a long batch's gradient large, and a mean loss a short batch's. If such batches
recur they must keep their weight, or the model learns other proportions than the data has. A spike
must not stall later updates. Nothing shows which of the two a gradient is when it first comes, so
each one may raise the running size only by a factor. A single spike then leaves little trace, and a
batch that recurs raises the running size until it is no spike any more.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from hilbert_head._core.numerics import reciprocal, safe_sqrt, unit_scale
from hilbert_head._core.rows import Rows

# A gradient of up to this many times the running size, over all rows together, is never a spike.
ORDINARY = 4


class Sizes(NamedTuple):
    """The sums of squares of a new and a running size, on one scale. Zero compares with nothing."""

    new: Array
    old: Array

    def ratio(self, most: float) -> Array:
        """The new size over the running one, or 0 if there is none."""
        return jnp.minimum(safe_sqrt(self.new * reciprocal(self.old)), most)

    def rose(self, factor: Array | float) -> Array:
        return (self.new > factor**2 * self.old) & (self.old > 0)

    def fell(self, factor: Array | float) -> Array:
        return (self.old > factor**2 * self.new) & (self.new > 0)


def compared(newest: Array, running: Array, peak: Array, rows: Rows) -> Sizes:
    """Sums two sizes of each row. `peak` is the largest of the `newest`."""
    scale, tiny = unit_scale(peak), jnp.finfo(newest.dtype).tiny
    both = jnp.concatenate([newest, running], 1 - rows.axis)  # One reduction serves both.
    # The running sum may overflow, which still compares rightly, but must not underflow to zero.
    sums = rows.sum((both * scale) ** 2 + tiny * (both > 0))
    return Sizes(*lax.optimization_barrier(sums).ravel())
