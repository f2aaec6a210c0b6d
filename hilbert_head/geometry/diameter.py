"""Scaling a step to a given diameter, so that the bound survives rounding."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from hilbert_head.geometry import bound, pairs, rows
from hilbert_head.geometry.share import Share


def _gain(allowance: ArrayLike, diameter: Array, longest: Array, roundoff: float) -> Array:
    # Rounding each entry by a relative `roundoff` moves a row by at most that share of its length.
    return rows.reciprocal(diameter + 2 * roundoff * longest) * allowance


def normalize(x: Array, share: Share, dtype: DTypeLike, *, exact: bool) -> Array:
    """Scales to D ≤ 1, with room for three roundings to `dtype`: its own, a rate's and a product's.

    Rows that are equal but for rounding have no diameter to normalise, and become zero.
    """
    eps = float(jnp.finfo(dtype).eps)
    x = x * rows.inverse_scale(rows.peak(x, share))
    if exact:
        diameter = pairs.extreme_pair(x, share, pairs.FARTHEST).distance * (1 + 1e-5)
    else:
        diameter = bound.tightest_ball(x, share).bound
    gain = _gain(1, diameter, share.max(rows.norms(x).max()), 2 * eps)
    return share.mask(x * (gain * ~rows.is_flat(x, share, eps)))


def fit(x: Array, share: Share, rate: ArrayLike, dtype: DTypeLike, *, center: bool) -> Array:
    """Scales rows of about unit length to D ≤ |rate|, even once cast to `dtype` or to bfloat16.

    With `center` the mean row is removed. Without, a shared shift counts, so the rows are held
    within |rate| / 2 of the origin.
    """
    if center:
        diameter = bound.tightest_ball(x, share).bound
        x = share.mask(x - rows.mean_row(x, share))
        longest = share.max(rows.norms(x).max())
    else:
        longest = share.max(rows.norms(x).max())
        diameter = 2 * longest * (1 + bound.slack(x))
    info = jnp.finfo(dtype)
    roundoff = 1.01 * (float(jnp.finfo(jnp.bfloat16).eps) + float(info.eps)) / 2
    # Near underflow, rounding is absolute: float16 has subnormals, and the others may flush them.
    underflow = float(
        info.smallest_subnormal if info.bits == 16 and info.nexp == 5 else 2 * 2.0**-126
    )
    allowance = jnp.sign(rate) * jnp.maximum(jnp.abs(rate) - underflow * x.shape[1] ** 0.5, 0)
    return share.mask(x * _gain(allowance, diameter, longest, roundoff).astype(x.dtype))
