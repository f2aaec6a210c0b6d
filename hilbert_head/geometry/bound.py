"""An upper bound on the diameter in linear time, from the triangle inequality.

For any centre, the two largest distances from it sum to at least the diameter. As in `rows`, there
are only elementwise operations and reductions, so any sharding will do.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from hilbert_head.geometry import rows
from hilbert_head.geometry.share import Share


class Ball(NamedTuple):
    """A centre, the (n,) distances from it, and the bound that they prove."""

    centre: Array
    radii: Array
    bound: Array


def slack(x: Array) -> float:
    """The relative error allowed for in a sum of one row's squares."""
    return (8 + x.shape[-1] ** 0.5) * float(jnp.finfo(x.dtype).eps)


def _largest(values: Array, share: Share) -> tuple[Array, Array]:
    """The largest value, and an (n,) mask that is true at just one row that has it."""
    top = share.max(values.max())
    first = share.min(jnp.where(values == top, share.index, share.height).min())
    return top, share.index == first


def outermost(x: Array, radii: Array, share: Share) -> Array:
    here = _largest(share.mask(radii, -1), share)[1]
    return share.sum(rows.matmul(here.astype(x.dtype), x))


def ball_around(x: Array, centre: Array, share: Share) -> Ball:
    radii = share.mask(rows.norms(x - centre))
    top, here = _largest(radii, share)
    second = share.max(jnp.where(here, 0, radii).max())
    return Ball(centre, radii, jnp.where(share.count > 1, top + second, 0) * (1 + slack(x)))


def tightest_ball(x: Array, share: Share) -> Ball:
    """The best of four centres, for an `x` that is already scaled.

    The origin suits unit rows, the mean suits a cloud with an offset, the midpoint of a far pair
    suits one with outliers, and a point between the last two suits a lopsided one.
    """
    mean = ball_around(x, rows.mean_row(x, share), share)
    one_end = outermost(x, mean.radii, share)
    midpoint = (one_end + outermost(x, rows.norms(x - one_end), share)) / 2
    best = mean
    for centre in (jnp.zeros_like(midpoint), midpoint, (midpoint + mean.centre) / 2):
        ball = ball_around(x, centre, share)
        better = ball.bound < best.bound
        best = Ball(*(jnp.where(better, new, old) for new, old in zip(ball, best, strict=True)))
    return best


def diameter_bound(x: Array, share: Share) -> Array:
    # The headroom keeps the squares of differences far smaller than the entries from underflowing.
    scale = rows.inverse_scale(rows.peak(x, share) * 2.0**-30)
    return tightest_ball(x * scale, share).bound / scale
